"""The backward pass of the scan with one decay for each head.

A task takes a few heads of one group. For each tile of their channels, it recomputes the state at the start
of every chunk, then goes back through the chunks. In a chunk, with S its first state, G the cotangent of its
last, e = y_bar silu(gate), and M[i, j] the decay from j to i times delta[j]:

    x_bar[j] = M[last, j] G b[j] + sum_i M[i, j] (c[i] . b[j]) e[i] + skip e[j]
    b_bar[j] = M[last, j] G' x[j] + sum_i M[i, j] (e[i] . x[j]) c[i]
    c_bar[i] = since[i] S' e[i]   + sum_j M[i, j] (e[i] . x[j]) b[j]

A token's log-decay gets the sum of the terms that span it, so nothing is found as a difference.
"""

import jax
import jax.numpy as jnp

from jssm.kernels.cpu.ops.chunked_scan import CHUNK, by_head_in_chunks, overlaps_of, prefetch_rows
from jssm.kernels.cpu.ops.documents import as_bounds, chunk_length, first_of, length_of, starts_document
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.simd.compiler import inlined
from jssm.kernels.cpu.simd.elementary import exp, sigmoid, silu, silu_slope, softplus
from jssm.kernels.cpu.simd.host import LANES
from jssm.kernels.cpu.simd.macros import Ref, Tile
from jssm.kernels.cpu.simd.small import (
    ROWS,
    clear,
    copy_rows,
    copy_transposed,
    multiplier,
    scale_rows,
)
from jssm.kernels.cpu.simd.vectors import (
    accumulate,
    fma,
    full,
    iota,
    load,
    part,
    scratch,
    shape,
    store,
    sum_lanes,
    sum_rows,
    where,
)
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.selective_scan import Inputs, State, Weights

HEADS = 4  # for each task, at most

Operands = tuple[Inputs, State, jax.Array]  # with the cotangents of the last state and of y
Cotangents = tuple[State, tuple[jax.Array, ...], jax.Array]
"""Those of the first state; of x, dt, b, c and the gate; and of `a`."""


