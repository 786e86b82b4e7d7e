"""Compiling a Python function to machine code, kept in the user's cache folder."""

import functools
import hashlib
import inspect
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path

import llvmlite.binding
import numba
from numba.core import serialize, sigutils
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult

from jssm.cache import DiskCache, cache_folder, digest_of_sources
from jssm.kernels.cpu.simd import host

llvmlite.binding.initialize_native_asmparser()

_disk_cache = functools.cache(DiskCache)


def compile_native(
    function: Callable[..., object], signature: str, key: str = "", names: Mapping[str, object] | None = None
) -> CFunc:
    """Compile a C function from `function`, with `names` as further globals, which `key` must identify."""
    digest = hashlib.sha256((key + toolchain_digest()).encode())
    bound = types.FunctionType(function.__code__, function.__globals__ | dict(names or {}))
    bound.__qualname__ = f"{function.__name__}_{digest.hexdigest()[:20]}"
    options = {"error_model": "numpy", "_nrt": False}
    compiled = CFunc(bound, sigutils.normalize_signature(signature), locals={}, options=options)
    compiled._cache = _Entry(bound.__qualname__)
    compiled.compile()
    return compiled


def source_digest(function: Callable[..., object]) -> str:
    """Give a digest of the file that defines `function`, which may lie outside this package."""
    return _file_digest(Path(inspect.getfile(function))).hex()


class _Entry:
    """Stands in for Numba's cache, which runs damaged code, and reads only a folder that it can write."""

    def __init__(self, key: str) -> None:
        self._cache, self._key = _disk_cache(cache_folder("kernels")), key

    def load_overload(self, signature: object, context: BaseContext) -> CompileResult | None:
        context.refresh()
        stored = self._cache.get(self._key)
        return CompileResult._rebuild(context, *pickle.loads(stored)) if stored else None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        if not result.library.has_dynamic_globals:  # addresses of this process
            self._cache.put(self._key, serialize.dumps(result._reduce()))


@functools.cache
def toolchain_digest() -> str:
    """Covers the compilers, their target, and the code that any kernel may call."""
    config = numba.config
    compilers = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    processor = config.CPU_NAME or llvmlite.binding.get_host_cpu_name(), sorted(host.FEATURES)
    target = llvmlite.binding.get_process_triple(), processor, int(config.OPT), config.BOUNDSCHECK
    return digest_of_sources(Path(__file__).parents[2], repr((compilers, target)))


@functools.cache
def _file_digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
