"""Causal softmax attention over a cache. T tokens, H query heads, G key heads, D head width, S slots."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jssm.kernels.dispatch import run
from jssm.kernels.gpu import on_hopper
from jssm.kernels.kernel import Implementation, Kernel, lazy
from jssm.kernels.partitioning import WHOLE, mesh_of, varying_alike
from jssm.kernels.segments import CONTINUED, Segments, finite_cotangent, quarantine, release
from jssm.kernels.shapes import einsum, require_axes, require_shape, where_tokens, zero_padding
from jssm.pytree import axes, pytree, static

BLOCK = 256
"""Cached keys that the reference scores at once."""

NO_SCORE = -1e30  # the top score before any key. With -inf, a difference of tops would be NaN

Softmax = tuple[Array, Array, Array]
"""Over the keys so far: the top score, the sum of exp(score - top), and that sum weighting the values."""

Absorb = Callable[[int, Array, Softmax], Softmax]
"""Takes a block of the cache, by its size and number, into a softmax."""

State = tuple[Float[Array, "G S D"], Float[Array, "G S D"]]
Result = tuple[State, Float[Array, "T H D"]]


class Inputs(NamedTuple):
    q: Float[Array, "T H D"]
    k: Float[Array, "T G D"]
    v: Float[Array, "T G D"]
    position: Int[Array, ""]
    segments: Segments


@pytree
class Cache:
    """Keys and values of earlier tokens. The token at position p is in slot p % S."""

    keys: Float[Array, "G S D"] = axes("kv_heads", None, None)
    values: Float[Array, "G S D"] = axes("kv_heads", None, None)
    position: Int[Array, ""]  # tokens seen
    sliding: bool = static()  # a query sees the last S tokens and itself; otherwise S is a limit

    @property
    def capacity(self) -> int | None:
        """Give the most tokens that this cache can take, if there is a limit."""
        return None if self.sliding else self.keys.shape[-2]

    def resized(self, like: "Cache") -> "Cache":
        """Give this cache the slots of `like`.

        If their number changes, this cache must not have wrapped around.
        """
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
    operands: str | None = None,
    starts: ArrayLike | None = None,
) -> tuple[Cache, Float[Array, "T H D"]]:
    """y = softmax(scale q.k) v for inputs q, k, v. Query head h reads key head h // (H / G).

    Tokens from `length` on leave the cache alone and give zeros. Tokens past its capacity give NaN.
    Where the booleans `starts` (T,) are true, the token meets an empty cache.
    `operands="bfloat16"` lets both matmuls round their factors, but never the cache or the softmax.
    """
    q, k, v = inputs
    segments = Segments.of(len(q), length, starts)
    scaled = Inputs(q * scale, k, v, cache.position, segments)
    (keys, values), y = run(_ATTENTION, None, (cache.keys, cache.values), scaled, compute_dtype=operands)
    if cache.capacity is not None:
        overflows = segments.positions(cache.position, len(q)) >= cache.capacity
        y = where_tokens(~zero_padding(overflows, segments.length), y, jnp.nan)
    return Cache(keys, values, segments.end_position(cache.position), cache.sliding), y


def sliding_attention(
    weights: None,
    state: State,
    inputs: Inputs,
    over_blocks: Callable[[Absorb, Softmax, Array, int], Softmax] | None = None,
    *,
    compute_dtype: str | None,
) -> Result:
    (keys, values), (q, k, v, position, segments) = state, inputs
    groups, slots, width = require_axes("the cached keys", keys, "GSD")
    steps, heads, _ = require_axes("q", q, "THD")
    if not slots or not groups:
        raise ValueError(f"the cache has shape {keys.shape}, with no room for a token")
    require_shape("the cached values", values, keys.shape)
    require_shape("the cache's position", position, ())
    require_shape("q", q, (steps, heads // groups * groups, width))
    require_shape("k", k, (steps, groups, width))
    require_shape("v", v, k.shape)

    q, k, v = (zero_padding(each, segments.length) for each in (q, k, v))
    q, step = q.reshape(steps, groups, heads // groups, width), jnp.arange(steps, dtype=jnp.int32)
    visible = _within(step[:, None] - step[None], slots)

    def with_cache(softmax: Softmax, q: Array) -> Softmax:
        absorb = functools.partial(_block_of, (keys, values, position), q, compute_dtype)
        return (over_blocks or _skipping_unfilled)(absorb, softmax, jnp.minimum(position, slots), slots)

    if segments.starts is None:
        _, total, y = with_cache(_among_new(q, k, v, visible, compute_dtype), q)
        y /= total[..., None]
    else:
        firsts, (finite, reached) = segments.firsts(), quarantine(segments, (q, k, v))
        own = _among_new(*finite, visible & (firsts[:, None] == firsts[None]), compute_dtype)
        # Only the first document meets the cache, whatever that holds.
        if_first = functools.partial(where_tokens, firsts == CONTINUED)
        merged = with_cache(jax.tree.map(lambda x: if_first(finite_cotangent(x)), own), if_first(finite[0]))
        _, total, y = jax.tree.map(if_first, merged, own)
        y = release(y / total[..., None], reached)
    return _written(state, k, v, position, segments), zero_padding(
        y.reshape(steps, heads, width), segments.length
    )


def _among_new(
    q: Array, k: Array, v: Array, visible: Bool[Array, "T T"], compute_dtype: str | None
) -> Softmax:
    return absorb_keys(empty_softmax(q), q, k.swapaxes(0, 1), v.swapaxes(0, 1), visible, compute_dtype)


def _written(state: State, k: Array, v: Array, position: Array, segments: Segments) -> State:
    """Give the cache of the last document."""
    (keys, values), slots, step = state, state[0].shape[1], jnp.arange(len(k), dtype=jnp.int32)
    kept = (step < segments.length) & (step >= segments.length - slots)
    if segments.starts is not None:
        kept &= step >= segments.last_first()
        forgotten = segments.starts.any() & (jnp.arange(slots, dtype=jnp.int32) < position)
        keys, values = (jnp.where(forgotten[None, :, None], 0, each) for each in state)
    target = jnp.where(kept, segments.positions(position, len(k)) % slots, slots)
    # Given a slice of the heads, XLA transposes the cache around a scatter of several tokens. Given indices,
    # it divides the scatter among devices that each hold the whole cache, and then gathers that.
    heads = slice(None) if mesh_of(state).size > 1 else np.arange(len(keys), dtype=np.int32)[:, None]
    k, v = k.swapaxes(0, 1), v.swapaxes(0, 1)
    return keys.at[heads, target].set(k, mode="drop"), values.at[heads, target].set(v, mode="drop")


def _within(age: Array, window: int) -> Array:
    return (age >= 0) & (age <= window)


def empty_softmax(q: Array) -> Softmax:
    return jnp.full_like(q[..., 0], NO_SCORE), jnp.zeros_like(q[..., 0]), jnp.zeros_like(q)


def absorb_keys(
    softmax: Softmax,
    q: Array,
    keys: Array,
    values: Array,
    visible: Bool[Array, "T S"],
    compute_dtype: str | None,
) -> Softmax:
    old_top, total, y = softmax
    scores = einsum("tghd,gsd->tghs", q, keys, compute_dtype=compute_dtype, stored=1)
    scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
    top = lax.stop_gradient(jnp.maximum(old_top, scores.max(axis=3, initial=-jnp.inf)))
    shares, fade = jnp.exp(scores - top[..., None]), jnp.exp(old_top - top)
    added = einsum("tghs,gsd->tghd", shares, values, compute_dtype=compute_dtype, stored=1)
    return top, fade * total + shares.sum(axis=3), fade[..., None] * y + added


def _block_of(
    cache: tuple[Array, Array, Array],
    q: Array,
    compute_dtype: str | None,
    size: int,
    block: Array,
    softmax: Softmax,
) -> Softmax:
    keys, values, position = cache
    slots = keys.shape[1]
    first = jnp.minimum(block * size, slots - size).astype(jnp.int32)  # the last block may overlap
    slot = first + jnp.arange(size, dtype=jnp.int32)
    back = 1 + (position - 1 - slot) % slots
    ages = jnp.arange(len(q), dtype=jnp.int32)[:, None] + back[None]
    visible = _within(ages, slots) & ((back <= position) & (slot >= block * size))[None]
    k, v = (lax.dynamic_slice_in_dim(each, first, size, axis=1) for each in (keys, values))
    return absorb_keys(softmax, q, k, v, visible, compute_dtype)


def _skipping_unfilled(absorb: Absorb, softmax: Softmax, filled: Array, slots: int) -> Softmax:
    """Use a loop of fixed length, which has a transpose.

    Blocks are few, since each has a whole cache's cotangent.
    """
    size = min(max(BLOCK, slots // 8), slots)

    @jax.checkpoint
    def step(softmax: Softmax, block: Array) -> tuple[Softmax, None]:
        return lax.cond(
            block * size < filled, functools.partial(absorb, size, block), lambda same: same, softmax
        ), None

    return lax.scan(step, softmax, varying_alike(jnp.arange(-(-slots // size), dtype=jnp.int32), filled))[0]


_ATTENTION = Kernel(
    "attention",
    sliding_attention,
    cpu=Implementation(lazy("cpu.ops.attention:sliding_attention")),
    gpu=Implementation(on_hopper("attention:sliding_attention"), only_by_name=True),
    xla=Implementation(lazy("xla.attention:sliding_attention")),
    head_axes=((WHOLE, 0, Inputs._make([1, 1, 1, WHOLE, WHOLE])), (0, 1)),
)
