"""Attention over a cache.

Queries that share a key head lie along the lanes, so the softmax needs no step across lanes and the cache
is read as it is stored. Only filled slots are visited, a block at a time, with a running maximum.
Blocks are cut by position, whether a key is cached or new, so how a text is cut into calls changes no bit.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jssm.kernels.attention import NO_SCORE, Inputs, Result, State
from jssm.kernels.cpu.coverage import ATTENTION_ROWS, covers_attention
from jssm.kernels.cpu.ops.documents import as_bounds, first_of, length_of
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.runtime.memory import address, floats_at, peek, poke
from jssm.kernels.cpu.simd.compiler import inlined
from jssm.kernels.cpu.simd.elementary import exp
from jssm.kernels.cpu.simd.host import LANES
from jssm.kernels.cpu.simd.macros import Ref, Tile, macro
from jssm.kernels.cpu.simd.small import clear
from jssm.kernels.cpu.simd.vectors import (
    ending_in,
    fma,
    full,
    load,
    load_column,
    maximum,
    part,
    prefetch,
    scratch,
    shape,
    store,
    where,
)
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.shapes import in_chunks, zero_padding

KEYS = 64  # in a block
ROWS = ATTENTION_ROWS


def sliding_attention(
    weights: None, state: State, inputs: Inputs, *, in_place: bool, compute_dtype: str | None
) -> Result:
    """Multiply in float32 whatever `compute_dtype` allows, since rounding would save nothing here."""
    (keys, values), (q, k, v, position, segments) = state, inputs
    (groups, slots, width), (steps, heads, _) = keys.shape, q.shape
    if not covers_attention(width) or q.size == 0:
        raise UncoveredError
    lanes = LANES if steps * heads // groups <= LANES else 2 * LANES
    queries, query_steps = in_tiles(q, groups, lanes)
    new = k.swapaxes(0, 1), v.swapaxes(0, 1), position[None], as_bounds(segments)

    how = Launch(groups * len(query_steps), 2 * q.size * (slots + steps), [queries])
    (y,) = launch(_attend, how, queries, query_steps, keys, values, *new, width=width, lanes=lanes)
    # Taking y as an operand orders the write after the read, so XLA need not copy the cache.
    how = Launch(groups, 2 * k.size, [keys, values], {0: 0, 1: 1})
    keys, values = launch(_write, how, keys, values, *new, y)
    return (keys, values), zero_padding(from_tiles(y, q.shape), segments.length)


def in_tiles(q: jax.Array, groups: int, lanes: int) -> tuple[jax.Array, jax.Array]:
    """Give the queries as (groups, tiles, width, lanes), and the token of each as (tiles, lanes)."""
    (steps, heads, width), sharing = q.shape, q.shape[1] // groups
    queries = jax.lax.collapse(q.reshape(steps, groups, heads // groups, width).swapaxes(1, 2), 0, 2)
    query_steps = jnp.repeat(jnp.arange(steps, dtype=jnp.int32), sharing)
    return in_chunks(queries, lanes).transpose(2, 0, 3, 1), in_chunks(query_steps, lanes)


def from_tiles(y: jax.Array, like: tuple[int, ...]) -> jax.Array:
    (steps, heads, width), groups = like, len(y)
    y = y.transpose(1, 3, 0, 2).reshape(-1, groups, width)[: steps * heads // groups]
    return y.reshape(steps, -1, groups, width).swapaxes(1, 2).reshape(like)


# A running softmax is (width + 2, lanes): the weighted sum of the values, the top score, and the total.


@inlined
def begin(softmax: Ref) -> None:
    clear(softmax)
    for lane in range(0, shape(softmax)[1], LANES):
        store(softmax, (shape(softmax)[0] - 2, lane), full(NO_SCORE, 1, LANES))


@functools.cache
def finisher(width: int, lanes: int) -> Callable[..., None]:
    @inlined
    def finish(y: Ref, softmax: Ref, is_own: Tile) -> None:
        """Write the results of some lanes."""
        y, softmax = ending_in(y, lanes), ending_in(softmax, lanes)
        for d in range(0, width, ROWS):
            own = load(softmax, (d, 0), ROWS, lanes) * (1 / load(softmax, (width + 1, 0), 1, lanes))
            store(y, (d, 0), where(is_own, own, load(y, (d, 0), ROWS, lanes)))

    return finish


@functools.cache
def absorber(width: int, lanes: int) -> Callable[..., None]:
    @macro
    def starts_of(places: Tile, first: Tile) -> tuple[Tile, ...]:
        return tuple(peek(places, first + i) for i in range(ROWS))

    @macro
    def column_of(starts: tuple[Tile, ...], d: Tile) -> Tile:
        return Tile([load(floats_at(start), d).rows[0] for start in starts])

    @inlined
    def absorb(
        softmax: Ref, queries: Ref, keys: int, values: int, block: int, ages: Tile, window: int
    ) -> None:
        """Take in a block, given where each key and value starts, and the first key's age to each query."""
        softmax, queries, scores = ending_in(softmax, lanes), ending_in(queries, lanes), scratch(KEYS, lanes)
        for key in range(0, block, ROWS):
            sums, starts = full(0, ROWS, lanes), starts_of(keys, key)
            next_keys, next_values = floats_at(starts[0]), floats_at(peek(values, key))
            for d in range(width):
                sums = fma(column_of(starts, d), load(queries, (d, 0), 1, lanes), sums)
                prefetch(next_keys, (2 * width + d) * ROWS, 0, 1)
                prefetch(next_values, d * ROWS, 0, 1)
            store(scores, (key, 0), sums)

        top = old_top = load(softmax, (width, 0), 1, lanes)
        for key in range(block):
            score = where((ages >= key) & (ages <= key + window), load(scores, (key, 0), 1, lanes), -math.inf)
            store(scores, (key, 0), score)
            top = maximum(top, score)
        fade = exp(old_top - top)
        total = load(softmax, (width + 1, 0), 1, lanes) * fade
        for key in range(block):
            share = exp(load(scores, (key, 0), 1, lanes) - top)
            store(scores, (key, 0), share)
            total = total + share
        store(softmax, (width, 0), top)
        store(softmax, (width + 1, 0), total)

        for d in range(0, width, ROWS):
            sums = load(softmax, (d, 0), ROWS, lanes) * fade
            for key in range(block):
                column = load_column(floats_at(peek(values, key)), (d,), ROWS)
                sums = fma(column, load(scores, (key, 0), 1, lanes), sums)
            store(softmax, (d, 0), sums)

    return absorb


