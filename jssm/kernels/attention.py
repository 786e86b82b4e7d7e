"""Causal softmax attention over a cache. T tokens, H query heads, G key heads, D head width, S slots."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jssm.kernels.dispatch import Kernel
from jssm.kernels.shapes import require_axes, require_shape, valid_count, zero_padding
from jssm.pytree import pytree, static


@pytree
class Cache:
    """Keys and values of earlier tokens. The token at position p is in slot p % S."""

    keys: Float[Array, "G S D"]
    values: Float[Array, "G S D"]
    position: Int[Array, ""]  # tokens seen
    sliding: bool = (
        static()
    )  # a query sees the last S tokens and itself; otherwise S is all there is room for

    @property
    def capacity(self) -> int | None:
        """The most tokens that this cache can take, if there is a limit."""
        return None if self.sliding else self.keys.shape[-2]

    def moved_into(self, larger: "Cache") -> "Cache":
        """The contents of a cache that has not wrapped around, in the slots of a larger one."""
        pairs = (larger.keys, self.keys), (larger.values, self.values)
        keys, values = (new.at[:, : old.shape[1]].set(old) for new, old in pairs)
        return Cache(keys, values, self.position, larger.sliding)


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
    weights: None, state: tuple[Array, Array], inputs: tuple[Array, Array, Array, Array, Array]
) -> tuple[tuple[Array, Array], Float[Array, "T H D"]]:
    (keys, values), (q, k, v, position, length) = state, inputs
    groups, slots, width = require_axes("the cached keys", keys, "GSD")
    steps, heads, _ = require_axes("q", q, "THD")
    require_shape("the cached values", values, keys.shape)
    require_shape("the cache's position", position, ())
    require_shape("q", q, (steps, heads // groups * groups, width))
    require_shape("k", k, (steps, groups, width))
    require_shape("v", v, k.shape)

    q = zero_padding(q, length).reshape(steps, groups, heads // groups, width)
    k, v = (zero_padding(each, length).swapaxes(0, 1) for each in (k, v))
    step, slot = jnp.arange(steps, dtype=jnp.int32), jnp.arange(slots, dtype=jnp.int32)
    key_step = jnp.concatenate([-1 - (position - 1 - slot) % slots, step])[None]
    age = step[:, None] - key_step
    visible = (position + key_step >= 0) & (age >= 0) & (age <= slots)

    exact = lax.Precision.HIGHEST
    scores = jnp.einsum("tghd,gsd->ghts", q, jnp.concatenate([keys, k], axis=1), precision=exact)
    shares = jax.nn.softmax(jnp.where(visible[None, None], scores, -jnp.inf))
    y = jnp.einsum("ghts,gsd->tghd", shares, jnp.concatenate([values, v], axis=1), precision=exact)

    kept = (step < length) & (step >= length - slots)
    target = jnp.where(kept, (position + step) % slots, slots)
    state = keys.at[:, target].set(k, mode="drop"), values.at[:, target].set(v, mode="drop")
    return state, zero_padding(y.reshape(steps, heads, width), length)


_kernel = Kernel(sliding_attention, cpu="jssm.kernels.cpu.attention:sliding_attention")
