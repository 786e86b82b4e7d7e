"""Compiling a Python function to machine code, kept in the user's cache folder."""

import contextlib
import functools
import hashlib
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.compiler_lock import global_compiler_lock

from jssm.cache import cache_folder
from jssm.kernels.cpu import host

llvmlite.binding.initialize_native_asmparser()


@functools.cache
def _build() -> str:
    """Everything besides a function's name that decides its code. Numba's cache sees only one file."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    target = numba.__version__, numba.config.CPU_NAME, sorted(host.FEATURES)
    return hashlib.sha256(sources + repr(target).encode()).hexdigest()


def compile_native(function: Callable[..., Any], signature: str, name: str = "", **names: Any) -> Any:
    """A C function from `function`, with `names` as further globals that `name` identifies.

    Each gets a cache entry of its own, so that concurrent processes never write to a shared index.
    """
    digest = hashlib.sha256((name + _build()).encode()).hexdigest()[:20]
    bound = types.FunctionType(function.__code__, function.__globals__ | names)
    bound.__qualname__ = f"{function.__name__}_{digest}"
    compile_it = functools.partial(numba.cfunc, signature, error_model="numpy", _nrt=False)
    with global_compiler_lock:
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder("kernels"))
        try:
            with contextlib.suppress(OSError, RuntimeError):  # nowhere to write
                return compile_it(cache=True)(bound)
            return compile_it()(bound)
        finally:
            numba.config.CACHE_DIR = theirs
