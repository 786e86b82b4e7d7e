"""The selective scan, one token after another.

A channel is one (head, p) pair. A task takes a few channels through time, so their state stays in the
nearest cache and crosses the memory bus once for each call.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jssm.kernels.cpu.coverage import covers_scan
from jssm.kernels.cpu.ops.chunked_scan import MAX_SIZE, chunked_scan
from jssm.kernels.cpu.ops.documents import as_bounds, chunk_length, length_of, starts_document
from jssm.kernels.cpu.ops.pieces import Kind, as_table, for_each_piece
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.runtime.memory import address
from jssm.kernels.cpu.simd.compiler import inlined
from jssm.kernels.cpu.simd.elementary import exp, silu, softplus
from jssm.kernels.cpu.simd.host import LANES, PREFETCH
from jssm.kernels.cpu.simd.macros import Ref, Tile, macro
from jssm.kernels.cpu.simd.small import clear
from jssm.kernels.cpu.simd.vectors import (
    Index,
    as_rows,
    ending_in,
    fma,
    full,
    load,
    part,
    prefetch,
    scratch,
    shape,
    store,
    sum_lanes,
)
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.pieces import Pieces
from jssm.kernels.selective_scan import STEPWISE, Gated, Inputs, Result, State, Weights
from jssm.kernels.shapes import pad_to_multiple

CHANNELS = 64  # for each task
SUMS = CHANNELS * LANES  # a vector for each
TOKENS = 4  # that an element of the state meets while it is in a register, with one decay for each head


def selective_scan(weights: Weights, state: State, inputs: Inputs, *, in_place: bool) -> Result:
    (a, dt_bias, skip), (x, dt, b, c, gate, decay, segments) = jax.tree.leaves(weights), inputs
    (heads, width, size), (steps, groups, _) = state.shape, b.shape
    if state.size == 0 or steps == 0:
        raise UncoveredError
    per_head = a.ndim == 1
    if not covers_scan(heads, width, size, groups, per_head):
        return _scan_padded(weights, state, inputs)

    # The state goes in as it is: a reshape on either side of the call would make XLA copy it in a loop.
    aliases = {0: 0} if in_place else {}
    if per_head and steps > STEPWISE and size <= MAX_SIZE:
        return chunked_scan(weights, state, inputs, aliases)
    x, gates = x.reshape(steps, -1), (x if gate is None else gate).reshape(steps, -1)
    operands = (
        state,
        a,
        dt_bias,
        skip,
        x,
        dt,
        dt if decay is None else decay,
        b,
        c,
        gates,
        as_bounds(segments),
    )
    how = Launch(-(-heads * width // CHANNELS), 3 * steps * state.size, [state, x], aliases, streams=True)
    state, y = launch(
        _scan, how, *operands, size=size, per_head=per_head, gated=gate is not None, given=decay is not None
    )
    return state, y.reshape(steps, heads, width)


def scan_pieces(weights: Weights, pool: jax.Array, inputs: tuple[Gated, Pieces], *, in_place: bool) -> Result:
    ((x, dt, b, c, gate), pieces), (rows, heads, width, size) = inputs, pool.shape
    steps, per_head, tasks = len(x), weights.a.ndim == 1, -(-heads * width // CHANNELS)
    if not covers_scan(heads, width, size, b.shape[1], per_head):
        raise UncoveredError
    x, gate, table = x.reshape(steps, -1), gate.reshape(steps, -1), as_table(pieces, steps, tasks)
    how = Launch(tasks * len(pieces.rows), 3 * steps * pool.size // rows, [pool, x], {0: 0}, streams=1 / rows)
    operands = pool, *jax.tree.leaves(weights), x, dt, dt, b, c, gate, table
    tokens = TOKENS if per_head and steps >= TOKENS else 1
    pool, y = launch(_scan_pieces, how, *operands, size=size, per_head=per_head, tokens=tokens)
    return pool, y.reshape(steps, heads, width)


def _scan_padded(weights: Weights, state: State, inputs: Inputs) -> Result:
    """Take any other shape: every channel becomes a head, and all sizes are padded to whole vectors."""
    (a, dt_bias, skip), (x, dt, b, c, gate, decay, segments) = jax.tree.leaves(weights), inputs
    (heads, width, size), groups = state.shape, b.shape[1]

    def spread(array: jax.Array, axis: int) -> jax.Array:
        """Join the axes (H, P or 1) from `axis` on."""
        before, after = array.shape[:axis], array.shape[axis + 2 :]
        full = jnp.broadcast_to(array, (*before, heads, width, *after))
        padded = pad_to_multiple(full.reshape(*before, groups, -1, *after), axis + 1, LANES)
        return jax.lax.collapse(padded, axis, axis + 2)

    def gather(array: jax.Array, axis: int) -> jax.Array:
        before, after = array.shape[:axis], array.shape[axis + 2 :]
        grouped = array.reshape(*before, groups, -1, *after)
        real = jax.lax.slice_in_dim(grouped, 0, heads // groups * width, axis=axis + 1)
        return real.reshape(*before, heads, width, *after)

    a = jnp.broadcast_to(a.reshape(heads, 1, -1), state.shape)
    a, state, b, c = (pad_to_multiple(each, -1, LANES) for each in (a, state, b, c))
    weights = Weights(spread(a, 0), spread(dt_bias[:, None], 0), spread(skip[:, None], 0))
    x, gate = jax.tree.map(lambda each: spread(each, 1)[..., None], (x, gate))
    if decay is not None:
        decay = jnp.broadcast_to(decay.reshape(len(x), heads, 1, -1), (len(x), heads, 1, size))
        decay = spread(pad_to_multiple(decay, -1, LANES), 1)
    inputs = Inputs(x, spread(dt[..., None], 1), b, c, gate, decay, segments)
    state, y = selective_scan(weights, spread(state, 0)[:, None], inputs, in_place=True)
    return gather(state, 0)[..., :size], gather(y, 1)


@functools.cache
def _stepper(size: int, per_head: bool, gated: bool, given: bool, tokens: int) -> Callable[..., None]:
    """Make what takes a task's channels through so many tokens. Any number gives the same bits."""

    @macro
    def of_heads(ref: Ref, index: Index) -> Tile:
        return full(load(ref, index, 1, 1 if per_head else LANES), 1, LANES)

    @macro
    def exponent(a: Ref, decays: Ref, step: Tile, head: Tile, delta: Tile) -> Tile:
        """Give as much of the decay as all of a channel's state shares."""
        if not per_head:
            return delta
        return of_heads(decays, (step, head)) if given else exp(delta * load(a, head))

    @macro
    def decay(a: Ref, decays: Ref, step: Tile, at: tuple[Tile, Tile], shared: Tile) -> Tile:
        if per_head:
            return shared
        return (
            load(decays, (step, *at), 1, LANES)
            if given
            else exp(shared * load(ending_in(a, size), at, 1, LANES))
        )

    @macro
    def finish(y: Tile, gate: Tile) -> Tile:
        return y * silu(gate) if gated else y

    @macro
    def advanced(
        totals: Tile, rates: Tile, drives: Tile, refs: tuple[Ref, ...], at: tuple[Tile, ...]
    ) -> Tile:
        """Take one vector of the state through the tokens, and add to each one's sum."""
        (source, new, a, decays, b, c), (step, group, channel, n) = refs, at
        state, sums = load(source, (channel, n), 1, LANES), []
        for t in range(tokens):
            total, rate, drive = (Tile([each.rows[t]]) for each in (totals, rates, drives))
            written = drive * load(b, (step + t, group, n), 1, LANES)
            state = fma(state, decay(a, decays, step + t, (channel, n), rate), written)
            sums += fma(state, load(c, (step + t, group, n), 1, LANES), total).rows
        store(new, (channel, n), state)
        return Tile(sums)

    @inlined
    def advance(source: Ref, new: Ref, buffers: tuple[Ref, ...], first: int, count: int, step: int) -> None:
        _, a, dt_bias, skip, x, dt, decays, b, c, gate, _, _, y = buffers
        head_dim, group_width = shape(x)[1] // shape(dt)[1], shape(x)[1] // shape(b)[1]
        deltas, drives, shared = (
            scratch(tokens, CHANNELS),
            scratch(tokens, CHANNELS),
            scratch(tokens, CHANNELS),
        )
        sums, refs = scratch(tokens, SUMS), (source, new, a, decays, b, c)
        # Three short loops overlap their long chains of arithmetic better than one loop would.
        for i in range(0, count, LANES):
            head = (first + i) // head_dim
            for t in range(tokens):
                if per_head and i and (first + i) % head_dim:
                    store(shared, (t, i), load(shared, (t, i - LANES), 1, LANES))
                    store(deltas, (t, i), load(deltas, (t, i - LANES), 1, LANES))
                else:
                    delta = of_heads(dt, (step + t, head))
                    delta = delta if given else softplus(delta + of_heads(dt_bias, head))
                    store(deltas, (t, i), delta)
                    store(shared, (t, i), exponent(a, decays, step + t, head, delta))
                store(
                    drives, (t, i), load(deltas, (t, i), 1, LANES) * load(x, (step + t, first + i), 1, LANES)
                )
        for vector in range(0, count, LANES):
            group = (first + vector) // group_width
            for i in range(vector, vector + LANES):
                drive, rate = load(drives, (0, i), tokens, 1), load(shared, (0, i), tokens, 1)
                totals = full(0, tokens, LANES)
                for n in range(0, size, LANES):
                    totals = advanced(totals, rate, drive, refs, (step, group, first + i, n))
                    prefetch(source, (first + i, n), PREFETCH, 1)
                store(sums, (0, i * LANES), totals)
        for i in range(0, count, LANES):
            skips = of_heads(skip, (first + i) // head_dim)
            for t in range(tokens):
                at, own = (step + t, first + i), part(sums, (t, i * LANES), LANES, LANES)
                out = fma(load(x, at, 1, LANES), skips, sum_lanes(load(own, (0, 0), LANES, LANES)))
                store(y, at, finish(out, load(gate, at, 1, LANES)))

    return advance


def _scan(size: int, per_head: bool, gated: bool, given: bool, tokens: int = 1) -> Task:
    by_one, by_several = (_stepper(size, per_head, gated, given, each) for each in (1, tokens))

    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        old, _, _, _, x, _, _, _, _, _, bounds, new, y = buffers
        old, new = as_rows(old, size), as_rows(new, size)
        (steps, channels), length, first = shape(x), length_of(bounds), index * CHANNELS
        count, step = min(CHANNELS, channels - first), 0
        while step < length:
            source = old if step == 0 else new
            if starts_document(bounds, step):
                clear(part(new, (first, 0), count, size))
                source = new
            if tokens > 1 and chunk_length(bounds, step, tokens) == tokens:
                by_several(source, new, buffers, first, count, step)
                step += tokens
            else:
                by_one(source, new, buffers, first, count, step)
                step += 1

        for channel in range(first, first + count, LANES):
            for step in range(length, steps):
                store(y, (step, channel), full(0, 1, LANES))
        if length == 0 and address(old, (0, 0)) != address(new, (0, 0)):
            for channel in range(first, first + count):
                for n in range(0, size, LANES):
                    store(new, (channel, n), load(old, (channel, n), 1, LANES))

    return task


def _scan_pieces(size: int, per_head: bool, tokens: int) -> Task:
    weights: list[Kind] = ["whole"] * 3
    streams: list[Kind] = ["tokens"] * 6
    kinds: list[Kind] = ["row", *weights, *streams, "table", "row", "tokens"]
    return for_each_piece(_scan(size, per_head, True, False, tokens), kinds)
