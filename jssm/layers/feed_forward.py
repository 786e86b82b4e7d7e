"""The gated feed-forward layer."""

from typing import Any

import jax
import jax.numpy as jnp

from jssm.kernels import Matrix
from jssm.layers.base import Length, Stream
from jssm.pytree import pytree


@pytree
class SwiGLU:
    gate_and_up: Matrix  # (2F, d)
    down: Matrix  # (d, F)

    def init_state(self, capacity: int | None, dtype: Any) -> None:
        return None

    def __call__(self, state: None, u: Stream, length: Length) -> tuple[None, Stream]:
        gate, up = jnp.split(self.gate_and_up @ u, 2, axis=1)
        return state, self.down @ (jax.nn.silu(gate) * up)
