"""Machine code: compiled from a Python function, kept in the user's cache folder, and loaded.

Code that is in the cache is loaded without importing Numba, which would take longer than all the rest.
"""

import functools
import importlib.metadata
import os
import sys
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding as llvm

from jssm.cache import DiskCache, cache_folder, digest_of_sources
from jssm.kernels.cpu.simd import host

OPTIMIZATION = {"0": 0, "1": 1, "2": 2}.get(os.environ.get("NUMBA_OPT", ""), 3)

_disk_cache = functools.cache(DiskCache)


def name_for(description: str) -> str:
    """Name some code. The name covers the compilers, their target, and all that a kernel may call."""
    return "jssm_" + digest_of_sources(Path(__file__).parents[2], _toolchain() + description)


def load(name: str) -> int | None:
    """Give the address of a function that is in the cache."""
    code = _disk_cache(cache_folder("kernels")).get(name)
    return _link(name, code) if code else None


def build(name: str, function: Callable[..., int]) -> int:
    """Compile a function of 64-bit integers, keep it in the cache, and give its address."""
    from jssm.kernels.cpu.simd.compiler import as_module

    module, machine = as_module(function, name), _target_machine()
    module.data_layout = str(machine.target_data)
    # The kernels are written in vectors already.
    options = llvm.create_pipeline_tuning_options(speed_level=OPTIMIZATION)
    options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    code = machine.emit_object(module)
    _disk_cache(cache_folder("kernels")).put(name, code)
    return _link(name, code)


def _link(name: str, code: bytes) -> int:
    linker = _linker()
    if not linker.get_function_address(name):
        linker.add_object_file(llvm.ObjectFileRef.from_data(code))
        linker.finalize_object()
    return linker.get_function_address(name)


@functools.cache
def _linker() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())


def _target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        host.NAME, host.LLVM_FEATURES, OPTIMIZATION, reloc="default" if host.ARM else "static", jit=True
    )


@functools.cache
def _toolchain() -> str:
    compilers = sys.implementation.cache_tag, *map(importlib.metadata.version, ("numba", "llvmlite"))
    return repr((compilers, llvm.get_process_triple(), host.NAME, sorted(host.FEATURES), OPTIMIZATION))
