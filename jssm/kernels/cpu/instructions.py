"""Integer operations for which each kind of processor has an instruction of its own."""

from collections.abc import Callable

from llvmlite import ir

from jssm.kernels.cpu import host
from jssm.kernels.cpu.macros import I8, I16, I32, Tile, broadcast, builder, elementwise, lanes_of
from jssm.kernels.cpu.simd import call, join, shuffle, where


def _by_register(emit: Callable[..., ir.Value], *operands: Tile) -> Tile:
    """`elementwise` for an instruction that takes exactly one register."""

    def emit_row(*rows: ir.Value) -> ir.Value:
        parts = [range(first, first + host.LANES) for first in range(0, rows[0].type.count, host.LANES)]
        return join([emit(*(shuffle(row, part) for row in rows)) for part in parts])

    return elementwise(emit_row, *operands)


def _as(element: ir.IntType, words: ir.Value) -> ir.Value:
    return Tile([words]).view(element).rows[0]


def _accumulate(total: ir.Value, addend: ir.Value) -> ir.Value:
    # The empty assembly keeps LLVM from regrouping a chain of sums, which would spill every product.
    result = builder().add(total, addend)
    signature = ir.FunctionType(result.type, [result.type])
    return builder().asm(signature, "", f"={host.VECTOR_REGISTER},0", [result], side_effect=False)


def _multiply_pairs(x: ir.Value, y: ir.Value) -> ir.Value:
    words = lanes_of(I32, host.LANES)
    if host.LANES > 4:
        return call(
            "llvm.x86." + ("avx512.pmaddw.d.512" if host.LANES == 16 else "avx2.pmadd.wd"), words, x, y
        )
    (products,) = (Tile([x]).astype(I32) * Tile([y]).astype(I32)).rows
    return builder().add(*(shuffle(products, range(first, 2 * host.LANES, 2)) for first in (0, 1)))


def dot_pairs(total: Tile, x: Tile, y: Tile) -> Tile:
    """total + x0 y0 + x1 y1 in each lane, whose words hold two int16."""

    def emit(total: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
        if host.VNNI:
            return call(f"llvm.x86.avx512.vpdpwssd.{32 * host.LANES}", total.type, total, x, y)
        return _accumulate(total, _multiply_pairs(_as(I16, x), _as(I16, y)))

    return _by_register(emit, total, x, y)


def dot_quads(total: Tile, x: Tile, y: Tile) -> Tile:
    """total + x0 y0 + ... + x3 y3, for unsigned bytes x of at most BYTE_DOT_BITS and signed bytes y."""

    def emit(total: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
        if host.VNNI:
            return call(f"llvm.x86.avx512.vpdpbusd.{32 * host.LANES}", total.type, total, x, y)
        if host.ARM:
            return call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, _as(I8, x), _as(I8, y))
        name = "llvm.x86." + ("avx512.pmaddubs.w.512" if host.LANES == 16 else "avx2.pmadd.ub.sw")
        pairs = call(name, lanes_of(I16, 2 * host.LANES), _as(I8, x), _as(I8, y))
        return _accumulate(total, _multiply_pairs(pairs, pairs.type([1] * 2 * host.LANES)))

    return _by_register(emit, total, x, y)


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
