"""Attention's softmax written out, which its kernels never do.

T tokens, G key heads that each serve R query heads, D head width, S slots of cache, and W columns.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jssm.analysis.probe import Probe
from jssm.kernels import Cache
from jssm.kernels.segments import Segments, only_finite
from jssm.kernels.shapes import einsum, zero_padding


def with_pattern(
    probe: Probe,
    cache: Cache,
    inputs: tuple[Array, Array, Array],
    segments: Segments,
    y: Float[Array, "T H D"],
) -> Float[Array, "T H D"]:
    """Show the probe the pattern of scaled q, k and v, and add what an edit changes to the kernel's `y`."""
    (q, k, v), steps = inputs, len(y)
    q = q.reshape(steps, len(cache.keys), -1, q.shape[2])
    keys = jnp.concatenate([cache.keys, k.swapaxes(0, 1)], axis=1)
    sources, visible = _sources(cache, segments, steps)

    scores = einsum("tgrd,gsd->tgrs", q, keys).reshape(*y.shape[:2], -1)
    scores = jnp.take_along_axis(scores, sources[:, None], axis=2)
    pattern = jax.nn.softmax(scores, where=visible[:, None])
    edited = probe.visit("pattern", pattern)
    if not probe.edits_any("pattern"):
        return y

    def by_source(change: Float[Array, "H W"], sources: Int[Array, " W"]) -> Float[Array, "H S+T"]:
        return jnp.zeros((len(change), keys.shape[1]), y.dtype).at[:, sources].add(change)

    change = jax.vmap(by_source)(jnp.where(visible[:, None], edited - pattern, 0), sources)
    # A weight of zero must not let another document's NaN through.
    values = only_finite(jnp.concatenate([cache.values, v.swapaxes(0, 1)], axis=1))
    added = einsum("tgrs,gsd->tgrd", change.reshape(*q.shape[:3], -1), values)
    return y + zero_padding(added.reshape(y.shape), segments.length)


def _sources(cache: Cache, segments: Segments, steps: int) -> tuple[Int[Array, "T W"], Bool[Array, "T W"]]:
    """Say where each column's token lies among the slots and then the new tokens, and whether there is one.

    The token at position p of a document has column p % W. W is the most tokens that a query can see.
    """
    slots = cache.keys.shape[1]
    width = slots + cache.sliding
    index, position = jnp.arange(steps, dtype=jnp.int32), segments.positions(cache.position, steps)
    index, position = index[:, None], position[:, None]
    age = (position - jnp.arange(width, dtype=jnp.int32)[None]) % width
    return jnp.where(age <= index, slots + index - age, (position - age) % slots), age <= position
