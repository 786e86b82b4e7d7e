"""The vector operations that kernels are written in, as portable LLVM."""

import functools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from jssm.kernels.cpu.simd import host
from jssm.kernels.cpu.simd.macros import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Integer,
    Number,
    Ref,
    Tile,
    broadcast,
    builder,
    elementwise,
    lanes_of,
    macro,
)

Index = Integer | tuple[Integer, ...]  # an integer for each axis, known at compile time or not

ROUNDER = 1.5 * 2**23
"""Adding this to a float32 rounds it to an integer, which lands in its low bits."""


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(cgutils.get_or_insert_function(builder().module, signature, name), arguments)


def shuffle(x: ir.Value, lanes: Any, y: ir.Value | None = None) -> ir.Value:
    """Pick lanes of x, or of x followed by y."""
    return builder().shuffle_vector(x, y or x, ir.VectorType(I32, len(lanes))(list(lanes)))


def join(vectors: list[ir.Value]) -> ir.Value:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(x, range(2 * x.type.count), y) for x, y in pairs]
    return vectors[0]


@macro
def shape(ref: Ref) -> tuple[Any, ...]:
    return ref.shape


@macro
def ending_in(ref: Ref, *sizes: int) -> Ref:
    """Tell the compiler the sizes of the last axes, so that their strides become constants."""
    return Ref(ref.element, ref.start, (*ref.shape[: -len(sizes)], *sizes))


@macro
def as_rows(ref: Ref, width: int) -> Ref:
    """Join all axes but the last, which has this size."""
    return Ref(ref.element, ref.start, (math.prod(ref.shape[:-1]), width))


@macro
def part(ref: Ref, index: Index, *sizes: Integer) -> Ref:
    """Give the array of these sizes that starts at `index`."""
    return Ref(ref.element, ref.pointer(index), sizes)


@macro
def scratch(*sizes: int) -> Ref:
    """Uninitialised float32 memory on the stack."""
    start = cgutils.alloca_once(builder(), F32, math.prod(sizes))
    start.align = 64
    return Ref(F32, builder().bitcast(start, ir.PointerType()), sizes)


@macro
def load(ref: Ref, index: Index, rows: int = 1, lanes: int = 1, end: Integer | None = None) -> Tile:
    """Load a tile of the last two axes. Rows from `end` on repeat the one before it."""
    return load_as(ref.element, ref, index, rows, lanes, end)


def load_as(
    element: ir.Type, ref: Ref, index: Index, rows: int, lanes: int, end: Integer | None = None
) -> Tile:
    pointers = _row_pointers(ref, index, rows, end)
    return Tile([builder().load(pointer, typ=lanes_of(element, lanes), align=1) for pointer in pointers])


def _row_pointers(ref: Ref, index: Any, rows: int, end: Integer | None = None) -> list[ir.Value]:
    if rows == 1:
        return [ref.pointer(index)]
    *outer, first, lane = index
    each = [first + i if end is None else minimum(first + i, end - 1) for i in range(rows)]
    return [ref.pointer((*outer, row, lane)) for row in each]


@macro
def load_column(ref: Ref, index: tuple[Integer, ...], rows: int) -> Tile:
    """Neighbours along the last axis, one in each row."""
    return Tile([load(ref, (*index[:-1], index[-1] + i)).rows[0] for i in range(rows)])


@macro
def load_transposed(ref: Ref, row: Integer, rows: int, lanes: int) -> Tile:
    """Load `lanes` rows of a matrix with `rows` columns, each column as a row."""
    flat = load(ref, (row, 0), 1, rows * lanes).rows[0]
    return Tile([shuffle(flat, range(i, rows * lanes, rows)) for i in range(rows)])


@macro
def store(ref: Ref, index: Index, tile: Tile) -> None:
    pointers = _row_pointers(ref, index, len(tile.rows))
    for row, pointer in zip(tile.astype(ref.element).rows, pointers, strict=True):
        builder().store(row, pointer, align=1)


@macro
def accumulate(ref: Ref, index: Index, tile: Tile) -> None:
    """Add a tile to what is stored there."""
    store(ref, index, load(ref, index, len(tile.rows), tile.lanes) + tile)


