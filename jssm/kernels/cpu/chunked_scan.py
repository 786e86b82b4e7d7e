"""The selective scan with one decay for each head, as matrix products over chunks of tokens.

It takes two multiply-adds for each state element and token where the recurrence takes three, and keeps
them in registers. A task takes some channels of one head through time, with its state transposed so that
channels lie along the lanes.
"""

from typing import Any

import jax

from jssm.kernels.cpu.elementary import exp, silu, softplus
from jssm.kernels.cpu.ffi import Launch, Task, launch
from jssm.kernels.cpu.host import ACCUMULATORS, LANES
from jssm.kernels.cpu.macros import Ref, Tile, macro
from jssm.kernels.cpu.simd import (
    as_rows,
    ending_in,
    fma,
    full,
    iota,
    load,
    load_column,
    prefetch,
    scratch,
    shape,
    store,
    transpose,
    where,
)
from jssm.kernels.shapes import pad_to_multiple

CHUNK = 16
ROWS = min(ACCUMULATORS // 2, LANES)


def chunked_scan(weights: Any, state: jax.Array, inputs: Any, aliases: dict[int, int]) -> Any:
    """For a head width and a state size that are whole vectors."""
    (x, dt, b, c, gate, length), (heads, width, size) = inputs, state.shape
    steps, lanes = len(x), LANES if width % (2 * LANES) else 2 * LANES
    x, gates = (
        pad_to_multiple(each.reshape(steps, -1), 0, CHUNK) for each in (x, x if gate is None else gate)
    )
    dt, b, c = (pad_to_multiple(each, 0, CHUNK).swapaxes(0, 1) for each in (dt, b, c))

    result = jax.ShapeDtypeStruct((*b.shape[:2], CHUNK), b.dtype)
    how = Launch(len(b) * len(x) // CHUNK, CHUNK * b.size, [result])
    (overlaps,) = launch(_overlaps, how, b, c, size=size)
    how = Launch(heads * width // lanes, 2 * len(x) * state.size, [state, x], aliases)
    operands = state, *weights, x, dt, b, c, overlaps, gates, length[None]
    state, y = launch(_scan_chunks, how, *operands, size=size, lanes=lanes, gated=gate is not None)
    return state, y[:steps].reshape(steps, heads, width)


def _overlaps(size: int) -> Task:
    """c[i] . b[j] for the tokens of each chunk, which all heads of a group share."""

    def task(index: int, buffers: Any) -> None:
        b, c, overlaps = buffers
        b, c, overlaps = as_rows(b, size), as_rows(c, size), as_rows(overlaps, CHUNK)
        first, b_columns = index * CHUNK, scratch(size, CHUNK)
        for j in range(0, CHUNK, LANES):
            for n in range(0, size, LANES):
                store(b_columns, (n, j), transpose(load(b, (first + j, n), LANES, LANES)))
        for i in range(first, first + CHUNK, ROWS):
            sums = full(0, ROWS, CHUNK)
            for n in range(size):
                sums = fma(load(c, (i, n), ROWS, 1), load(b_columns, (n, 0), 1, CHUNK), sums)
            store(overlaps, (i, 0), sums)

    return task


def _scan_chunks(size: int, lanes: int, gated: bool) -> Task:
    @macro
    def finish(y: Tile, gate: Tile) -> Tile:
        return y * silu(gate) if gated else y

    @macro
    def prefetch_next_chunk(step: Tile, channel: Tile, *streams: Ref) -> None:
        for stream in streams:
            prefetch(stream, (step + CHUNK, channel), 0, 4 * lanes)

    def task(index: int, buffers: Any) -> None:
        old, a, dt_bias, skip, x, dt, b, c, overlaps, gate, lengths, new, y = buffers
        old, new, b, c = as_rows(old, size), as_rows(new, size), ending_in(b, size), ending_in(c, size)
        (steps, channels), length, channel = shape(x), load(lengths, 0), index * lanes
        head, group = channel * shape(dt)[0] // channels, channel * shape(b)[0] // channels
        state, inputs, outputs = scratch(size, lanes), scratch(CHUNK, lanes), scratch(CHUNK, lanes)
        mixing, per_step = scratch(CHUNK, CHUNK), scratch(2, CHUNK)
        for p in range(0, lanes, LANES):
            for n in range(0, size, LANES):
                store(state, (n, p), transpose(load(old, (channel + p, n), LANES, LANES)))

        for first in range(0, length, CHUNK):
            count = min(CHUNK, length - first)
            delta = softplus(load(dt, (head, first), 1, CHUNK) + load(dt_bias, head))
            store(per_step, (0, 0), exp(delta * load(a, head)))

            # Products of decays, never quotients or differences, so a huge decay harms no later token.
            left, since_start = full(0, 1, CHUNK), full(1, 1, 1)  # of each input; of the state
            for i in range(count):
                decay = load(per_step, (0, i))
                left, since_start = where(iota(CHUNK) < i, left * decay, delta), since_start * decay
                store(
                    mixing,
                    (i, 0),
                    where(iota(CHUNK) <= i, left * load(overlaps, (group, first + i, 0), 1, CHUNK), 0),
                )
                store(per_step, (1, i), since_start)
                store(inputs, (i, 0), load(x, (first + i, channel), 1, lanes))
            store(per_step, (0, 0), left)

            for i in range(0, count, ROWS):
                sums = full(0, ROWS, lanes)
                for n in range(size):
                    sums = fma(load(c, (group, first + i, n), ROWS, 1), load(state, (n, 0), 1, lanes), sums)
                sums = sums * load_column(per_step, (1, i), ROWS)
                for j in range(min(i + ROWS, count)):
                    sums = fma(load(mixing, (i, j), ROWS, 1), load(inputs, (j, 0), 1, lanes), sums)
                store(outputs, (i, 0), sums)
            for i in range(count):
                values, at = load(inputs, (i, 0), 1, lanes), (first + i, channel)
                out = fma(values, load(skip, head), load(outputs, (i, 0), 1, lanes))
                store(y, at, finish(out, load(gate, at, 1, lanes)))
                store(inputs, (i, 0), values * load(per_step, (0, i)))
                prefetch_next_chunk(first + i, channel, x, gate, y)

            for n in range(0, size, ROWS):
                sums = load(state, (n, 0), ROWS, lanes) * since_start
                for j in range(count):
                    sums = fma(
                        load_column(b, (group, first + j, n), ROWS), load(inputs, (j, 0), 1, lanes), sums
                    )
                store(state, (n, 0), sums)

        for step in range(length, steps):
            store(y, (step, channel), full(0, 1, lanes))
        for p in range(0, lanes, LANES):
            for n in range(0, size, LANES):
                store(new, (channel + p, n), transpose(load(state, (n, p), LANES, LANES)))

    return task
