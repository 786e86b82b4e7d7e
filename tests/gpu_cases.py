"""Small cases of each GPU kernel, which the interpreter runs, `ptxas` compiles and a real card checks.

Each is called as a user would call it, and is compared with the same call under `forms("plain")`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jssm import kernels
from jssm.architectures.synthetic import abstract_model
from jssm.formats.gguf import packing, planes
from jssm.kernels.paged_attention import PAGE, Inputs, Pages, attend_pieces
from jssm.kernels.pieces import PageTable, Pieces
from jssm.kernels.segments import Segments
from jssm.kernels.shapes import THREE_PASSES
from tests import files

ONE_PASS = "bfloat16"
TOLERANCES = {ONE_PASS: 2e-2, THREE_PASSES: 1e-4, None: 1e-5}


class Case(NamedTuple):
    kernels: set[str]  # that it launches
    function: Callable
    arguments: tuple
    tolerance: float


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def in_planes(tensor_type, shape, compute_dtype):
    rows = files.random_rows(tensor_type, math.prod(shape[:-1]), shape[-1])
    data = (planes.to_planes(tensor_type, rows),)
    return kernels.Matrix(data, shape, packing.layout_of(tensor_type), compute_dtype=compute_dtype)


def matmul(tensor_type, rows, columns, tokens, compute_dtype):
    arguments = in_planes(tensor_type, (rows, columns), compute_dtype), normal(tokens, columns)
    return Case(
        {"packed_matmul"}, lambda matrix, x: matrix.split(x, [5]), arguments, TOLERANCES[compute_dtype]
    )


def experts(tensor_type, compute_dtype):
    """One expert has three tiles of tokens, one has none, and some tokens go to another device's."""
    chosen = np.int32([[0, 2], [0, 3], [0, 4], [0, -1]] * 6)
    arguments = in_planes(tensor_type, (4, 48, 256), compute_dtype), normal(24, 1, 256), chosen
    return Case({"packed_matmul"}, kernels.Matrix.routed, arguments, TOLERANCES[compute_dtype])


def scan(heads, width, size, groups, steps, compute_dtype):
    """The results and every gradient, for two documents and some padding."""

    def function(a, state, inputs, bias, gate, cotangents):
        def forward(a, state, inputs, bias, gate):
            options = {"dt_bias": bias, "skip": bias, "gate": gate, "starts": np.arange(steps) == 11}
            return kernels.scan(a, state, inputs, steps - 3, **options, operands=compute_dtype)

        results, pull = jax.vjp(forward, a, state, inputs, bias, gate)
        return results, pull(cotangents)

    a, state = -np.abs(normal(heads, size) if width == 1 else normal(heads)), normal(heads, width, size)
    x, gate, y_bar = normal(3, steps, heads, width)
    inputs = x, normal(steps, heads) - 3, *normal(2, steps, groups, size)
    name = "stepwise_scan" if width == 1 else "chunked_scan"
    arguments = a, state, inputs, normal(1, heads)[0], gate, (state[::-1], y_bar)
    return Case({name, f"{name}_backward"}, function, arguments, TOLERANCES[compute_dtype])


def step(in_place):
    """Two groups of two tiles each, in a batch whose second row is padding."""
    config = files.SHAPES["mamba2"]
    keys = config.keys | {"ssm.inner_size": 256, "ssm.state_size": 64, "ssm.time_step_rank": 2}
    with kernels.forms("accelerator"):
        mixer = abstract_model(dataclasses.replace(config, keys=keys), "F32").blocks[0].mixer
    state = jax.eval_shape(lambda: mixer.init_state(None, np.float32))
    mixer, state = (
        jax.tree.map(lambda x: normal(*x.shape) / 4, mixer),
        jax.tree.map(lambda x: normal(2, *x.shape), state),
    )

    def function(mixer, state, u, length):
        with kernels.choice.state_kept(not in_place):
            return jax.vmap(mixer)(state, u, Segments(length))

    return Case(
        {"mamba2_step"}, function, (mixer, state, normal(2, 1, 32), np.int32([1, 0])), TOLERANCES[None]
    )


def attention(width, compute_dtype):
    """Caches that are empty, filled into their second span, and wrapped around; and a row of padding."""

    def function(cache, inputs, length):
        return kernels.attend(cache, inputs, length, scale=0.1, operands=compute_dtype)

    cache = kernels.Cache(*normal(2, 4, 1, 576, width), np.int32([0, 530, 576 + 70, 3]), sliding=True)
    arguments = cache, (normal(4, 1, 3, width), *normal(2, 4, 1, 1, width)), np.int32([1, 1, 1, 0])
    return Case({"attention_step"}, jax.vmap(function), arguments, TOLERANCES[compute_dtype])


def pages(width, compute_dtype):
    """A row whose window starts within its first page, one that sits out, a new one, and a free page."""

    def function(pages, inputs):
        return attend_pieces(pages, inputs, scale=0.1, window=200, compute_dtype=compute_dtype)

    rows = np.arange(3, dtype=np.int32)
    table = PageTable(*map(np.int32, ([3, 2, 1], [0, 1, 2, 0, 4], [0, 2, 1, 0, -1], [1, 0, 0, 0, 0])))
    pieces = Pieces(rows, rows, *np.int32([[1, 0, 1], [330, 9, 0]]), rows < 0, table, singles=3, width=1)
    inputs = Inputs(normal(3, 3, width), *normal(2, 3, 1, width), pieces)
    arguments = Pages(*normal(2, 5, 1, PAGE, width)), inputs
    return Case({"attention_step"}, function, arguments, TOLERANCES[compute_dtype])


CASES = {
    "attention": functools.partial(attention, 128, THREE_PASSES),
    "attention by pages": functools.partial(pages, 64, THREE_PASSES),
    "Q4_K matmul, split columns": functools.partial(matmul, "Q4_K", 72, 512, 3, THREE_PASSES),
    "Q6_K matmul, many tokens": functools.partial(matmul, "Q6_K", 136, 256, 130, ONE_PASS),
    "Q4_0 experts": functools.partial(experts, "Q4_0", THREE_PASSES),
    "chunked scan": functools.partial(scan, 2, 48, 128, 1, 140, THREE_PASSES),
    "stepwise scan": functools.partial(scan, 70, 1, 16, 1, 22, None),
    "step in place": functools.partial(step, True),
}

FURTHER_CASES = {
    "Q8_0 matmul, narrow": functools.partial(matmul, "Q8_0", 64, 160, 1, ONE_PASS),
    "Q2_K matmul": functools.partial(matmul, "Q2_K", 200, 256, 64, THREE_PASSES),
    "MXFP4 matmul": functools.partial(matmul, "MXFP4", 64, 128, 17, THREE_PASSES),
    "BF16 experts": functools.partial(experts, "BF16", ONE_PASS),
    "F16 experts": functools.partial(experts, "F16", THREE_PASSES),
    "chunked scan, one pass, groups": functools.partial(scan, 4, 80, 256, 2, 70, ONE_PASS),
    "attention, narrow": functools.partial(attention, 64, ONE_PASS),
    "stepwise scan, one pass": functools.partial(scan, 64, 1, 16, 1, 22, ONE_PASS),
    "step to a new state": functools.partial(step, False),
}
"""These take too long for every run of the tests. `JSSM_ALL_CASES=1` adds them."""


def expected(case):
    with kernels.forms("plain"):
        return jax.jit(lambda *arguments: case.function(*arguments))(*case.arguments)
