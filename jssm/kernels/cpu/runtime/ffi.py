"""The bridge from XLA's foreign function interface to kernels written in Numba.

A kernel is a factory: given its compile-time options, it returns `task(index, buffers)`, which does one
independent part of the work for one sequence. One handler serves every kernel and every batch.
"""

import ctypes
import dataclasses
import functools
import hashlib
import math
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba.core.ccallback import CFunc

from jssm.kernels.cpu.runtime import pool
from jssm.kernels.cpu.runtime.memory import atomic, atomic_peek, invoke, peek, poke, structure, symbol
from jssm.kernels.cpu.runtime.native import compile_native, source_digest
from jssm.kernels.cpu.simd import host
from jssm.kernels.cpu.simd.macros import F32, I8, I16, I32, Integer, Ref, Tile, builder, macro
from jssm.kernels.cpu.simd.vectors import where
from jssm.kernels.partitioning import UncoveredError
from jssm.machine import thread_count

Task = Callable[[int, tuple[Ref, ...]], None]

TARGET = "jssm_cpu"
VERSION = 0 | 3 << 32  # 0.3. XLA keeps its layout for as long as it accepts a handler that declares it.
ELEMENTS = {"float32": F32, "int32": I32, "float16": I16, "bfloat16": I16, "uint8": I8}

# Positions, in 64-bit words, of the fields that we use in the structures of xla/ffi/api/c_api.h.
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT = 1, 2, 3
FRAME_ARGUMENTS, FRAME_RESULTS, FRAME_ATTRIBUTES = 9, 14, 20
BUFFER_DATA, BUFFER_RANK, BUFFER_SHAPE, ARRAY_DATA = 3, 4, 5, 2
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_VERSION = 1, 3, 3
API_CREATE_ERROR, API_DESTROY_ERROR, API_SCHEDULE, API_THREAD_COUNT = 6, 8, 17, 18

# A call's one attribute. It names its kernel by a digest, not an address, so XLA may cache the program.
CALL_KERNEL, CALL_TASKS, CALL_RESULT_RANK, CALL_SERIAL, CALL_STREAM = range(5)

# Words after the pool's board: the helper, a message, the most threads, and (digest, address) pairs.
HELPER, MESSAGE, THREADS, KERNELS = range(pool.BOARD_WORDS, pool.BOARD_WORDS + 4)
CELLS = 1 << 14
NOT_FOUND = 5  # XLA's error code
NOT_LOADED = b"this program uses a jssm kernel that this process has not compiled"

SERIAL_WORK = 20_000
"""Fewer multiply-adds than this take less time than sharing them out."""

_registering = threading.Lock()
_registered: dict[int, tuple[Any, ...]] = {}  # the arguments of `_register`, by digest


@dataclasses.dataclass(frozen=True)
class Launch:
    """How to run a kernel on one sequence."""

    tasks: int
    work: int  # roughly its multiply-adds
    results: Sequence[jax.Array | jax.ShapeDtypeStruct]  # their shapes and dtypes
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)  # result -> the operand it reuses
    streams: float = 0  # the share of the first operand that the tasks read in order, from its start


def launch(
    factory: Callable[..., Task], how: Launch, *operands: jax.Array, **options: object
) -> list[jax.Array]:
    """Run `factory(**options)` on `operands`, whose shapes the caller has checked."""
    buffers = tuple((np.dtype(each.dtype).name, len(each.shape)) for each in (*operands, *how.results))
    if how.tasks == 0 or any(dtype not in ELEMENTS for dtype, _ in buffers):
        raise UncoveredError
    with _registering:
        digest = _register(factory, tuple(options.items()), buffers, len(operands))
    results = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in how.results]
    aliases = {operand: result for result, operand in how.aliases.items()}
    call = jax.ffi.ffi_call(TARGET, results, vmap_method="expand_dims", input_output_aliases=aliases)
    serial_tasks = how.tasks * SERIAL_WORK // max(how.work, 1)
    streamed = int(operands[0].size * operands[0].dtype.itemsize * how.streams)
    fields = np.array([digest, how.tasks, len(results[0].shape), serial_tasks, streamed], np.int64)
    with jax.named_scope(factory.__name__):
        return list(call(*operands, call=fields))


def kernels_in(module_text: str) -> list[tuple[Any, ...]]:
    """List the kernels that a lowered program calls, for another process to `register_again`."""
    with _registering:
        return [each for digest, each in _registered.items() if str(digest) in module_text]


def register_again(kernels: list[tuple[Any, ...]]) -> None:
    with _registering:
        for each in kernels:
            _register(*each)


def is_available() -> bool:
    return _start()[0] is not None


