"""The decay between any two tokens of a chunk, from sums that are taken once for each token.

The decay from token j to token i is exp(sum of rates j+1..i). A difference of running sums in floats would
lose small rates after a large one, and would let one document's rounding reach the next. So each rate is cut
into two fixed-point numbers, whose running sums are exact in float32.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

LONGEST_CHUNK = 128

_LARGEST_RATE = 1024  # its decay is zero, as at a document's start
_COARSE_STEP, _FINE_STEP = 2.0**-6, 2.0**-24


def running_sums(rates: Float[Array, "*heads T"]) -> Float[Array, "*heads 2 T"]:
    """Give the coarse and the fine part of the sum of the rates up to each token. They have no derivative."""
    assert rates.shape[-1] <= LONGEST_CHUNK
    rates = rates.clip(-_LARGEST_RATE, _LARGEST_RATE)
    coarse = jnp.round(rates / _COARSE_STEP) * _COARSE_STEP
    fine = jnp.round((rates - coarse) / _FINE_STEP) * _FINE_STEP
    # A masked sum is one launch on a GPU, and a cumulative sum is several.
    parts = jnp.stack([coarse, fine], axis=-2)[..., None, :]
    return jnp.tril(jnp.repeat(parts, rates.shape[-1], axis=-2)).sum(axis=-1)


def decay(later: Sequence[Array], earlier: Sequence[Array]) -> Array:
    """Give the decay from one token to another, given the two running sums of each."""
    return jnp.exp((later[0] - earlier[0]) + (later[1] - earlier[1]))
