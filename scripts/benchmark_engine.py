"""Time `Engine` on uneven requests, shared prefixes, scoring and drafts, for docs/performance.md.

python scripts/benchmark_engine.py throughput short long programs prefix labels score speculation
python scripts/benchmark_engine.py throughput --shape granite-4.0-h-350m --type Q4_K_M
python scripts/benchmark_engine.py long programs --shape granite-4.0-h-350m --layers 8 12
python scripts/benchmark_engine.py interfaces memory
"""

import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

import jssm
from jssm.benchmark import ours, peer
from jssm.benchmark.compare import compare, in_turn, peer_process, random_file, thread_count, timed
from jssm.benchmark.workloads import HEADLINE, SWEEP
from jssm.cache import keep_compiled_programs
from jssm.formats.configs import Config, configs


def token_ids(random: np.random.Generator, count: int) -> list[int]:
    return random.integers(1, 30_000, count).tolist()


def peak_megabytes(process: int) -> int:
    """Give 0 once it has ended. `ru_maxrss` would count the peak of its parent too."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) // 1024 if found else 0


def throughput(path: Path, rounds: int) -> str:
    """256 requests. Prompts have a median of 100 tokens and outputs one of 50, with log-deviation 0.8."""
    random, engine = np.random.default_rng(0), jssm.Engine(path)
    lengths = np.ceil(random.lognormal(np.log([100, 50]), 0.8, (256, 2))).astype(int)
    pairs = [(token_ids(random, prompt), int(output)) for prompt, output in lengths]
    requests = [jssm.Request(prompt, max_new_tokens=count) for prompt, count in pairs]
    fed, made = lengths.sum(axis=0)

    def in_arrival_order(requests: list[jssm.Request]) -> float:
        before, wanted = (
            engine.counts["new tokens"],
            sum(each.settings["max_new_tokens"] for each in requests),
        )
        seconds = next(timed(lambda: list(engine.run(requests, temperature=0))))
        assert engine.counts["new tokens"] - before > 0.99 * wanted
        return seconds

    warm_up = [requests[lengths.sum(axis=1).argmax()], *requests[:32]]  # which has the same shapes
    our_runs = map(in_arrival_order, [warm_up, *[requests] * rounds])

    def predicted() -> Iterator[float]:
        shapes = HEADLINE["prefill 512"], HEADLINE["decode x16"]
        runs = [ours.runs(engine, work) for work in shapes]
        while True:
            each = [
                np.median([next(run) for _ in range(5)]) / work.tokens
                for run, work in zip(runs, shapes, strict=True)
            ]
            yield fed * each[0] + made * each[1]

    with peer_process() as process:

        def theirs() -> Iterator[float]:
            yield process.submit(peer.serve, str(path), pairs[:4], 16, thread_count()).result()  # to warm up
            while True:
                yield process.submit(peer.serve, str(path), pairs, 16, thread_count()).result()

        seconds = in_turn({"ours": our_runs, "predicted": predicted(), "peer": theirs()}, rounds)
    ratio, share = (seconds[side] / seconds["ours"] for side in ("peer", "predicted"))
    done = f"{fed:,} prompt and {made:,} new tokens in {seconds['ours']:.1f} s"
    return f"{done}: {ratio:.2f}x llama.cpp, and {share:.0%} of what the fixed shapes predict"


def short(path: Path, rounds: int) -> str:
    """128 prompts of 4 to 24 tokens beside 3 of 512, in prompt tokens per second."""
    random, engine, lines = np.random.default_rng(0), jssm.Engine(path, prefix_memory=0), []
    lengths = {"short": random.integers(4, 25, 128), "long": np.full(3, 512)}
    prompts = {name: [token_ids(random, count) for count in each] for name, each in lengths.items()}
    calls: dict[str, Any] = {"generating": lambda each: engine.generate(each, 1), "scoring": engine.score}
    for name, call in calls.items():
        seconds = in_turn({side: timed(call, each) for side, each in prompts.items()}, rounds)
        few, many = (lengths[side].sum() / seconds[side] for side in prompts)
        lines.append(f"{name} {few / many:.0%} ({few:.0f} / {many:.0f} tokens/s)")
    return "; ".join(lines)


def long(path: Path, rounds: int) -> str:
    """One prompt of 17,000 tokens among 1,500 of 4 to 24, which all ask for 4. Each run has a process."""

    def measure(with_long: bool, with_short: bool) -> np.ndarray:
        with peer_process() as process:
            return process.submit(_seconds_and_peak, path, with_long, with_short).result()

    one, others, both = measure(True, False), measure(False, True), measure(True, True)
    time_ratio, peak_ratio = both[0] / (one[0] + others[0]), both[1] / max(one[1], others[1])
    return f"{time_ratio:.2f}x the time ({both[0]:.0f} s), {peak_ratio:.2f}x the peak ({both[1]:.0f} MB)"


def _seconds_and_peak(path: Path, with_long: bool, with_short: bool) -> np.ndarray:
    keep_compiled_programs()
    random, engine = np.random.default_rng(0), jssm.Engine(path)
    prompts = [token_ids(random, count) for count in random.integers(4, 25, 1500)] * with_short
    prompts[500:500] = [token_ids(random, 17_000)] * with_long
    for count in (1, 4, 16, 64, 256):  # to compile
        engine.generate([token_ids(random, count)], 1)
    seconds = next(timed(engine.generate, prompts, 4))
    return np.array([seconds, peak_megabytes(os.getpid())])


def programs(path: Path, rounds: int) -> str:
    """Count the programs that an uneven batch, a shared prefix, a lone prompt and scoring compile."""
    random, engine, compiled = np.random.default_rng(0), jssm.Engine(path), []
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event.endswith("backend_compile_duration"))
    )
    lengths, shared = (
        np.ceil(random.lognormal(np.log([40, 8]), 0.8, (40, 2))).astype(int),
        token_ids(random, 300),
    )
    engine.generate([jssm.Request(token_ids(random, fed), max_new_tokens=made) for fed, made in lengths])
    engine.generate([shared + token_ids(random, 9) for _ in range(3)], 4, top_p=0.9)
    engine.generate([token_ids(random, 700)], 8, temperature=0)
    engine.score([token_ids(random, count) for count in (5, 30, 100, 300)])
    return f"{sum(compiled)} programs"


def labels(path: Path, rounds: int) -> str:
    """Six labels of 1 to 3 tokens after each of 40 contexts of 8 to 30."""
    random, model, fed = np.random.default_rng(0), jssm.load(path), []
    contexts = [each for count in random.integers(8, 31, 40) for each in [token_ids(random, count)] * 6]
    texts = [token_ids(random, count) for count in (1, 1, 2, 2, 3, 3)] * 40

    def score_all() -> None:
        (engine := jssm.Engine(model)).score(texts, contexts)
        fed.append(engine.counts["prompt tokens fed"])

    seconds, needed = in_turn({"": timed(score_all)}, rounds)[""], sum(map(len, contexts[::6] + texts)) - 240
    return f"{seconds:.1f} s, feeding {fed[0] / needed:.2f}x the tokens needed"


def prefix(path: Path, rounds: int) -> str:
    """100 requests that add 5 to 20 tokens to a shared 1,000, and ask for 8. Four of them also run alone."""
    random, model, results = np.random.default_rng(0), jssm.load(path), {}
    shared = token_ids(random, 1000)
    prompts = [shared + token_ids(random, int(random.integers(5, 21))) for _ in range(100)]

    def generate(count: int, **options: Any) -> None:
        results[count] = jssm.Engine(model, **options).generate(prompts[:count], 8, logprobs=True)

    seconds = in_turn({"shared": timed(generate, 100), "alone": timed(generate, 4, prefix_memory=0)}, rounds)
    same = "the same" if results[100][:4] == results[4] else "DIFFERENT"
    return f"{seconds['shared']:.1f} s: {25 * seconds['alone'] / seconds['shared']:.1f}x, with {same} outputs"


def score(path: Path, rounds: int) -> str:
    (result,) = compare(path, {"score": SWEEP["score 512 by Engine"]}, rounds)
    return f"{result.tokens_per_second:.0f} tokens/s: {result.ratio:.2f}x llama.cpp"


def speculation(path: Path, rounds: int) -> str:
    """256 new tokens. Random weights do not copy from a prompt, so one is made to repeat a passage."""
    model, random, lines = jssm.load(path), np.random.default_rng(0), []
    prompt = token_ids(random, 16)
    cases = {
        "a text that repeats": (repeating(model), {"temperature": 0}),
        "one that does not": (model, {"temperature": 2.0}),
    }
    for name, (chosen, settings) in cases.items():
        engines = [jssm.Engine(chosen, speculate=each) for each in (False, True)]
        results: dict[int, object] = {}
        sides = {
            str(i): timed(
                lambda i=i, e=engine, s=settings, r=results: r.update({i: e.generate([prompt], 256, **s)})
            )
            for i, engine in enumerate(engines)
        }
        seconds, counts = in_turn(sides, rounds), engines[1].counts
        assert results[0] == results[1]
        accepted, drafted, made = (counts[f"{kind} tokens"] for kind in ("accepted", "drafted", "new"))
        acceptance = f"{accepted} of {drafted} drafts accepted, in {made} tokens"
        lines.append(f"{seconds['0'] / seconds['1']:.3f}x on {name} ({acceptance})")
    return "; ".join(lines)


def repeating(model: jssm.Model) -> jssm.Model:
    """With a loud tied embedding, the likeliest token is the last one. The arithmetic costs the same."""
    return dataclasses.replace(model, embedding_scale=1e3, head=None)


def run_command(name: str, rows: list[dict[str, str]], *options: str) -> tuple[float, int]:
    """Give the seconds and the peak megabytes of a command on the demo model."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = (
            "-m",
            "jssm",
            name,
            f"{folder}/in.jsonl",
            "-o",
            f"{folder}/out",
            "-q",
            "-m",
            str(jssm.DEMO),
            *options,
        )
        started, process = time.perf_counter(), subprocess.Popen([sys.executable, *command])
        peak = 0
        while process.poll() is None:
            peak = max(peak, peak_megabytes(process.pid))
            time.sleep(0.02)
        assert process.returncode == 0
        return time.perf_counter() - started, peak


