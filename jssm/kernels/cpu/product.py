"""`kernels.matrix.product`, tuned.

A task multiplies one panel by a block of tokens, in register tiles with a row for each token and a lane
for each output. Quantized weights are never expanded in memory: the input is rounded to integers, whose
dot instructions do two or four times the work of float32's.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jssm.kernels.cpu import blocks, host, simd
from jssm.kernels.cpu.ffi import Launch, Task, launch
from jssm.kernels.cpu.macros import F32, I16, I32, Ref, Tile, broadcast, macro
from jssm.kernels.cpu.simd import ending_in, fma, full, load, load_column, prefetch, shape, store
from jssm.kernels.dispatch import UncoveredError
from jssm.kernels.layouts import LAYOUTS, PANEL
from jssm.kernels.matrix import Matrix

BLOCK = 128  # tokens for each task: their inputs stay in cache while the panels pass
PREFETCH = 4096  # bytes ahead


def product(matrix: Matrix, state: None, x: jax.Array, *, in_place: bool) -> Any:
    if x.dtype != jnp.float32 or x.size == 0:
        raise UncoveredError
    tokens, panels = x.reshape(-1, x.shape[-1]), len(matrix.data)
    rows = min(1 << (len(tokens) - 1).bit_length(), host.ACCUMULATORS // 2)
    lanes = min(host.LANES * host.ACCUMULATORS // rows, PANEL)
    result = jax.ShapeDtypeStruct((-(-len(tokens) // rows) * rows, panels * PANEL), x.dtype)
    how = Launch(-(-len(tokens) // BLOCK) * panels, x.size * panels * PANEL, [result])

    if matrix.layout is None:
        (y,) = launch(
            _float_product, how, matrix.data, tokens, dtype=matrix.data.dtype.name, rows=rows, lanes=lanes
        )
    else:
        layout = LAYOUTS[matrix.layout]
        bits = 8 if matrix.activation_bits == 8 and layout.codes.bits <= host.BYTE_DOT_BITS else 16
        # Inputs that share a scale. With 8 bits, never more than share one in llama.cpp.
        span = 256 if bits == 16 else min(max(layout.weights, 32), 128)
        rounded = _round_tokens(tokens, bits, layout.group, span, rows)
        options = {"name": matrix.layout, "bits": bits, "span": span, "rows": rows, "lanes": lanes}
        (y,) = launch(_quantized_product, how, matrix.data, *rounded, **options)
    return state, y[: len(tokens), : matrix.shape[0]].reshape(*x.shape[:-1], -1)


@macro
def _share(index: Tile, weights: Ref, y: Ref) -> tuple[Tile, Tile, Tile]:
    """A task's panel, first token and end."""
    panels = weights.shape[0]
    first = index // panels * BLOCK
    return index % panels, first, simd.minimum(first + BLOCK, y.shape[0])


