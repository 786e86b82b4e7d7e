"""The feed-forward layer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jssm.kernels.segments import Segments
from jssm.layers.base import Stateless, Stream
from jssm.layers.linear import FusedLinear, Linear
from jssm.pytree import axes, pytree, static

Multiply = Callable[[Linear, Array], Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "squared_relu": lambda x: jnp.square(jax.nn.relu(x)),
}


@pytree
class FeedForward(Stateless):
    """down (activation(gate u) * up u), or down activation(up u) if there is no gate."""

    gate: Linear | None = axes("channels")  # (F, d)
    up: Linear = axes("channels")  # (F, d); or fused, with the gate's rows first
    down: Linear = axes(None, "channels")  # (d, F)
    activation: str = static(default="silu")

    def __call__(self, state: None, u: Stream, segments: Segments) -> tuple[None, Stream]:
        return state, self.apply(u)

    def apply(self, u: Array, multiply: Multiply = Linear.__matmul__) -> Array:
        return multiply(self.down, self.units(u, multiply))

    def units(self, u: Array, multiply: Multiply) -> Array:
        """Give what `down` reads. Analysis overrides this."""
        activate = ACTIVATIONS[self.activation]
        if isinstance(self.up, FusedLinear):
            gate, up = self.up(u)
        elif self.gate:
            gate, up = multiply(self.gate, u), multiply(self.up, u)
        else:
            return activate(multiply(self.up, u))
        return activate(gate) * up
