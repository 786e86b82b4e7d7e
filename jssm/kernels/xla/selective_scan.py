"""The scan in XLA, with all chunks at once, so that few launches wait for one another."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jssm.kernels import decays
from jssm.kernels import selective_scan as reference
from jssm.kernels.selective_scan import Inputs, Result, State, Steps, Weights
from jssm.kernels.shapes import in_chunks, where_tokens

MATRIX_CHUNK = decays.LONGEST_CHUNK  # the side of a matrix unit
PARALLEL_CHUNK = 64  # tokens whose states exist at once
CHUNKS_AT_ONCE = 16


def selective_scan(weights: Weights, state: State, inputs: Inputs, *, in_place: bool) -> Result:
    return reference.selective_scan(weights, state, inputs, _recur)


def _recur(weights: Weights, state: State, tokens: Steps) -> Result:
    if tokens.decay is not None or len(tokens.x) < 2 or state.dtype != jnp.float32:
        return reference.recurrence(weights, state, tokens)
    if weights.a.ndim == 1:
        advance = functools.partial(_advance_chunks, weights)
        return reference.by_chunks(advance, state, tokens, CHUNKS_AT_ONCE * MATRIX_CHUNK)
    advance = jax.checkpoint(functools.partial(_advance_in_parallel, weights.a))
    return reference.by_chunks(advance, state, tokens, PARALLEL_CHUNK)


def _advance_chunks(weights: Weights, state: State, tokens: Steps) -> Result:
    """Find what each chunk writes to an empty state, from that the state before each, and then read them."""
    chunks = jax.tree.map(lambda each: in_chunks(each, min(len(each), MATRIX_CHUNK)), tokens)
    advance = jax.vmap(functools.partial(reference.advance_chunk, weights, decays=_decays))
    written, _ = advance(jnp.zeros((len(chunks.x), *state.shape), state.dtype), chunks)
    kept = jnp.exp(jax.vmap(functools.partial(reference.document_rates, weights.a))(chunks).sum(axis=1))
    states = [state]
    for decay, addition in zip(kept, written, strict=True):
        states.append(decay[:, None, None] * states[-1] + addition)
    _, y = advance(jnp.stack(states[:-1]), chunks)
    return states[-1], lax.collapse(y, 0, 2)[: len(tokens.x)]


def _decays(rates: Float[Array, "*H T"]) -> tuple[Float[Array, "*H T T"], Float[Array, "*H T"]]:
    sums = jnp.moveaxis(decays.running_sums(rates), -2, 0)
    return jnp.tril(decays.decay(sums[..., :, None], sums[..., None, :])), jnp.exp(sums[0] + sums[1])


def _advance_in_parallel(a: jax.Array, state: State, chunk: Steps) -> Result:
    """A decay for each element has no matrix form, but S -> decay S + written composes associatively."""
    x, delta, b, c, _, starts = chunk
    b, c = (jnp.repeat(each, len(a) // each.shape[1], axis=1)[:, :, None] for each in (b, c))
    decay = jnp.exp(reference.log_decay(a, delta))[:, :, None]
    steps = decay if starts is None else where_tokens(~starts, decay), (delta[..., None] * x)[..., None] * b
    decay, written = lax.associative_scan(lambda old, new: (old[0] * new[0], new[0] * old[1] + new[1]), steps)
    states = decay * state[None] + written
    return states[-1], jnp.sum(states * c, axis=-1)
