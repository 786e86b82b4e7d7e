"""The feed-forward layer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jssm.layers.base import Length, Stateless, Stream
from jssm.layers.linear import Linear
from jssm.pytree import pytree, static


def squared_relu(x: Array) -> Array:
    return jnp.square(jax.nn.relu(x))


@pytree
class FeedForward(Stateless):
    """down (activation(gate u) * up u), or down activation(up u) if there is no gate."""

    gate: Linear | None  # (F, d)
    up: Linear  # (F, d); or (2F, d), with the gate's rows first
    down: Linear  # (d, F)
    activation: Callable[[Array], Array] = static(default=jax.nn.silu)

    def __call__(self, state: None, u: Stream, length: Length) -> tuple[None, Stream]:
        return state, self.apply(u)

    @property
    def is_fused(self) -> bool:
        return self.up.shape[-2] > self.down.shape[-1]

    def apply(self, u: Array, multiply: Callable[[Linear, Array], Array] = Linear.__matmul__) -> Array:
        if self.is_fused:
            gate, up = self.up.split(u, [self.down.shape[-1]])
        elif self.gate:
            gate, up = multiply(self.gate, u), multiply(self.up, u)
        else:
            return multiply(self.down, self.activation(multiply(self.up, u)))
        return multiply(self.down, self.activation(gate) * up)