def _float_product(dtype: str, rows: int, lanes: int) -> Task:
    convert = {"float16": simd.from_float16, "bfloat16": simd.from_bfloat16}.get(dtype, lambda x: x)
    column_bytes = PANEL * jnp.dtype(dtype).itemsize

    @macro
    def add_columns(total: Tile, weights: Ref, x: Ref, at: Any, k: Tile, count: int) -> Tile:
        panel, token, lane = at
        prefetch(weights, (panel, k, 0), PREFETCH, count * column_bytes)
        terms = [
            (
                convert(load(weights, (panel, k + i, lane), 1, lanes)),
                load(x, (token, k + i), rows, 1, x.shape[0]),
            )
            for i in range(count)
        ]
        for weight, inputs in terms:
            total = fma(weight, inputs, total)
        return total

    def task(index: int, buffers: Any) -> None:
        weights, x, y = buffers
        weights, columns = ending_in(weights, PANEL), shape(x)[1]
        panel, first, end = _share(index, weights, y)
        for token in range(first, end, rows):
            for lane in range(0, PANEL, lanes):
                total = full(0, rows, lanes)
                for k in range(0, columns - 3, 4):
                    total = add_columns(total, weights, x, (panel, token, lane), k, 4)
                for k in range(columns // 4 * 4, columns):
                    total = add_columns(total, weights, x, (panel, token, lane), k, 1)
                store(y, (token, panel * PANEL + lane), total)

    return task


def _round_tokens(tokens: jax.Array, bits: int, group: int, span: int, rows: int) -> list[jax.Array]:
    """Tokens as integer codes, minus each group's sum of codes, and a scale for each span, tile by tile."""
    tiles, groups, spans = -(-len(tokens) // rows), tokens.shape[1] // group, -(-tokens.shape[1] // span)
    results = [
        jax.ShapeDtypeStruct((tiles, groups, rows, group), f"int{bits}"),
        jax.ShapeDtypeStruct((tiles, groups, rows), jnp.int32),
        jax.ShapeDtypeStruct((tiles, spans, rows), jnp.float32),
    ]
    return launch(_round, Launch(tiles, 4 * tokens.size, results), tokens, bits=bits, group=group, span=span)


def _round(bits: int, group: int, span: int) -> Task:
    largest = 2 ** (bits - 1) - 1
    # Masking a word of four weights gives the pair 0, 2, and shifting it gives 1, 3.
    order = [i + j for i in range(0, group, 4) for j in ((0, 2, 1, 3) if bits == 16 else range(4))]

    @macro
    def to_scale(peaks: Tile) -> Tile:
        return simd.maximum(simd.max_lanes(peaks).view(F32), 1e-30) / largest

    @macro
    def to_codes(x: Tile) -> Tile:
        codes = (x + simd.ROUNDER).view(I32) - full(simd.ROUNDER, 1, 1).view(I32)
        return Tile([simd.shuffle(codes.rows[0], order)])

    def task(tile: int, buffers: Any) -> None:
        x, codes, negated_sums, scales = buffers
        (tokens, columns), rows = shape(x), shape(codes)[2]
        for row in range(rows):
            token = min(tile * rows + row, tokens - 1)
            for first in range(0, columns, span):
                end = min(first + span, columns)
                peaks = simd.magnitude_bits(full(0, 1, group))
                for k in range(first, end, group):
                    peaks = simd.maximum(peaks, simd.magnitude_bits(load(x, (token, k), 1, group)))
                scale = to_scale(peaks)
                store(scales, (tile, first // span, row), scale)
                for k in range(first, end, group):
                    rounded = to_codes(load(x, (token, k), 1, group) * (1 / scale))
                    store(codes, (tile, k // group, row, 0), rounded)
                    store(negated_sums, (tile, k // group, row), -simd.sum_lanes(rounded))

    return task


def _quantized_product(name: str, bits: int, span: int, rows: int, lanes: int) -> Task:
    layout = LAYOUTS[name]
    width, per_block, per_span = layout.group, layout.weights // layout.group, span // layout.group
    group_bytes = -(-PANEL * layout.size // per_block)

    @macro
    def add_group(total: Tile, data: Ref, codes: Ref, negated_sums: Ref, where: Any, group: Tile) -> Tile:
        panel, tile, lane = where
        data, codes = ending_in(data, PANEL * layout.size), ending_in(codes, rows, width)
        at, nth = (panel, group // per_block, lane), group % per_block
        prefetch(data, (panel, at[1], nth * group_bytes), PREFETCH, group_bytes)

        negated_sum = load_column(ending_in(negated_sums, rows), (tile, group, 0), rows)
        dots = broadcast(negated_sum * layout.codes.zero, I32, rows, lanes)
        for k in range(0, width, 4):
            weights = blocks.four_codes(layout, data, at, nth, k, lanes)
            inputs = simd.load_as(I32, codes, (tile, group, 0, k), rows, 1)
            if bits == 8:
                dots = simd.dot_quads(dots, weights, inputs)
            else:
                dots = simd.dot_pairs(dots, weights & 0x00FF00FF, inputs)
                inputs = simd.load_as(I32, codes, (tile, group, 0, k + 2), rows, 1)
                dots = simd.dot_pairs(dots, (weights.view(I16) >> 8).view(I32), inputs)

        scale = blocks.factor(layout, layout.scale, layout.subscales, data, at, nth, lanes)
        total = fma(dots.astype(F32), scale, total)
        if layout.offset:
            offset = blocks.factor(layout, layout.offset, layout.suboffsets, data, at, nth, lanes)
            total = fma(negated_sum.astype(F32), offset * -1, total)
        return total

    def task(index: int, buffers: Any) -> None:
        data, codes, negated_sums, scales, y = buffers
        groups = shape(codes)[1]
        panel, first, end = _share(index, data, y)
        for tile in range(first // rows, end // rows):
            for lane in range(0, PANEL, lanes):
                total = full(0, rows, lanes)
                for nth in range(shape(scales)[1]):
                    part = full(0, rows, lanes)
                    for group in range(nth * per_span, min((nth + 1) * per_span, groups)):
                        part = add_group(part, data, codes, negated_sums, (panel, tile, lane), group)
                    total = fma(part, load_column(scales, (tile, nth, 0), rows), total)
                store(y, (tile * rows, panel * PANEL + lane), total)

    return task
