"""A mixture of experts: each token goes through k of E feed-forward layers."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jssm.layers.base import Length, Stateless, Stream
from jssm.layers.feed_forward import FeedForward
from jssm.layers.linear import Linear
from jssm.pytree import pytree, static

LEAST_TOTAL = 2.0**-14
"""What llama.cpp renormalises by, at least."""


@pytree
class Router:
    proj: Linear  # (E, d)
    used: int = static()  # k
    renormalise: bool = static()
    bias: Float[Array, " E"] | None = None  # sways the choice, but not the weights
    sigmoid: bool = static(default=False)  # in place of a softmax
    scale: float = static(default=1.0)
    groups: int = static(default=1)
    groups_used: int = static(default=1)

    def __call__(self, u: Stream) -> tuple[Int[Array, "T k"], Float[Array, "T k"]]:
        """Each token's experts, and their weights."""
        odds = (jax.nn.sigmoid if self.sigmoid else jax.nn.softmax)(self.proj @ u)
        merit = odds if self.bias is None else odds + self.bias[None].astype(odds.dtype)
        _, chosen = lax.top_k(self._in_best_groups(merit), self.used)
        weights = jnp.take_along_axis(odds, chosen, axis=1, mode="promise_in_bounds")
        if self.renormalise:
            weights /= jnp.maximum(weights.sum(axis=1, keepdims=True), LEAST_TOTAL)
        return chosen, self.scale * weights

    def _in_best_groups(self, merit: Float[Array, "T E"]) -> Float[Array, "T E"]:
        """Rule out the others. A group is as good as its best two experts."""
        if self.groups == 1:
            return merit
        grouped = merit.reshape(len(merit), self.groups, -1)
        _, best = lax.top_k(lax.top_k(grouped, 2)[0].sum(axis=2), self.groups_used)
        allowed = jax.nn.one_hot(best, self.groups, dtype=bool).any(axis=1)
        return jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(merit.shape)


@pytree
class Experts(Stateless):
    router: Router
    routed: FeedForward  # of stacked matrices
    shared: FeedForward | None = None
    to_latent: Linear | None = None  # (m, d), if the routed experts work at another width
    from_latent: Linear | None = None  # (d, m)
    shards: int = static(default=1)

    def __call__(self, state: None, u: Stream, length: Length) -> tuple[None, Stream]:
        chosen, weights = self.router(u)
        x = self.to_latent @ u if self.to_latent else u
        y = (
            self._by_shards(x, chosen, weights)
            if self.shards > 1
            else _weighted(self.routed, x, chosen, weights)
        )
        y = self.from_latent @ y if self.from_latent else y
        return state, y + self.shared.apply(u) if self.shared else y

    def _by_shards(self, x: Array, chosen: Array, weights: Array) -> Array:
        """Each device sums over its own experts, so that no weight ever leaves it."""
        count = self.router.proj.shape[0] // self.shards
        own = jax.tree.map(lambda leaf: leaf.reshape(self.shards, count, *leaf.shape[1:]), self.routed)

        def share(routed: FeedForward, shard: Array) -> Array:
            return _weighted(routed, x, chosen % count, jnp.where(chosen // count == shard, weights, 0))

        return jax.vmap(share)(own, jnp.arange(self.shards, dtype=chosen.dtype)).sum(axis=0)


def _weighted(
    routed: FeedForward, x: Array, chosen: Int[Array, "T k"], weights: Float[Array, "T k"]
) -> Array:
    each = routed.apply(x[:, None], lambda linear, x: linear.routed(x, chosen))
    return sum((weights[:, i, None] * each[:, i] for i in range(chosen.shape[1])), jnp.zeros_like(x))
