"""The scan in XLA, with long chunks and few steps that wait for one another."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jssm.kernels import selective_scan as definition

MATRIX_CHUNK = 128  # the side of a matrix unit
PARALLEL_CHUNK = 64  # tokens whose states exist at once


def selective_scan(weights: Any, state: jax.Array, inputs: Any, *, in_place: bool, **options: Any) -> Any:
    return definition.selective_scan(weights, state, inputs, recur=recur, **options)


def recur(a: jax.Array, state: jax.Array, tokens: Any, operands: str | None) -> Any:
    *streams, decay = tokens
    if a.ndim == 1 or decay is not None or len(streams[0]) < 2:
        return definition.recurrence(a, state, tokens, operands, MATRIX_CHUNK)
    advance = jax.checkpoint(functools.partial(_advance_in_parallel, a))
    return definition.by_chunks(advance, state, streams, PARALLEL_CHUNK)


def _advance_in_parallel(a: jax.Array, state: jax.Array, chunk: Any) -> Any:
    """A decay for each element has no matrix form, but S -> decay S + written composes associatively."""
    x, delta, b, c = chunk
    b, c = (jnp.repeat(each, len(a) // each.shape[1], axis=1)[:, :, None] for each in (b, c))
    steps = jnp.exp(definition.log_decay(a, delta))[:, :, None], (delta[..., None] * x)[..., None] * b
    decay, written = lax.associative_scan(lambda old, new: (old[0] * new[0], new[0] * old[1] + new[1]), steps)
    states = decay * state[None] + written
    return states[-1], jnp.sum(states * c, axis=-1)
