"""Macros for C structures, seen as arrays of 64-bit words, and for memory that threads share."""

import mmap

from llvmlite import ir

from jssm.kernels.cpu.simd import host
from jssm.kernels.cpu.simd.macros import F32, I32, I64, Integer, Ref, Tile, broadcast, builder, macro
from jssm.kernels.cpu.simd.vectors import call, prefetch, scratch


def _int64(value: Integer) -> ir.Value:
    return broadcast(value, I64, 1, 1).rows[0]


def _word(address: Integer, index: Integer) -> ir.Value:
    return builder().inttoptr(_int64(address + 8 * index), I64.as_pointer())


@macro
def peek(address: Integer, index: Integer) -> Tile:
    return Tile([builder().load(_word(address, index))])


@macro
def poke(address: Integer, index: Integer, value: Integer) -> None:
    builder().store(_int64(value), _word(address, index))


@macro
def address(ref: Ref, index: Integer) -> Tile:
    return Tile([builder().ptrtoint(ref.pointer(index), I64)])


@macro
def floats_at(start: Integer) -> Ref:
    return Ref(F32, builder().inttoptr(_int64(start), ir.PointerType()), (1,))


@macro
def structure(*words: Integer) -> Tile:
    """Give the address of these words, on the stack."""
    start = address(scratch(2 * len(words)), 0)
    for index, word in enumerate(words):
        poke(start, index, word)
    return start


@macro
def invoke(function: Tile, *arguments: Integer) -> Tile:
    """Call the C function at an address."""
    signature = ir.FunctionType(I64, [I64] * len(arguments))
    target = builder().inttoptr(_int64(function), signature.as_pointer())
    return Tile([builder().call(target, [_int64(argument) for argument in arguments])])


@macro
def symbol(name: str) -> Tile:
    """Give an address given to `llvmlite.binding.add_symbol`.

    Unlike a constant, it is right in cached code.
    """
    module = builder().module
    return Tile([builder().ptrtoint(module.globals.get(name) or ir.GlobalVariable(module, I64, name), I64)])


@macro
def atomic_peek(address: Integer, index: Integer) -> Tile:
    return Tile([builder().load_atomic(_word(address, index), "seq_cst", 8)])


@macro
def atomic(operation: str, address: Integer, index: Integer, value: Integer) -> Tile:
    """ "add" or "xchg", giving the old word."""
    return Tile([builder().atomic_rmw(operation, _word(address, index), _int64(value), "seq_cst")])


@macro
def fetch(start: Integer, size: int) -> None:
    prefetch(floats_at(start), 0, 0, size)


@macro
def ask_for_huge_pages(start: Tile, size: Tile) -> None:
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        skipped = start % mmap.PAGESIZE
        call("madvise", I32, _int64(start - skipped), _int64(size + skipped), I32(advice))


@macro
def relax(spins: Tile) -> None:
    """Wait a moment. Now and then, let another thread have the core: it may be the one we wait for."""
    builder().asm(ir.FunctionType(ir.VoidType(), []), "isb" if host.ARM else "pause", "", [], True)
    with builder().if_then((spins % 64 >= 63).rows[0]):
        call("sched_yield", I32)


@macro
def sleep(microseconds: int) -> None:
    call("usleep", I32, I32(microseconds))
