"""How fast the kernels' threads can multiply 16-bit integers when they do nothing else."""

import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jssm.kernels.cpu.ops.plans import BLOCK, tile_lanes, tile_rows
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.simd.instructions import dot_pairs
from jssm.kernels.cpu.simd.macros import Ref, Tile, macro
from jssm.kernels.cpu.simd.vectors import ending_in, load, store
from jssm.machine import thread_count

ROWS = tile_rows(BLOCK)
WIDTH = tile_lanes(ROWS)
STEPS = 1 << 18  # for each task
UNROLLED = 8  # or the loop's own instructions would keep it below the matmul


@macro
def _steps(total: Tile, x: Ref, first: Tile) -> Tile:
    x = ending_in(x, WIDTH)
    for k in range(UNROLLED):
        weights, inputs = load(x, (first + ROWS + k, 0), 1, WIDTH), load(x, (first, k), ROWS, 1)
        total = dot_pairs(total, weights, inputs)
    return total


def _dot_in_registers() -> Task:
    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        x, sums = buffers
        total = load(x, (0, 0), ROWS, WIDTH)
        for turn in range(STEPS // UNROLLED):
            total = _steps(total, x, turn & 1)
        store(sums, (index * ROWS, 0), total)

    return task


@jax.jit
def _multiply(x: jax.Array) -> jax.Array:
    tasks = 8 * thread_count()
    how = Launch(tasks, tasks * STEPS * x.size, [jax.ShapeDtypeStruct((tasks * ROWS, WIDTH), x.dtype)])
    return launch(_dot_in_registers, how, x)[0]


def runs() -> Iterator[float]:
    """Operations per second. Each step is two multiplies and two adds for each sum."""
    x = jnp.ones((ROWS + UNROLLED + 1, WIDTH), jnp.int32)
    while True:
        started = time.perf_counter()
        sums = jax.block_until_ready(_multiply(x))
        yield 4 * STEPS * sums.size / (time.perf_counter() - started)
