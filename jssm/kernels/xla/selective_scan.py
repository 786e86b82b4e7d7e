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
CHUNKS_AT_ONCE = 16
UNROLLED = 8  # steps that XLA fuses, without writing the states between them


def selective_scan(weights: Weights, state: State, inputs: Inputs, *, in_place: bool) -> Result:
    return reference.selective_scan(weights, state, inputs, _recur)


def _recur(weights: Weights, state: State, tokens: Steps) -> Result:
    if tokens.decay is not None or len(tokens.x) < 2 or state.dtype != jnp.float32:
        return reference.recurrence(weights, state, tokens)
    advance = functools.partial(_advance_chunks, weights)
    return reference.by_chunks(advance, state, tokens, CHUNKS_AT_ONCE * MATRIX_CHUNK)


def _advance_chunks(weights: Weights, state: State, tokens: Steps) -> Result:
    """Find what each chunk writes to an empty state, then the state before each, and then run them all."""
    steps, a = len(tokens.x), weights.a
    if a.ndim == 1:
        size, advance = MATRIX_CHUNK, functools.partial(reference.advance_chunk, weights, decays=_decays)
        write = lambda chunk: advance(jnp.zeros_like(state), chunk)[0]  # noqa: E731
    else:
        size = max(-(-steps // CHUNKS_AT_ONCE), 2 * UNROLLED)
        write = functools.partial(_written_by_elements, a)
        advance = functools.partial(lax.scan, functools.partial(reference.advance, a), unroll=UNROLLED)
    if steps <= size:
        return advance(state, tokens)
    chunks = jax.tree.map(lambda each: in_chunks(each, size), tokens)
    kept = jnp.exp(jax.vmap(lambda delta: reference.log_decay(a, delta))(chunks.delta.sum(axis=1)))
    kept = kept if chunks.starts is None else where_tokens(~chunks.starts.any(axis=1), kept)
    states = [state]
    for decay, written in zip(kept, jax.vmap(write)(chunks), strict=True):
        states.append(decay.reshape(len(a), 1, -1) * states[-1] + written)
    _, y = jax.vmap(advance)(jnp.stack(states[:-1]), chunks)
    return states[-1], lax.collapse(y, 0, 2)[:steps]


def _decays(rates: Float[Array, "*H T"]) -> tuple[Float[Array, "*H T T"], Float[Array, "*H T"]]:
    coarse, fine = sums = jnp.unstack(decays.running_sums(rates), axis=-2)
    rows, columns = [each[..., :, None] for each in sums], [each[..., None, :] for each in sums]
    return jnp.tril(decays.decay(rows, columns)), jnp.exp(coarse + fine)


def _written_by_elements(a: Float[Array, "H N"], chunk: Steps) -> State:
    """A decay for each element has no matrix form, but a chunk's last state is one sum over its tokens."""
    x, delta, b, _, _, starts = chunk

    def over_later_tokens(values: Array) -> Array:
        return lax.cumsum(jnp.concatenate([values[1:], jnp.zeros_like(values[:1])]), reverse=True)

    until_end = jnp.exp(reference.log_decay(a, over_later_tokens(delta)))
    lasting = until_end * jnp.repeat(b, len(a) // b.shape[1], axis=1)
    if starts is not None:
        lasting = where_tokens(over_later_tokens(starts.astype(jnp.int32)) == 0, lasting)
    return ((delta[:, :, None] * x)[..., None] * lasting[:, :, None]).sum(axis=0)
