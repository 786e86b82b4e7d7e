"""The matmuls with a matrix in panels.

A task multiplies one panel by a run of tokens, in register tiles with a row for each token and a lane
for each output. Quantized weights are never expanded in memory: the input is rounded to integers, whose
dot instructions do two or four times the work of float32's. A derivative is `exact`, and takes float32.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jssm.kernels import routing
from jssm.kernels.cpu.ops import blocks
from jssm.kernels.cpu.ops.plans import (
    BLOCK,
    Plan,
    deliver,
    fitted_rows,
    float_rows_for,
    is_blank,
    share,
    source,
    tile_lanes,
    tile_rows,
)
from jssm.kernels.cpu.ops.quantized_matmul import quantized_matmul
from jssm.kernels.cpu.ops.rounding import round_tokens
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.simd.host import PREFETCH
from jssm.kernels.cpu.simd.macros import Ref, Tile, macro
from jssm.kernels.cpu.simd.vectors import ending_in, fma, full, load, prefetch, scratch, shape, store
from jssm.kernels.grouping import holds
from jssm.kernels.layouts import LAYOUTS, PANEL
from jssm.kernels.matrix import Matrix
from jssm.kernels.partitioning import UncoveredError


def matmul(
    matrix: Matrix,
    state: None,
    x: jax.Array,
    *,
    in_place: bool,
    ends: Sequence[int] = (),
    exact: bool = False,
) -> tuple[None, list[jax.Array]]:
    if not (count := math.prod(x.shape[:-1])):
        raise UncoveredError
    rows = fitted_rows(count) if matrix.layout and not exact else float_rows_for(count)
    schedule = functools.partial(routing.in_order, count, run=BLOCK + -BLOCK % rows)
    ys = _scheduled(matrix, x, count, count, rows, schedule, exact, ends)
    return state, [y.reshape(*x.shape[:-1], y.shape[1]) for y in ys]


def routed_matmul(
    matrix: Matrix,
    state: None,
    inputs: tuple[jax.Array, jax.Array],
    *,
    distinct: bool,
    in_place: bool,
    exact: bool = False,
) -> tuple[None, jax.Array]:
    (x, experts), stack = inputs, matrix.shape[0]
    schedule = functools.partial(routing.by_expert, experts.ravel(), stack)
    usual_run = -(-experts.size // stack)
    (y,) = _scheduled(matrix, x, experts.size, usual_run, tile_rows(usual_run), schedule, exact)
    return state, jnp.where(holds(stack, experts)[..., None], y.reshape(*experts.shape, -1), 0)


def _scheduled(
    matrix: Matrix,
    x: jax.Array,
    count: int,
    usual_run: int,
    rows: int,
    schedule: Callable[[int], routing.Schedule],
    exact: bool,
    ends: Sequence[int] = (),
) -> list[jax.Array]:
    """Give `count` rows of results.

    `schedule` arranges them in tiles of `rows`.
    """
    if matrix.planes or x.dtype != jnp.float32 or x.size == 0:
        raise UncoveredError
    outputs, columns = matrix.shape[-2:]
    tokens, panels, (places, runs) = x.reshape(-1, columns), -(-outputs // PANEL), schedule(rows)
    edges = itertools.pairwise([0, *ends, outputs])
    results = [jax.ShapeDtypeStruct((count, end - first), x.dtype) for first, end in edges]
    how = Launch(len(runs) * panels, count * outputs * columns, results, streams=len(runs) == 1)
    operands = matrix.panels, places, runs

    if matrix.layout is None or exact:
        return launch(_float_matmul, how, *operands, tokens, kind=blocks.kind_of(matrix), rows=rows)
    plan = Plan.choose(matrix.layout, matrix.activation_bits, usual_run, rows)
    rounded = round_tokens(tokens, places, count // len(tokens), plan)
    return launch(quantized_matmul, how, *operands, *rounded, plan=plan)


def float_rows(data: jax.Array, state: None, rows: jax.Array, *, in_place: bool) -> tuple[None, jax.Array]:
    """XLA's own gather would first widen the whole of a matrix of these types."""
    if data.dtype not in (jnp.bfloat16, jnp.float8_e4m3fn) or data.shape[2:] != (PANEL,):
        raise UncoveredError
    result = jax.ShapeDtypeStruct((rows.size, data.shape[1]), data.dtype)
    how = Launch(rows.size, result.size, [result])
    (taken,) = launch(_float_rows, how, data, jnp.clip(rows.ravel(), 0, len(data) * PANEL - 1))
    return state, taken.reshape(*rows.shape, -1)


def _float_rows() -> Task:
    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        data, rows, taken = buffers
        row = load(rows, index)
        for k in range(shape(data)[1]):
            store(taken, (index, k), load(data, (row // PANEL, k, row % PANEL)))

    return task


def _float_matmul(kind: str, rows: int) -> Task:
    lanes, layout = tile_lanes(rows), LAYOUTS.get(kind)
    block_columns, block_bytes = (layout.weights, layout.size) if layout else (1, jnp.dtype(kind).itemsize)
    last_axis, step = (PANEL * block_bytes, layout.group) if layout else (PANEL, 4)

    @macro
    def tokens_of(places: Ref, entry: Tile, x: Ref, y: Ref) -> tuple[Tile, ...]:
        return tuple(source(places, entry + i, y.shape[0] // x.shape[0]) for i in range(rows))

    @macro
    def add_columns(
        total: Tile, weights: Ref, x: Ref, at: tuple[Tile, tuple[Tile, ...], Tile], k: Tile, count: int
    ) -> Tile:
        panel, tokens, lane = at
        passed = k % block_columns * (PANEL * block_bytes) // block_columns
        prefetch(
            weights,
            (panel, k // block_columns, passed),
            PREFETCH,
            count * PANEL * block_bytes // block_columns,
            level=1,
        )
        for i, weight in enumerate(blocks.float_columns(kind, weights, (panel, k, lane), count, lanes)):
            total = fma(weight, Tile([load(x, (token, k + i)).rows[0] for token in tokens]), total)
        return total

    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        (weights, places, runs, x), ys = buffers[:4], buffers[4:]
        weights, columns, totals = ending_in(weights, last_axis), shape(x)[1], scratch(rows, PANEL)
        panel, column, first, end = share(index, runs, ys)
        for entry in range(first, end, rows):
            tokens = tokens_of(places, entry, x, ys[0])
            used = 0 if is_blank(x, places, entry, rows, shape(ys[0])[0] // shape(x)[0]) else columns
            for lane in range(0, PANEL, lanes):
                total = full(0, rows, lanes)
                for k in range(0, used - step + 1, step):
                    total = add_columns(total, weights, x, (panel, tokens, lane), k, step)
                for k in range(used // step * step, used):
                    total = add_columns(total, weights, x, (panel, tokens, lane), k, 1)
                store(totals, (0, lane), total)
            for i in range(rows):
                deliver(ys, load(places, entry + i), column, totals, i)

    return task
