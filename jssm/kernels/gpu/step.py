"""One token of Mamba-2 between its projections: the convolution, the state's update and the gate, in one launch.

A warpgroup takes 64 channels of one head. It reads and writes their state once, in place, and convolves its
group's b and c for itself.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from jssm.kernels import convolution, selective_scan
from jssm.kernels.gpu import hopper
from jssm.kernels.gpu.hopper import PER_COLUMN, PER_ROW, TILE, Ref, floats
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.segments import Segments
from jssm.kernels.selective_scan import State
from jssm.kernels.shapes import pad_to_multiple, zero_padding

Histories = tuple[Array, ...]
Weights = tuple[convolution.Weights, selective_scan.Weights]


class _Token(NamedTuple):
    """The small inputs. They go in one array, which XLA writes in one launch, and not in one for each."""

    z: Any
    x: Any
    b: Any
    c: Any
    b_history: Any  # a copy, which all warpgroups can read while one writes the next history
    c_history: Any
    delta: Any
    length: Any


def mamba2_step(
    weights: Weights,
    states: tuple[Histories, State],
    inputs: tuple[Sequence[Float[Array, "1 _"]], Segments],
    *,
    in_place: bool,
) -> tuple[tuple[Histories, State], Float[Array, "1 H*P"]]:
    """Do as `conv_streams` on x, b and c, and then `scan`, would. The inputs are z, x, b, c and dt."""
    ((taps, bias), ssm), ((x_history, *histories), state), ((*streams, dt), segments) = (
        weights,
        states,
        inputs,
    )
    (heads, width, size), groups = state.shape, histories[0].shape[1] // state.shape[2]
    if (
        width % TILE
        or size % TILE
        or not len(x_history)
        or segments.starts is not None
        or state.dtype != jnp.float32
    ):
        raise UncoveredError
    delta = selective_scan.delta_of(ssm.dt_bias, dt)
    *streams, delta = (zero_padding(each, segments.length) for each in (*streams, delta))
    parts = [each.ravel().astype(jnp.float32) for each in (*streams, *histories, delta, segments.length)]
    edges = list(itertools.pairwise(itertools.accumulate(map(len, parts), initial=0)))

    def kernel(
        packed: Ref,
        conv: Any,
        a: Ref,
        skip: Ref,
        old: Any,
        new: Any,
        new_histories: Any,
        y: Ref,
        convolved: Ref,
    ) -> None:
        token, tile = _Token(*(packed.at[first:end] for first, end in edges)), lax.axis_index("tiles")
        head, own = lax.div(tile, jnp.int32(width // TILE)), pallas.ds(tile * TILE, TILE)
        group, rank = (each(tile, jnp.int32(heads * width // groups // TILE)) for each in (lax.div, lax.rem))
        is_valid, state = token.length[0] > 0, hopper.read(old[1].at[own])

        window = [*(old[0].at[j, own] for j in range(len(x_history))), token.x.at[own]]
        x, kept = _convolve(conv, tile * TILE, window, is_valid)
        for j, each in enumerate(kept):
            new[0][j, own] = each

        for i, (stream, history) in enumerate([(token.b, token.b_history), (token.c, token.c_history)]):
            rows = (pallas.ds((j * groups + group) * size, size) for j in range(len(x_history)))
            window = [*(history.at[row] for row in rows), stream.at[pallas.ds(group * size, size)]]
            convolved[i], kept = _convolve(
                conv, heads * width + (i * groups + group) * size, window, is_valid
            )

            @pallas.when(rank == 0)
            def _(new_history: Ref = new_histories[i], kept: list[Array] = kept) -> None:
                for j, each in enumerate(kept):
                    new_history[j, pallas.ds(group * size, size)] = each

        # Shared memory turns b and c from a value for each row into one for each column.
        b, c = (hopper.along_columns(hopper.read(convolved.at[i], PER_COLUMN), state.shape) for i in range(2))
        delta = token.delta[head]
        state = jnp.exp(delta * a[head]) * state + hopper.along_rows(delta * x, state.shape) * b
        new[1][own] = state
        y[own] = ((state * c).sum(axis=1) + skip[head] * x) * _silu(hopper.read(token.z.at[own], PER_ROW))

    (x_history, new_state), new_histories, y = hopper.launch(
        kernel,
        (pad_to_multiple(jnp.concatenate(parts), 0, 8), (taps, bias), ssm.a, ssm.skip),
        ([floats(*each.shape) for each in histories], floats(heads * width)),
        updated=(x_history, state.reshape(-1, size)),
        in_place=in_place,
        scratch=[gpu.SMEM((2, size), jnp.float32)],
        name="mamba2_step",
        tiles=heads * width // TILE,
    )
    return ((x_history, *new_histories), new_state.reshape(state.shape)), y[None]


def _convolve(
    weights: tuple[Ref, Ref | None], first: Array, window: Sequence[Ref], is_valid: Array
) -> tuple[Array, list[Array]]:
    """Give the result for the channels from `first` on, and their next history.

    The window ends with the token.
    """
    (taps, bias), own = weights, pallas.ds(first, window[0].shape[0])
    inputs = [hopper.read(each, PER_ROW) for each in window]
    terms = [x * hopper.read(taps.at[own, j], PER_ROW) for j, x in enumerate(inputs)]
    y = sum(terms[1:], terms[0])
    y = y if bias is None else y + hopper.read(bias.at[own], PER_ROW)
    is_valid = lax.broadcast(is_valid, y.shape)
    kept = [jnp.where(is_valid, later, earlier) for earlier, later in itertools.pairwise(inputs)]
    return jnp.where(is_valid, _silu(y), 0.0), kept


def _silu(x: Array) -> Array:
    return x / (1 + jnp.exp(-x))
