"""Grouped-query attention with a cache."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jssm.kernels import Cache, attend
from jssm.kernels.shapes import along_last
from jssm.layers.base import Length, Norm, Stream
from jssm.layers.linear import Linear
from jssm.pytree import pytree, static

DEFAULT_CAPACITY = 4096


@pytree
class Rotary:
    """Turns the pair (j, j + width/2) by position * base^(-2j / width) / (stretch * factors[j])."""

    width: int = static()
    base: float = static()
    stretch: float = static()
    interleaved: bool = static(default=False)  # a head comes with its two halves zipped together
    factors: Float[Array, " width/2"] | None = None

    def __call__(self, x: Float[Array, "T H D"], positions: Int[Array, " T"]) -> Float[Array, "T H D"]:
        if self.interleaved:  # left unzipped, since q.k does not depend on the order
            x = jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=2)
        # Counting in 2^-32 turns, whole turns fall away exactly; float32 angles drift at late positions.
        turns = self.base ** (-np.arange(0, self.width, 2) / self.width) / self.stretch / math.tau
        turns = turns if self.factors is None else turns / self.factors
        rates = (turns % 1 * 2.0**32).round().astype(np.uint32)
        ticks = positions.astype(jnp.uint32)[:, None, None] * rates[None, None]
        angles = ticks.view(jnp.int32).astype(x.dtype) * (math.tau / 2**32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second, rest = jnp.split(x, [self.width // 2, self.width], axis=2)
        return jnp.concatenate([first * cos - second * sin, first * sin + second * cos, rest], axis=2)


@pytree
class Attention:
    qkv_projs: tuple[Linear, ...]  # one or three, with (H + 2G) D rows in all
    out_proj: Linear  # (d, H D)
    heads: int = static()
    key_heads: int = static()
    scale: float = static()
    window: int | None = static()  # earlier tokens that a query sees
    qkv_biases: tuple[Array, ...] | None = None  # if one projection has three
    rotary: Rotary | None = None
    q_norm: Norm | None = None  # (H, D)
    k_norm: Norm | None = None  # (G, D)

    @property
    def head_width(self) -> int:
        return self.out_proj.shape[-1] // self.heads

    @property
    def ends(self) -> tuple[int, int]:
        """Of the rows for q and for k."""
        return self.heads * self.head_width, (self.heads + self.key_heads) * self.head_width

    def init_state(self, capacity: int | None, dtype: Any) -> Cache:
        wanted = capacity or self.window or DEFAULT_CAPACITY
        slots = min(wanted, self.window or wanted)
        keys, values = (jnp.zeros((self.key_heads, slots, self.head_width), dtype) for _ in range(2))
        return Cache(keys, values, jnp.int32(0), sliding=slots == self.window)

    def __call__(self, cache: Cache, u: Stream, length: Length) -> tuple[Cache, Stream]:
        fused = len(self.qkv_projs) == 1
        qkv = self.qkv_projs[0].split(u, self.ends) if fused else [proj @ u for proj in self.qkv_projs]
        if self.qkv_biases:
            qkv = [each + along_last(bias, each) for each, bias in zip(qkv, self.qkv_biases, strict=True)]
        q, k, v = (each.reshape(len(u), -1, self.head_width) for each in qkv)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary:
            positions = cache.position + jnp.arange(len(u), dtype=jnp.int32)
            q, k = self.rotary(q, positions), self.rotary(k, positions)
        cache, y = attend(cache, (q, k, v), length, scale=self.scale)
        return cache, self.out_proj @ y.reshape(len(u), -1)
