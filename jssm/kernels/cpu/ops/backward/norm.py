"""The norm's backward pass.

With r = 1 / sqrt(mean(x^2) + eps) and g = weight * y_bar: x_bar = r g - r^3 x mean(g x).
"""

import jax
import jax.numpy as jnp

from jssm.kernels.cpu.ops import norm as forward
from jssm.kernels.cpu.ops.norm import ROWS, by_rows
from jssm.kernels.cpu.runtime.ffi import Task
from jssm.kernels.cpu.simd.host import LANES
from jssm.kernels.cpu.simd.macros import Ref
from jssm.kernels.cpu.simd.vectors import fma, full, load, shape, sqrt, store, sum_lanes


def normalize(
    weight: jax.Array,
    state: None,
    operands: tuple[jax.Array, None, jax.Array],
    *,
    eps: float,
    in_place: bool,
    with_weights: bool = False,
) -> tuple[object, ...]:
    x, _, y_bar = operands
    bars = state, by_rows(_normalize_back, weight, x, y_bar, eps=eps)
    if not with_weights:
        return bars
    _, unit = forward.normalize(jnp.ones_like(weight), state, x, eps=eps, in_place=False)
    return *bars, (unit * y_bar).reshape(-1, *weight.shape).sum(axis=0)


def _normalize_back(eps: float) -> Task:
    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        weight, x, y_bar, x_bar = buffers
        rows, width = shape(x)
        for row in range(index * ROWS, min((index + 1) * ROWS, rows)):
            squares = overlap = full(0, 1, LANES)
            for column in range(0, width, LANES):
                at, values = (row, column), load(x, (row, column), 1, LANES)
                weighted = load(y_bar, at, 1, LANES) * load(
                    weight, (row % shape(weight)[0], column), 1, LANES
                )
                squares, overlap = fma(values, values, squares), fma(values, weighted, overlap)
                store(x_bar, at, weighted)
            scale = 1 / sqrt(sum_lanes(squares) / width + eps)
            along = scale * scale * sum_lanes(overlap) / width
            for column in range(0, width, LANES):
                at = row, column
                store(x_bar, at, (load(x_bar, at, 1, LANES) - load(x, at, 1, LANES) * along) * scale)

    return task
