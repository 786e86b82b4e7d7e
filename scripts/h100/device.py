"""An H100 SXM that programs can be compiled for. It needs jssm's `h100` extra."""

import ctypes
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# The figures are those of XLA's own device specifications.
_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


@functools.cache
def mesh(model: int = 1) -> Mesh:
    """Give a mesh of compile-only chips along the `model` axis."""
    chips = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology=f"1x1x{model}")
    return Mesh(np.array(chips.devices).reshape(1, model), ("data", "model"))


def placed[T](tree: T) -> T:
    """Give the shapes of a tree's arrays, on the one chip."""
    sharding = NamedSharding(mesh(), PartitionSpec())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def compiled_text(function: Callable[..., object], *args: object, donated: tuple[int, ...] = ()) -> str:
    """Give the optimized HLO of a call with arguments of these shapes."""
    return jax.jit(function, donate_argnums=donated).lower(*placed(args)).compile().as_text() or ""


def spilled_bytes(function: Callable[..., object], *args: object) -> list[tuple[str, int]]:
    """Compile a call, and give each Pallas kernel's name with the bytes of registers that `ptxas` spills.

    A kernel that this process has compiled before is left out.
    """
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    # The report is printed by a library in C++, past `sys.stdout`.
    with tempfile.TemporaryFile("w+") as report:
        sys.stdout.flush()
        stdout = os.dup(1)
        os.dup2(report.fileno(), 1)
        try:
            compiled_text(function, *args)
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(stdout, 1)
            os.close(stdout)
        report.seek(0)
        found = re.findall(
            r"properties for (\w+)_mosaic_gpu_kernel\n.* (\d+) bytes spill stores", report.read()
        )
    return [(name, int(size)) for name, size in found]
