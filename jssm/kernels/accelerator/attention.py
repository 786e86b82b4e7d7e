"""Attention in XLA, with a loop that ends at the last filled block even under `vmap`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jssm.kernels import attention as definition


def sliding_attention(weights: None, state: Any, inputs: Any, *, in_place: bool) -> Any:
    return definition.sliding_attention(weights, state, inputs, _until_unfilled)


def _until_unfilled(absorb: Any, softmax: Any, filled: jax.Array, slots: int) -> Any:
    size = min(definition.BLOCK, slots)
    return jax.lax.fori_loop(jnp.int32(0), -(-filled // size), functools.partial(absorb, size), softmax)
