"""Grouped-query attention with a cache."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jssm.kernels import Cache, attend
from jssm.kernels.invariant import rounded
from jssm.kernels.paged_attention import Inputs, attend_pieces
from jssm.kernels.pieces import Pieces
from jssm.kernels.segments import Segments
from jssm.layers.base import Norm, Stream
from jssm.layers.linear import FusedLinear, Linear, SeparateLinears
from jssm.pytree import axes, pytree, static

DEFAULT_CAPACITY = 4096


@pytree
class Rotary:
    """Turns the pair (j, j + width/2) by position * base^(-2j / width) / (stretch * factors[j])."""

    width: int = static()
    base: float = static()
    stretch: float = static()
    interleaved: bool = static(default=False)  # a head comes with its two halves zipped together
    factors: Float[Array, " pairs"] | None = None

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
        turned = rounded(first * cos) - rounded(second * sin), rounded(first * sin) + rounded(second * cos)
        return jnp.concatenate([*turned, rest], axis=2)


@pytree
class Attention:
    """y = out_proj(softmax(scale q.k) v), over the earlier tokens of a document and the current one."""

    qkv_proj: FusedLinear | SeparateLinears = axes(("query_heads", "kv_heads", "kv_heads"))
    out_proj: Linear = axes(None, "query_heads")  # (d, H D)
    num_heads: int = static(counts="query_heads")  # H
    num_kv_heads: int = static(counts="kv_heads")  # G
    head_dim: int = static()  # D
    scale: float = static()
    window: int | None = static()  # earlier tokens that a query sees
    rotary: Rotary | None = None
    q_norm: Norm | None = None  # (H, D)
    k_norm: Norm | None = None  # (G, D)
    compute_dtype: str | None = static(default=None, repr=False)

    def init_state(self, capacity: int | None, dtype: DTypeLike) -> Cache:
        wanted = capacity or self.window or DEFAULT_CAPACITY
        slots = min(wanted, self.window or wanted)
        keys, values = (jnp.zeros((self.num_kv_heads, slots, self.head_dim), dtype) for _ in range(2))
        return Cache(keys, values, jnp.int32(0), sliding=slots == self.window)

    def __call__(self, cache: Any, u: Stream, segments: Segments | Pieces) -> tuple[Any, Stream]:
        """Take a `Cache` with `Segments`, or `Pages` with `Pieces`."""
        q, k, v = (each.reshape(len(u), -1, self.head_dim) for each in self.qkv_proj(u))
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary:
            positions = positions_of(cache, segments, len(u))
            q, k = self.rotary(q, positions), self.rotary(k, positions)
        cache, y = self.attend(cache, q, k, v, segments)
        return cache, self.out_proj @ y.reshape(len(u), -1)

    def attend(
        self, cache: Any, q: Array, k: Array, v: Array, segments: Segments | Pieces
    ) -> tuple[Any, Float[Array, "T H D"]]:
        """Run the kernel. Analysis overrides this."""
        scale, rounding = self.scale, self.compute_dtype
        if isinstance(segments, Pieces):
            inputs = Inputs(q, k, v, segments)
            return attend_pieces(cache, inputs, scale=scale, window=self.window, compute_dtype=rounding)
        length, starts = segments
        return attend(cache, (q, k, v), length, scale=scale, operands=rounding, starts=starts)


def positions_of(cache: Any, segments: Segments | Pieces, steps: int) -> Int[Array, " T"]:
    """Give each token's position in its document."""
    if isinstance(segments, Pieces):
        return segments.token_positions(steps)
    return segments.positions(cache.position, steps)