def interfaces(rounds: int) -> str:
    """Four choices after each of 500 prompts, and 16 tokens after each. The demo model is mostly overhead."""
    from lm_eval.api.instance import Instance

    from jssm.harness import HarnessModel

    prompts = [f"Letter {i} came" + " late, and" * (i % 7) for i in range(500)]
    pairs = [(prompt, text) for prompt in prompts for text in (" she", " was glad", " to see him", " the")]
    keys, (contexts, texts) = {"max_gen_toks": 16, "do_sample": False, "until": []}, zip(*pairs, strict=True)
    engine, harness = jssm.Engine(jssm.DEMO), HarnessModel(str(jssm.DEMO))
    to_score = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    to_write = [Instance("generate_until", {}, (prompt, keys), 0) for prompt in prompts]
    score_rows = [{"context": context, "text": text} for context, text in pairs]
    batch_rows = [{"prompt": prompt} for prompt in prompts]
    sides = {
        "Engine.score": timed(engine.score, texts, contexts),
        "loglikelihood": timed(harness.loglikelihood, to_score, disable_tqdm=True),
        "jssm score": timed(run_command, "score", score_rows),
        "Engine.generate": timed(engine.generate, prompts, 16, temperature=0),
        "generate_until": timed(harness.generate_until, to_write, disable_tqdm=True),
        "jssm batch": timed(run_command, "batch", batch_rows, "-n", "16", "--temperature", "0"),
    }
    return ", ".join(f"{name} {seconds:.2f} s" for name, seconds in in_turn(sides, rounds).items())


