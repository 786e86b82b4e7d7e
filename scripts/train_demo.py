"""Train the demo model on Jane Austen's novels, with jssm's own gradients.

    apt-get download r-cran-janeaustenr && dpkg -x r-cran-janeaustenr_*.deb austen
    python scripts/train_demo.py austen jssm/demo/austen.gguf --held-out unseen.txt

The novels are in the public domain. Julia Silge prepared them for the janeaustenr package, from Project
Gutenberg. The end of each is held out.
"""

import collections
import functools
import itertools
import re
import struct
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np
import optax
import rdata

import jssm
from jssm.architectures.synthetic import write_random
from jssm.formats.configs import Config
from jssm.text.byte_pairs import ALPHABET

SHAPE = Config(
    name="jssm demo",
    architecture="mamba2",
    vocabulary_size=2048,
    has=["ssm_norm.weight"],
    keys={
        "block_count": 6,
        "embedding_length": 256,
        "context_length": 1 << 20,
        "feed_forward_length": 0,
        "attention.head_count": 0,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 512,
        "ssm.state_size": 32,
        "ssm.time_step_rank": 8,
        "ssm.group_count": 1,
    },
)
BATCH, LENGTH = 16, 128


def read_novels(package: Path) -> list[str]:
    """An R data base is a run of records, each a length and a zlib stream. A paragraph becomes a line."""
    data, novels = next(package.rglob("Rdata.rdb")).read_bytes(), []
    while data:
        stream = zlib.decompressobj()
        record, data = stream.decompress(data[struct.calcsize(">I") :]), stream.unused_data
        lines = rdata.conversion.convert(
            rdata.parser.parse_data(record, extension=".rds"), default_encoding="utf-8"
        )
        paragraphs = (" ".join(part.split()) for part in "\n".join(lines).replace("_", "").split("\n\n"))
        novels.append("\n".join(paragraph for paragraph in paragraphs if len(paragraph) > 20))
    return novels


def learn_merges(text: str, wanted: int) -> list[str]:
    """Byte-level BPE: merge the commonest pair, again and again."""
    counts = collections.Counter(re.findall(r"'s| ?[A-Za-z]+| ?[^\sA-Za-z0-9]+", text))
    words = {f" {' '.join(ALPHABET[byte] for byte in word.encode())} ": n for word, n in counts.items()}
    pairs: collections.Counter[str] = collections.Counter()

    def tally(word: str, count: int) -> None:
        for left, right in itertools.pairwise(word.split()):
            pairs[f"{left} {right}"] += count

    for word, count in words.items():
        tally(word, count)
    merges: list[str] = []
    while len(merges) < wanted:
        pair = max(pairs, key=pairs.__getitem__)
        merges.append(pair)
        for word in [word for word in words if f" {pair} " in word]:
            merged, count = (
                re.sub(f"(?<= ){re.escape(pair)}(?= )", lambda m: m[0].replace(" ", ""), word),
                words.pop(word),
            )
            words[merged] = count
            tally(word, -count)
            tally(merged, count)
    return merges


def loss(parameters: Any, model: jssm.Model, state: Any, tokens: jax.Array) -> tuple[jax.Array, Any]:
    model = jssm.with_parameters(model, parameters)
    state, logits = jax.vmap(jssm.forward, (None, 0, 0))(model, state, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(), state


def train(model: jssm.Model, corpus: np.ndarray, steps: int) -> jssm.Model:
    parameters = jssm.parameters(model)
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps, 1e-4)
    matrices = {name: name.endswith(".weight") and x.ndim == 2 for name, x in parameters.items()}
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95, weight_decay=0.2, mask=matrices)
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def update(parameters: Any, moments: Any, state: Any, model: jssm.Model, tokens: jax.Array) -> Any:
        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(parameters, model, state, tokens)
        changes, moments = optimizer.update(gradients, moments, parameters)
        return optax.apply_updates(parameters, changes), moments, state, value

    moments, random, started = optimizer.init(parameters), np.random.default_rng(0), time.perf_counter()
    for step in range(steps):
        if step % 4 == 0:  # each row reads on for a while, so that the model learns to live with an old state
            state, starts = (
                jssm.init_state(model, BATCH),
                random.integers(len(corpus) - 4 * LENGTH, size=BATCH),
            )
        tokens = corpus[starts[:, None] + step % 4 * LENGTH + np.arange(LENGTH + 1)]
        parameters, moments, state, value = update(parameters, moments, state, model, tokens)
        if step % 50 == 0:
            print(f"step {step}: loss {value:.3f}, {time.perf_counter() - started:.0f} s", flush=True)
    return jssm.with_parameters(model, parameters)


@click.command(help=__doc__)
@click.argument("package", type=click.Path(exists=True, path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@click.option("--steps", default=2000, show_default=True)
@click.option(
    "--held-out", type=click.Path(path_type=Path), help="Write the text that is not trained on here."
)
def main(package: Path, output: Path, steps: int, held_out: Path | None) -> None:
    novels = read_novels(package)
    cuts = [novel.index("\n", len(novel) * 99 // 100) for novel in novels]
    seen = "\n".join(novel[:cut] for novel, cut in zip(novels, cuts, strict=True))
    unseen = "".join(novel[cut:] for novel, cut in zip(novels, cuts, strict=True)).lstrip()
    if held_out:
        held_out.write_text(unseen, "utf-8")
    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder) / "start.gguf"
        write_random(start, SHAPE, merges=learn_merges(seen, SHAPE.vocabulary_size - len(ALPHABET) - 1))
        engine = jssm.Engine(start)
    jssm.save(output, train(engine.model, np.array(engine.tokenizer.encode(seen)), steps), matrix_type="Q8_0")
    engine = jssm.Engine(output)
    print(f"perplexity on unseen text: {engine.score([unseen])[0].perplexity:.2f}")
    print("It was" + engine.generate(["It was"])[0].text)


if __name__ == "__main__":
    main()
