"""The product with a matrix's transpose, in float32.

Scales run along the axis that is summed here, so integer dot products do not apply. A task takes some
columns: it expands a few panels of them at a time, transposed, and multiplies every token by those.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jssm.kernels.cpu import blocks
from jssm.kernels.cpu.ffi import Launch, Task, launch
from jssm.kernels.cpu.macros import F32, Ref, Tile, macro
from jssm.kernels.cpu.plans import tile_lanes, tile_rows
from jssm.kernels.cpu.simd import (
    fma,
    load,
    part,
    prefetch,
    scratch,
    shape,
    store,
    to_float32,
)
from jssm.kernels.cpu.small import clear, copy_transposed
from jssm.kernels.dispatch import UncoveredError
from jssm.kernels.layouts import LAYOUTS, PANEL
from jssm.kernels.matrix import Matrix

COLUMNS, DEPTH = 32, 4 * PANEL  # of a task; rows that are expanded at once
TOKENS = 256  # for each task


def product(matrix: Matrix, state: None, operands: Any, *, in_place: bool) -> Any:
    x, _, y_bar = operands
    if x.dtype != jnp.float32 or x.size == 0 or x.shape[-1] % COLUMNS:
        raise UncoveredError
    y_bar, strips = y_bar.reshape(-1, y_bar.shape[-1]), x.shape[-1] // COLUMNS
    rows, kind = tile_rows(len(y_bar)), matrix.layout or matrix.data.dtype.name
    result = jax.ShapeDtypeStruct((len(y_bar) + -len(y_bar) % rows, x.shape[-1]), x.dtype)
    how = Launch(-(-len(y_bar) // TOKENS) * strips, y_bar.size * x.shape[-1], [result])
    (x_bar,) = launch(_transposed_product, how, matrix.data, y_bar, kind=kind, rows=rows)
    return state, x_bar[: len(y_bar)].reshape(x.shape)


def _transposed_product(kind: str, rows: int) -> Task:
    layout, lanes = LAYOUTS.get(kind), tile_lanes(rows)
    group = layout.group if layout else COLUMNS

    @macro
    def expand(columns: Ref, data: Ref, panel: Tile, column: Tile) -> None:
        """The group of columns from `column` on, each as a row of `columns`."""
        if layout is None:
            store(columns, (0, 0), to_float32(load(data, (panel, column, 0), group, PANEL), kind))
            return
        at = panel, column // layout.weights, 0
        read = blocks.Reader(layout, data, at, column % layout.weights // group, PANEL)
        scale, offset = read.number(layout.scale), read.offset()
        scale = scale * read.integer(layout.subscales).astype(F32) if layout.subscales else scale
        for k in range(group):
            code = (read.four_codes(k - k % 4) >> 8 * (k % 4) & 255) - layout.codes.zero
            store(columns, (column % COLUMNS + k, 0), fma(code.astype(F32), scale, offset))
        prefetch(data, (panel + DEPTH // PANEL, at[1], 0), 0, min(PANEL * layout.size, 2048))

    def task(index: int, buffers: Any) -> None:
        data, y_bar, x_bar = buffers
        (tokens, depth), strips = shape(y_bar), shape(x_bar)[1] // COLUMNS
        first, column = index // strips * TOKENS, index % strips * COLUMNS
        count = min(TOKENS, shape(x_bar)[0] - first)
        columns, weights, totals = scratch(COLUMNS, PANEL), scratch(DEPTH, COLUMNS), scratch(TOKENS, COLUMNS)
        clear(part(totals, (0, 0), count, COLUMNS))
        for top in range(0, depth, DEPTH):
            height = min(DEPTH, depth - top)
            for row in range(0, height, PANEL):
                for k in range(0, COLUMNS, group):
                    expand(columns, data, (top + row) // PANEL, column + k)
                copy_transposed(part(weights, (row, 0), PANEL, COLUMNS), columns)
            for token in range(0, count, rows):
                for lane in range(0, COLUMNS, lanes):
                    total = load(totals, (token, lane), rows, lanes)
                    for r in range(height):
                        inputs = load(y_bar, (first + token, top + r), rows, 1, tokens)
                        total = fma(load(weights, (r, lane), 1, lanes), inputs, total)
                        prefetch(y_bar, (first + token + rows + r % rows, top + r // rows * rows), 0, 1)
                    store(totals, (token, lane), total)
        for token in range(count):
            store(x_bar, (first + token, column), load(totals, (token, 0), 1, COLUMNS))

    return task
