"""Rounding the input of a quantized matmul to integers, laid out in the order that the matmul reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jssm.kernels.cpu.ops.plans import Plan, Rounding, is_blank, source
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.simd.macros import F32, I8, I16, I32, Ref, Tile, macro
from jssm.kernels.cpu.simd.vectors import (
    ROUNDER,
    full,
    load,
    magnitude,
    max_lanes,
    maximum,
    shape,
    shuffle,
    store,
    sum_lanes,
)


class Rounded(NamedTuple):
    """All but the last have the axes (slabs, tiles of tokens, groups in a slab, tokens in a tile)."""

    codes: jax.Array  # with a last axis for the group's words
    scales: jax.Array
    starts: jax.Array  # what the weights' zero point adds to a dot product
    sums: jax.Array  # of the codes, for the weights' offsets
    blanks: jax.Array  # for each tile, whether it is all zeros. The rest then holds nothing for it


def round_tokens(tokens: jax.Array, places: jax.Array, sharing: int, plan: Plan) -> Rounded:
    rounding = plan.rounding
    tiles = len(places) // plan.rows
    axes = -(-tokens.shape[1] // rounding.slab), tiles, rounding.slab // rounding.group, plan.rows
    codes = jax.ShapeDtypeStruct((*axes, rounding.words), jnp.int32)
    others = [jax.ShapeDtypeStruct(axes, dtype) for dtype in (jnp.float32, jnp.int32, jnp.float32)]
    how = Launch(
        tiles, 4 * sharing * tokens.size, [codes, *others, jax.ShapeDtypeStruct((tiles,), jnp.int32)]
    )
    numbers = jnp.array([plan.layout.codes.zero, plan.largest_weight, sharing], jnp.int32)
    return Rounded(*launch(_round, how, tokens, places, numbers, rounding=rounding))


def _round(rounding: Rounding) -> Task:
    width, slab_width, span = rounding.group, rounding.slab, rounding.span

    @macro
    def to_scale(peaks: Tile, magnitudes: Tile, largest_weight: Tile) -> Tile:
        """Give the finest scale at which every code fits and no sum of codes times weights leaves 32 bits."""
        fitting = max_lanes(peaks) / (127 if rounding.form == "bytes" else 127 * 257)
        summable = sum_lanes(magnitudes) * (largest_weight.astype(F32) / (0.999 * 2**31))
        return maximum(maximum(summable, fitting), 1e-35)  # a NaN among the inputs stays in `summable`

    @macro
    def to_codes(x: Tile) -> Tile:
        return (x + ROUNDER).view(I32) - full(ROUNDER, 1, 1).view(I32)

    @macro
    def to_words(codes: Tile) -> Tile:
        quads = range(0, width, 4)
        if rounding.form == "int16":  # masking a word of four weights gives 0 and 2; shifting it, 1 and 3
            order = [quad + i for quad in quads for i in (0, 2, 1, 3)]
            return Tile([shuffle(codes.astype(I16).rows[0], order)]).view(I32)
        low, high = codes.astype(I8), ((codes + 128) >> 8).astype(I8)
        order = [digit + quad + i for quad in quads for digit in (0, width) for i in range(4)]
        return (low if rounding.form == "bytes" else Tile([shuffle(low.rows[0], order, high.rows[0])])).view(
            I32
        )

    def task(tile: int, buffers: tuple[Ref, ...]) -> None:
        x, places, numbers, codes, scales, starts, sums, blanks = buffers
        columns, rows = shape(x)[1], shape(codes)[3]
        zero, largest_weight, sharing = load(numbers, 0), load(numbers, 1), load(numbers, 2)
        blank = is_blank(x, places, tile * rows, rows, sharing)
        store(blanks, tile, int(blank))
        for row in range(0 if blank else rows):
            token = source(places, tile * rows + row, sharing)
            for first in range(0, columns, span):
                slab, end = first // slab_width, min(first + span, columns)
                peaks = magnitudes = full(0, 1, width)
                for k in range(first, end, width):
                    each = magnitude(load(x, (token, k), 1, width))
                    peaks, magnitudes = maximum(peaks, each), magnitudes + each
                scale = to_scale(peaks, magnitudes, largest_weight)
                for k in range(first, end, width):
                    rounded = to_codes(load(x, (token, k), 1, width) * (1 / scale))
                    group, total = k % slab_width // width, sum_lanes(rounded)
                    store(codes, (slab, tile, group, row, 0), to_words(rounded))
                    store(scales, (slab, tile, group, row), scale)
                    store(starts, (slab, tile, group, row), -total * zero)
                    store(sums, (slab, tile, group, row), total)

    return task
