"""What this process may use."""

import math
import os
from pathlib import Path
from typing import Any

import jax
import loky
import numpy as np
import psutil
from jax.experimental import multihost_utils

CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Bytes that new arrays can take on the default device."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    free, limit = psutil.virtual_memory().available, CGROUP / "memory.max"
    if limit.exists() and (text := limit.read_text().strip()).isdigit():  # a container's
        return min(free, int(text) - psutil.Process().memory_info().rss)
    return free


def require_memory(size: int, what: str, advice: str) -> None:
    if size > (free := free_memory()):
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free: {advice}"
        )


def to_host(tree: Any) -> Any:
    """As NumPy arrays. With several processes, all must call this."""

    def fetch(x: Any) -> np.ndarray:
        remote = isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)
        return multihost_utils.process_allgather(x, tiled=True) if remote else np.asarray(x)

    return jax.tree.map(fetch, tree)


def agreed(value: Any) -> Any:
    """The first process's number, so that all take the same decisions."""
    if jax.process_count() == 1:
        return value
    words = np.array([value], np.float64).view(np.uint32)  # JAX would round 64 bits to 32
    return type(value)(multihost_utils.broadcast_one_to_all(words).view(np.float64).item())


def bytes_on_one_device(abstract: Any) -> int:
    def size(leaf: Any) -> int:
        shape = leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape
        return math.prod(shape) * jax.dtypes.itemsize_bits(leaf.dtype) // 8

    return sum(map(size, jax.tree.leaves(abstract)))


def thread_count() -> int:
    """The cores that this process may use, counting a container's quota. `JSSM_THREADS` overrides it."""
    return int(os.environ.get("JSSM_THREADS") or loky.cpu_count())
