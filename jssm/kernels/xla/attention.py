"""Attention in XLA. A GPU waits for the host at each turn of a loop of unknown length, so turns are few."""

import functools

import jax
import jax.numpy as jnp

from jssm.kernels import attention as reference
from jssm.kernels.attention import Absorb, Inputs, Result, Softmax, State

FEW = 8
"""Up to this many tokens score the whole cache at once, filled or not, so a decode step has no loop."""

BLOCK = 1024
"""Cached keys that more tokens score at once."""


def sliding_attention(
    weights: None, state: State, inputs: Inputs, *, in_place: bool, compute_dtype: str | None
) -> Result:
    over_blocks = _all_at_once if len(inputs.q) <= FEW else _until_unfilled
    return reference.sliding_attention(weights, state, inputs, over_blocks, compute_dtype=compute_dtype)


def _all_at_once(absorb: Absorb, softmax: Softmax, filled: jax.Array, slots: int) -> Softmax:
    return absorb(slots, jnp.int32(0), softmax)


def _until_unfilled(absorb: Absorb, softmax: Softmax, filled: jax.Array, slots: int) -> Softmax:
    """End at the last filled block, even under `vmap`."""
    size = min(BLOCK, slots)
    return jax.lax.fori_loop(jnp.int32(0), -(-filled // size), functools.partial(absorb, size), softmax)
