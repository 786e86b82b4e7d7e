"""The matmul of one panel of quantized weights with a block of rounded tokens.

A slab of columns at a time meets each tile of tokens. Its groups give integer dot products, which become
floats with the weights' scale (after each group, or after the slab if groups have integer subscales), then
gain the weights' offsets, and are added to the total with the tokens' scale.
"""

from collections.abc import Iterator
from typing import Any

from jssm.kernels.cpu.ops import blocks
from jssm.kernels.cpu.ops.plans import BLOCK, Plan, deliver, share, tile_lanes
from jssm.kernels.cpu.runtime.ffi import Task
from jssm.kernels.cpu.simd.host import PREFETCH
from jssm.kernels.cpu.simd.instructions import dot_halves, dot_pairs, dot_quads, prefetch_after
from jssm.kernels.cpu.simd.macros import F32, I16, I32, Integer, Ref, Tile, broadcast, macro
from jssm.kernels.cpu.simd.vectors import (
    ending_in,
    fma,
    full,
    load,
    load_column,
    prefetch,
    scratch,
    shape,
    store,
)
from jssm.kernels.layouts import PANEL


def _in_both_halves(words: Tile) -> Tile:
    return words & 0xFFFF | words << 16


def quantized_matmul(plan: Plan) -> Task:
    layout, rounding, rows, lanes = plan.layout, plan.rounding, plan.rows, tile_lanes(plan.rows)
    per_block, per_slab = layout.weights // layout.group, rounding.slab // layout.group
    panel_bytes, group_bytes = PANEL * layout.size, -(-PANEL * layout.size // per_block)
    ahead = max(PREFETCH, per_slab * group_bytes)  # when unpacking first
    # Otherwise, bytes ahead for each level of cache. On Zen 4, swapping the two choices costs a fifth.
    leads = {1: PREFETCH} if per_block == 1 else {2: PREFETCH, 1: 1536}
    # Subscales multiplied into unpacked weights let a whole slab add up with no pause between groups.
    folded = plan.unpack_first and rounding.form == "int16" and layout.subscales is not None
    vector_count = 2 + (rounding.words if rounding.form == "int16" else layout.group // 4)
    multiply = dot_pairs if rounding.form == "int16" else dot_halves if plan.narrow_sums else dot_quads

    def reader(data: Ref, panel: Tile, group: Tile, lane: Integer, lanes: int) -> blocks.Reader:
        return blocks.Reader(layout, data, (panel, group // per_block, lane), group % per_block, lanes)

    def unpack(read: blocks.Reader) -> Iterator[Tile]:
        """Give a group's scale (or integer subscale), its offset, and the words for the dot instruction.

        Each is emitted when it is asked for. LLVM keeps that order, and would spill words that came early.
        """
        factor = read.integer(layout.subscales) if layout.subscales else read.number(layout.scale)
        yield from (factor.view(F32), read.offset())
        twice = _in_both_halves(factor).view(I16) if folded else None
        for word in map(read.four_codes, range(0, layout.group, 4)):
            halves = (word & 0x00FF00FF).view(I16), word.view(I16) >> 8
            for each in halves if rounding.form == "int16" else [word]:
                yield ((each - layout.codes.zero) * twice if folded else each).view(F32)

    @macro
    def stash(unpacked: Ref, data: Ref, panel: Tile, slab: Tile, nth: Tile) -> None:
        if plan.unpack_first:
            for i, vector in enumerate(unpack(reader(data, panel, slab * per_slab + nth, 0, PANEL))):
                store(unpacked, (nth, i, 0), vector)

    def operands(sources: tuple[Ref, ...], place: tuple[Tile, ...], nth: Tile) -> tuple[Any, ...]:
        """Give what `unpack` gives for a group, then its part of `Rounded`.

        Those left unused cost nothing.
        """
        (unpacked, data, codes, *others), (panel, slab, tile, lane) = sources, place
        if plan.unpack_first:
            weights: Any = (load(unpacked, (nth, i, lane), 1, lanes) for i in range(vector_count))
        else:
            weights = unpack(reader(data, panel, slab * per_slab + nth, lane, lanes))
        codes, at = ending_in(codes, per_slab, rows, rounding.words), (slab, tile, nth, 0)
        inputs = (load(codes, (*at, i), rows, 1) for i in range(rounding.words))
        return (
            next(weights),
            next(weights),
            weights,
            inputs,
            *(load_column(ending_in(each, per_slab, rows), at, rows) for each in others),
        )

    def dot(
        start: Any,
        weights: Iterator[Tile],
        inputs: Iterator[Tile],
        data: Ref,
        group_start: Any,
        factor: Any = 1,
    ) -> Tile:
        """Each weight word meets one input word, or the low and the high bytes. Prefetches go in between.

        Narrow sums are widened by a multiplication, which applies an integer `factor` at no cost.
        """
        widening = _in_both_halves(broadcast(factor, I32, 1, lanes))
        totals = [broadcast(each, I32, rows, lanes) for each in (start, 0)]
        sums = [broadcast(0, I32, rows, lanes)] * 2 if plan.narrow_sums else totals
        digits, lines = rounding.words // (vector_count - 2), -(-group_bytes // 64)
        for i, word in enumerate(inputs):
            nth, digit = divmod(i, digits)
            if digit == 0:
                weight = next(weights).view(I32)
            sums[digit] = multiply(sums[digit], weight, word)
            first, end = (64 * (lines * done // rounding.words) for done in (i, i + 1))
            if plan.unpack_first:
                prefetch(data, group_start, ahead + first, end - first)
            else:
                for level, lead in leads.items():
                    offsets = range(lead + first, lead + end, 64)
                    sums[digit] = prefetch_after(sums[digit], data.pointer(group_start), offsets, level)
            if plan.narrow_sums and (nth + 1) % plan.narrow_sums == 0:
                totals[digit] = dot_pairs(totals[digit], sums[digit], widening)
                sums[digit] = broadcast(0, I32, rows, lanes)
        return totals[0] + (totals[1] << 8)

    @macro
    def nothing() -> Tile:
        return broadcast(0, I32 if layout.subscales else F32, rows, lanes)

    def scaled(x: Tile, scales: Tile) -> Tile:
        return x * scales if rounding.span < rounding.slab else x

    @macro
    def add_products(part: Tile, sources: tuple[Ref, ...], place: tuple[Tile, ...], nth: Tile) -> Tile:
        factor, _, weights, inputs, scales, starts, _ = operands(sources, place, nth)
        data, panel, group = sources[1], place[0], place[1] * per_slab + nth
        group_start = panel, group // per_block, group % per_block * group_bytes
        if layout.subscales and plan.narrow_sums:
            start = part + starts * factor.view(I32) if layout.codes.zero else part
            return dot(start, weights, inputs, data, group_start, factor.view(I32))
        dots = dot(part if folded else starts if layout.codes.zero else 0, weights, inputs, data, group_start)
        if layout.subscales:
            return dots if folded else part + dots * factor.view(I32)
        return fma(scaled(dots.astype(F32), scales), factor, part)

    @macro
    def to_floats(part: Tile, data: Ref, place: tuple[Tile, ...]) -> Tile:
        panel, slab, _, lane = place
        scale = reader(data, panel, slab * per_slab, lane, lanes).number(layout.scale)
        return part.astype(F32) * scale if layout.subscales else part

    @macro
    def add_offset(part: Tile, sources: tuple[Ref, ...], place: tuple[Tile, ...], nth: Tile) -> Tile:
        _, offset, _, _, scales, _, sums = operands(sources, place, nth)
        return fma(scaled(sums, scales), offset, part) if layout.offset else part

    @macro
    def add_slab(total: Tile, part: Tile, scales: Ref, slab: Tile, tile: Tile) -> Tile:
        if rounding.span < rounding.slab:
            return total + part
        return fma(part, load_column(scales, (slab, tile, 0, 0), rows), total)

    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        (data, places, runs, codes, scales, starts, sums, blanks), ys = buffers[:8], buffers[8:]
        data, groups = ending_in(data, panel_bytes), shape(data)[1] * per_block
        panel, column, run_start, run_end = share(index, runs, ys)
        unpacked, totals = scratch(per_slab, vector_count, PANEL), scratch(BLOCK, PANEL)
        sources = unpacked, data, codes, scales, starts, sums
        for first in range(run_start, run_end, BLOCK):
            end = min(first + BLOCK, run_end)
            for entry in range(end - first):
                store(totals, (entry, 0), full(0, 1, PANEL))
            filled = end // rows
            while filled > first // rows and load(blanks, filled - 1):
                filled -= 1
            for slab in range(shape(codes)[0] if filled > first // rows else 0):
                count = min(per_slab, groups - slab * per_slab)
                for nth in range(count):
                    stash(unpacked, data, panel, slab, nth)
                for tile in range(first // rows, filled):
                    if load(blanks, tile):
                        continue
                    for lane in range(0, PANEL, lanes):
                        place, at, dots = (panel, slab, tile, lane), (tile * rows - first, lane), nothing()
                        for nth in range(count):
                            dots = add_products(dots, sources, place, nth)
                        part = to_floats(dots, data, place)
                        for nth in range(count):
                            part = add_offset(part, sources, place, nth)
                        store(totals, at, add_slab(load(totals, at, rows, lanes), part, scales, slab, tile))
            for entry in range(first, end):
                deliver(ys, load(places, entry), column, totals, entry - first)

    return task
