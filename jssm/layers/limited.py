"""A Mamba-2 mixer whose checkpoint limits its time steps."""

import math

import jax.numpy as jnp

from jssm.kernels.segments import Segments
from jssm.layers.base import Stream
from jssm.layers.mamba2 import Mamba2
from jssm.layers.recurrent import RecurrentState
from jssm.pytree import pytree, static


@pytree
class LimitedMamba2(Mamba2):
    """Its SSM has delta = clip(softplus(dt + dt_bias), *dt_limits).

    Softplus only rises, so dt is clipped in its place, and the kernels need no limits.
    """

    dt_limits: tuple[float, float | None] = static(kw_only=True)  # 0 and None are no limits

    def __call__(self, state: RecurrentState, u: Stream, segments: Segments) -> tuple[RecurrentState, Stream]:
        z, x, b, c, dt = self.in_proj(u)
        bias = self.ssm.dt_bias[None].astype(dt.dtype)
        dt = jnp.clip(dt, *(_inverse_softplus(limit) - bias if limit else None for limit in self.dt_limits))
        conv_state, (x, b, c) = self.conv(state.conv, (x, b, c), segments)
        ssm_state, y = self.ssm(state.scan, x, dt, b, c, z, segments)
        return state.updated(conv_state, ssm_state), self.output(y)


def _inverse_softplus(delta: float) -> float:
    return delta + math.log(-math.expm1(-delta))
