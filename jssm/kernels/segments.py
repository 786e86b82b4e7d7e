"""Which tokens of a call are valid, and where documents start among them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike, Bool, Int

from jssm.kernels.shapes import require_shape, valid_count, where_tokens, zero_padding

CONTINUED = -(1 << 30)
"""Stands for the first token of the document that goes on from the state: long before this call."""


class Segments(NamedTuple):
    """Tokens from `length` on are padding. A token that `starts` a document meets the empty state."""

    length: Int[Array, ""]
    starts: Bool[Array, " T"] | None = None  # None if the sequence is not packed

    @classmethod
    def of(cls, steps: int, length: ArrayLike | None, starts: ArrayLike | None) -> "Segments":
        length = valid_count(length, steps)
        if starts is None:
            return cls(length)
        require_shape("starts", starts := jnp.asarray(starts), (steps,))
        if starts.dtype != bool:
            raise TypeError(f"starts must be booleans, not {starts.dtype}")
        return cls(length, zero_padding(starts, length))

    def firsts(self) -> Int[Array, " T"]:
        """Give the index of the first token of each token's document. Padding counts as the last one's."""
        assert self.starts is not None
        return lax.cummax(jnp.where(self.starts, jnp.arange(len(self.starts), dtype=jnp.int32), CONTINUED))

    def last_first(self) -> Int[Array, ""]:
        """Give the index of the last document's first token."""
        return self.firsts().max(initial=CONTINUED)

    def positions(self, before: Int[Array, ""], steps: int) -> Int[Array, " T"]:
        """Give each token's position in its document. The state has taken `before` tokens."""
        index = jnp.arange(steps, dtype=jnp.int32)
        return index + before if self.starts is None else index - jnp.maximum(self.firsts(), -before)

    def end_position(self, before: Int[Array, ""]) -> Int[Array, ""]:
        """Give the length of the last document so far."""
        return (
            self.length + before
            if self.starts is None
            else self.length - jnp.maximum(self.last_first(), -before)
        )


# A matmul keeps documents apart by zeros, and 0 * NaN is NaN. So what is not finite is taken out before it,
# and put back into its own document after it.


def quarantine[T](
    segments: Segments, streams: T, state_is_bad: ArrayLike = False
) -> tuple[T, Bool[Array, " T"]]:
    """Zero what is not finite in arrays of (T, ...), and say which tokens it would have reached."""
    finite = [jnp.isfinite(x).all(axis=tuple(range(1, x.ndim))) for x in jax.tree.leaves(streams)]
    bad, firsts = ~functools.reduce(jnp.logical_and, finite), segments.firsts()
    before = jnp.where(state_is_bad, jnp.int32(-1), jnp.int32(CONTINUED - 1))
    last_bad = lax.cummax(jnp.where(bad, jnp.arange(len(bad), dtype=jnp.int32), before))
    return jax.tree.map(only_finite, streams), last_bad >= firsts


def only_finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def release(y: Array, reached: Bool[Array, " T"]) -> Array:
    """Put NaN at the tokens that `quarantine` named."""
    return where_tokens(~reached, finite_cotangent(y), jnp.nan)


def finite_cotangent(y: Array) -> Array:
    """Give `y`. On the way back, zero what is not finite: the residual stream still carries it."""
    return _finite_cotangent_p.bind(y)


_finite_cotangent_p = Primitive("jssm_finite_cotangent")
_finite_cotangent_p.def_impl(lambda x: x)
_finite_cotangent_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_finite_cotangent_p, lambda _, x: [x])
ad.deflinear2(_finite_cotangent_p, lambda cotangent, _: [only_finite(cotangent)])
batching.primitive_batchers[_finite_cotangent_p] = lambda xs, axes: (_finite_cotangent_p.bind(*xs), axes[0])