def _attend(width: int, lanes: int) -> Task:
    absorb, finish, softmax_rows = absorber(width, lanes), finisher(width, lanes), width + 2

    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        queries, query_steps, cached_keys, cached_values, new_keys, new_values, positions, bounds, y = buffers
        tiles, slots = shape(queries)[1], shape(cached_keys)[1]
        # Later queries see more keys, so early and late tiles alternate to even out the shares.
        group, turn = index // tiles, index % tiles
        tile = turn // 2 if turn % 2 == 0 else tiles - 1 - turn // 2
        asking = part(queries, (group, tile, 0, 0), width, lanes)
        steps, length = load(query_steps, (tile, 0), 1, lanes), length_of(bounds)
        reach = length if tile == tiles - 1 else min(length, load(query_steps, (tile, lanes - 1)) + 1)
        softmax = scratch(softmax_rows, lanes)
        keys = address(scratch(KEYS, 2), (0, 0))  # where each of a block's keys starts
        values = address(scratch(KEYS, 2), (0, 0))

        # Each document among the tile's queries, from the last. Padding's lanes are left unwritten.
        while reach > load(query_steps, (tile, 0)):
            start = first_of(bounds, reach - 1)
            position = -start if start >= 0 else max(load(positions, 0), 0)  # of step 0, in this document
            oldest, end = max(position - slots, 0), position + reach
            slot = oldest % slots
            begin(softmax)
            for boundary in range(oldest // KEYS * KEYS, end, KEYS):
                first = max(boundary, oldest)
                block = min(boundary + KEYS, end) - first
                for key in range(-(-block // ROWS) * ROWS):
                    step = first + min(key, block - 1) - position
                    at = group, slot if step < 0 else step, 0
                    poke(keys, key, address(cached_keys if step < 0 else new_keys, at))
                    poke(values, key, address(cached_values if step < 0 else new_values, at))
                    if key < block:
                        slot = slot + 1 if slot + 1 < slots else 0
                absorb(softmax, asking, keys, values, block, steps - (first - position), slots)
            finish(part(y, (group, tile, 0, 0), width, lanes), softmax, steps < reach)
            reach = start

    return task


def _write() -> Task:
    def task(group: int, buffers: tuple[Ref, ...]) -> None:
        _, _, new_keys, new_values, positions, bounds, _, keys, values = buffers
        (_, slots, width), position, length = shape(keys), load(positions, 0), length_of(bounds)
        begin = first_of(bounds, length - 1)
        if begin >= 0:
            for slot in range(min(position, slots)):
                for d in range(0, width, ROWS):
                    store(keys, (group, slot, d), full(0, 1, ROWS))
                    store(values, (group, slot, d), full(0, 1, ROWS))
            position = -begin
        for step in range(max(length - slots, begin, 0), length):
            slot = (position + step) % slots
            for d in range(0, width, ROWS):
                store(keys, (group, slot, d), load(new_keys, (group, step, d), 1, ROWS))
                store(values, (group, slot, d), load(new_values, (group, step, d), 1, ROWS))

    return task
