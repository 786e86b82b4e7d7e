"""What the processor can do. Numba's variables `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` choose another."""

import os
import platform

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import __cpu_features__

NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()


def _features() -> str:
    """LLVM's detection leaves out Arm's dot product, and NumPy's has it."""
    if "NUMBA_CPU_FEATURES" in os.environ or NAME == "generic":
        return os.environ.get("NUMBA_CPU_FEATURES", "")
    return llvm.get_host_cpu_features().flatten() + ",+dotprod" * __cpu_features__.get("ASIMDDP", False)


LLVM_FEATURES = _features()
FEATURES = frozenset(flag[1:] for flag in LLVM_FEATURES.split(",") if flag.startswith("+"))

ARM = platform.machine().lower() in ("aarch64", "arm64")
SUPPORTED = os.name == "posix" and (ARM or platform.machine().lower() in ("x86_64", "amd64"))

LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4
"""32-bit numbers in a vector register."""

ACCUMULATORS = 16 if LANES == 16 or ARM else 8
"""Half of the vector registers: enough sums in flight to hide a multiply's latency."""

VECTOR_REGISTER = "w" if ARM else "v"
"""Its name in a constraint of inline assembly."""

PREFETCH = 8192
"""Bytes to ask for ahead of a stream: what one core can read while a request is out to memory."""

VNNI = "avx512vnni" in FEATURES if LANES == 16 else "avxvnni" in FEATURES
CONVERTS_HALVES = ARM or "f16c" in FEATURES

FUSED_BYTE_DOT_BITS = 8 if VNNI else 7 if "dotprod" in FEATURES else 0
"""The widest unsigned codes that one instruction multiplies by signed bytes and adds up."""

BYTE_DOT_BITS = FUSED_BYTE_DOT_BITS or (7 if LANES > 4 else 0)
"""The same in a few instructions, without overflow."""
