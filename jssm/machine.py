"""What this process may use."""

from pathlib import Path

import jax
import psutil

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
