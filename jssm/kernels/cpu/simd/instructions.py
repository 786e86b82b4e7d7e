"""Integer operations for which each kind of processor has an instruction of its own."""

import itertools
from collections.abc import Callable

from llvmlite import ir

from jssm.kernels.cpu.simd import host
from jssm.kernels.cpu.simd.macros import I8, I16, I32, Tile, broadcast, builder, elementwise, lanes_of
from jssm.kernels.cpu.simd.vectors import call, join, shuffle, where


def _registers(row: ir.Value) -> list[ir.Value]:
    return [shuffle(row, range(first, first + host.LANES)) for first in range(0, row.type.count, host.LANES)]


def _by_register(emit: Callable[..., ir.Value], *operands: Tile) -> Tile:
    """Apply `elementwise` with an instruction that takes exactly one register."""

    def emit_row(*rows: ir.Value) -> ir.Value:
        return join([emit(*parts) for parts in zip(*map(_registers, rows), strict=True)])

    return elementwise(emit_row, *operands)


def _as(element: ir.IntType, words: ir.Value) -> ir.Value:
    return Tile([words]).view(element).rows[0]


def _in_step(sums: Tile) -> Tile:
    """Give the same words, through empty assembly that makes all their registers advance together.

    LLVM would regroup a chain of sums, spilling every product, or finish one register's chain before the
    next, reading memory out of order.
    """
    rows = sums.view(I32).rows
    registers = [part for row in rows for part in _registers(row)]
    constraints = [f"={host.VECTOR_REGISTER}"] * len(registers) + list(map(str, range(len(registers))))
    kinds = [register.type for register in registers]
    signature = ir.FunctionType(ir.LiteralStructType(kinds), kinds)
    tied = builder().asm(signature, "", ",".join(constraints), registers, side_effect=False)
    each = (builder().extract_value(tied, i) for i in range(len(registers)))
    return Tile([join(list(itertools.islice(each, len(registers) // len(rows)))) for _ in rows])


def _multiply_pairs(x: ir.Value, y: ir.Value) -> ir.Value:
    words = lanes_of(I32, host.LANES)
    if host.LANES > 4:
        return call(
            "llvm.x86." + ("avx512.pmaddw.d.512" if host.LANES == 16 else "avx2.pmadd.wd"), words, x, y
        )
    (products,) = (Tile([x]).astype(I32) * Tile([y]).astype(I32)).rows
    return builder().add(*(shuffle(products, range(first, 2 * host.LANES, 2)) for first in (0, 1)))


def _fused(name: str, *operands: Tile) -> Tile:
    return _by_register(lambda total, x, y: call(name, total.type, total, x, y), *operands)


def _sdot(total: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """As assembly, since LLVM refuses the intrinsic on a processor that it does not know by name."""
    code = ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.16b"
    signature = ir.FunctionType(total.type, [total.type] * 3)
    return builder().asm(signature, code, "=w,0,w,w", [total, x, y], side_effect=False)


def dot_pairs(total: Tile, x: Tile, y: Tile) -> Tile:
    """total + x0 y0 + x1 y1 in each lane, whose words hold two int16."""
    if host.VNNI:
        return _fused(f"llvm.x86.avx512.vpdpwssd.{32 * host.LANES}", total, x, y)
    return _in_step(total + _by_register(lambda x, y: _multiply_pairs(_as(I16, x), _as(I16, y)), x, y))


def dot_quads(total: Tile, x: Tile, y: Tile) -> Tile:
    """total + x0 y0 + ... + x3 y3, for unsigned bytes x of at most FUSED_BYTE_DOT_BITS and signed bytes y."""
    if host.ARM:
        return _by_register(_sdot, total, x, y)
    return _fused(f"llvm.x86.avx512.vpdpbusd.{32 * host.LANES}", total, x, y)


def dot_halves(total: Tile, x: Tile, y: Tile) -> Tile:
    """Give the dot products on x86 without VNNI, as two int16 in a word.

    They hold 2^(7 - bits of x) such sums.
    """
    name = "llvm.x86." + ("avx512.pmaddubs.w.512" if host.LANES == 16 else "avx2.pmadd.ub.sw")
    halves = _by_register(
        lambda x, y: call(name, lanes_of(I16, 2 * host.LANES), _as(I8, x), _as(I8, y)), x, y
    )
    return _in_step(total.view(I16) + halves)


def prefetch_after(total: Tile, start: ir.Value, offsets: range, level: int) -> Tile:
    """`total`, with these lines asked into the cache of this level between its last use and its next.

    LLVM would gather a loop's prefetches into one burst and out of order, which stalls.
    """
    first, *others = _registers(total.rows[0])
    signature = ir.FunctionType(first.type, [first.type, start.type])
    for offset in offsets:
        code = f"prfm pldl{level}keep, [$2, #{offset}]" if host.ARM else f"prefetcht{level - 1} {offset}($2)"
        first = builder().asm(
            signature, code, f"={host.VECTOR_REGISTER},0,r", [first, start], side_effect=False
        )
    return Tile([join([first, *others]), *total.rows[1:]])


def look_up_bytes(table: tuple[int, ...], indices: Tile) -> Tile:
    """Replace each byte, which is below 16, with that entry of `table`."""

    def emit(words: ir.Value) -> ir.Value:
        index, entries = _as(I8, words), lanes_of(I8, 4 * host.LANES)(list(table) * (host.LANES // 4))
        if host.LANES > 4 or host.ARM:
            name = {16: "x86.avx512.pshuf.b.512", 8: "x86.avx2.pshuf.b", 4: "aarch64.neon.tbl1.v16i8"}[
                host.LANES
            ]
            return builder().bitcast(call(f"llvm.{name}", index.type, entries, index), words.type)
        found = broadcast(table[0], I8, 1, 16)
        for i in range(1, 16):
            found = where(Tile([index]) >= i, table[i], found)
        return found.view(I32).rows[0]

    return _by_register(emit, indices)
