"""The backward pass of the scan.

With a decay for each element, a vector of channels goes forward through time keeping every state, and then
back. With S the state, G its cotangent and e = y_bar silu(gate), each step is:

    G += e c;   b_bar = sum delta x G;   c_bar = sum e S;   x_bar = delta G.b + skip e
    G *= decay;   delta_bar = x (G.b, from before) + sum_n a G S_before
"""

import jax

from jssm.kernels.cpu.ops.backward.chunked_scan import Cotangents, Operands, chunked_scan, sum_by_group
from jssm.kernels.cpu.ops.chunked_scan import MAX_SIZE, prefetch_rows
from jssm.kernels.cpu.ops.documents import as_bounds, length_of, starts_document
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.simd.elementary import exp, sigmoid, silu, silu_slope, softplus
from jssm.kernels.cpu.simd.host import LANES
from jssm.kernels.cpu.simd.macros import Ref
from jssm.kernels.cpu.simd.small import clear, copy_transposed
from jssm.kernels.cpu.simd.vectors import (
    accumulate,
    fma,
    full,
    load,
    load_column,
    part,
    scratch,
    shape,
    store,
    sum_lanes,
    sum_rows,
)
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.selective_scan import State, Weights
from jssm.kernels.shapes import zero_padding

CHANNELS = 128  # for each task
AHEAD = 4  # steps to prefetch


def selective_scan(
    weights: Weights, state: State, operands: Operands, *, in_place: bool, with_weights: bool = False
) -> tuple[object, ...]:
    state_bar, inputs_bar, a_bar = _cotangents(weights, state, operands)
    if not with_weights:
        return state_bar, inputs_bar
    (inputs, _, y_bar), dt_bar = operands, inputs_bar[1]
    assert inputs.gate is not None
    skipped = zero_padding(y_bar * jax.nn.silu(inputs.gate) * inputs.x, inputs.segments.length)
    return state_bar, inputs_bar, Weights(a_bar, dt_bar.sum(axis=0), skipped.sum(axis=2).sum(axis=0))


def _cotangents(weights: Weights, state: State, operands: Operands) -> Cotangents:
    (x, dt, b, c, gate, decay, segments), end_bar, y_bar = operands
    (heads, width, size), (steps, groups, _) = state.shape, b.shape
    if gate is None or decay is not None or size % LANES or size > MAX_SIZE or not x.size:
        raise UncoveredError
    if weights.a.ndim == 1:
        return chunked_scan(weights, state, operands)
    if width > 1 or groups > 1 or heads % LANES:
        raise UncoveredError
    tasks = -(-heads // CHANNELS)
    partial_sums, history = (
        jax.ShapeDtypeStruct((tasks, *sizes), x.dtype) for sizes in ((steps, size), (steps + 1, size, LANES))
    )
    results = state, weights.a, dt, dt, dt, partial_sums, partial_sums, history
    how = Launch(tasks, 20 * steps * state.size, results)
    buffers = (
        state,
        *jax.tree.leaves(weights),
        x[..., 0],
        dt,
        b[:, 0],
        c[:, 0],
        gate[..., 0],
        as_bounds(segments),
        end_bar,
        y_bar[..., 0],
    )
    state_bar, a_bar, x_bar, gate_bar, dt_bar, b_bar, c_bar, _ = launch(_steps_back, how, *buffers, size=size)
    b_bar, c_bar = sum_by_group(b_bar, groups), sum_by_group(c_bar, groups)
    return state_bar, (x_bar[..., None], dt_bar, b_bar, c_bar, gate_bar[..., None]), a_bar


def _steps_back(size: int) -> Task:
    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        state, a, dt_bias, skip, x, dt, b, c, gate, bounds, end_bar, y_bar = buffers[:12]
        state_bar, a_bar, x_bar, gate_bar, dt_bar, b_bar, c_bar, history = buffers[12:]
        (steps, channels), length = shape(x), length_of(bounds)
        b_bar, c_bar = part(b_bar, (index, 0, 0), steps, size), part(c_bar, (index, 0, 0), steps, size)
        history = part(history, (index, 0, 0, 0), steps + 1, size, LANES)
        rates, rates_bar, carried = scratch(size, LANES), scratch(size, LANES), scratch(size, LANES)
        clear(b_bar)
        clear(c_bar)
        for channel in range(index * CHANNELS, min((index + 1) * CHANNELS, channels), LANES):
            bias, skips = load(dt_bias, channel, 1, LANES), load(skip, channel, 1, LANES)
            copy_transposed(rates, part(a, (channel, 0), LANES, size))
            copy_transposed(part(history, (0, 0, 0), size, LANES), part(state, (channel, 0, 0), LANES, size))
            for step in range(length):
                if starts_document(bounds, step):
                    clear(part(history, (step, 0, 0), size, LANES))
                at = step, channel
                delta, xs = softplus(load(dt, at, 1, LANES) + bias), load(x, at, 1, LANES)
                z, given, y = load(gate, at, 1, LANES), load(y_bar, at, 1, LANES), xs * skips
                e = given * silu(z)
                for n in range(0, size, LANES):
                    kept = exp(load(rates, (n, 0), LANES, LANES) * delta) * load(
                        history, (step, n, 0), LANES, LANES
                    )
                    new = fma(load_column(b, (step, n), LANES), delta * xs, kept)
                    store(history, (step + 1, n, 0), new)
                    accumulate(c_bar, (step, n), sum_lanes(new * e))
                    y = y + sum_rows(new * load_column(c, (step, n), LANES))
                store(gate_bar, at, given * y * silu_slope(z))
                store(x_bar, at, e)  # until the way back
                prefetch_rows(step + AHEAD, channel, LANES, x, dt, gate, y_bar, gate_bar, x_bar)

            copy_transposed(carried, part(end_bar, (channel, 0, 0), LANES, size))
            clear(rates_bar)
            for step in range(length - 1, -1, -1):
                at, raw = (step, channel), load(dt, (step, channel), 1, LANES) + bias
                delta, xs, e = softplus(raw), load(x, at, 1, LANES), load(x_bar, at, 1, LANES)
                read = faded = full(0, 1, LANES)
                for n in range(0, size, LANES):
                    cotangents = fma(load_column(c, (step, n), LANES), e, load(carried, (n, 0), LANES, LANES))
                    accumulate(b_bar, (step, n), sum_lanes(cotangents * (delta * xs)))
                    read, rate = (
                        read + sum_rows(cotangents * load_column(b, (step, n), LANES)),
                        load(rates, (n, 0), LANES, LANES),
                    )
                    cotangents = cotangents * exp(rate * delta)
                    store(carried, (n, 0), cotangents)
                    log_decay_bar = cotangents * load(history, (step, n, 0), LANES, LANES)
                    faded = faded + sum_rows(log_decay_bar * rate)
                    accumulate(rates_bar, (n, 0), log_decay_bar * delta)
                store(x_bar, at, fma(read, delta, e * skips))
                store(dt_bar, at, fma(read, xs, faded) * sigmoid(raw))
                prefetch_rows(step - AHEAD, channel, LANES, x, dt, x_bar, dt_bar)
                if starts_document(bounds, step):
                    clear(carried)
            copy_transposed(part(state_bar, (channel, 0, 0), LANES, size), carried)
            copy_transposed(part(a_bar, (channel, 0), LANES, size), rates_bar)
            for step in range(length, steps):
                store(x_bar, (step, channel), full(0, 1, LANES))
                store(gate_bar, (step, channel), full(0, 1, LANES))
                store(dt_bar, (step, channel), full(0, 1, LANES))

    return task
