"""Macros that read a panel of quantized blocks, for any layout in `kernels.layouts`.

Each result has a lane for each of `lanes` rows of the panel. `at` is (panel, block, first row).
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from jssm.kernels.cpu.macros import F32, I16, I32, I64, Ref, Tile, builder
from jssm.kernels.cpu.simd import from_float16, load, load_as
from jssm.kernels.layouts import PANEL, Float, Integers, Layout

EACH_BYTE = 0x01010101


def _look_up(table: list[int], index: Any) -> Any:
    if len(set(table)) == 1:
        return table[0]
    constant = ir.ArrayType(I64, len(table))(table)
    name = builder().module.get_unique_name("table")
    start = builder().bitcast(cgutils.global_constant(builder(), name, constant), ir.PointerType())
    return load(Ref(I64, start, (len(table),)), index)


def _locate(layout: Layout, position: int) -> tuple[int, int]:
    """The word that holds a bit of the block, as its first byte, and the bit's place in it."""
    start = next(word.start for word in layout.words if position // 8 in word)
    return start, position - 8 * start


def _load_word(element: ir.Type, size: int, data: Ref, at: Any, byte: Any, lanes: int) -> Tile:
    panel, block, row = at
    return load_as(element, data, (panel, block, PANEL * byte + size * row), 1, lanes)


def _unsigned(layout: Layout, spec: Integers, data: Ref, at: Any, group: Any, nth: int, lanes: int) -> Tile:
    """A group's one integer or, if it has more, the four from `nth` on, as the bytes of a word."""
    per_group = len(spec.planes[0].positions) * layout.group // layout.weights
    ones = EACH_BYTE if per_group > 1 else 1
    value: Any = None
    filled = 0
    for plane in spec.planes:
        # Groups differ only in where they start, so a loop over them reads one table.
        bytes_, bits = zip(*(_locate(layout, p) for p in plane.positions[::per_group]), strict=True)
        byte, bit = _locate(layout, plane.positions[nth])
        word = _load_word(I32, 4, data, at, _look_up(list(bytes_), group) + (byte - bytes_[0]), lanes)
        word >>= _look_up(list(bits), group) + (bit - bits[0])
        if per_group > 1 and plane.positions[1] - plane.positions[0] == 1:
            word = (word & 0xF) * 0x204081  # four neighbouring bits, to a byte each
        field = (word & ones * (2**plane.bits - 1)) << filled
        value, filled = field if value is None else value | field, filled + plane.bits
    return value ^ ones * 128 if spec.twos_complement else value


def four_codes(layout: Layout, data: Ref, at: Any, group: Any, nth: int, lanes: int) -> Tile:
    """Four neighbouring codes of a group in each word, before `zero` is taken off."""
    return _unsigned(layout, layout.codes, data, at, group, nth, lanes)


def factor(
    layout: Layout, number: Float, of_groups: Integers | None, data: Ref, at: Any, group: Any, lanes: int
) -> Tile:
    """A group's whole scale or offset."""
    value = _load_word(I16 if number.size == 2 else F32, number.size, data, at, number.byte, lanes)
    value = from_float16(value) if number.size == 2 else value
    if of_groups:
        value *= (_unsigned(layout, of_groups, data, at, group, 0, lanes) - of_groups.zero).astype(F32)
    return Tile([builder().fneg(row) for row in value.rows]) if number.negated else value
