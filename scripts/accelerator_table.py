"""Print what jssm's programs launch and move on an H100. It only compiles, so it needs no GPU.

    pip install -e ".[h100]"
    python scripts/accelerator_table.py
    python scripts/accelerator_table.py nemotron-h-4b --type Q4_K_M
    python scripts/accelerator_table.py --engine

Decode's bytes are over what it needs: the file's weights that a step uses, and one read and one write of the
state.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import click
import jax
import numpy as np

import jssm
from jssm.architectures.synthetic import abstract_model
from jssm.engine import pool, steps
from jssm.engine.budget import Shape
from jssm.engine.packing import blank_step
from jssm.formats.configs import configs
from jssm.formats.gguf.origin import origin_of
from jssm.kernels.paged_attention import PAGE
from jssm.layers.experts import Router
from jssm.pytree import nodes_of
from jssm.states import bytes_of
from scripts.h100 import device, traffic

PROMPT = 1024


class Case(NamedTuple):
    shape: str
    matrix_type: str
    sequences: int | None  # that decode; None for one prefill


CASES = [
    *(Case("mamba2-2.7b", "BF16", sequences) for sequences in (1, 64)),
    *(
        Case(shape, matrix_type, sequences)
        for shape in ("mamba2-2.7b", "plamo-2-1b")
        for matrix_type in ("Q8_0", "Q4_0", "Q4_K_M")
        for sequences in (1, 16, 64)
    ),
    Case("mamba2-2.7b", "BF16", None),
    Case("mamba-2.8b", "BF16", None),
    Case("granite-4.0-h-tiny", "Q8_0", None),
]


class EngineCase(NamedTuple):
    shape: str
    matrix_type: str
    rows: int  # of the pool, each with `CONTEXT` tokens of attention cache
    step: Shape


CONTEXT = 1024

ENGINE_CASES = [
    EngineCase(shape, "Q8_0", rows, step)
    for shape in ("mamba2-2.7b", "nemotron-h-4b")
    for rows, step in [
        (1, Shape(1, 1, 0, 1)),
        (64, Shape(64, 64, 0, 1)),
        (64, Shape(64 + 512, 64, 8, 128)),
        (64, Shape(512, 0, 32, 32)),
        (1, Shape(PROMPT, 0, 1, PROMPT)),
    ]
]


def weights_used(model: jssm.Model, sequences: int) -> float:
    """Count the file's bytes that a step reads. Tokens choose their experts evenly."""
    routers = nodes_of(model, Router)
    share = 1 - (1 - routers[0].used / routers[0].num_experts) ** sequences if routers else 1
    tensors = {each.name: each.tensor for each in origin_of(model).placeholders}
    unread = "token_embd.weight" if model.head else None
    return sum(
        each.nbytes * (share if "_exps." in name else 1) for name, each in tensors.items() if name != unread
    )


def measure(case: Case, forms: str, precision: str) -> str:
    model = abstract_model(configs()[case.shape], case.matrix_type, device.mesh(), precision)
    batch = None if case.sequences == 1 else case.sequences
    state = jssm.init_state(model, batch)
    function: Callable[..., object]
    if case.sequences is None:
        function, tokens = jssm.prefill, np.zeros(PROMPT, np.int32)
    else:
        function, tokens = (
            jax.vmap(jssm.step, (None, 0, 0)) if batch else jssm.step,
            np.zeros(batch or (), np.int32),
        )
    with jssm.kernels.forms(forms):
        launches = traffic.launches(device.compiled_text(function, model, state, tokens, donated=(1,)))
    moved = math.fsum(each.bytes for each in launches)
    if case.sequences is None:
        return f"{moved / 1e9:.1f} GB, {len(launches):,}"
    return f"{moved / (weights_used(model, case.sequences) + 2 * bytes_of(state)):.2f}x, {len(launches):,}"


def measure_engine(case: EngineCase, forms: str, precision: str) -> str:
    """Count a step of `Engine` up to its logits. Sampling is a program of its own."""
    model = abstract_model(configs()[case.shape], case.matrix_type, device.mesh(), precision)
    pages, ends = case.rows * CONTEXT // PAGE, np.zeros(model.vocabulary_size, bool)
    states, sampler = pool.empty.eval_shape(model, ends, case.rows, pages, False)
    step = dataclasses.replace(blank_step(case.step, 1, case.rows, pages).step, reported=None)
    with jssm.kernels.forms(forms):
        text = device.compiled_text(steps.feed, model, states, sampler, step, donated=(1,))
    launches = traffic.launches(text)
    moved = math.fsum(each.bytes for each in launches)
    if case.step.lanes:
        return f"{moved / 1e9:.1f} GB, {len(launches):,}"
    assert not traffic.host_waits(text)
    needed = weights_used(model, case.rows) + 2 * bytes_of(states.rows) + bytes_of(states.pages)
    return f"{moved / needed:.2f}x, {len(launches):,}"


def describe(step: Shape) -> str:
    prompts = f"{step.tokens - step.singles:,} prompt tokens in {step.lanes} x {step.width:,}"
    return " and ".join([f"decode of {step.singles}"] * bool(step.singles) + [prompts] * bool(step.lanes))


@click.command(help=__doc__)
@click.argument("shapes", nargs=-1, type=click.Choice(list(configs())))
@click.option(
    "--type", "matrix_type", default="Q4_K_M", show_default=True, help="Of the SHAPES that are named."
)
@click.option(
    "--precision", type=click.Choice(["bfloat16", "float32"]), default="bfloat16", show_default=True
)
@click.option("--engine", is_flag=True, help="Count the packed steps of Engine instead.")
def main(shapes: tuple[str, ...], matrix_type: str, precision: str, engine: bool) -> None:
    jax.config.update("jax_platforms", "cpu")
    print("| Program | XLA alone: bytes, launches | With Pallas |\n|---|---|---|")
    if engine:
        for each in (each for each in ENGINE_CASES if each.shape in shapes or not shapes):
            cells = (measure_engine(each, forms, precision) for forms in ("tuned", "pallas"))
            print(
                f"| {each.shape} {each.matrix_type}, {describe(each.step)} | {' | '.join(cells)} |",
                flush=True,
            )
        return
    for case in [
        Case(shape, matrix_type, sequences) for shape in shapes for sequences in (1, 16, None)
    ] or CASES:
        work = f"decode of {case.sequences}" if case.sequences else f"prefill of {PROMPT:,}"
        cells = (measure(case, forms, precision) for forms in ("tuned", "pallas"))
        print(f"| {case.shape} {case.matrix_type}, {work} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
