"""The Mamba-1 mixer: every channel is a head, with a decay for each element of its state."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jssm.kernels import conv
from jssm.layers.base import Length, Norm, Recurrent, RecurrentState, Stream
from jssm.layers.linear import Linear
from jssm.pytree import pytree


@pytree
class Mamba1(Recurrent):
    in_proj: Linear  # (2I, d)
    taps: Float[Array, "I K"]
    conv_bias: Float[Array, " I"] | None
    x_proj: Linear  # (R + 2N, I)
    norms: tuple[Norm, ...] | None  # on r, b and c
    dt_proj: Linear  # (I, R)
    dt_bias: Float[Array, " I"]
    a: Float[Array, "I N"]
    skip: Float[Array, " I"]
    out_proj: Linear  # (d, I)

    def init_state(self, capacity: int | None, dtype: Any) -> RecurrentState:
        inner, size = self.a.shape
        return RecurrentState.zeros(self.taps, (inner, 1, size), dtype)

    def __call__(self, state: RecurrentState, u: Stream, length: Length) -> tuple[RecurrentState, Stream]:
        rank, size = self.dt_proj.shape[1], self.a.shape[1]
        x, z = self.in_proj.split(u, [len(self.a)])
        history, x = conv(self.taps, state.conv, x, length, bias=self.conv_bias, silu=True)
        r, b, c = jnp.split(self.x_proj @ x, [rank, rank + size], axis=1)
        if self.norms:
            r, b, c = (norm(each) for norm, each in zip(self.norms, (r, b, c), strict=True))
        inputs = x[..., None], self.dt_proj @ r, b[:, None], c[:, None]
        memory, y = self.scan(
            self.a, state.scan, inputs, length, dt_bias=self.dt_bias, skip=self.skip, gate=z[..., None]
        )
        return RecurrentState(history, memory), self.out_proj @ y[..., 0]
