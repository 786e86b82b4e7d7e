"""What this process may use."""

import contextlib
import gc
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import loky
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jssm.forks import require_own_runtime

Device = Any  # `jax.Device` has no stubs

ALIGNMENT = 64  # JAX uses a host array in place if it is aligned to this
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def default_device() -> Device:
    """Give the device that new arrays go to. `jax.default_device` may name it, or only its platform."""
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def to_device[T](tree: T) -> T:
    """Put weights on the default device, in place if that can be.

    Unless it is JAX's first device, they are committed to it. Otherwise each call from outside the
    `jax.default_device` block would copy them all to the first.
    """
    device = default_device()
    return jax.device_put(tree, None if device == jax.local_devices()[0] else device, may_alias=True)


def beside(weights: object) -> contextlib.AbstractContextManager[object]:
    """Within this context, the default device is one that these weights are committed to, if they are."""
    first = jax.tree.leaves(weights)[0]
    if isinstance(first, jax.core.Tracer) or not getattr(first, "committed", False):
        return contextlib.nullcontext()
    if default_device() in (devices := first.sharding.addressable_devices):
        return contextlib.nullcontext()  # naming it would have every function traced again
    return jax.default_device(min(devices, key=lambda device: device.id))


def free_memory() -> int:
    """Count the bytes that new arrays can take on the default device."""
    require_own_runtime()
    if stats := default_device().memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return max(min([psutil.virtual_memory().available, *_free_in_cgroups(), *_free_in_rlimits()]), 0)


def _free_in_cgroups() -> Iterator[int]:
    """Give what is free under the limit of this process's group and of each above it.

    Cached files do not count as used.
    """
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, limit_file, used = CGROUPS, "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):  # version 1
            root, limit_file, used = CGROUPS / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
        else:
            continue
        own = Path(name.lstrip("/"))
        for group in (root / each for each in (own, *own.parents)):  # a container sees only some of them
            with contextlib.suppress(OSError, ValueError):  # it has no limit
                limit = int((group / limit_file).read_text())
                yield limit - _used_in_cgroup(group, used)


def _used_in_cgroup(group: Path, kinds: tuple[str, ...]) -> int:
    if not (path := group / "memory.stat").exists():
        return psutil.Process().memory_info().rss
    sizes = dict(line.split() for line in path.read_text().splitlines())
    return sum(int(sizes.get(kind, 0)) for kind in kinds)


def _free_in_rlimits() -> Iterator[int]:
    """Give what is free under `ulimit -v` and `ulimit -d`."""
    if psutil.LINUX:
        process = psutil.Process()
        for kind, used in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - getattr(process.memory_info(), used)


def require_memory(size: int, what: str, advice: str) -> None:
    """Refuse what would not fit. In a traced program it does nothing, since the memory may be elsewhere."""
    _require_memory_p.bind(size=size, what=what, advice=advice)


def _require_memory_now(size: int, what: str, advice: str) -> list[None]:
    if size > (free := free_memory()):
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free: {advice}"
        )
    return []


_require_memory_p = Primitive("jssm_require_memory")
_require_memory_p.multiple_results = True
_require_memory_p.def_impl(_require_memory_now)
_require_memory_p.def_abstract_eval(lambda **_: [])
mlir.register_lowering(_require_memory_p, lambda context, **_: [])


def allocate(types: list[jax.ShapeDtypeStruct]) -> list[np.ndarray]:
    """Make arrays that JAX can use in place, in one allocation, for which NumPy asks for huge pages."""
    sizes = [each.size * each.dtype.itemsize for each in types]
    starts = np.cumsum([0] + [size + -size % ALIGNMENT for size in sizes])
    memory = np.empty(starts[-1] + mmap.PAGESIZE, np.uint8)
    memory = memory[-memory.ctypes.data % mmap.PAGESIZE :]
    return [
        np.ndarray(each.shape, each.dtype, memory, start) for each, start in zip(types, starts, strict=False)
    ]


def fetch(x: jax.Array) -> np.ndarray:
    """Give an array on the host. With several processes, all must call this."""
    return multihost_utils.process_allgather(x, tiled=True) if _is_remote(x) else np.asarray(x)


def _is_remote(x: object) -> bool:
    return isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)


def to_host[T](tree: T) -> T:
    return jax.tree.map(fetch, tree)


def borrow_on_host[T](tree: T) -> T:
    """Do as `to_host` does, but keep nothing: JAX holds an array's copy on the host as long as the array."""
    gc.collect(0)  # JAX frees the earlier copies only at a collection
    return jax.tree.map(_borrow, tree)


def _borrow(x: jax.Array) -> np.ndarray:
    if not isinstance(x, jax.Array) or _is_remote(x):
        return fetch(x)

    def read(shard: jax.Array) -> np.ndarray:
        return np.asarray(jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard]))

    if x.is_fully_replicated:
        return read(x.addressable_data(0))
    whole = np.empty(x.shape, x.dtype)
    for shard in x.addressable_shards:
        if shard.replica_id == 0:
            as_bits(whole)[shard.index] = as_bits(read(shard.data))
    return whole


def as_bits(array: np.ndarray) -> np.ndarray:
    """View an array as unsigned integers, since NumPy copies JAX's own dtypes an item at a time."""
    return array.view(f"u{array.itemsize}")


def agreed[Number: (int, float)](value: Number) -> Number:
    """Give the first process's number, so that all take the same decisions."""
    if jax.process_count() == 1:
        return value
    words = np.array([value], np.float64).view(np.uint32)  # JAX would round 64 bits to 32
    return type(value)(multihost_utils.broadcast_one_to_all(words).view(np.float64).item())


def agreed_flags(flags: np.ndarray) -> np.ndarray:
    """Give the first process's array of booleans, of whatever length."""
    if jax.process_count() == 1:
        return flags
    size = agreed(len(flags))
    return (
        np.asarray(multihost_utils.broadcast_one_to_all(np.resize(flags, size)), bool) if size else flags[:0]
    )


def bytes_on_one_device(abstract: object) -> int:
    def size(leaf: jax.ShapeDtypeStruct) -> int:
        shape = leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape
        return math.prod(shape) * jax.dtypes.itemsize_bits(leaf.dtype) // 8

    return sum(map(size, jax.tree.leaves(abstract)))


def thread_count() -> int:
    """Count the physical cores that this process may use, counting a container's quota.

    `JSSM_THREADS` overrides it.
    """
    if not (given := os.environ.get("JSSM_THREADS", "").strip()):
        usable = loky.cpu_count()
        return min(usable, psutil.cpu_count(logical=False) or usable)
    if not given.isdecimal() or not int(given):
        raise ValueError(f"JSSM_THREADS must be a count of 1 or more, not {given!r}")
    return int(given)
