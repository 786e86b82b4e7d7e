"""PLaMo-2's mixer: Mamba-1's projections with Mamba-2's heads."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jssm.kernels import conv
from jssm.layers.base import Length, Norm, Recurrent, RecurrentState, Stream
from jssm.layers.linear import Linear
from jssm.pytree import pytree


@pytree
class Plamo2Mamba(Recurrent):
    in_proj: Linear  # (2I, d): z, then x, for each head in turn
    taps: Float[Array, "I K"]
    x_proj: Linear  # (2N + R, I)
    b_norm: Norm
    c_norm: Norm
    dt_norm: Norm
    dt_proj: Linear  # (H, R)
    dt_bias: Float[Array, " H"]
    a: Float[Array, " H"]
    skip: Float[Array, " H"]
    out_proj: Linear  # (d, I)

    @property
    def state_size(self) -> int:
        return (self.x_proj.shape[0] - self.dt_proj.shape[1]) // 2

    def init_state(self, capacity: int | None, dtype: Any) -> RecurrentState:
        return RecurrentState.zeros(
            self.taps, (len(self.a), len(self.taps) // len(self.a), self.state_size), dtype
        )

    def __call__(self, state: RecurrentState, u: Stream, length: Length) -> tuple[RecurrentState, Stream]:
        z, x = jnp.split((self.in_proj @ u).reshape(len(u), len(self.a), -1), 2, axis=2)
        history, x = conv(self.taps, state.conv, x.reshape(len(u), -1), length, silu=True)
        b, c, r = jnp.split(self.x_proj @ x, [self.state_size, 2 * self.state_size], axis=1)
        dt = self.dt_proj @ self.dt_norm(r)
        inputs = x.reshape(z.shape), dt, self.b_norm(b)[:, None], self.c_norm(c)[:, None]
        memory, y = self.scan(
            self.a, state.scan, inputs, length, dt_bias=self.dt_bias, skip=self.skip, gate=z
        )
        return RecurrentState(history, memory), self.out_proj @ y.reshape(x.shape)
