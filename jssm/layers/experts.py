"""A mixture of experts: each token goes through k of E feed-forward layers."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jssm.kernels.invariant import sum_in_order
from jssm.kernels.mixture import mix_experts
from jssm.kernels.segments import Segments
from jssm.layers.base import Stateless, Stream
from jssm.layers.feed_forward import FeedForward
from jssm.layers.linear import Linear
from jssm.pytree import axes, pytree, static

LEAST_TOTAL = 2.0**-14
"""What llama.cpp renormalises by, at least."""


@pytree
class Router:
    proj: Linear  # (E, d)
    num_experts: int = static(counts="experts")  # E
    used: int = static()  # k
    renormalise: bool = static()
    bias: Float[Array, " E"] | None = None  # sways the choice, but not the weights
    sigmoid: bool = static(default=False)  # in place of a softmax
    scale: float = static(default=1.0)
    groups: int = static(default=1)
    groups_used: int = static(default=1)

    def __call__(self, u: Stream) -> tuple[Int[Array, "T k"], Float[Array, "T k"]]:
        """Choose each token's experts, and give their weights."""
        probs = (jax.nn.sigmoid if self.sigmoid else self._softmax)(self.logits(u))
        scores = probs if self.bias is None else probs + self.bias[None].astype(probs.dtype)
        _, chosen = lax.top_k(self._in_best_groups(scores), self.used)
        weights = jnp.take_along_axis(probs, chosen, axis=1, mode="promise_in_bounds")
        if self.renormalise:
            weights /= jnp.maximum(self._total(weights), LEAST_TOTAL)
        return chosen, self.scale * weights

    def logits(self, u: Stream) -> Float[Array, "T E"]:
        """Rate every expert for each token. Analysis overrides this."""
        return self.proj @ u

    def _softmax(self, logits: Float[Array, "T E"]) -> Float[Array, "T E"]:
        shares = jnp.exp(logits - lax.stop_gradient(logits.max(axis=1, keepdims=True)))
        return shares / self._total(shares)

    def _total(self, x: Float[Array, "T n"]) -> Float[Array, "T 1"]:
        """On a CPU the order is fixed, so that a result does not depend on its batch."""
        return (x.sum(axis=1) if self.proj.weight.planes else sum_in_order(x))[:, None]

    def _in_best_groups(self, scores: Float[Array, "T E"]) -> Float[Array, "T E"]:
        """Rule out the experts of all other groups. A group is as good as its best two experts."""
        if self.groups == 1:
            return scores
        grouped = scores.reshape(len(scores), self.groups, -1)
        _, best = lax.top_k(lax.top_k(grouped, 2)[0].sum(axis=2), self.groups_used)
        allowed = jax.nn.one_hot(best, self.groups, dtype=bool).any(axis=1)
        return jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)


@pytree
class Experts(Stateless):
    router: Router
    routed: FeedForward = axes("experts")  # of stacked matrices
    shared: FeedForward | None = None
    to_latent: Linear | None = None  # (m, d), if the routed experts work at another width
    from_latent: Linear | None = None  # (d, m)

    def __call__(self, state: None, u: Stream, segments: Segments) -> tuple[None, Stream]:
        x = self.to_latent @ u if self.to_latent else u

        def each_expert(routed: FeedForward, chosen: Int[Array, "T k"]) -> Float[Array, "T k m"]:
            return routed.apply(x[:, None], lambda linear, x: linear.routed(x, chosen))

        y = mix_experts(each_expert, self.routed, *self.router(u))
        y = self.from_latent @ y if self.from_latent else y
        return state, y + self.shared.apply(u) if self.shared else y
