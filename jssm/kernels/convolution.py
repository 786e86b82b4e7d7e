"""Causal depthwise convolution. T tokens, C channels, K taps."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jssm.kernels.dispatch import Kernel
from jssm.kernels.shapes import require_axes, require_shape, valid_count, zero_padding

History = Float[Array, "K-1 C"]


def conv_step(taps: Float[Array, "C K"], state: History, x: Float[Array, " C"]) -> tuple[History, Array]:
    """One token of `conv`."""
    state, y = conv(taps, state, jnp.asarray(x)[None])
    return state, y[0]


def conv(
    taps: Float[Array, "C K"],
    state: History,
    xs: Float[Array, "T C"],
    length: ArrayLike | None = None,
    *,
    bias: Float[Array, " C"] | None = None,
    silu: bool = False,
) -> tuple[History, Float[Array, "T C"]]:
    """y[t, c] = sum_j taps[c, j] x[t - (K-1) + j, c], plus `bias`, through SiLU if asked.

    The state is the last K-1 inputs, oldest first. Tokens from `length` on leave it alone and give zeros.
    """
    dtype = jnp.promote_types(jnp.result_type(state), jnp.float32)
    taps, state, xs, bias = jax.tree.map(lambda x: jnp.asarray(x, dtype), (taps, state, xs, bias))
    return _kernel((taps, bias), state, (xs, valid_count(length, len(xs))), silu=silu)


def convolve(
    weights: tuple[Array, Array | None], state: History, inputs: tuple[Array, Int[Array, ""]], *, silu: bool
) -> tuple[History, Float[Array, "T C"]]:
    (taps, bias), (xs, length) = weights, inputs
    channels, width = require_axes("taps", taps, "CK")
    require_shape("the state", state, (width - 1, channels))
    require_shape("x", xs, (len(xs), channels))

    window = jnp.concatenate([state, zero_padding(xs, length)])
    y = sum((window[j : j + len(xs)] * taps[None, :, j] for j in range(width)), jnp.zeros_like(xs))
    if bias is not None:
        require_shape("bias", bias, (channels,))
        y += bias[None]
    y = jax.nn.silu(y) if silu else y
    return lax.dynamic_slice_in_dim(window, length, width - 1), zero_padding(y, length)


_kernel = Kernel(
    convolve,
    cpu="jssm.kernels.cpu.convolution:convolve",
    cpu_pullback="jssm.kernels.cpu.pullbacks.convolution:convolve",
)
