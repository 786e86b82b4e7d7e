"""How fast the kernels' threads can read memory when they do nothing else."""

import functools
import itertools
import time
from collections.abc import Iterator

import jax
import numpy as np

from jssm.formats.gguf.weights import allocate
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.simd.host import PREFETCH
from jssm.kernels.cpu.simd.macros import Ref
from jssm.kernels.cpu.simd.vectors import full, load, prefetch, store

ROW = 1 << 16  # floats for each task

PATTERNS = list(itertools.product((1, 2, 4), (False, True)))
"""The places that a task reads side by side, and whether it prefetches. Processors differ in the best."""


def _sum_rows(streams: int, prefetches: bool) -> Task:
    span, asked = ROW // streams, 256 * prefetches

    def task(row: int, buffers: tuple[Ref, ...]) -> None:
        x, sums = buffers
        total = full(0, 1, 64)
        for column in range(0, span, 64):
            for first in range(0, ROW, span):
                prefetch(x, (row, first + column), PREFETCH, asked)
                total = total + load(x, (row, first + column), 1, 64)
        store(sums, (row, 0), total)

    return task


@functools.partial(jax.jit, static_argnums=(1, 2))
def _read(x: jax.Array, streams: int, prefetches: bool) -> list[jax.Array]:
    how = Launch(len(x), x.size, [jax.ShapeDtypeStruct((len(x), 64), x.dtype)])
    return launch(_sum_rows, how, x, streams=streams, prefetches=prefetches)


def runs(size: int) -> Iterator[float]:
    """Give bytes per second over `size` bytes, allocated as weights are, so that caches help alike.

    Each is the best of several passes, so that it is a ceiling even when the bandwidth varies.
    """
    (buffer,) = allocate([jax.ShapeDtypeStruct((-(-size // (4 * ROW)), ROW), np.float32)])
    buffer.fill(1)
    x = jax.device_put(buffer, may_alias=True)

    def seconds(pattern: tuple[int, bool]) -> float:
        started = time.perf_counter()
        jax.block_until_ready([_read(x, *pattern) for _ in range(2)])
        return (time.perf_counter() - started) / 2

    while True:
        yield x.nbytes / min(map(seconds, 2 * PATTERNS))
