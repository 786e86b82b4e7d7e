"""How a matmul is cut into tasks and register tiles, and which integer arithmetic a quantized one uses."""

import dataclasses
from typing import Any, Literal

from jssm.kernels.cpu.simd import host
from jssm.kernels.cpu.simd.compiler import inlined
from jssm.kernels.cpu.simd.host import LANES
from jssm.kernels.cpu.simd.macros import I64, Ref, Tile, macro
from jssm.kernels.cpu.simd.vectors import load, magnitude, maximum, shape, store, sum_lanes
from jssm.kernels.layouts import LAYOUTS, PANEL, Layout

BLOCK = 128  # tokens for each task: their inputs stay in cache while the panels pass


@macro
def share(index: Tile, runs: Ref, ys: tuple[Ref, ...]) -> tuple[Any, ...]:
    """Give a task's panel, its first column of the results, and the first entry and the end of its run."""
    panels = sum((y.shape[1] for y in ys), PANEL - 1) // PANEL
    matrix, first, end = (load(runs, (index // panels, field)).astype(I64) for field in range(3))
    return matrix * panels + index % panels, index % panels * PANEL, first, end


@macro
def source(places: Ref, entry: Tile, sharing: Tile) -> Tile:
    """Give the row of the input that an entry reads. Each feeds `sharing` neighbouring rows of the result."""
    return maximum(load(places, entry), 0) // sharing


@inlined
def is_blank(x: Ref, places: Ref, first: int, rows: int, sharing: int) -> bool:
    """Say whether a tile of entries reads only zeros, as the padding of a packed step does. It is skipped."""
    columns = shape(x)[1]
    if columns < LANES:
        return False
    for entry in range(first, first + rows):
        token = source(places, entry, sharing)
        for k in range(0, columns if load(places, entry) >= 0 else 0, LANES):
            if sum_lanes(magnitude(load(x, (token, min(k, columns - LANES)), 1, LANES))) != 0:
                return False
    return True


@inlined
def deliver(ys: tuple[Ref, ...], row: int, column: int, totals: Ref, index: int) -> None:
    """Copy a panel's totals for one entry to their row, if they have one. The results lie side by side."""
    for y in ys:
        if row >= 0 and 0 <= column <= shape(y)[1] - PANEL:
            store(y, (row, column), load(totals, (index, 0), 1, PANEL))
        elif row >= 0:
            for lane in range(max(-column, 0), min(shape(y)[1] - column, PANEL)):
                store(y, (row, column + lane), load(totals, (index, lane)))
        column -= shape(y)[1]


def tile_rows(tokens: int) -> int:
    """Give a power of two, which divides every block of tokens."""
    return min(1 << (tokens - 1).bit_length(), host.ACCUMULATORS // 2)


def fitted_rows(tokens: int) -> int:
    """Give the tile that pads a small batch least. The registers hold one row more than the usual tile."""
    usual = tile_rows(BLOCK)
    if tokens > BLOCK // 2:
        return usual
    sizes = usual, *range(usual + 1, usual // 2, -1)
    return tokens if tokens <= usual else min(sizes, key=lambda rows: -tokens % rows)


def float_rows_for(tokens: int) -> int:
    """Give the tile for sums in float32. Eight registers would barely hide a multiply-add's latency."""
    return 6 if host.ACCUMULATORS == 8 and tokens > BLOCK // 2 else fitted_rows(tokens)


def tile_lanes(rows: int) -> int:
    return min(host.LANES * host.ACCUMULATORS // tile_rows(rows), PANEL)


@dataclasses.dataclass(frozen=True)
class Rounding:
    """What the input becomes. A 16-bit code is an int16, or two bytes `low + 256 high` of equal effect."""

    form: Literal["bytes", "byte pairs", "int16"]
    group: int
    slab: int  # columns that the matmul takes at once
    span: int  # columns that share a scale: a slab or a group

    @property
    def words(self) -> int:
        """32-bit words in a group's codes."""
        return self.group // (4 if self.form == "bytes" else 2)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Every choice but `bits` gives the same result to the last bit, so a batch's size changes nothing."""

    layout_name: str
    bits: int
    rows: int
    unpack_first: bool  # worth it when more than one tile of tokens will use the weights

    @classmethod
    def choose(cls, layout_name: str, activation_bits: int, tokens: int, rows: int) -> "Plan":
        bits = activation_bits if LAYOUTS[layout_name].codes.bits <= host.BYTE_DOT_BITS else 16
        return cls(layout_name, bits, rows, tokens > rows)

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.layout_name]

    @property
    def largest_weight(self) -> int:
        """Give the largest of the integers that a slab sums in 32 bits.

        Without subscales each group is summed alone.
        """
        subscales = self.layout.subscales
        return self.layout.codes.largest * subscales.largest if subscales else 0

    @property
    def narrow_sums(self) -> int:
        """Words of bytes whose products add up in 16 bits, on a host that cannot add them in 32; else 0."""
        if self.rounding.form == "int16" or host.FUSED_BYTE_DOT_BITS:
            return 0
        return min(1 << 7 - self.layout.codes.bits, self.layout.group // 4)

    @property
    def rounding(self) -> Rounding:
        # Bytes take half the unpacking, which is most of the work when there are few tokens.
        if host.FUSED_BYTE_DOT_BITS:
            most_rows, most_bits = host.ACCUMULATORS // 4, host.FUSED_BYTE_DOT_BITS
        else:
            most_rows, most_bits = 1, min(host.BYTE_DOT_BITS, 4)
        in_bytes = self.rows <= most_rows and self.layout.codes.bits <= most_bits
        form: Any = "bytes" if self.bits == 8 else "byte pairs" if in_bytes else "int16"
        layout, largest = self.layout, self.largest_weight
        if self.bits == 8:  # a scale serves at most as many columns as in llama.cpp
            slab, span = (128, 128) if layout.weights > 128 else (256, layout.group)
        else:  # large weights would leave too few of a sum's 32 bits to the input
            slab = span = 256 if largest < 1024 else 128 if largest < 2048 else 64
        return Rounding(form, self.layout.group, slab, span)