@functools.cache
def _register(
    factory: Callable[..., Task],
    options: tuple[tuple[str, object], ...],
    buffers: tuple[tuple[str, int], ...],
    operand_count: int,
) -> int:
    board, compiled = _start()
    if board is None:
        raise UncoveredError
    name = repr((factory.__module__, factory.__name__, options, buffers))

    @macro
    def unpack(frame: Tile, row: Tile) -> tuple[Ref, ...]:
        lists = [(FRAME_ARGUMENTS, i) for i in range(operand_count)]
        lists += [(FRAME_RESULTS, i) for i in range(len(buffers) - operand_count)]
        found = (peek(peek(frame, field), i) for field, i in lists)
        return tuple(
            _ref(buffer, dtype, ndim, row) for buffer, (dtype, ndim) in zip(found, buffers, strict=True)
        )

    task = numba.njit(inline="always")(factory(**dict(options)))
    key = name + source_digest(factory)
    compiled.append(compile_native(_entry, "int64(int64, int64)", key, {"task": task, "unpack": unpack}))
    digest = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) + 1
    cell = next(s for s in range(digest, digest + CELLS) if not board[KERNELS + 2 * (s % CELLS)]) % CELLS
    board[KERNELS + 2 * cell + 1] = compiled[-1].address  # first, since handlers may be reading the table
    board[KERNELS + 2 * cell] = digest
    _registered[digest] = factory, options, buffers, operand_count
    return digest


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


def _entry(frame: int, index: int) -> int:
    tasks = _attribute(frame, CALL_TASKS)
    task(index % tasks, unpack(frame, index // tasks))  # type: ignore[name-defined]
    return 0


@macro
def _ask_xla(frame: Tile, function: int, *fields: Integer) -> Tile:
    """Call a function of XLA's API. Gives an error object, or zero."""
    return invoke(peek(peek(frame, FRAME_API), function), structure(8 * (2 + len(fields)), 0, *fields))


def _handler(frame: int) -> int:
    extension = peek(frame, FRAME_EXTENSION)
    if extension != 0 and peek(extension, EXTENSION_TYPE) & 0xFFFFFFFF == 1:
        poke(peek(extension, EXTENSION_METADATA), METADATA_VERSION, VERSION)
        return 0

    board, digest = symbol("jssm_board"), _attribute(frame, CALL_KERNEL)
    cell = digest % CELLS
    while peek(board, KERNELS + 2 * cell) != digest:
        if peek(board, KERNELS + 2 * cell) == 0:
            return _ask_xla(frame, API_CREATE_ERROR, peek(board, MESSAGE), NOT_FOUND)
        cell = (cell + 1) % CELLS
    entry, tasks = peek(board, KERNELS + 2 * cell + 1), _attribute(frame, CALL_TASKS)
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
    for _ in range(atomic_peek(board, pool.AWAKE), seats - 1):
        atomic("add", board, pool.AWAKE, 1)
        _ask_xla(frame, API_SCHEDULE, context, peek(board, HELPER), board)  # fails only without a pool
    stream = peek(peek(peek(frame, FRAME_ARGUMENTS), 0), BUFFER_DATA)
    pool.run(board, entry, frame, tasks, seats, stream, _attribute(frame, CALL_STREAM))
    return 0


@functools.cache
def _start() -> tuple[np.ndarray | None, list[CFunc]]:
    """Register the handler. Gives the board, if the kernels can run here, and the code to keep alive."""
    if not host.SUPPORTED:
        return None, []
    # Never freed: a helper may still be watching it while Python shuts down.
    allocate = ctypes.CDLL(None).calloc
    allocate.restype = ctypes.c_void_p
    words = KERNELS + 2 * CELLS
    address = (allocate(words + pool.LINE, 8) + 127) // 128 * 128
    board = np.ctypeslib.as_array((ctypes.c_int64 * words).from_address(address))
    llvmlite.binding.add_symbol("jssm_board", address)

    helper, handler = (compile_native(function, "int64(int64)") for function in (pool.linger, _handler))
    board[HELPER] = helper.address
    board[THREADS] = min(thread_count(), pool.MAX_THREADS)  # XLA counts the cores, but not a quota on them
    board[MESSAGE] = ctypes.cast(ctypes.c_char_p(NOT_LOADED), ctypes.c_void_p).value
    try:
        jax.devices("cpu")  # until the backend exists, JAX only queues a registration
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.ctypes))
    except jax.errors.JaxRuntimeError as error:
        warnings.warn(f"this JAX refuses jssm's CPU kernels, so it will run slowly: {error}", stacklevel=1)
        return None, []
    return board, [helper, handler]