@macro
def prefetch(ref: Ref, index: Index, ahead: int, size: int, level: int = 2) -> None:
    """Ask the cache of this level for `size` bytes, `ahead` bytes past an element. They need not exist."""
    start = ref.pointer(index)
    for offset in range(ahead, ahead + size, 64):
        line = builder().gep(start, [I64(offset)], source_etype=I8)
        call("llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - level), I32(1))


@macro
def full(value: Number, rows: int, lanes: int) -> Tile:
    return broadcast(value, F32, rows, lanes)


@macro
def iota(lanes: int) -> Tile:
    return Tile([lanes_of(I32, lanes)(list(range(lanes)))])


@macro
def transpose(x: Tile) -> Tile:
    """Transpose a square tile: zip the upper rows with the lower ones, once for each bit of the size."""
    rows, half = x.rows, x.lanes // 2
    zips = [[start + i + skip for i in range(half) for skip in (0, x.lanes)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [shuffle(rows[i], lanes, rows[i + half]) for i in range(half) for lanes in zips]
    return Tile(rows)


@macro
def to_float(x: Tile) -> Tile:
    return x.astype(F32)


def zero_extend(x: Tile) -> Tile:
    return Tile([builder().zext(row, lanes_of(I32, x.lanes)) for row in x.rows])


def from_float16(bits: Tile) -> Tile:
    if host.CONVERTS_HALVES:
        halves = [builder().bitcast(row, lanes_of(ir.HalfType(), bits.lanes)) for row in bits.rows]
        return Tile([builder().fpext(row, lanes_of(F32, bits.lanes)) for row in halves])
    bits = zero_extend(bits)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + where(magnitude < 0x7C00, broadcast(112 << 23, I32, 1, 1), 224 << 23)
    subnormal = (to_float(magnitude) * 2.0**-24).view(I32)
    return (where(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16).view(F32)


def from_bfloat16(bits: Tile) -> Tile:
    return (zero_extend(bits) << 16).view(F32)


def from_float8(bits: Tile) -> Tile:
    """Widen E4M3 by way of float16, whose subnormals are not flushed. Its largest pattern is NaN."""
    halves = bits.astype(I16) << 7 & -0x4080  # without the second copy of the sign
    return from_float16(where(halves & 0x3F80 >= 0x3F80, 0x7E00, halves)) * 2.0**8


def to_float32(x: Tile, dtype: str) -> Tile:
    widen = {"float16": from_float16, "bfloat16": from_bfloat16, "float8_e4m3fn": from_float8}.get(dtype)
    return widen(x) if widen else x


@macro
def fma(x: Number, y: Number, z: Number) -> Tile:
    """x y + z."""

    def emit(*operands: ir.Value) -> ir.Value:
        lanes = getattr(operands[0].type, "count", None)
        return call(f"llvm.fmuladd.{f'v{lanes}' if lanes else ''}f32", operands[0].type, *operands)

    return elementwise(emit, x, y, z)


@macro
def where(condition: Tile, x: Number, y: Number) -> Tile:
    element = next(each.element for each in (x, y) if isinstance(each, Tile))
    tiles = [each for each in (condition, x, y) if isinstance(each, Tile)]
    size = max(len(tile.rows) for tile in tiles), max(tile.lanes for tile in tiles)
    operands = broadcast(condition, condition.element, *size), *(broadcast(v, element, *size) for v in (x, y))
    return Tile(list(map(builder().select, *(operand.rows for operand in operands))))


@macro
def maximum(x: Tile, y: Number) -> Tile:
    """Give the larger; a NaN in x stays."""
    return where(x < y, y, x) if isinstance(y, Tile) else where(x < y, broadcast(y, x.element, 1, 1), x)


def minimum(x: Number, y: Number) -> Tile:
    return where(x > y, y, x)


@macro
def magnitude(x: Tile) -> Tile:
    return (x.view(I32) & 0x7FFFFFFF).view(F32)


def _fold(x: Tile, combine: Callable[[Tile, Tile], Tile]) -> Tile:
    """Reduce each row, giving one row with a lane for each. Rows fold in pairs, so that no lane idles."""
    rows, width = x.rows, x.lanes
    while width > 1:
        pairs = list(zip(rows[::2], rows[1::2], strict=True)) if len(rows) > 1 else [(rows[0], None)]
        count = rows[0].type.count * min(len(rows), 2)
        low = [i for i in range(count) if i % width < width // 2]
        halves = ([shuffle(x, [i + skip for i in low], y) for x, y in pairs] for skip in (0, width // 2))
        rows, width = combine(*map(Tile, halves)).rows, width // 2
    return Tile([join(rows) if len(x.rows) > 1 else builder().extract_element(rows[0], I32(0))])


@macro
def sum_lanes(x: Tile) -> Tile:
    return _fold(x, lambda x, y: x + y)


@macro
def max_lanes(x: Tile) -> Tile:
    return _fold(x, maximum)


@macro
def sum_rows(x: Tile) -> Tile:
    return functools.reduce(lambda x, y: x + y, (Tile([row]) for row in x.rows))


@macro
def sqrt(x: Tile) -> Tile:
    return Tile([call("llvm.sqrt.f32", F32, *x.astype(F32).rows)])