def chunked_scan(weights: Weights, state: State, operands: Operands) -> Cotangents:
    (x, dt, b, c, gate, _, segments), end_bar, y_bar = operands
    (heads, width, size), (steps, groups, _) = state.shape, b.shape
    lanes = LANES if width % (2 * LANES) or size % (2 * LANES) else 2 * LANES
    if width % lanes:
        raise UncoveredError
    assert gate is not None
    flat_x, flat_gate, y_bar = (each.reshape(steps, -1) for each in (x, gate, y_bar))
    (dt, b, c), bounds = by_head_in_chunks(segments, dt, b, c), as_bounds(segments)
    tasks = heads // max(count for count in range(1, HEADS + 1) if heads // groups % count == 0)
    partial_sums, starts, overlaps_bar = (
        jax.ShapeDtypeStruct((tasks, *sizes), x.dtype)
        for sizes in (b.shape[1:], (b.shape[1] // CHUNK, size, lanes), (b.shape[1], CHUNK))
    )
    results: list[jax.Array | jax.ShapeDtypeStruct] = [
        state,
        weights.a,
        flat_x,
        flat_x,
        dt,
        partial_sums,
        partial_sums,
        overlaps_bar,
        starts,
    ]
    streams = flat_x, dt, b, c, overlaps_of(b, c, bounds), flat_gate, bounds
    how = Launch(tasks, 7 * len(flat_x) * state.size, results)
    state_bar, a_bar, x_bar, gate_bar, dt_bar, *partials, _, _ = launch(
        _scan_back, how, state, *jax.tree.leaves(weights), *streams, end_bar, y_bar, size=size, lanes=lanes
    )
    x_bar, gate_bar = (each.reshape(x.shape) for each in (x_bar, gate_bar))
    b_bar, c_bar = (sum_by_group(each, groups)[:steps] for each in partials)
    return state_bar, (x_bar, dt_bar.T[:steps], b_bar, c_bar, gate_bar), a_bar


def sum_by_group(partial_sums: jax.Array, groups: int) -> jax.Array:
    """Sum the tasks of each group, from (tasks, T, N) to (T, G, N)."""
    parts = jnp.unstack(partial_sums.reshape(groups, -1, *partial_sums.shape[1:]), axis=1)
    return sum(parts[1:], parts[0]).swapaxes(0, 1)


@inlined
def _copy_from(row: int, out: Ref, source: Ref) -> None:
    """Copy the rows past a short chunk.

    They may be the next document's, and a whole tile's sums go over them.
    """
    for i in range(row, CHUNK):
        for lane in range(0, shape(out)[1], LANES):
            store(out, (i, lane), load(source, (i, lane), 1, LANES))


def _scan_back(size: int, lanes: int) -> Task:
    multiply, multiply_transposed, multiply_narrow = (
        multiplier(lanes),
        multiplier(lanes, True),
        multiplier(CHUNK),
    )
    widest = max(CHUNK, lanes)

    @inlined
    def decays(spans: Ref, since: Ref, tails: Ref, raw: Tile, rate: float, count: int) -> Tile:
        """spans[i, j] is the decay after token j up to token i, and tails is M[last]. Gives delta."""
        delta = where(iota(CHUNK) < count, softplus(raw), 0)
        store(since, 0, exp(delta * rate))
        left, product = full(0, 1, CHUNK), full(1, 1, 1)
        for i in range(CHUNK):
            decay = load(since, i)
            left = where(iota(CHUNK) < i, left * decay, where(iota(CHUNK) <= i, full(1, 1, CHUNK), 0))
            product = product * decay
            store(spans, (i, 0), left)
            store(since, i, product)
        store(tails, 0, left * delta)
        return delta

    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        state, a, dt_bias, skip, x, dt, b, c, overlaps, gate, bounds, end_bar, y_bar = buffers[:13]
        state_bar, a_bar, x_bar, gate_bar, dt_bar, b_bar, c_bar, overlaps_bar, starts = buffers[13:]
        (heads, width, _), (tasks, steps, _), length = shape(state), shape(b_bar), length_of(bounds)
        group, one = index * shape(b)[0] // tasks, full(1, 1, 1)
        b, c = part(b, (group, 0, 0), steps, size), part(c, (group, 0, 0), steps, size)
        b_bar, c_bar = part(b_bar, (index, 0, 0), steps, size), part(c_bar, (index, 0, 0), steps, size)
        overlaps_bar = part(overlaps_bar, (index, 0, 0), steps, CHUNK)
        zeros, bs, cs = scratch(CHUNK, widest), scratch(CHUNK, size), scratch(CHUNK, size)
        xs, es, read, written = (
            scratch(CHUNK, lanes),
            scratch(CHUNK, lanes),
            scratch(CHUNK, lanes),
            scratch(CHUNK, lanes),
        )
        scaled, x_columns = scratch(CHUNK, lanes), scratch(lanes, CHUNK)
        spans, mixing, meetings = scratch(CHUNK, CHUNK), scratch(CHUNK, CHUNK), scratch(CHUNK, CHUNK)
        since, tails, per_step = scratch(CHUNK), scratch(CHUNK), scratch(CHUNK)
        carried, flipped = scratch(size, lanes), scratch(lanes, size)  # G, with channels along the lanes
        b_spare, c_spare = scratch(CHUNK, size), scratch(CHUNK, size)
        clear(zeros)
        clear(b_bar)
        clear(c_bar)
        clear(overlaps_bar)
        clear(part(dt_bar, (heads // tasks * index, 0), heads // tasks, steps))

        for channel in range(heads // tasks * index * width, heads // tasks * (index + 1) * width, lanes):
            head, own = channel // width, (channel // width, channel % width, 0)
            rate, bias = load(a, head), load(dt_bias, head)
            if channel % width == 0:
                store(a_bar, head, full(0, 1, 1))
            copy_transposed(carried, part(end_bar, own, lanes, size))
            end, begin = length, length  # of the tokens still to do, and of their last document
            while end > 0:
                if end == begin:
                    begin = max(first_of(bounds, end - 1), 0)
                    start = part(starts, (index, 0, 0, 0), size, lanes)
                    if starts_document(bounds, begin):
                        clear(start)
                    else:
                        copy_transposed(start, part(state, own, lanes, size))
                    for chunk in range((end - 1 - begin) // CHUNK):
                        first = begin + chunk * CHUNK
                        decays(spans, since, tails, load(dt, (head, first), 1, CHUNK) + bias, rate, CHUNK)
                        copy_rows(xs, x, first, channel, CHUNK)
                        scale_rows(scaled, xs, tails)
                        start = part(starts, (index, chunk, 0, 0), size, lanes)
                        after = part(starts, (index, chunk + 1, 0, 0), size, lanes)
                        multiply_transposed(
                            after, load(since, CHUNK - 1), start, part(b, (first, 0), CHUNK, size), scaled
                        )

                chunk = (end - 1 - begin) // CHUNK
                first = begin + chunk * CHUNK
                count, raw = end - first, load(dt, (head, first), 1, CHUNK) + bias
                delta = decays(spans, since, tails, raw, rate, count)
                start, whole = part(starts, (index, chunk, 0, 0), size, lanes), load(since, CHUNK - 1)
                # No state comes into a document's first chunk, and no cotangent into its last.
                is_first, is_last = starts_document(bounds, first), starts_document(bounds, end)
                copy_rows(xs, x, first, channel, count)
                copy_rows(bs, b, first, 0, count)
                copy_rows(cs, c, first, 0, count)

                # The output once more, for the gate.
                if is_first:
                    clear(read)
                else:
                    multiply(read, one, zeros, cs, start)
                scale_rows(read, read, since)
                for i in range(CHUNK):
                    overlap = where(
                        iota(CHUNK) <= (i if i < count else -1),
                        load(overlaps, (group, first + i, 0), 1, CHUNK),
                        0,
                    )
                    store(meetings, (i, 0), overlap * load(spans, (i, 0), 1, CHUNK))
                    store(mixing, (i, 0), load(meetings, (i, 0), 1, CHUNK) * delta)
                multiply(scaled, one, read, mixing, xs)
                clear(es)
                for i in range(count):
                    at = first + i, channel
                    z, given = load(gate, at, 1, lanes), load(y_bar, at, 1, lanes)
                    y = fma(load(xs, (i, 0), 1, lanes), load(skip, head), load(scaled, (i, 0), 1, lanes))
                    store(gate_bar, at, given * y * silu_slope(z))
                    store(es, (i, 0), given * silu(z))
                    prefetch_rows(first + i - CHUNK, channel, lanes, gate, y_bar, gate_bar, x_bar)

                if is_last:
                    clear(written)
                else:
                    multiply(written, one, zeros, bs, carried)
                to_state = sum_lanes(load(written, (0, 0), CHUNK, lanes) * load(xs, (0, 0), CHUNK, lanes))
                scale_rows(written, written, tails)
                multiply_transposed(written, one, written, mixing, es)
                for i in range(count):
                    store(
                        x_bar,
                        (first + i, channel),
                        fma(load(es, (i, 0), 1, lanes), load(skip, head), load(written, (i, 0), 1, lanes)),
                    )

                copy_transposed(x_columns, xs)
                multiply_narrow(mixing, one, zeros, es, x_columns)  # now e[i] . x[j]
                through = full(0, ROWS, lanes)
                for n in range(0, size, ROWS):
                    through = fma(
                        load(start, (n, 0), ROWS, lanes), load(carried, (n, 0), ROWS, lanes), through
                    )
                spanning, delta_bar = (
                    whole * sum_lanes(sum_rows(through)),
                    to_state * load(spans, (CHUNK - 1, 0), 1, CHUNK),
                )
                for i in range(CHUNK - 1, -1, -1):
                    at, matched = (first + i, 0), load(mixing, (i, 0), 1, CHUNK)
                    if i < count:
                        added = fma(
                            matched * delta, load(spans, (i, 0), 1, CHUNK), load(overlaps_bar, at, 1, CHUNK)
                        )
                        store(overlaps_bar, at, added)
                    delta_bar = fma(matched, load(meetings, (i, 0), 1, CHUNK), delta_bar)
                    spanning += sum_lanes(load(es, (i, 0), 1, lanes) * load(read, (i, 0), 1, lanes))
                    store(per_step, i, spanning + sum_lanes(where(iota(CHUNK) < i, delta_bar * delta, 0)))
                log_decay_bar = where(iota(CHUNK) < count, load(per_step, 0, 1, CHUNK), 0)
                raw_bar = fma(log_decay_bar, rate, delta_bar) * sigmoid(raw)
                accumulate(dt_bar, (head, first), where(iota(CHUNK) < count, raw_bar, 0))
                accumulate(a_bar, head, sum_lanes(log_decay_bar * delta))

                b_sums, c_sums = part(b_bar, (first, 0), CHUNK, size), part(c_bar, (first, 0), CHUNK, size)
                _copy_from(count, b_spare, b_sums)
                _copy_from(count, c_spare, c_sums)
                if not is_last:
                    scale_rows(scaled, xs, tails)
                    copy_transposed(flipped, carried)
                    multiply(b_sums, one, b_sums, scaled, flipped)
                if is_first:
                    clear(carried)
                else:
                    scale_rows(scaled, es, since)
                    copy_transposed(flipped, start)
                    multiply(c_sums, one, c_sums, scaled, flipped)
                    multiply_transposed(carried, whole, carried, cs, scaled)
                _copy_from(count, b_sums, b_spare)
                _copy_from(count, c_sums, c_spare)
                end = first
            copy_transposed(part(state_bar, own, lanes, size), carried)
            for step in range(length, shape(x)[0]):
                store(x_bar, (step, channel), full(0, 1, lanes))
                store(gate_bar, (step, channel), full(0, 1, lanes))

        first = 0
        while first < length:
            count = chunk_length(bounds, first, CHUNK)
            b_sums, c_sums = part(b_bar, (first, 0), CHUNK, size), part(c_bar, (first, 0), CHUNK, size)
            copy_rows(mixing, overlaps_bar, first, 0, count)
            copy_rows(bs, b, first, 0, count)
            copy_rows(cs, c, first, 0, count)
            _copy_from(count, b_spare, b_sums)
            _copy_from(count, c_spare, c_sums)
            multiply(c_sums, one, c_sums, mixing, bs)
            multiply_transposed(b_sums, one, b_sums, mixing, cs)
            _copy_from(count, b_sums, b_spare)
            _copy_from(count, c_sums, c_spare)
            first += count

    return task
