"""The Mamba-2 mixer: one decay for each head, and b and c shared by the heads of a group."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jssm.kernels import conv
from jssm.layers.base import Length, Norm, Recurrent, RecurrentState, Stream
from jssm.layers.linear import Linear
from jssm.pytree import pytree, static


@pytree
class Mamba2(Recurrent):
    in_proj: Linear  # (I + C + H, d), with C = I + 2GN
    taps: Float[Array, "C K"]
    conv_bias: Float[Array, " C"] | None
    dt_bias: Float[Array, " H"]
    a: Float[Array, " H"]
    skip: Float[Array, " H"]
    norm: Norm | None  # (G, I / G)
    out_proj: Linear  # (d, I)
    groups: int = static()

    def init_state(self, capacity: int | None, dtype: Any) -> RecurrentState:
        heads, inner = len(self.a), self.out_proj.shape[1]
        size = (len(self.taps) - inner) // (2 * self.groups)
        return RecurrentState.zeros(self.taps, (heads, inner // heads, size), dtype)

    def __call__(self, state: RecurrentState, u: Stream, length: Length) -> tuple[RecurrentState, Stream]:
        inner, channels = self.out_proj.shape[1], len(self.taps)
        by_head, by_group = (len(u), len(self.a), -1), (len(u), self.groups, -1)
        z, xbc, dt = jnp.split(self.in_proj @ u, [inner, inner + channels], axis=1)
        history, xbc = conv(self.taps, state.conv, xbc, length, bias=self.conv_bias, silu=True)
        x, b, c = jnp.split(xbc, [inner, (inner + channels) // 2], axis=1)
        inputs, z = (x.reshape(by_head), dt, b.reshape(by_group), c.reshape(by_group)), z.reshape(by_head)
        memory, y = self.scan(
            self.a, state.scan, inputs, length, dt_bias=self.dt_bias, skip=self.skip, gate=z
        )
        if self.norm:
            y = self.norm(y.reshape(by_group))
        return RecurrentState(history, memory), self.out_proj @ y.reshape(len(u), inner)
