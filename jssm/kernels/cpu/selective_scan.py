"""`kernels.selective_scan.selective_scan`, tuned.

A channel is one (head, p) pair. A task takes a few channels through time, so their state stays in the
nearest cache and crosses the memory bus once for each call.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jssm.kernels.cpu.chunked_scan import chunked_scan
from jssm.kernels.cpu.ffi import Launch, Task, launch
from jssm.kernels.cpu.host import LANES
from jssm.kernels.cpu.macros import Ref, Tile, macro
from jssm.kernels.cpu.simd import (
    as_rows,
    ending_in,
    exp,
    fma,
    full,
    load,
    load_column,
    prefetch,
    scratch,
    shape,
    silu,
    softplus,
    store,
    sum_lanes,
)
from jssm.kernels.dispatch import UncoveredError
from jssm.kernels.shapes import pad_to_multiple

CHANNELS = 64  # for each task
PREFETCH = 4096
FEW_STEPS = 4  # too few to repay transposing the state
MAX_CHUNKED_SIZE = 512  # the chunked form keeps its state on the stack


def selective_scan(weights: Any, state: jax.Array, inputs: Any, *, in_place: bool) -> Any:
    (a, dt_bias, skip), (x, dt, b, c, gate, length) = weights, inputs
    (heads, width, size), (steps, groups, _) = state.shape, b.shape
    if state.size == 0 or steps == 0:
        raise UncoveredError
    per_head = a.ndim == 1
    if size % LANES or (width % LANES if per_head else width > 1 or heads // groups % LANES):
        return _scan_padded(weights, state, inputs)

    # The state goes in as it is: a reshape on either side of the call would make XLA copy it in a loop.
    aliases = {0: 0} if in_place else {}
    if per_head and steps > FEW_STEPS and size <= MAX_CHUNKED_SIZE:
        return chunked_scan(weights, state, inputs, aliases)
    x, gates = x.reshape(steps, -1), (x if gate is None else gate).reshape(steps, -1)
    operands = state, a, dt_bias, skip, x, dt, b, c, gates, length[None]
    how = Launch(-(-heads * width // CHANNELS), 3 * steps * state.size, [state, x], aliases)
    state, y = launch(_scan, how, *operands, size=size, per_head=per_head, gated=gate is not None)
    return state, y.reshape(steps, heads, width)


def _scan_padded(weights: Any, state: jax.Array, inputs: Any) -> Any:
    """Any other shape: every channel becomes a head, and groups and states are padded to whole vectors."""
    (a, dt_bias, skip), (x, dt, b, c, gate, length) = weights, inputs
    (heads, width, size), groups = state.shape, b.shape[1]

    def spread(array: jax.Array, axis: int) -> jax.Array:
        """Axes (H, P or 1) from `axis` on, as one."""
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
    weights = spread(a, 0), spread(dt_bias[:, None], 0), spread(skip[:, None], 0)
    x, gate = jax.tree.map(lambda each: spread(each, 1)[..., None], (x, gate))
    inputs = x, spread(dt[..., None], 1), b, c, gate, length
    state, y = selective_scan(weights, spread(state, 0)[:, None], inputs, in_place=True)
    return gather(state, 0)[..., :size], gather(y, 1)


def _scan(size: int, per_head: bool, gated: bool) -> Task:
    @macro
    def of_heads(ref: Ref, index: Any) -> Tile:
        return full(load(ref, index, 1, 1 if per_head else LANES), 1, LANES)

    @macro
    def decay(a: Ref, head: Tile, n: Tile, delta: Tile, columns: Ref) -> Tile:
        if per_head:
            return exp(delta * load(a, head))
        return exp(load_column(columns, (1, 0), LANES) * load(ending_in(a, size), (head, n), LANES, LANES))

    @macro
    def apply_gate(y: Tile, gate: Ref, index: Any) -> Tile:
        return y * silu(load(gate, index, 1, LANES)) if gated else y

    row_bytes = 4 * LANES * LANES

    def task(index: int, buffers: Any) -> None:
        old, a, dt_bias, skip, x, dt, b, c, gate, lengths, new, y = buffers
        old, new = as_rows(old, size), as_rows(new, size)
        (steps, channels), length = shape(x), load(lengths, 0)
        columns = scratch(2, LANES)
        for channel in range(index * CHANNELS, min((index + 1) * CHANNELS, channels), LANES):
            head, group = channel * shape(dt)[1] // channels, channel * shape(b)[1] // channels
            for step in range(length):
                source = old if step == 0 else new
                delta = softplus(of_heads(dt, (step, head)) + of_heads(dt_bias, head))
                inputs = load(x, (step, channel), 1, LANES)
                store(columns, (0, 0), delta * inputs)
                store(columns, (1, 0), delta)
                sums = full(0, LANES, LANES)
                for n in range(0, size, LANES):
                    if step == 0:
                        prefetch(old, (channel, n * LANES), PREFETCH, row_bytes)
                    drive = load_column(columns, (0, 0), LANES) * load(b, (step, group, n), 1, LANES)
                    state = fma(
                        load(source, (channel, n), LANES, LANES), decay(a, head, n, delta, columns), drive
                    )
                    store(new, (channel, n), state)
                    sums = fma(state, load(c, (step, group, n), 1, LANES), sums)
                out = fma(inputs, of_heads(skip, head), sum_lanes(sums))
                store(y, (step, channel), apply_gate(out, gate, (step, channel)))
            for step in range(length, steps):
                store(y, (step, channel), full(0, 1, LANES))
            if length == 0:
                for n in range(0, size, LANES):
                    store(new, (channel, n), load(old, (channel, n), LANES, LANES))

    return task
