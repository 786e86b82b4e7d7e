"""`kernels.convolution.convolve`, tuned."""

from typing import Any

import jax
import jax.numpy as jnp

from jssm.kernels.cpu import elementary
from jssm.kernels.cpu.ffi import Launch, Task, launch
from jssm.kernels.cpu.host import LANES
from jssm.kernels.cpu.macros import Ref, Tile, builder, macro
from jssm.kernels.cpu.simd import full, load, load_transposed, scratch, shape, store, sum_rows
from jssm.kernels.dispatch import UncoveredError
from jssm.kernels.shapes import pad_to_multiple

MAX_TAPS = 16
TOKENS, CHANNELS = 32, 512  # for each task


def convolve(weights: Any, state: jax.Array, inputs: Any, *, silu: bool, in_place: bool) -> Any:
    (taps, bias), (xs, length) = weights, inputs
    channels, width = taps.shape
    if not 1 < width <= MAX_TAPS or xs.size == 0:
        raise UncoveredError
    bias = jnp.zeros(channels, taps.dtype) if bias is None else bias
    taps, bias = (pad_to_multiple(each, 0, LANES) for each in (taps, bias))
    state, xs = (pad_to_multiple(each, 1, LANES) for each in (state, xs))
    how = Launch(
        tasks=-(-len(xs) // TOKENS) * -(-len(taps) // CHANNELS), work=20 * xs.size, results=[state, xs]
    )
    state, y = launch(_convolve, how, taps, bias, state, xs, length[None], width=width, silu=silu)
    return state[:, :channels], y[:, :channels]


@macro
def window(state: Ref, xs: Ref, last: Tile, channel: Tile, rows: int, history: int) -> Tile:
    """The `rows` inputs up to step `last`. Those before step 0 are in the state."""
    loaded = []
    for step in (last - back for back in reversed(range(rows))):
        before, since = state.pointer((step + history, channel)), xs.pointer((step, channel))
        start = builder().select((step < 0).rows[0], before, since)
        loaded += load(Ref(xs.element, start, (LANES,)), 0, 1, LANES).rows
    return Tile(loaded)


def _convolve(width: int, silu: bool) -> Task:
    @macro
    def activate(x: Tile) -> Tile:
        return elementary.silu(x) if silu else x

    history = width - 1

    def task(index: int, buffers: Any) -> None:
        taps, bias, state, xs, lengths, new_state, y = buffers
        steps, channels = shape(xs)
        length, columns = load(lengths, 0), -(-channels // CHANNELS)
        first_step, first = index // columns * TOKENS, index % columns * CHANNELS
        end = min(first + CHANNELS, channels)
        by_tap = scratch(width, CHANNELS)
        for channel in range(first, end, LANES):
            store(by_tap, (0, channel - first), load_transposed(taps, channel, width, LANES))
        for step in range(first_step, min(first_step + TOKENS, steps)):
            for channel in range(first, end, LANES):
                out = full(0, 1, LANES)
                if step < length:
                    inputs = window(state, xs, step, channel, width, history)
                    products = load(by_tap, (0, channel - first), width, LANES) * inputs
                    out = activate(sum_rows(products) + load(bias, channel, 1, LANES))
                store(y, (step, channel), out)
        if first_step == 0:
            for channel in range(first, end, LANES):
                store(new_state, (0, channel), window(state, xs, length - 1, channel, history, history))

    return task
