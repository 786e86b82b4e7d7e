"""Causal softmax attention over a cache. T tokens, H query heads, G key heads, D head width, S slots."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jssm.kernels.dispatch import Kernel
from jssm.kernels.shapes import einsum, require_axes, require_shape, valid_count, zero_padding
from jssm.pytree import pytree, static

BLOCK = 256
"""Cached keys that the definition scores at once."""

Softmax = tuple[Array, Array, Array]
"""Over the keys so far: the top score, the sum of exp(score - top), and that sum weighting the values."""


@pytree
class Cache:
    """Keys and values of earlier tokens. The token at position p is in slot p % S."""

    keys: Float[Array, "G S D"]
    values: Float[Array, "G S D"]
    position: Int[Array, ""]  # tokens seen
    sliding: bool = static()  # a query sees the last S tokens and itself; otherwise S is a limit

    @property
    def capacity(self) -> int | None:
        """The most tokens that this cache can take, if there is a limit."""
        return None if self.sliding else self.keys.shape[-2]

    def resized(self, like: "Cache") -> "Cache":
        """With the slots of `like`. If their number changes, this cache must not have wrapped around."""
        change = [(0, 0, 0)] * self.keys.ndim
        change[-2] = 0, like.keys.shape[-2] - self.keys.shape[-2], 0
        keys, values = (lax.pad(each, jnp.zeros((), each.dtype), change) for each in (self.keys, self.values))
        return Cache(keys, values, self.position, like.sliding)


def attend(
    cache: Cache,
    inputs: tuple[Float[Array, "T H D"], Float[Array, "T G D"], Float[Array, "T G D"]],
    length: ArrayLike | None = None,
    *,
    scale: float,
) -> tuple[Cache, Float[Array, "T H D"]]:
    """y = softmax(scale q.k) v for inputs q, k, v. Query head h reads key head h // (H / G).

    Tokens from `length` on leave the cache alone and give zeros. Tokens past its capacity give NaN.
    """
    q, k, v = inputs
    length = valid_count(length, len(q))
    (keys, values), y = _kernel(None, (cache.keys, cache.values), (q * scale, k, v, cache.position, length))
    if cache.capacity is not None:
        overflows = cache.position + jnp.arange(len(q), dtype=jnp.int32) >= cache.capacity
        y = jnp.where(zero_padding(overflows, length)[:, None, None], jnp.nan, y)
    return Cache(keys, values, cache.position + length, cache.sliding), y


def sliding_attention(
    weights: None,
    state: tuple[Array, Array],
    inputs: tuple[Array, Array, Array, Array, Array],
    over_blocks: Any = None,
) -> tuple[tuple[Array, Array], Float[Array, "T H D"]]:
    (keys, values), (q, k, v, position, length) = state, inputs
    groups, slots, width = require_axes("the cached keys", keys, "GSD")
    steps, heads, _ = require_axes("q", q, "THD")
    if not slots or not groups:
        raise ValueError(f"the cache has shape {keys.shape}, with no room for a token")
    require_shape("the cached values", values, keys.shape)
    require_shape("the cache's position", position, ())
    require_shape("q", q, (steps, heads // groups * groups, width))
    require_shape("k", k, (steps, groups, width))
    require_shape("v", v, k.shape)

    q = zero_padding(q, length).reshape(steps, groups, heads // groups, width)
    k, v = (zero_padding(each, length).swapaxes(0, 1) for each in (k, v))
    step = jnp.arange(steps, dtype=jnp.int32)
    nothing = jnp.full(q.shape[:-1], -1e30, q.dtype), jnp.zeros(q.shape[:-1], q.dtype), jnp.zeros_like(q)
    own = _absorb(nothing, q, k, v, _within(step[:, None] - step[None], slots))
    absorb = functools.partial(_block_of, (keys, values, position), q)
    _, total, y = (over_blocks or _skipping_unfilled)(absorb, own, jnp.minimum(position, slots), slots)
    y /= total[..., None]

    kept = (step < length) & (step >= length - slots)
    target = jnp.where(kept, (position + step) % slots, slots)
    state = keys.at[:, target].set(k, mode="drop"), values.at[:, target].set(v, mode="drop")
    return state, zero_padding(y.reshape(steps, heads, width), length)


def _within(age: Array, window: int) -> Array:
    return (age >= 0) & (age <= window)


def _absorb(softmax: Softmax, q: Array, keys: Array, values: Array, visible: Bool[Array, "T S"]) -> Softmax:
    old_top, total, y = softmax
    scores = einsum("tghd,gsd->tghs", q, keys)
    scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
    top = lax.stop_gradient(jnp.maximum(old_top, scores.max(axis=3, initial=-jnp.inf)))
    shares, fade = jnp.exp(scores - top[..., None]), jnp.exp(old_top - top)
    added = einsum("tghs,gsd->tghd", shares, values)
    return top, fade * total + shares.sum(axis=3), fade[..., None] * y + added


def _block_of(cache: Any, q: Array, size: int, block: Array, softmax: Softmax) -> Softmax:
    keys, values, position = cache
    slots = keys.shape[1]
    first = jnp.minimum(block * size, slots - size).astype(jnp.int32)  # the last block may overlap
    slot = first + jnp.arange(size, dtype=jnp.int32)
    back = 1 + (position - 1 - slot) % slots
    ages = jnp.arange(len(q), dtype=jnp.int32)[:, None] + back[None]
    visible = _within(ages, slots) & ((back <= position) & (slot >= block * size))[None]
    k, v = (lax.dynamic_slice_in_dim(each, first, size, axis=1) for each in (keys, values))
    return _absorb(softmax, q, k, v, visible)


def _skipping_unfilled(
    absorb: Callable[..., Softmax], softmax: Softmax, filled: Array, slots: int
) -> Softmax:
    """A loop of fixed length, which has a transpose. Few blocks, since each has a whole cache's cotangent."""
    size = min(max(BLOCK, slots // 8), slots)

    @jax.checkpoint
    def step(softmax: Softmax, block: Array) -> tuple[Softmax, None]:
        return lax.cond(
            block * size < filled, functools.partial(absorb, size, block), lambda same: same, softmax
        ), None

    return lax.scan(step, softmax, jnp.arange(-(-slots // size), dtype=jnp.int32))[0]


_kernel = Kernel(
    sliding_attention,
    cpu="jssm.kernels.cpu.attention:sliding_attention",
    accelerator="jssm.kernels.accelerator.attention:sliding_attention",
)
