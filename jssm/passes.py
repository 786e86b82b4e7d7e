"""The traceable bodies of `step`, `prefill` and `forward`, for inputs that have been checked."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jssm.kernels.choice import state_kept
from jssm.kernels.partitioning import varying_alike
from jssm.kernels.segments import Segments
from jssm.kernels.shapes import in_chunks, zero_padding
from jssm.layers.base import Stream
from jssm.model import Model, State
from jssm.sharding import with_auto_axes
from jssm.states import check_state, dtype_of


@jax.jit
@with_auto_axes
def step(model: Model, state: State, token: Int[Array, ""]) -> tuple[State, Float[Array, " V"]]:
    state, _, last = hidden(model, state, token[None], Segments(jnp.int32(1)))
    return state, model.logits(last)


@jax.jit
@with_auto_axes
def prefill(
    model: Model, state: State, tokens: Int[Array, " T"], segments: Segments
) -> tuple[State, Float[Array, " V"]]:
    def advance(
        carry: tuple[State, Array], tokens: Array, segments: Segments
    ) -> tuple[tuple[State, Array], None]:
        state, _, last = hidden(model, carry[0], tokens, segments)
        return (state, jnp.where(segments.length > 0, last, carry[1])), None

    start = state, jnp.zeros(model.embedding.shape[1], dtype_of(state))
    (state, last), _ = over_chunks(model, advance, start, tokens, segments)
    return state, model.logits(last)


@jax.jit
@with_auto_axes
def forward(
    model: Model, state: State, tokens: Int[Array, " T"], segments: Segments
) -> tuple[State, Float[Array, "T V"]]:
    state, h = over_chunks(model, lambda *given: hidden(model, *given)[:2], state, tokens, segments)
    return state, model.logits(zero_padding(h, segments.length))


@jax.jit
@with_auto_axes
def hidden(
    model: Model, state: State, tokens: Int[Array, " T"], segments: Segments
) -> tuple[State, Stream, Float[Array, " d"]]:
    """Pass one chunk through the stack.

    Give the new state, every token's vector, and the last valid one's.
    """
    check_state(model, state)
    state, h = model.mix(state, model.embed(tokens, segments.length, dtype_of(state)), segments)
    return state, h, h[segments.length - 1]


def over_chunks[Carry, Y](
    model: Model,
    body: Callable[[Carry, Array, Segments], tuple[Carry, Y]],
    carry: Carry,
    inputs: Array,
    segments: Segments,
) -> tuple[Carry, Y]:
    """Scan `body` over chunks of even size, and join what it gives for each token."""
    steps = len(inputs)
    count = max(-(-steps // model.chunk_size), 1)
    if count == 1 and steps:
        return body(carry, inputs, segments)
    size = 8 * max(-(-steps // (8 * count)), 1)
    chunks, starts = jax.tree.map(lambda x: in_chunks(x, size), (inputs, segments.starts))
    lengths = jnp.clip(segments.length - size * jnp.arange(len(chunks), dtype=jnp.int32), 0, size)
    carry = varying_alike(carry, model, inputs, segments)
    with state_kept(False):  # a loop's state is its own
        carry, ys = lax.scan(
            lambda carry, chunk: body(carry, *chunk), carry, (chunks, Segments(lengths, starts))
        )
    return carry, jax.tree.map(lambda y: lax.collapse(y, 0, 2)[:steps], ys)
