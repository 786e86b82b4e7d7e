"""Keeping the likeliest tokens of one row, as top-k and top-p do, without sorting the vocabulary."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jssm.kernels.partitioning import varying_alike
from jssm.kernels.shapes import in_chunks
from jssm.kernels.softmax import BLOCK

Weights = Float[Array, " V"]
"""Each token's probability over the likeliest one's, in float32."""

Measure = Callable[[Array], Array]
"""What each weight counts for towards a target: one for top-k, and itself for top-p."""

BITS = 30
"""The bits of a float32 that can be set in a number from 0 to 1."""


def threshold(weights: Weights, measure: Measure, target: Array, bits_per_pass: int = 5) -> Float[Array, ""]:
    """Find the largest weight such that the `measure` of those at least as large reaches `target`.

    Positive floats are ordered as their bits are, so this is a radix search. A pass reads the weights once,
    and tries every value of the next digit. Its sums are one reduction, so that a GPU makes them one kernel.
    Passes of several bits are few, and are unrolled.
    """
    digits = jnp.arange(1, 1 << bits_per_pass, dtype=jnp.int32)

    def find_digit(found: Array, unit: Array) -> tuple[Array, None]:
        trials = jnp.unstack((found.view(jnp.int32) + digits * unit).view(jnp.float32))
        measures, zeros = measure(weights), jnp.zeros_like(weights)
        terms = [lax.select(lax.ge(weights, trial), measures, zeros) for trial in trials]
        sums = lax.reduce(terms, [np.float32(0)] * len(terms), lambda x, y: list(map(lax.add, x, y)), [0])
        for trial, total in zip(trials, sums, strict=True):
            found = lax.select(total >= target, trial, found)
        return found, None

    units = jnp.array([1 << shift for shift in reversed(range(0, BITS, bits_per_pass))], jnp.int32)
    start = varying_alike(jnp.float32(0), weights)
    return lax.scan(find_digit, start, units, unroll=bits_per_pass > 1)[0]


def last_of_the_tied(weights: Weights, measure: Measure, target: Array, least: Array) -> Array:
    """Find the last id that the target needs among the weights equal to `least`, taken from the lowest id.

    It finds the block first, since a running count over the vocabulary would take many passes. The short
    running counts are masked sums, which a GPU does in one kernel where `cumsum` takes several.
    """
    above = jnp.sum(measure(weights), where=weights > least)

    def last_needed(counts: Array, before: Array) -> tuple[Array, Array]:
        index = jnp.arange(len(counts), dtype=jnp.int32)
        earlier = before + jnp.where(index[None] < index[:, None], counts[None], 0).sum(axis=1)
        needed = (counts > 0) & ((earlier == 0) | (above + earlier * measure(least) < target))
        return index.max(where=needed, initial=0), earlier.max(where=needed, initial=0)

    blocks = in_chunks(weights, BLOCK)
    block, before = last_needed(jnp.sum(blocks == least, axis=1, dtype=jnp.float32), jnp.float32(0))
    return BLOCK * block + last_needed((blocks[block] == least).astype(jnp.float32), before)[0]


def keep_down_to(weights: Weights, least: Array, last: Array) -> Weights:
    """Zero the weights below `least`, and those equal to it after the id `last`."""
    tied = (weights == least) & (jnp.arange(len(weights), dtype=jnp.int32) <= last)
    return jnp.where((weights > least) | tied, weights, 0)
