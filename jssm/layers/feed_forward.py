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

    def apply(self, u: Array, multiply: Callable[[Linear, Array], Array] = Linear.__matmul__) -> Array:
        up = multiply(self.up, u)
        if self.gate:
            hidden = self.activation(multiply(self.gate, u)) * up
        elif up.shape[-1] > self.down.shape[-1]:
            gate, up = jnp.split(up, 2, axis=-1)
            hidden = self.activation(gate) * up
        else:
            hidden = self.activation(up)
        return multiply(self.down, hidden)
