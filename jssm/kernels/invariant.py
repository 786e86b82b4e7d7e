"""Arithmetic whose last bit does not depend on the shapes that XLA compiles for, and so not on the batch."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jssm.kernels.shapes import pad_to_multiple


def rounded(product: Array) -> Array:
    """Keep a product apart from the sum that takes it. LLVM would fuse the two for only some shapes."""
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def sum_in_order(x: Float[Array, "*T n"]) -> Float[Array, "*T"]:
    """Sum the last axis in one fixed order. XLA's own depends on the leading axes."""
    while x.shape[-1] > 1:
        x = sum(jnp.split(pad_to_multiple(x, -1, 4), 4, axis=-1), jnp.zeros((), x.dtype))
    return x[..., 0]
