"""The kernels that this process has, by the digest with which a program calls each.

A new kernel compiles on another thread while JAX lowers and XLA compiles. A call that comes first waits.
"""

import ctypes
import functools
import hashlib
import pkgutil
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable

import jax
import llvmlite.binding
import numpy as np

from jssm.kernels.cpu.runtime import native
from jssm.kernels.cpu.runtime.board import (
    CELLS,
    COMPILING,
    FAILED,
    HELPER,
    KERNELS,
    LINE,
    MAX_THREADS,
    MESSAGE,
    THREADS,
    WORDS,
)
from jssm.kernels.cpu.simd import host
from jssm.kernels.partitioning import UncoveredError
from jssm.machine import thread_count

TARGET = "jssm_cpu"
NOT_LOADED = b"this program uses a jssm kernel that this process has not compiled"

_lock = threading.RLock()
_names: dict[int, str] = {}  # of the machine code, by digest
_compiling = threading.Lock()


def is_available() -> bool:
    with _lock:
        return _board() is not None


def register(description: str, source: bytes, make: Callable[[], Callable[..., int]]) -> int:
    """Give a kernel's digest. `description` and `source` must identify the function that `make` gives."""
    digest = int.from_bytes(hashlib.sha256(description.encode()).digest()[:7]) + 1
    with _lock:
        if not is_available():
            raise UncoveredError
        if digest not in _names:
            name = native.name_for(description + source.hex())
            if not _load(digest, name):
                # An executor would refuse a caller that outlives the main thread.
                arguments = _enter(digest, name), name, make
                threading.Thread(target=_compile, args=arguments, daemon=False).start()
    return digest


def kernels_in(module_text: str) -> list[tuple[int, str]]:
    """List the kernels that a lowered program calls, for another process to `load_again`."""
    with _lock:
        return [(digest, name) for digest, name in _names.items() if str(digest) in module_text]


def load_again(kernels: Iterable[tuple[int, str]]) -> bool:
    """Say whether the cache still had them all."""
    with _lock:
        return is_available() and all(digest in _names or _load(digest, name) for digest, name in kernels)


def address_of(digest: int) -> int:
    """Wait for a kernel, and give the address of its task."""
    while _cell(digest)[1] == COMPILING:
        time.sleep(0.01)
    return int(_cell(digest)[1])


def _load(digest: int, name: str) -> bool:
    if address := native.load(name):
        _enter(digest, name)[1] = address
    return bool(address)


def _compile(cell: np.ndarray, name: str, make: Callable[[], Callable[..., int]]) -> None:
    try:
        with _compiling:
            cell[1] = native.build(name, make())
    except Exception:
        traceback.print_exc()  # no caller is left to raise it to, and the program's own error cannot hold it
        cell[1] = FAILED


def _enter(digest: int, name: str) -> np.ndarray:
    cell = _cell(digest)
    cell[0], _names[digest] = digest, name
    return cell


def _cell(digest: int) -> np.ndarray:
    """Find the pair of the table that has this digest, or the empty one that is to have it."""
    board = _board()
    assert board is not None
    table = board[KERNELS:].reshape(CELLS, 2)
    cells = (table[i % CELLS] for i in range(digest, digest + CELLS))
    return next(cell for cell in cells if cell[0] in (0, digest))


@functools.cache
def _board() -> np.ndarray | None:
    """Register the handler. Give the board, if the kernels can run here."""
    if not host.SUPPORTED:
        return None
    # Never freed: a helper may still be watching it while Python shuts down.
    allocate = ctypes.CDLL(None).calloc
    allocate.restype = ctypes.c_void_p
    address = (allocate(WORDS + LINE, 8) + 127) // 128 * 128
    board = np.ctypeslib.as_array((ctypes.c_int64 * WORDS).from_address(address))
    llvmlite.binding.add_symbol("jssm_board", address)

    board[HELPER], handler = map(_address_of_function, ("pool:linger", "handler:handle"))
    board[THREADS] = min(thread_count(), MAX_THREADS)  # XLA counts the cores, but not a quota on them
    board[MESSAGE] = ctypes.cast(ctypes.c_char_p(NOT_LOADED), ctypes.c_void_p).value
    try:
        jax.devices("cpu")  # until the backend exists, JAX only queues a registration
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(ctypes.c_void_p(handler)))
    except jax.errors.JaxRuntimeError as error:
        warnings.warn(f"this JAX refuses jssm's CPU kernels, so it will run slowly: {error}", stacklevel=1)
        return None
    return board


def _address_of_function(reference: str) -> int:
    name = native.name_for(reference)
    return native.load(name) or native.build(name, pkgutil.resolve_name(f"{__package__}.{reference}"))
