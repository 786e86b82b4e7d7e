"""Grouped-query attention with rotary positions and a cache."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jssm.kernels import Cache, Matrix, attend
from jssm.layers.base import Length, Norm, Stream
from jssm.pytree import pytree, static

DEFAULT_CAPACITY = 4096


@pytree
class Rotary:
    """Turns the pair (j, j + width/2) by position * base^(-2j / width) / stretch."""

    width: int = static()
    base: float = static()
    stretch: float = static()

    def __call__(self, x: Float[Array, "T H D"], positions: Int[Array, " T"]) -> Float[Array, "T H D"]:
        # Counting in 2^-32 turns, whole turns fall away exactly; float32 angles drift at late positions.
        turns = self.base ** (-np.arange(0, self.width, 2) / self.width) / self.stretch / math.tau
        ticks = (
            positions.astype(jnp.uint32)[:, None, None]
            * np.round(turns % 1 * 2**32).astype(np.uint32)[None, None]
        )
        angles = ticks.view(jnp.int32).astype(x.dtype) * (math.tau / 2**32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second, rest = jnp.split(x, [self.width // 2, self.width], axis=2)
        return jnp.concatenate([first * cos - second * sin, first * sin + second * cos, rest], axis=2)


@pytree
class Attention:
    qkv_proj: Matrix  # ((H + 2G) D, d)
    q_norm: Norm  # (H, D)
    k_norm: Norm  # (G, D)
    out_proj: Matrix  # (d, H D)
    rotary: Rotary
    heads: int = static()
    key_heads: int = static()
    window: int | None = static()  # earlier tokens that a query sees

    @property
    def head_width(self) -> int:
        return self.out_proj.shape[1] // self.heads

    def init_state(self, capacity: int | None, dtype: Any) -> Cache:
        wanted = capacity or self.window or DEFAULT_CAPACITY
        slots = min(wanted, self.window or wanted)
        keys, values = (jnp.zeros((self.key_heads, slots, self.head_width), dtype) for _ in range(2))
        return Cache(keys, values, jnp.int32(0), sliding=slots == self.window)

    def __call__(self, cache: Cache, u: Stream, length: Length) -> tuple[Cache, Stream]:
        qkv = (self.qkv_proj @ u).reshape(len(u), -1, self.head_width)
        q, k, v = jnp.split(qkv, [self.heads, self.heads + self.key_heads], axis=1)
        positions = cache.position + jnp.arange(len(u), dtype=jnp.int32)
        q, k = self.rotary(self.q_norm(q), positions), self.rotary(self.k_norm(k), positions)
        cache, y = attend(cache, (q, k, v), length, scale=self.head_width**-0.5)
        return cache, self.out_proj @ y.reshape(len(u), -1)
