"""Mamba-1's scan as a Pallas TPU kernel. It has run only in Pallas's interpreter.

Channels lie along the lanes and the state's elements along the sublanes. A block of channels keeps its
state in on-chip memory while the chunks of tokens stream past.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import tpu

from jssm.kernels import selective_scan as definition
from jssm.kernels.accelerator import selective_scan as in_xla
from jssm.kernels.shapes import pad_to_multiple

TOKENS, CHANNELS = 128, 512  # in a block


def selective_scan(weights: Any, state: jax.Array, inputs: Any, *, in_place: bool, **options: Any) -> Any:
    return definition.selective_scan(weights, state, inputs, recur=_recur, **options)


def _recur(a: jax.Array, state: jax.Array, tokens: Any, operands: str | None) -> Any:
    (x, delta, b, c, decay), (heads, width, size) = tokens, state.shape
    covered = a.ndim == 2 and width == b.shape[1] == 1 and decay is None and state.dtype == jnp.float32
    if not covered or len(x) < 2:
        return in_xla.recur(a, state, tokens, operands)
    # Padding has delta = 0, which leaves the state alone.
    a, state = (pad_to_multiple(each.T, 1, CHANNELS) for each in (a, state[:, 0]))
    xs, delta = (
        pad_to_multiple(pad_to_multiple(each, 0, TOKENS), 1, CHANNELS) for each in (x[..., 0], delta)
    )
    b, c = (pad_to_multiple(each, 0, TOKENS).swapaxes(1, 2) for each in (b, c))

    resident = pallas.BlockSpec((size, CHANNELS), lambda block, chunk: (0, block))
    streamed = pallas.BlockSpec((TOKENS, CHANNELS), lambda block, chunk: (chunk, block))
    shared = pallas.BlockSpec((TOKENS, size, 1), lambda block, chunk: (chunk, 0, 0))
    state, y = pallas.pallas_call(
        _kernel,
        out_shape=[jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (state, xs)],
        grid=(xs.shape[1] // CHANNELS, len(xs) // TOKENS),
        in_specs=[resident, resident, streamed, streamed, shared, shared],
        out_specs=[resident, streamed],
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="mamba1_scan",
    )(a, state, xs, delta, b, c)
    return state.T[:heads, None], y[: len(x), :heads, None]


def _kernel(a: Any, start: Any, x: Any, delta: Any, b: Any, c: Any, end: Any, y: Any) -> None:
    @pallas.when(pallas.program_id(1) == 0)
    def _() -> None:
        end[...] = start[...]

    def advance(t: jax.Array, state: jax.Array) -> jax.Array:
        row = pallas.ds(t, 1)
        step = delta[row, :]
        state = jnp.exp(step * a[...]) * state + (step * x[row, :]) * b[t]
        y[row, :] = jnp.sum(state * c[t], axis=0, keepdims=True)
        return state

    end[...] = lax.fori_loop(0, TOKENS, advance, end[...])
