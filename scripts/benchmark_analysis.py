"""Time gradients and tracing, for docs/performance.md.

    python scripts/benchmark_analysis.py state tuning trace texts
    python scripts/benchmark_analysis.py inputs --transformers-python other-venv/bin/python

transformers needs an environment of its own, with torch, since it takes an older `tokenizers` than jssm.
"""

import collections
import concurrent.futures
import dataclasses
import itertools
import json
import multiprocessing
import resource
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import jax
import numpy as np
import optax

import jssm
from jssm import analysis
from jssm.benchmark.compare import in_turn, random_file, thread_count, timed
from jssm.formats.configs import configs
from jssm.model import State


def load(shape: str) -> jssm.Model:
    return jssm.load(random_file(configs()[shape], "Q8_0"))


def logit(state: State, model: jssm.Model, tokens: np.ndarray) -> jax.Array:
    return jssm.prefill(model, state, tokens)[1][5]


def state_gradient(rounds: int) -> str:
    model = load("mamba2-130m")
    return over_forward(logit, rounds, jssm.init_state(model), model, np.arange(4096) % 256)


def over_forward(function: Callable[..., jax.Array], rounds: int, *operands: object) -> str:
    programs = {"forward": jax.jit(function), "gradient": jax.jit(jax.grad(function))}
    seconds = in_turn({name: timed(program, *operands) for name, program in programs.items()}, rounds)
    peak = peak_megabytes()
    return (
        f"{seconds['gradient']:.2f} s, {seconds['gradient'] / seconds['forward']:.2f}x the forward, {peak} MB"
    )


def tuning_step(is_lora: bool, recompute: bool | None, rounds: int) -> str:
    """Time the gradient of a loss over 4 x 256 tokens, to adapters or to all the weights as float32."""
    model = jssm.load(random_file(configs()["mamba2-130m"], "Q8_0"), dense=None if is_lora else "float32")
    model = dataclasses.replace(model, recompute=recompute)
    if is_lora:
        model = jssm.add_adapter(model, jax.random.key(0))

    def loss(trained: jssm.Model, rest: jssm.Model, tokens: jax.Array) -> jax.Array:
        model = jssm.combine(trained, rest)
        _, logits = jax.vmap(jssm.forward, (None, None, 0))(model, jssm.init_state(model), tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    tokens = np.random.default_rng(0).integers(model.vocabulary_size, size=(4, 257))
    return over_forward(loss, rounds, *jssm.partition(model, jssm.Adapter if is_lora else None), tokens)


def trace(shape: str, rounds: int) -> str:
    model = load(shape)
    operands = model, jssm.init_state(model), np.arange(1024) % 256
    sides = {"plain": timed(jssm.prefill, *operands), "traced": timed(analysis.run, *operands, record="dt")}
    seconds = in_turn(sides, rounds)
    return f"{seconds['traced'] / seconds['plain']:.2f}x a plain prefill"


def many_texts(shape: str, count: int) -> str:
    """Record every block's residual over uneven texts, between two timings of prefill on 8 x 512 tokens."""
    model, random = load(shape), np.random.default_rng(0)
    lengths = np.clip(random.lognormal(3.3, 0.8, count), 4, 400).astype(int)
    texts = np.split(random.integers(model.vocabulary_size, size=lengths.sum()), lengths.cumsum()[:-1])
    prompts, state = (
        random.integers(model.vocabulary_size, size=(8, 512)),
        jssm.init_state(model, capacity=512),
    )

    def record(texts: list[np.ndarray]) -> None:
        collections.deque(analysis.run_texts(model, texts, "residual"), maxlen=0)

    def prefill(prompts: np.ndarray) -> None:
        for prompt in prompts:
            jssm.prefill(model, state, prompt)[1].block_until_ready()

    record([texts[lengths.argmax()]])  # which compiles
    prefill(prompts[:1])
    start = peak_megabytes()
    before, during, after = map(
        next, (timed(prefill, prompts), timed(record, texts), timed(prefill, prompts))
    )
    ours, plain = lengths.sum() / during, prompts.size / min(before, after)
    return (
        f"{lengths.sum():,} tokens at {ours:.0f} a second, {ours / plain:.0%} of prefill's {plain:.0f}; "
        f"peak memory went from {start} to {peak_megabytes()} MB"
    )


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def input_gradient(shape: str, python: str, rounds: int) -> str:
    config, script = configs()[shape], Path(__file__).with_name("peer_transformers.py")
    described = json.dumps([config.architecture, config.vocabulary_size, config.keys, thread_count()])
    with subprocess.Popen([python, script, described], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:

        def theirs() -> Iterator[float]:
            assert peer.stdin
            assert peer.stdout
            while True:
                peer.stdin.write(b"\n")
                peer.stdin.flush()
                yield float(peer.stdout.readline())

        ours = timed(analysis.gradient_times_input, load(shape), None, np.arange(256), 5)
        seconds = in_turn({"ours": ours, "peer": theirs()}, rounds)
    speeds = " / ".join(f"{256 / each:.0f}" for each in seconds.values())
    return f"{seconds['peer'] / seconds['ours']:.1f}x transformers, {speeds} tokens/s"


@click.command(help=__doc__)
@click.argument(
    "suites", type=click.Choice(["state", "tuning", "trace", "texts", "inputs"]), nargs=-1, required=True
)
@click.option("--transformers-python", default="python", show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--texts", type=(str, int), default=("mamba2-130m", 2000), help="That suite's shape and count.")
def main(suites: tuple[str, ...], transformers_python: str, rounds: int, texts: tuple[str, int]) -> None:
    if "state" in suites:
        print("state, mamba2-130m:", state_gradient(rounds), flush=True)
    for is_lora, recompute in itertools.product((True, False), (None, True)) if "tuning" in suites else ():
        # A process for each, which has a peak of its own.
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(tuning_step, is_lora, recompute, rounds).result()
        print(f"tuning, {'LoRA' if is_lora else 'all weights'}, {recompute=}:", result, flush=True)
    if "texts" in suites:
        print(f"texts, {texts[0]}:", many_texts(*texts), flush=True)
    for shape in ("mamba2-130m", "mamba-130m"):
        if "trace" in suites:
            print(f"trace, {shape}:", trace(shape, rounds), flush=True)
        if "inputs" in suites:
            print(f"inputs, {shape}:", input_gradient(shape, transformers_python, rounds), flush=True)


if __name__ == "__main__":
    main()