def memory(rounds: int) -> str:
    """`jssm batch` on more and more lines, after a run that compiles."""
    rows, peaks = [{"prompt": f"It was letter {i}, and"} for i in range(100_000)], []
    for count in (1000, 1000, 10_000, 100_000):
        seconds, peak = run_command("batch", rows[:count], "-n", "4")
        peaks.append(f"{peak} MB for {count:,} lines ({seconds:.0f} s)")
    return ", ".join(peaks[1:])


def some_layers(shape: Config, first: int, end: int) -> Config:
    keys = {key: value[first:end] if isinstance(value, list) else value for key, value in shape.keys.items()}
    name = f"{shape.name}-layers-{first}-{end}"
    return dataclasses.replace(shape, name=name, keys=keys | {"block_count": end - first})


SUITES = {
    suite.__name__: suite for suite in (throughput, short, long, programs, prefix, labels, score, speculation)
}
ON_THE_DEMO = {suite.__name__: suite for suite in (interfaces, memory)}


@click.command(help=__doc__)
@click.argument("suites", type=click.Choice([*SUITES, *ON_THE_DEMO]), nargs=-1, required=True)
@click.option("--shape", default="mamba2-130m", show_default=True)
@click.option(
    "--layers", type=(int, int), help="Keep only the layers from the first number until the second."
)
@click.option("--type", "file_type", default="Q8_0", show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(
    suites: tuple[str, ...], shape: str, layers: tuple[int, int] | None, file_type: str, rounds: int
) -> None:
    keep_compiled_programs()
    config = some_layers(configs()[shape], *layers) if layers else configs()[shape]
    for suite in suites:
        is_on_demo = suite in ON_THE_DEMO
        result = (
            ON_THE_DEMO[suite](rounds)
            if is_on_demo
            else SUITES[suite](random_file(config, file_type), rounds)
        )
        print(f"{suite}: {result}", flush=True)


if __name__ == "__main__":
    main()
