"""Root-mean-square normalisation."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jssm.kernels.dispatch import run
from jssm.kernels.kernel import Implementation, Kernel, lazy
from jssm.kernels.shapes import require_shape


def rms_norm(weight: Float[Array, " W"] | Float[Array, "G W"], x: Float[Array, "... W"], eps: float) -> Array:
    """weight * x / sqrt(mean(x^2) + eps), with the mean over the last axis."""
    return run(_NORM, weight.astype(x.dtype), None, x, eps=eps)[1]


def normalize(weight: Array, state: None, x: Array, *, eps: float) -> tuple[None, Array]:
    require_shape("the norm's weight", weight, x.shape[-weight.ndim :])
    scale = lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
    return state, x * scale * jnp.broadcast_to(weight, x.shape)


_NORM = Kernel(
    "rms_norm",
    normalize,
    cpu=Implementation(
        lazy("cpu.ops.norm:normalize"), lazy("cpu.ops.backward.norm:normalize"), weight_gradients=True
    ),
    rowwise=True,
)
