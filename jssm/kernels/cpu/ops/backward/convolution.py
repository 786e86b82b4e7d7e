"""The convolution's backward pass.

A task walks along the window of old state and inputs, for some channels.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jssm.kernels.convolution import Arrays, Inputs, Weights, by_stream
from jssm.kernels.cpu.coverage import MAX_TAPS
from jssm.kernels.cpu.ops.convolution import since, window
from jssm.kernels.cpu.ops.documents import as_bounds, first_of, length_of
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.simd.elementary import silu_slope
from jssm.kernels.cpu.simd.host import LANES
from jssm.kernels.cpu.simd.macros import Ref
from jssm.kernels.cpu.simd.vectors import (
    accumulate,
    full,
    load,
    load_transposed,
    scratch,
    shape,
    store,
    sum_rows,
)
from jssm.kernels.partitioning import UncoveredError

CHANNELS = 256  # for each task


def convolve(
    weights: Weights,
    states: Arrays,
    operands: tuple[Inputs, Arrays, Arrays],
    *,
    silu: bool,
    in_place: bool,
    with_weights: bool = False,
) -> tuple[object, ...]:
    (streams, segments), *cotangents = operands
    if not silu:
        raise UncoveredError
    each = zip(by_stream(weights, streams), states, streams, *cotangents, strict=True)
    results = (_one_stream(as_bounds(segments), *arrays) for arrays in each)
    state_bars, xs_bars, weights_bars = zip(*results, strict=True)
    if not with_weights:
        return state_bars, xs_bars
    joined = jnp.concatenate(weights_bars, axis=1)
    return state_bars, xs_bars, (joined[:-1].T, None if weights[1] is None else joined[-1])


def _one_stream(
    bounds: Array, weights: Weights, state: Array, xs: Array, new_state_bar: Array, y_bar: Array
) -> list[Array]:
    taps, bias = weights
    channels, width = taps.shape
    if not 1 < width <= MAX_TAPS or xs.size == 0 or channels % LANES:
        raise UncoveredError
    bias = jnp.zeros(channels, taps.dtype) if bias is None else bias
    weights_bar = jax.ShapeDtypeStruct((width + 1, channels), xs.dtype)  # of each tap, and then of the bias
    how = Launch(-(-channels // CHANNELS), 30 * xs.size, [state, xs, weights_bar])
    return launch(_convolve_back, how, taps, bias, state, xs, bounds, new_state_bar, y_bar, width=width)


def _convolve_back(width: int) -> Task:
    history, terms = width - 1, width + 1

    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        taps, bias, state, xs, bounds, new_state_bar, y_bar, state_bar, xs_bar, weights_bar = buffers
        (steps, channels), length, first = shape(xs), length_of(bounds), index * CHANNELS
        count = min(CHANNELS, channels - first)
        # The cotangents, from the outputs so far, of each of the next places in the window.
        cotangents, columns = scratch(width, CHANNELS), scratch(width, CHANNELS)
        for i in range(0, count, LANES):
            store(cotangents, (0, i), full(0, width, LANES))
            store(weights_bar, (0, first + i), full(0, terms, LANES))
            store(columns, (0, i), load_transposed(taps, first + i, width, LANES))
        for place in range(steps + history):
            oldest = first_of(bounds, min(place, length - 1))
            for i in range(0, count, LANES):
                channel, sums = first + i, load(cotangents, (0, i), width, LANES)
                if place < length:
                    weights = load(columns, (0, i), width, LANES)
                    inputs = since(oldest, place, window(state, xs, place, channel, width, history))
                    slope = silu_slope(sum_rows(weights * inputs) + load(bias, channel, 1, LANES))
                    sum_bar = slope * load(y_bar, (place, channel), 1, LANES)
                    sums = sums + since(oldest, place, weights * sum_bar)
                    accumulate(weights_bar, (0, channel), inputs * sum_bar)
                    accumulate(weights_bar, (width, channel), sum_bar)
                store(cotangents, (0, i), sums)
                total = load(cotangents, (0, i), 1, LANES)
                store(cotangents, (0, i), load(cotangents, (1, i), history, LANES))
                store(cotangents, (history, i), full(0, 1, LANES))
                if max(length, oldest + history) <= place < length + history:
                    total = total + load(new_state_bar, (place - length, channel), 1, LANES)
                if place < history:
                    store(state_bar, (place, channel), total)
                else:
                    store(xs_bar, (place - history, channel), total)

    return task
