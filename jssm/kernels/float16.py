"""Widening float16 exactly on every device.

A TPU flushes its subnormals, such as nearly all of Q6_K's scales.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt16


def widen(x: Array, dtype: DTypeLike) -> Array:
    """Give `x.astype(dtype)`, where uint16 stands for the bits of float16."""
    if x.dtype == jnp.uint16:
        return lax.platform_dependent(x, tpu=from_bits, default=_view_as_float16).astype(dtype)
    if x.dtype == jnp.float16:
        return _widen_float16(x).astype(dtype)
    return x.astype(dtype)


def from_bits(bits: UInt16[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Give the float32s that these bits stand for, without any subnormal float on the way."""
    magnitude = bits.astype(jnp.int32) & 0x7FFF
    exponent_shift = jnp.where(magnitude < 0x7C00, jnp.int32(127 - 15), jnp.int32(255 - 31))
    normal = ((magnitude << 13) + (exponent_shift << 23)).view(jnp.float32)
    value = jnp.where(magnitude < 0x400, magnitude.astype(jnp.float32) * 2.0**-24, normal)
    return jnp.where(bits > 0x7FFF, -value, value)


def _view_as_float16(bits: Array) -> Array:
    return bits.view(jnp.float16).astype(jnp.float32)


@jax.custom_jvp
def _widen_float16(x: Array) -> Array:
    return widen(x.view(jnp.uint16), jnp.float32)


_widen_float16.defjvps(lambda tangent, _, __: tangent.astype(jnp.float32))
