"""The matmul with a matrix's transpose, in float32.

Scales run along the axis that is summed here, so integer dot products do not apply. A task takes some
columns: it expands a few panels of them at a time, transposed, and multiplies every token by those.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jssm.kernels import routing
from jssm.kernels.cpu.ops import blocks
from jssm.kernels.cpu.ops import matmul as forward
from jssm.kernels.cpu.ops.plans import tile_lanes, tile_rows
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.simd.compiler import inlined
from jssm.kernels.cpu.simd.macros import Ref, Tile, macro
from jssm.kernels.cpu.simd.small import clear, copy_transposed
from jssm.kernels.cpu.simd.vectors import fma, load, part, prefetch, scratch, shape, store
from jssm.kernels.grouping import holds
from jssm.kernels.layouts import LAYOUTS, PANEL
from jssm.kernels.matrix import Matrix
from jssm.kernels.partitioning import UncoveredError

COLUMNS, DEPTH = 32, 4 * PANEL  # of a strip; its rows that are expanded at once
DEPTH_BYTES = 4 * DEPTH
STRIPS = 4  # for each task. They share the cotangents while those are in cache
TOKENS = 256  # that meet each expansion


def matmul(
    matrix: Matrix,
    state: None,
    operands: tuple[jax.Array, None, list[jax.Array]],
    *,
    in_place: bool,
    ends: tuple[int, ...] = (),
    with_weights: bool = False,
) -> tuple[object, ...]:
    x, _, y_bars = operands
    y_bar = jnp.concatenate(y_bars, axis=-1).reshape(-1, matrix.shape[0])
    rows = tile_rows(len(y_bar))
    x_bar = _by_entries(matrix, y_bar, routing.in_order(len(y_bar), rows, TOKENS), rows)
    bars = state, x_bar[: len(y_bar)].reshape(x.shape)
    return (*bars, _matrix_bar(matrix, x.reshape(len(y_bar), -1), y_bar)) if with_weights else bars


def _matrix_bar(matrix: Matrix, x: jax.Array, y_bar: jax.Array) -> Matrix:
    """Sum y_bar x' over the tokens: the forward kernel, with tokens in place of columns."""
    _, (transposed,) = forward.matmul(Matrix.from_array(y_bar.T), None, x.T, in_place=False)
    return dataclasses.replace(
        matrix, data=Matrix.from_array(transposed.T).panels.astype(matrix.panels.dtype)
    )


def routed_matmul(
    matrix: Matrix,
    state: None,
    operands: tuple[tuple[jax.Array, jax.Array], None, jax.Array],
    *,
    distinct: bool,
    in_place: bool,
) -> tuple[None, jax.Array]:
    ((x, experts), _, y_bar), stack = operands, matrix.shape[0]
    rows, y_bar = tile_rows(-(-experts.size // stack)), jnp.where(holds(stack, experts)[..., None], y_bar, 0)
    places, _ = schedule = routing.by_expert(experts.ravel(), stack, rows)
    x_bar = _by_entries(matrix, y_bar.reshape(-1, y_bar.shape[-1])[places], schedule, rows)
    numbers = jnp.arange(len(places), dtype=jnp.int32)
    entries = jnp.zeros(experts.size, jnp.int32).at[places].set(numbers, wrap_negative_indices=False)
    each = jnp.unstack(
        x_bar[entries].reshape(*x.shape[:-1], -1, x.shape[-1]), axis=-2
    )  # that shared an input
    return state, sum(each[1:], each[0])


def _by_entries(matrix: Matrix, y_bar: jax.Array, schedule: routing.Schedule, rows: int) -> jax.Array:
    """Both `y_bar` and the result have a row for each entry."""
    (places, runs), columns = schedule, matrix.shape[-1]
    if matrix.planes or y_bar.dtype != jnp.float32 or y_bar.size == 0 or columns % COLUMNS:
        raise UncoveredError
    result = jax.ShapeDtypeStruct((len(places), columns), y_bar.dtype)
    how = Launch(len(runs) * -(-columns // (STRIPS * COLUMNS)), y_bar.size * columns, [result])
    kind = blocks.kind_of(matrix)
    return launch(_transposed_matmul, how, matrix.panels, runs, y_bar, kind=kind, rows=rows)[0]


def _transposed_matmul(kind: str, rows: int) -> Task:
    layout, lanes = LAYOUTS.get(kind), tile_lanes(rows)
    group = layout.group if layout else COLUMNS

    @macro
    def expand(columns: Ref, data: Ref, panel: Tile, column: Tile) -> None:
        """Expand the group of columns from `column` on, each as a row of `columns`."""
        for k, weights in enumerate(blocks.float_columns(kind, data, (panel, column, 0), group, PANEL)):
            store(columns, (column % COLUMNS + k, 0), weights)
        if layout:
            later = panel + DEPTH // PANEL, column // layout.weights, 0
            prefetch(data, later, 0, min(PANEL * layout.size, 2048))

    @inlined
    def multiply(totals: Ref, weights: Ref, y_bar: Ref, first: int, top: int, is_unread: bool) -> None:
        """Add to each row of `totals` the product of `weights` with its cotangents from (first, top) on."""
        for token in range(0, shape(totals)[0], rows):
            at = first + token
            for later in range(at + rows, at + 2 * rows if is_unread else 0):
                prefetch(y_bar, (later, top), 0, DEPTH_BYTES)
            for lane in range(0, COLUMNS, lanes):
                total = load(totals, (token, lane), rows, lanes)
                for r in range(shape(weights)[0]):
                    inputs = load(y_bar, (at, top + r), rows, 1, shape(y_bar)[0])
                    total = fma(load(weights, (r, lane), 1, lanes), inputs, total)
                store(totals, (token, lane), total)

    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        data, runs, y_bar, x_bar = buffers
        depth, width = shape(y_bar)[1], shape(x_bar)[1]
        tasks = -(-width // (STRIPS * COLUMNS))
        run, left = index // tasks, index % tasks * STRIPS * COLUMNS
        strips = min(STRIPS, (width - left) // COLUMNS)
        panel, end = load(runs, (run, 0)) * -(-depth // PANEL), load(runs, (run, 2))
        columns, weights = scratch(COLUMNS, PANEL), scratch(DEPTH, COLUMNS)
        totals = scratch(STRIPS, TOKENS, COLUMNS)
        for first in range(load(runs, (run, 1)), end, TOKENS):
            count = min(TOKENS, end - first)
            for top in range(0, depth, DEPTH):
                height = min(DEPTH, depth - top)
                for strip in range(strips):
                    own, column = part(totals, (strip, 0, 0), count, COLUMNS), left + strip * COLUMNS
                    if top == 0:
                        clear(own)
                    for row in range(0, height, PANEL):
                        for k in range(0, COLUMNS, group):
                            expand(columns, data, panel + (top + row) // PANEL, column + k)
                        copy_transposed(part(weights, (row, 0), PANEL, COLUMNS), columns)
                    multiply(own, part(weights, (0, 0), height, COLUMNS), y_bar, first, top, strip == 0)
            for token in range(count):
                for strip in range(strips):
                    at = first + token, left + strip * COLUMNS
                    store(x_bar, at, load(totals, (strip, token, 0), 1, COLUMNS))

    return task
