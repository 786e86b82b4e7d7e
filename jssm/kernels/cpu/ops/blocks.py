"""Reading a panel of quantized blocks within a macro, for any layout in `kernels.layouts`."""

import dataclasses
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from jssm.kernels.cpu.simd.instructions import look_up_bytes
from jssm.kernels.cpu.simd.macros import F32, I16, I32, I64, Integer, Ref, Tile, builder
from jssm.kernels.cpu.simd.vectors import fma, full, load, load_as, to_float32
from jssm.kernels.layouts import LAYOUTS, PANEL, Float, Integers, Layout
from jssm.kernels.matrix import Matrix

EACH_BYTE = 0x01010101


def _look_up(table: list[int], index: Any) -> Any:
    if len(set(table)) == 1:
        return table[0]
    constant = ir.ArrayType(I64, len(table))(table)
    name = builder().module.get_unique_name("table")
    start = builder().bitcast(cgutils.global_constant(builder(), name, constant), ir.PointerType())
    return load(Ref(I64, start, (len(table),)), index)


def _locate(layout: Layout, position: int) -> tuple[int, int, int]:
    """Give the first byte and size of the word that holds a bit of the block, and the bit's place in it."""
    word = next(word for word in layout.words if position // 8 in word)
    return word.start, len(word), position - 8 * word.start


@dataclasses.dataclass(frozen=True)
class Reader:
    """One group of a block. Each result has a lane for each of `lanes` rows."""

    layout: Layout
    data: Ref
    at: tuple[Integer, Integer, Integer]  # the panel, the block and the first row
    group: Any
    lanes: int

    def four_codes(self, first: int) -> Tile:
        """Neighbouring codes as the bytes of a word, before `zero` is taken off."""
        return self._unsigned(self.layout.codes, first)

    def integer(self, spec: Integers) -> Tile:
        return self._unsigned(spec, 0) - spec.zero

    def number(self, spec: Float) -> Tile:
        value = to_float32(self._word(I16 if spec.size == 2 else F32, spec.size, spec.byte), spec.dtype)
        return value * -1 if spec.negated else value

    def offset(self) -> Tile:
        offset, suboffsets = self.layout.offset, self.layout.suboffsets
        if offset is None:
            return full(0, 1, self.lanes)
        return (
            self.number(offset) * self.integer(suboffsets).astype(F32) if suboffsets else self.number(offset)
        )

    def _word(self, element: ir.Type, size: int, byte: Integer) -> Tile:
        panel, block, row = self.at
        return load_as(element, self.data, (panel, block, PANEL * byte + size * row), 1, self.lanes)

    def _unsigned(self, spec: Integers, first: int) -> Tile:
        per_group = len(spec.planes[0].positions) * self.layout.group // self.layout.weights
        ones = EACH_BYTE if per_group > 1 else 1
        value: Any = None
        filled = 0
        for plane in spec.planes:
            # Groups differ only in where they start, so a loop over them reads one table.
            starts = plane.positions[::per_group]
            bytes_, _, bits = zip(*(_locate(self.layout, each) for each in starts), strict=True)
            byte, size, bit = _locate(self.layout, plane.positions[first])
            word = self._word(
                ir.IntType(8 * size), size, _look_up(list(bytes_), self.group) + (byte - bytes_[0])
            ).astype(I32)
            word >>= _look_up(list(bits), self.group) + (bit - bits[0])
            if per_group > 1 and plane.positions[1] - plane.positions[0] == 1:
                word = (word & 0xF) * 0x204081  # four neighbouring bits, to a byte each
            field = (word & ones * (2**plane.bits - 1)) << filled
            value, filled = field if value is None else value | field, filled + plane.bits
        if spec.table:
            return look_up_bytes(spec.table, value)
        return value ^ ones * 128 if spec.twos_complement else value


def kind_of(matrix: Matrix) -> str:
    """Give a matrix's layout, or the dtype of its floats."""
    return matrix.layout or matrix.panels.dtype.name


def float_columns(
    kind: str, data: Ref, at: tuple[Integer, Integer, Integer], count: int, lanes: int
) -> list[Tile]:
    """Exact weights from a panel, a column and a row on. For quantized ones, `count` is one whole group."""
    (panel, column, row), layout = at, LAYOUTS.get(kind)
    if layout is None:
        return [to_float32(load(data, (panel, column + k, row), 1, lanes), kind) for k in range(count)]
    block, group = column // layout.weights, column % layout.weights // layout.group
    read = Reader(layout, data, (panel, block, row), group, lanes)
    scale, offset = read.number(layout.scale), read.offset()
    scale = scale * read.integer(layout.subscales).astype(F32) if layout.subscales else scale
    codes = ((read.four_codes(k - k % 4) >> 8 * (k % 4) & 255) - layout.codes.zero for k in range(count))
    return [fma(code.astype(F32), scale, offset) for code in codes]
