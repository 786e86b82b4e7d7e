"""The causal convolution."""

import jax
import jax.numpy as jnp

from jssm.kernels.convolution import Arrays, Inputs, Weights, by_stream
from jssm.kernels.cpu.coverage import MAX_TAPS, covers_convolution
from jssm.kernels.cpu.ops.documents import as_bounds, first_of, length_of
from jssm.kernels.cpu.ops.pieces import Kind, as_table, for_each_piece
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.runtime.memory import address
from jssm.kernels.cpu.simd import elementary
from jssm.kernels.cpu.simd.host import LANES
from jssm.kernels.cpu.simd.macros import Ref, Tile, builder, macro
from jssm.kernels.cpu.simd.vectors import full, load, load_transposed, scratch, shape, store, sum_rows, where
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.pieces import Pieces
from jssm.kernels.shapes import pad_to_multiple

TOKENS, CHANNELS = 32, 512  # for each task


def convolve(
    weights: Weights, states: Arrays, inputs: Inputs, *, silu: bool, in_place: bool
) -> tuple[Arrays, Arrays]:
    (taps, bias), (streams, segments), count = weights, inputs, len(states)
    width, sizes = taps.shape[1], [xs.shape[1] for xs in streams]
    if not 1 < width <= MAX_TAPS or not all(xs.size for xs in streams):
        raise UncoveredError
    by_channel = taps, jnp.zeros(len(taps), taps.dtype) if bias is None else bias
    if any(size % LANES for size in sizes):
        padded = jax.tree.map(lambda each: pad_to_multiple(each, 0, LANES), by_stream(by_channel, streams))
        by_channel = jax.tree.map(lambda *each: jnp.concatenate(each), *padded)
    by_step = [pad_to_multiple(each, 1, LANES) for each in (*states, *streams)]
    tasks = -(-len(streams[0]) // TOKENS) * sum(-(-size // CHANNELS) for size in sizes)
    # Only the task that writes a channel's state reads it.
    aliases = {i: 1 + len(by_channel) + i for i in range(count) if in_place}
    how = Launch(tasks, 20 * len(streams[0]) * sum(sizes), by_step, aliases)
    results = launch(
        _convolve, how, as_bounds(segments), *by_channel, *by_step, width=width, silu=silu, count=count
    )
    trimmed = tuple(each[:, :size] for each, size in zip(results, 2 * sizes, strict=True))
    return trimmed[:count], trimmed[count:]


def convolve_pieces(
    weights: Weights, pools: Arrays, inputs: tuple[Arrays, Pieces], *, silu: bool, in_place: bool
) -> tuple[Arrays, Arrays]:
    (taps, bias), (streams, pieces), count = weights, inputs, len(pools)
    width, sizes, steps = taps.shape[1], [xs.shape[1] for xs in streams], len(streams[0])
    if not covers_convolution(width, sizes):
        raise UncoveredError
    tasks, bias = sum(-(-size // CHANNELS) for size in sizes), jnp.zeros(len(taps)) if bias is None else bias
    aliases = {i: 3 + i for i in range(count)}
    how = Launch(tasks * len(pieces.rows), 20 * steps * sum(sizes), [*pools, *streams], aliases)
    operands = as_table(pieces, steps, tasks), taps, bias.astype(taps.dtype), *pools, *streams
    results = launch(_convolve_pieces, how, *operands, width=width, silu=silu, count=count)
    return tuple(results[:count]), tuple(results[count:])


@macro
def window(state: Ref, xs: Ref, last: Tile, channel: Tile, rows: int, history: int) -> Tile:
    """Load the `rows` inputs up to step `last`. Those before step 0 are in the state."""
    loaded = []
    for step in (last - back for back in reversed(range(rows))):
        before, since = state.pointer((step + history, channel)), xs.pointer((step, channel))
        start = builder().select((step < 0).rows[0], before, since)
        loaded += load(Ref(xs.element, start, (LANES,)), 0, 1, LANES).rows
    return Tile(loaded)


@macro
def since(oldest: Tile, last: Tile, inputs: Tile) -> Tile:
    """Of a window that ends at step `last`, zero the rows before step `oldest`."""
    steps = (last - back for back in reversed(range(len(inputs.rows))))
    return Tile(
        [where(step >= oldest, Tile([row]), 0).rows[0] for step, row in zip(steps, inputs.rows, strict=True)]
    )


def _convolve(width: int, silu: bool, count: int) -> Task:
    @macro
    def activate(x: Tile) -> Tile:
        return elementary.silu(x) if silu else x

    history = width - 1

    @macro
    def by_kind(buffers: tuple[Ref, ...]) -> tuple[tuple[Ref, ...], ...]:
        return tuple(buffers[i : i + count] for i in range(3, len(buffers), count))

    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        (bounds, taps, bias), (states, streams, new_states, ys) = buffers[:3], by_kind(buffers)
        length, steps = length_of(bounds), shape(streams[0])[0]
        columns = 0
        for stream in streams:
            columns += -(-shape(stream)[1] // CHANNELS)
        first_step, first, i = index // columns * TOKENS, index % columns * CHANNELS, 0
        before = 0  # the channels of earlier streams
        while first >= shape(streams[i])[1]:  # the task's channels lie in a later stream
            first -= -(-shape(streams[i])[1] // CHANNELS) * CHANNELS
            before, i = before + shape(streams[i])[1], i + 1
        state, xs, new_state, y = states[i], streams[i], new_states[i], ys[i]
        channels = shape(xs)[1]
        end = min(first + CHANNELS, channels)
        by_tap = scratch(width, CHANNELS)
        for channel in range(first, end, LANES):
            store(by_tap, (0, channel - first), load_transposed(taps, before + channel, width, LANES))
        for step in range(first_step, min(first_step + TOKENS, steps)):
            oldest = first_of(bounds, step)
            for channel in range(first, end, LANES):
                out = full(0, 1, LANES)
                if step < length:
                    inputs = window(state, xs, step, channel, width, history)
                    if oldest > step - history:
                        inputs = since(oldest, step, inputs)
                    products = load(by_tap, (0, channel - first), width, LANES) * inputs
                    out = activate(sum_rows(products) + load(bias, before + channel, 1, LANES))
                store(y, (step, channel), out)
        # A piece with no tokens must not write: another may be using its row.
        if first_step == 0 and (length > 0 or address(state, (0, 0)) != address(new_state, (0, 0))):
            for channel in range(first, end, LANES):
                inputs = window(state, xs, length - 1, channel, history, history)
                store(new_state, (0, channel), since(first_of(bounds, length - 1), length - 1, inputs))

    return task


def _convolve_pieces(width: int, silu: bool, count: int) -> Task:
    rows: list[Kind] = ["row"] * count
    tokens: list[Kind] = ["tokens"] * count
    kinds: list[Kind] = ["table", "whole", "whole", *rows, *tokens, *rows, *tokens]
    return for_each_piece(_convolve(width, silu, count), kinds, TOKENS)
