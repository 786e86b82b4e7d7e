"""The decode loop, which runs on the device."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jssm.inference.feeding import step
from jssm.inference.sampling import NO_TOKEN, Sampling, sample
from jssm.model import Model, State
from jssm.pytree import pytree

BURST = 64
"""The most tokens that one call of `decode` gives."""


@pytree
class Cursor:
    """Where a sequence stands, besides the model's state."""

    token: Int[Array, ""]  # chosen, but not yet fed
    key: PRNGKeyArray
    seen: Bool[Array, " V"]  # in the prompt or the output


@jax.jit
def choose(
    settings: Sampling, key: PRNGKeyArray, seen: Bool[Array, " V"], logits: Float[Array, " V"]
) -> Cursor:
    key, now = jax.random.split(key)
    token = sample(settings, now, logits, seen)
    return Cursor(token, key, seen.at[token].set(True))


@functools.partial(jax.jit, donate_argnames=("state", "cursor"))
def decode(
    model: Model,
    state: State,
    cursor: Cursor,
    settings: Sampling,
    ends: Bool[Array, " V"],
    limit: Int[Array, ""],
) -> tuple[State, Cursor, Int[Array, " BURST"], Int[Array, ""]]:
    """Feed and choose until `limit` tokens, an end or `NO_TOKEN` are chosen. Gives them, and their count."""
    Carry = tuple[State, Cursor, Array, Array]

    def goes_on(carry: Carry) -> Array:
        _, cursor, _, count = carry
        return (count < jnp.minimum(limit, BURST)) & (cursor.token != NO_TOKEN) & ~ends[cursor.token]

    def advance(carry: Carry) -> Carry:
        state, cursor, tokens, count = carry
        state, logits = step(model, state, cursor.token)
        cursor = choose(settings, cursor.key, cursor.seen, logits)
        return state, cursor, tokens.at[count].set(cursor.token), count + 1

    return lax.while_loop(goes_on, advance, (state, cursor, jnp.zeros(BURST, jnp.int32), jnp.int32(0)))
