"""The selective scan with one decay for each head, as matrix products over chunks of tokens.

It takes two multiply-adds for each state element and token where the recurrence takes three, and keeps
them in registers. A task takes some channels of one head through time, with its state transposed so that
channels lie along the lanes.
"""

from typing import Any

import jax

from jssm.kernels.cpu.elementary import exp, silu, softplus
from jssm.kernels.cpu.ffi import Launch, Task, launch
from jssm.kernels.cpu.host import LANES
from jssm.kernels.cpu.macros import Ref, Tile, macro
from jssm.kernels.cpu.simd import (
    as_rows,
    ending_in,
    fma,
    full,
    iota,
    load,
    load_column,
    part,
    prefetch,
    scratch,
    shape,
    store,
    where,
)
from jssm.kernels.cpu.small import ROWS, copy_transposed
from jssm.kernels.shapes import pad_to_multiple

CHUNK = 16
MAX_SIZE = 512  # the state is kept on the stack


def chunked_scan(weights: Any, state: jax.Array, inputs: Any, aliases: dict[int, int]) -> Any:
    """For a head width and a state size that are whole vectors."""
    (x, dt, b, c, gate, decay, length), (heads, width, size) = inputs, state.shape
    steps, lanes = len(x), LANES if width % (2 * LANES) else 2 * LANES
    x, gates, dt, decays, b, c = in_whole_chunks(
        [x, x if gate is None else gate], [dt, dt if decay is None else decay, b, c]
    )
    how = Launch(heads * width // lanes, 2 * len(x) * state.size, [state, x], aliases)
    operands = state, *weights, x, dt, decays, b, c, overlaps_of(b, c), gates, length[None]
    options = {"size": size, "lanes": lanes, "gated": gate is not None, "given": decay is not None}
    state, y = launch(_scan_chunks, how, *operands, **options)
    return state, y[:steps].reshape(steps, heads, width)


def in_whole_chunks(by_channel: list[jax.Array], by_head: list[jax.Array]) -> list[jax.Array]:
    """The first as (T, channels), and the others with their heads or groups before T."""
    flat = [pad_to_multiple(each.reshape(len(each), -1), 0, CHUNK) for each in by_channel]
    return flat + [pad_to_multiple(each, 0, CHUNK).swapaxes(0, 1) for each in by_head]


def overlaps_of(b: jax.Array, c: jax.Array) -> jax.Array:
    groups, steps, size = b.shape
    how = Launch(
        groups * steps // CHUNK, CHUNK * b.size, [jax.ShapeDtypeStruct((groups, steps, CHUNK), b.dtype)]
    )
    return launch(_overlaps, how, b, c, size=size)[0]


@macro
def prefetch_rows(step: Tile, channel: Tile, lanes: int, *streams: Ref) -> None:
    for stream in streams:
        prefetch(stream, (step, channel), 0, 4 * lanes)


def _overlaps(size: int) -> Task:
    """c[i] . b[j] for the tokens of each chunk, which all heads of a group share."""

    def task(index: int, buffers: Any) -> None:
        b, c, overlaps = buffers
        b, c, overlaps = as_rows(b, size), as_rows(c, size), as_rows(overlaps, CHUNK)
        first, b_columns = index * CHUNK, scratch(size, CHUNK)
        copy_transposed(b_columns, part(b, (first, 0), CHUNK, size))
        for i in range(first, first + CHUNK, ROWS):
            sums = full(0, ROWS, CHUNK)
            for n in range(size):
                sums = fma(load(c, (i, n), ROWS, 1), load(b_columns, (n, 0), 1, CHUNK), sums)
            store(overlaps, (i, 0), sums)

    return task


def _scan_chunks(size: int, lanes: int, gated: bool, given: bool) -> Task:
    @macro
    def finish(y: Tile, gate: Tile) -> Tile:
        return y * silu(gate) if gated else y

    def task(index: int, buffers: Any) -> None:
        old, a, dt_bias, skip, x, dt, decays, b, c, overlaps, gate, lengths, new, y = buffers
        old, new, b, c = as_rows(old, size), as_rows(new, size), ending_in(b, size), ending_in(c, size)
        (steps, channels), length, channel = shape(x), load(lengths, 0), index * lanes
        head, group = channel * shape(dt)[0] // channels, channel * shape(b)[0] // channels
        state, inputs, outputs = scratch(size, lanes), scratch(CHUNK, lanes), scratch(CHUNK, lanes)
        mixing, per_step = scratch(CHUNK, CHUNK), scratch(2, CHUNK)
        copy_transposed(state, part(old, (channel, 0), lanes, size))

        for first in range(0, length, CHUNK):
            count = min(CHUNK, length - first)
            delta = load(dt, (head, first), 1, CHUNK)
            delta = delta if given else softplus(delta + load(dt_bias, head))
            store(
                per_step,
                (0, 0),
                load(decays, (head, first), 1, CHUNK) if given else exp(delta * load(a, head)),
            )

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
                prefetch_rows(first + i + CHUNK, channel, lanes, x, gate, y)

            for n in range(0, size, ROWS):
                sums = load(state, (n, 0), ROWS, lanes) * since_start
                for j in range(count):
                    sums = fma(
                        load_column(b, (group, first + j, n), ROWS), load(inputs, (j, 0), 1, lanes), sums
                    )
                store(state, (n, 0), sums)

        for step in range(length, steps):
            store(y, (step, channel), full(0, 1, lanes))
        copy_transposed(part(new, (channel, 0), lanes, size), state)

    return task
