"""Mamba-1's scan as a Pallas TPU kernel. It has run only in Pallas's interpreter.

Channels lie along the lanes and the state's elements along the sublanes. A block of channels keeps its
state in on-chip memory while the chunks of tokens stream past. Every array is padded to 128 lanes, so b and
c come with their tokens along the lanes, and the documents' boundaries as scalars.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import tpu

from jssm.kernels import selective_scan as reference
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.selective_scan import Inputs, Result, State, Steps, Weights
from jssm.kernels.shapes import pad_to_multiple

TOKENS, CHANNELS = 128, 512  # in a block


def selective_scan(weights: Weights, state: State, inputs: Inputs, *, in_place: bool) -> Result:
    is_mamba1 = weights.a.ndim == 2 and state.shape[1] == inputs.b.shape[1] == 1
    if not is_mamba1 or inputs.decay is not None or state.dtype != jnp.float32 or len(inputs.x) < 2:
        raise UncoveredError
    return reference.selective_scan(weights, state, inputs, _recur)


def _recur(weights: Weights, state: State, tokens: Steps) -> Result:
    (x, delta, b, c, _, starts), (heads, _, size) = tokens, state.shape
    resets = jnp.zeros(len(x), x.dtype) if starts is None else starts.astype(x.dtype)
    # Padding has delta = 0, which leaves the state alone.
    a, state = (pad_to_multiple(each.T, 1, CHANNELS) for each in (weights.a, state[:, 0]))
    xs, delta = (
        pad_to_multiple(pad_to_multiple(each, 0, TOKENS), 1, CHANNELS) for each in (x[..., 0], delta)
    )
    b, c, resets = (pad_to_multiple(each, 1, TOKENS) for each in (b[:, 0].T, c[:, 0].T, resets[None]))

    resident = pallas.BlockSpec((size, CHANNELS), lambda block, chunk: (0, block))
    streamed = pallas.BlockSpec((TOKENS, CHANNELS), lambda block, chunk: (chunk, block))
    shared = pallas.BlockSpec((size, TOKENS), lambda block, chunk: (0, chunk))
    scalars = pallas.BlockSpec((1, TOKENS), lambda block, chunk: (0, chunk), memory_space=tpu.SMEM)
    state, y = pallas.pallas_call(
        _kernel,
        out_shape=[jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (state, xs)],
        grid=(xs.shape[1] // CHANNELS, len(xs) // TOKENS),
        in_specs=[resident, resident, streamed, streamed, shared, shared, scalars],
        out_specs=[resident, streamed],
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="mamba1_scan",
    )(a, state, xs, delta, b, c, resets)
    return state.T[:heads, None], y[: len(x), :heads, None]


def _kernel(*refs: jax.Ref) -> None:
    a, start, x, delta, b, c, resets, end, y = refs

    @pallas.when(pallas.program_id(1) == 0)
    def _() -> None:
        end[...] = start[...]

    bs, cs, rates, lane = b[...], c[...], a[...], lax.broadcasted_iota(jnp.int32, b.shape, 1)

    def column(block: jax.Array, t: jax.Array) -> jax.Array:
        """Take one token's lane by a masked sum, since lanes cannot be sliced at a variable place."""
        return jnp.sum(jnp.where(lane == t, block, 0.0), axis=1, keepdims=True)

    def advance(t: jax.Array, state: jax.Array) -> jax.Array:
        row = pallas.ds(t, 1)
        step = delta[row, :]
        state = jnp.exp(step * rates) * (1 - resets[0, t]) * state + (step * x[row, :]) * column(bs, t)
        y[row, :] = jnp.sum(state * column(cs, t), axis=0, keepdims=True)
        return state

    end[...] = lax.fori_loop(0, TOKENS, advance, end[...])
