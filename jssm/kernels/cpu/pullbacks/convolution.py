"""A task walks along the window of old state and inputs, for some channels."""

from typing import Any

import jax

from jssm.kernels.cpu.convolution import MAX_TAPS, window
from jssm.kernels.cpu.elementary import silu_slope
from jssm.kernels.cpu.ffi import Launch, Task, launch
from jssm.kernels.cpu.host import LANES
from jssm.kernels.cpu.simd import full, load, load_transposed, scratch, shape, store, sum_rows
from jssm.kernels.dispatch import UncoveredError

CHANNELS = 256  # for each task


def convolve(weights: Any, state: jax.Array, operands: Any, *, silu: bool, in_place: bool) -> Any:
    (taps, bias), ((xs, length), new_state_bar, y_bar) = weights, operands
    channels, width = taps.shape
    if not 1 < width <= MAX_TAPS or xs.size == 0 or channels % LANES or not silu:
        raise UncoveredError
    bias = jax.numpy.zeros(channels, taps.dtype) if bias is None else bias
    how = Launch(-(-channels // CHANNELS), 30 * xs.size, [state, xs])
    operands = taps, bias, state, xs, length[None], new_state_bar, y_bar
    state_bar, xs_bar = launch(_convolve_back, how, *operands, width=width)
    return state_bar, (xs_bar, None)


def _convolve_back(width: int) -> Task:
    history = width - 1

    def task(index: int, buffers: Any) -> None:
        taps, bias, state, xs, lengths, new_state_bar, y_bar, state_bar, xs_bar = buffers
        (steps, channels), length, first = shape(xs), load(lengths, 0), index * CHANNELS
        count = min(CHANNELS, channels - first)
        # What the outputs so far owe to each of the next places in the window.
        owed, columns = scratch(width, CHANNELS), scratch(width, CHANNELS)
        for i in range(0, count, LANES):
            store(owed, (0, i), full(0, width, LANES))
            store(columns, (0, i), load_transposed(taps, first + i, width, LANES))
        for place in range(steps + history):
            for i in range(0, count, LANES):
                channel, sums = first + i, load(owed, (0, i), width, LANES)
                if place < length:
                    weights = load(columns, (0, i), width, LANES)
                    before = sum_rows(weights * window(state, xs, place, channel, width, history))
                    slope = silu_slope(before + load(bias, channel, 1, LANES))
                    sums = sums + weights * (slope * load(y_bar, (place, channel), 1, LANES))
                store(owed, (0, i), sums)
                total = load(owed, (0, i), 1, LANES)
                store(owed, (0, i), load(owed, (1, i), history, LANES))
                store(owed, (history, i), full(0, 1, LANES))
                if length <= place < length + history:
                    total = total + load(new_state_bar, (place - length, channel), 1, LANES)
                if place < history:
                    store(state_bar, (place, channel), total)
                else:
                    store(xs_bar, (place - history, channel), total)

    return task
