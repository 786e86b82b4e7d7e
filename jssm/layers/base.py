"""What the layers have in common."""

from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jssm.kernels import rms_norm, scan
from jssm.pytree import pytree, static

Stream = Float[Array, "T d"]
Length = Int[Array, ""]


class Mixer(Protocol):
    def init_state(self, capacity: int | None, dtype: Any) -> Any: ...

    def __call__(self, state: Any, u: Stream, length: Length, /) -> tuple[Any, Stream]: ...


@pytree
class Recurrent:
    """A mixer around the selective scan. Analysis puts a probe in the kernel's place."""

    scan: Callable[..., tuple[Array, Array]] = static(default=scan, kw_only=True)


def is_recurrent(node: Any) -> bool:
    return isinstance(node, Recurrent)


class Stateless:
    def init_state(self, capacity: int | None, dtype: Any) -> None:
        return None


@pytree
class Norm:
    """An RMS norm over the last axis. A weight of two axes has a row for each head or group."""

    weight: Array | None
    eps: float = static()

    def __call__(self, x: Array) -> Array:
        return rms_norm(jnp.ones(x.shape[-1]) if self.weight is None else self.weight, x, self.eps)


@pytree
class RecurrentState:
    conv: Any  # (K-1, C); for Mamba-2 on an accelerator, the three parts of that
    scan: Float[Array, "H P N"]

    @classmethod
    def zeros(
        cls, taps: Float[Array, "C K"], scan_shape: tuple[int, int, int], dtype: Any
    ) -> "RecurrentState":
        channels, width = taps.shape
        return cls(jnp.zeros((width - 1, channels), dtype), jnp.zeros(scan_shape, dtype))
