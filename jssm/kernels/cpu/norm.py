"""`kernels.norm.normalize`, tuned."""

from typing import Any

import jax

from jssm.kernels.cpu.ffi import Launch, Task, launch
from jssm.kernels.cpu.host import LANES
from jssm.kernels.cpu.simd import fma, full, load, shape, sqrt, store, sum_lanes
from jssm.kernels.dispatch import UncoveredError

ROWS = 8  # for each task


def normalize(weight: jax.Array, state: None, x: jax.Array, *, eps: float, in_place: bool) -> Any:
    width = x.shape[-1]
    if width % LANES or x.size == 0:
        raise UncoveredError
    rows = x.reshape(-1, width)
    how = Launch(tasks=-(-len(rows) // ROWS), work=2 * x.size, results=[rows])
    (y,) = launch(_normalize, how, weight.reshape(-1, width), rows, eps=eps)
    return state, y.reshape(x.shape)


def _normalize(eps: float) -> Task:
    def task(index: int, buffers: Any) -> None:
        weight, x, y = buffers
        rows, width = shape(x)
        for row in range(index * ROWS, min((index + 1) * ROWS, rows)):
            squares = full(0, 1, LANES)
            for column in range(0, width, LANES):
                values = load(x, (row, column), 1, LANES)
                squares = fma(values, values, squares)
            scale, group = 1 / sqrt(sum_lanes(squares) / width + eps), row % shape(weight)[0]
            for column in range(0, width, LANES):
                scaled = load(x, (row, column), 1, LANES) * scale
                store(y, (row, column), scaled * load(weight, (group, column), 1, LANES))

    return task
