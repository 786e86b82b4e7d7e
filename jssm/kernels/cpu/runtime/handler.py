"""XLA's call frames: the one handler that serves every kernel and every batch, and a kernel's entry point."""

import math
from collections.abc import Callable

from llvmlite import ir

from jssm.kernels.cpu.runtime import pool
from jssm.kernels.cpu.runtime.board import AWAKE, CELLS, COMPILING, FAILED, HELPER, KERNELS, MESSAGE, THREADS
from jssm.kernels.cpu.runtime.memory import atomic, atomic_peek, invoke, peek, poke, sleep, structure, symbol
from jssm.kernels.cpu.simd.compiler import inlined
from jssm.kernels.cpu.simd.macros import F32, I8, I16, I32, Integer, Ref, Tile, builder, macro
from jssm.kernels.cpu.simd.vectors import where

Task = Callable[[int, tuple[Ref, ...]], None]
Buffers = tuple[tuple[str, int], ...]  # the dtype and rank of each operand, and then of each result

VERSION = 0 | 3 << 32  # 0.3. XLA keeps its layout for as long as it accepts a handler that declares it.
ELEMENTS = {"float32": F32, "int32": I32, "float16": I16, "bfloat16": I16, "float8_e4m3fn": I8, "uint8": I8}

# Positions, in 64-bit words, of the fields that we use in the structures of xla/ffi/api/c_api.h.
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT = 1, 2, 3
FRAME_ARGUMENTS, FRAME_RESULTS, FRAME_ATTRIBUTES = 9, 14, 20
BUFFER_DATA, BUFFER_RANK, BUFFER_SHAPE, ARRAY_DATA = 3, 4, 5, 2
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_VERSION = 1, 3, 3
API_CREATE_ERROR, API_DESTROY_ERROR, API_SCHEDULE, API_THREAD_COUNT = 6, 8, 17, 18

# A call's one attribute. It names its kernel by a digest, not an address, so XLA may cache the program.
CALL_KERNEL, CALL_TASKS, CALL_RESULT_RANK, CALL_SERIAL, CALL_STREAM = range(5)

NOT_FOUND = 5  # XLA's error code


def entry_point(task: Task, buffers: Buffers, operand_count: int) -> Callable[[int, int], int]:
    """Make the function of a frame and an index that does one task for one sequence."""

    @macro
    def unpack(frame: Tile, row: Tile) -> tuple[Ref, ...]:
        lists = [(FRAME_ARGUMENTS, i) for i in range(operand_count)]
        lists += [(FRAME_RESULTS, i) for i in range(len(buffers) - operand_count)]
        found = (peek(peek(frame, field), i) for field, i in lists)
        return tuple(
            _ref(buffer, dtype, ndim, row) for buffer, (dtype, ndim) in zip(found, buffers, strict=True)
        )

    run = inlined(task)

    def entry(frame: int, index: int) -> int:
        tasks = _attribute(frame, CALL_TASKS)
        run(index % tasks, unpack(frame, index // tasks))
        return 0

    return entry


def _ref(buffer: Tile, dtype: str, ndim: int, row: Tile) -> Ref:
    """Give one sequence's part of a buffer.

    Under `vmap` it has a leading axis: the batch's, or 1 if shared.
    """
    sizes, extra = peek(buffer, BUFFER_SHAPE), peek(buffer, BUFFER_RANK) - ndim
    shape = tuple(peek(sizes, extra + axis) for axis in range(ndim))
    offset = where((extra > 0) & (peek(sizes, 0) > 1), row, 0) * math.prod(shape)
    start = builder().inttoptr(peek(buffer, BUFFER_DATA).rows[0], ir.PointerType())
    return Ref(ELEMENTS[dtype], builder().gep(start, offset.rows, source_etype=ELEMENTS[dtype]), shape)


@macro
def _attribute(frame: Tile, field: int) -> Tile:
    return peek(peek(peek(peek(frame, FRAME_ATTRIBUTES), 0), ARRAY_DATA), field)


@macro
def _ask_xla(frame: Tile, function: int, *fields: Integer) -> Tile:
    """Call a function of XLA's API. Gives an error object, or zero."""
    return invoke(peek(peek(frame, FRAME_API), function), structure(8 * (2 + len(fields)), 0, *fields))


@inlined
def _wait_for_kernel(board: int, digest: int) -> int:
    cell = digest % CELLS
    while peek(board, KERNELS + 2 * cell) != digest:
        if peek(board, KERNELS + 2 * cell) == 0:
            return FAILED
        cell = (cell + 1) % CELLS
    while atomic_peek(board, KERNELS + 2 * cell + 1) == COMPILING:
        sleep(1000)
    return peek(board, KERNELS + 2 * cell + 1)


def handle(frame: int) -> int:
    extension = peek(frame, FRAME_EXTENSION)
    if extension != 0 and peek(extension, EXTENSION_TYPE) & 0xFFFFFFFF == 1:
        poke(peek(extension, EXTENSION_METADATA), METADATA_VERSION, VERSION)
        return 0

    board, tasks = symbol("jssm_board"), _attribute(frame, CALL_TASKS)
    entry = _wait_for_kernel(board, _attribute(frame, CALL_KERNEL))
    if entry == FAILED:
        return _ask_xla(frame, API_CREATE_ERROR, peek(board, MESSAGE), NOT_FOUND)
    result = peek(peek(frame, FRAME_RESULTS), 0)
    if peek(result, BUFFER_RANK) > _attribute(frame, CALL_RESULT_RANK):
        tasks *= peek(peek(result, BUFFER_SHAPE), 0)

    context, threads = peek(frame, FRAME_CONTEXT), structure(1)
    if tasks > max(_attribute(frame, CALL_SERIAL), 1):
        error = _ask_xla(frame, API_THREAD_COUNT, context, threads)
        if error != 0:  # there is no pool
            _ask_xla(frame, API_DESTROY_ERROR, error)
    seats = min(peek(threads, 0), tasks, peek(board, THREADS))
    if seats < 2:
        for index in range(tasks):
            invoke(entry, frame, index)
        return 0
    for _ in range(atomic_peek(board, AWAKE), seats - 1):
        atomic("add", board, AWAKE, 1)
        _ask_xla(frame, API_SCHEDULE, context, peek(board, HELPER), board)  # fails only without a pool
    stream = peek(peek(peek(frame, FRAME_ARGUMENTS), 0), BUFFER_DATA)
    pool.run(board, entry, frame, tasks, seats, stream, _attribute(frame, CALL_STREAM))
    return 0
