"""One token of Mamba-2's convolution, state update and gate, in one launch.

A warpgroup takes 64 channels of one head. It reads and writes their state once, in place, and convolves its
group's b and c for itself. The norm spans all of a group's warpgroups, so it goes in the launch in which XLA
rounds y for the next matmul.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from jssm.kernels.gpu import hopper
from jssm.kernels.gpu.hopper import PER_COLUMN, PER_ROW, TILE, Ref, floats
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.segments import Segments
from jssm.kernels.selective_scan import State, delta_of
from jssm.kernels.shapes import pad_to_multiple, zero_padding

States = tuple[tuple[Array, ...], State]  # the histories of x, b and c, and the SSM's state


class _Weights(NamedTuple):
    taps: Ref
    bias: Ref | None
    a: Ref
    skip: Ref


class _Token(NamedTuple):
    """The small inputs. They lie in one array, which XLA writes in one launch, and not in one for each."""

    z: Any
    x: Any
    b: Any
    c: Any
    b_history: Any  # a copy, which all warpgroups can read while one writes the next history
    c_history: Any
    delta: Any
    length: Any


def mamba2_step(
    conv: tuple[Array, Array | None],
    ssm: tuple[Array, Array, Array],
    states: States,
    streams: Sequence[Float[Array, "1 _"]],
    segments: Segments,
    *,
    in_place: bool,
) -> tuple[States, Float[Array, "1 H*P"]]:
    """Take the weights (taps, bias) and (a, dt_bias, skip), and the streams z, x, b, c and dt."""
    (a, dt_bias, skip), ((x_history, *histories), state), (*streams, dt) = ssm, states, streams
    (heads, width, size), channels = state.shape, x_history.shape[1]
    is_tiled = width % TILE == size % TILE == 0 and len(x_history) > 0
    if not is_tiled or segments.starts is not None or state.dtype != jnp.float32:
        raise UncoveredError

    *streams, delta = (zero_padding(each, segments.length) for each in (*streams, delta_of(dt_bias, dt)))
    parts = [each.ravel().astype(jnp.float32) for each in (*streams, *histories, delta, segments.length)]
    edges = itertools.pairwise(itertools.accumulate(map(len, parts), initial=0))
    weights = _Weights(*conv, a, skip)
    (x_history, state), histories, y = hopper.launch(
        functools.partial(_kernel, list(edges)),
        (hopper.as_floats(weights), pad_to_multiple(jnp.concatenate(parts), 0, 8)),
        ([floats(*each.shape) for each in histories], floats(channels)),
        updated=(x_history, state.reshape(channels, size)),
        in_place=in_place,
        scratch=[gpu.SMEM((2, size), jnp.float32)],
        name="mamba2_step",
        grid={"tiles": channels // TILE},
    )
    return ((x_history, *histories), state.reshape(heads, width, size)), y[None]


def _kernel(edges: list[tuple[int, int]], weights: _Weights, packed: Ref, *refs: Any) -> None:
    (x_history, state), (new_x_history, new_state), new_histories, y, convolved = refs
    token, tile = _Token(*(packed.at[first:end] for first, end in edges)), lax.axis_index("tiles")
    (channels, size), past = state.shape, x_history.shape[0]
    heads, groups = weights.a.shape[0], token.b.shape[0] // size
    own, head = pallas.ds(tile * TILE, TILE), lax.div(tile, jnp.int32(channels // heads // TILE))
    group, rank = (each(tile, jnp.int32(channels // groups // TILE)) for each in (lax.div, lax.rem))
    before, convolve = hopper.read(state.at[own]), functools.partial(_convolve, weights, token.length[0] > 0)

    x, kept = convolve(tile * TILE, [*(x_history.at[j, own] for j in range(past)), token.x.at[own]])
    _write_history(new_x_history, own, kept)

    shared = pallas.ds(group * size, size)
    for i, (stream, history) in enumerate([(token.b, token.b_history), (token.c, token.c_history)]):
        earlier = (history.at[pallas.ds((j * groups + group) * size, size)] for j in range(past))
        convolved[i], kept = convolve(channels + (i * groups + group) * size, [*earlier, stream.at[shared]])
        pallas.when(rank == 0)(functools.partial(_write_history, new_histories[i], shared, kept))
    # Shared memory turns b and c from a value for each row into one for each column.
    b, c = (hopper.along_columns(hopper.read(convolved.at[i], PER_COLUMN), before.shape) for i in range(2))

    delta = token.delta[head]
    after = jnp.exp(delta * weights.a[head]) * before + hopper.along_rows(delta * x, before.shape) * b
    new_state[own] = after
    y[own] = ((after * c).sum(axis=1) + weights.skip[head] * x) * _silu(hopper.read(token.z.at[own], PER_ROW))


def _convolve(
    weights: _Weights, is_valid: Array, first: Array, window: Sequence[Ref]
) -> tuple[Array, list[Array]]:
    """Give the result for the channels from `first` on, and their next history. The token ends the window."""
    own, inputs = pallas.ds(first, window[0].shape[0]), [hopper.read(each, PER_ROW) for each in window]
    terms = [x * hopper.read(weights.taps.at[own, j], PER_ROW) for j, x in enumerate(inputs)]
    y = functools.reduce(jnp.add, terms)
    y = y if weights.bias is None else y + hopper.read(weights.bias.at[own], PER_ROW)
    is_valid = lax.broadcast(is_valid, y.shape)
    kept = [jnp.where(is_valid, later, earlier) for earlier, later in itertools.pairwise(inputs)]
    return jnp.where(is_valid, _silu(y), 0.0), kept


def _write_history(history: Ref, channels: Any, rows: Sequence[Array]) -> None:
    for j, row in enumerate(rows):
        history[j, channels] = row


def _silu(x: Array) -> Array:
    return x / (1 + jnp.exp(-x))
