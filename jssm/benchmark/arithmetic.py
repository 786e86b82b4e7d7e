"""How fast the kernels' threads can multiply integers when they do nothing else."""

import functools
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jssm.kernels.cpu.ops.plans import BLOCK, tile_lanes, tile_rows
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.simd import host
from jssm.kernels.cpu.simd.instructions import dot_halves, dot_pairs, dot_quads
from jssm.kernels.cpu.simd.macros import Ref, Tile, macro
from jssm.kernels.cpu.simd.vectors import ending_in, load, store
from jssm.machine import thread_count

ROWS = tile_rows(BLOCK)
WIDTH = tile_lanes(ROWS)
STEPS = 1 << 18  # for each task
UNROLLED = 8  # or the loop's own instructions would keep it below the matmul
PASSES = 5


def _dot_in_registers(bits: int) -> Task:
    multiply = dot_pairs if bits == 16 else dot_quads if host.FUSED_BYTE_DOT_BITS else dot_halves

    @macro
    def steps(total: Tile, x: Ref, first: Tile) -> Tile:
        x = ending_in(x, WIDTH)
        for k in range(UNROLLED):
            total = multiply(total, load(x, (first + ROWS + k, 0), 1, WIDTH), load(x, (first, k), ROWS, 1))
        return total

    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        x, sums = buffers
        total = load(x, (0, 0), ROWS, WIDTH)
        for turn in range(STEPS // UNROLLED):
            total = steps(total, x, turn & 1)
        store(sums, (index * ROWS, 0), total)

    return task


@functools.partial(jax.jit, static_argnames="bits")
def _multiply(x: jax.Array, bits: int) -> jax.Array:
    tasks = 16 * thread_count()
    how = Launch(tasks, tasks * STEPS * x.size, [jax.ShapeDtypeStruct((tasks * ROWS, WIDTH), x.dtype)])
    return launch(_dot_in_registers, how, x, bits=bits)[0]


def runs(bits: int = 16) -> Iterator[float]:
    """Give operations per second on integers of 16 or 8 bits, each the best of several passes."""
    x = jnp.ones((ROWS + UNROLLED + 1, WIDTH), jnp.int32)
    bits = bits if host.BYTE_DOT_BITS else 16

    def rate() -> float:
        started = time.perf_counter()
        sums = jax.block_until_ready(_multiply(x, bits))
        # A step is a multiply and an add for each integer of a word.
        return 2 * (32 // bits) * STEPS * sums.size / (time.perf_counter() - started)

    while True:
        yield max(rate() for _ in range(PASSES))
