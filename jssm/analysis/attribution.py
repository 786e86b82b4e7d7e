"""Which tokens an output is owed to."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jssm.analysis.running import embed, run
from jssm.analysis.sites import as_tree
from jssm.checks import Tokens, checked_tokens
from jssm.kernels.shapes import require_shape
from jssm.model import Model, State
from jssm.sharding import with_auto_axes
from jssm.states import first_array

Metric = Callable[[Array], Array] | int | Array
"""A function from the last logits to a number, or a token id, which stands for its log-probability."""


def as_function(model: Model, metric: Metric) -> Callable[[Array], Array]:
    if callable(metric):
        return as_tree(metric)
    return Partial(_log_probability, checked_tokens(model, metric, ndim=0))


def _log_probability(token: Array, logits: Float[Array, " V"]) -> Array:
    return jax.nn.log_softmax(logits)[token]


def gradient_times_input(
    model: Model, state: State | None, tokens: Tokens, metric: Metric
) -> Float[Array, " T"]:
    """e[t] . d metric / d e[t] for each token's embedding: the effect of scaling it, to first order."""
    embeddings = _embed(model, state, tokens)
    return (embeddings * _gradient(model, state, embeddings, as_function(model, metric))).sum(axis=1)


def integrated_gradients(
    model: Model,
    state: State | None,
    tokens: Tokens,
    metric: Metric,
    baseline: Array | None = None,
    steps: int = 32,
) -> Float[Array, " T"]:
    """(e[t] - baseline[t]) . the mean gradient on the line between them. They sum to the metric's change.

    `baseline` is embeddings (T, d). By default each is the text's mean: at zero, the first norm would jump.
    The mean is a Gauss-Legendre sum of `steps` gradients, which lie closer together near a short baseline.
    """
    embeddings = _embed(model, state, tokens)
    baseline = mean_baseline(embeddings) if baseline is None else jnp.asarray(baseline, embeddings.dtype)
    require_shape("the baseline", baseline, embeddings.shape)
    nodes = jnp.asarray(np.polynomial.legendre.leggauss(steps), embeddings.dtype).T
    return _integrate(model, state, embeddings - baseline, baseline, as_function(model, metric), nodes)


def mean_baseline(embeddings: Float[Array, "T d"]) -> Float[Array, "T d"]:
    return jnp.broadcast_to(embeddings.mean(axis=0), embeddings.shape)


def _embed(model: Model, state: State | None, tokens: Tokens) -> Array:
    return embed(model, tokens, jnp.float32 if state is None else first_array(state).dtype)


@jax.jit
@with_auto_axes
def _gradient(model: Model, state: State | None, embeddings: Array, metric: Partial) -> Array:
    return jax.grad(lambda embeddings: metric(run(model, state, embeddings).logits))(embeddings)


@jax.jit
@with_auto_axes
def _integrate(
    model: Model, state: State | None, line: Array, start: Array, metric: Partial, nodes: Array
) -> Array:
    def term(node: tuple[Array, Array]) -> Array:
        place, weight = node
        return weight * (line * _gradient(model, state, start + place * line, metric)).sum(axis=1)

    # Short texts go a few at once, so that the weights are read once for them all.
    most = max(model.chunk_size // max(len(line), 1), 1)
    at_once = max(count for count in range(1, most + 1) if len(nodes) % count == 0)
    return lax.map(term, _even_in_angle(line, start, nodes), batch_size=at_once).sum(axis=0)


def _even_in_angle(line: Array, start: Array, nodes: Float[Array, "steps 2"]) -> tuple[Array, Array]:
    """Give places from 0 to 1 and their weights, from a rule on [-1, 1], by substituting r tan(angle).

    A norm keeps only an embedding's direction, which turns fastest near a start that is r times as long
    as the line.
    """
    ratio = jnp.linalg.norm(lax.stop_gradient(start)) / jnp.linalg.norm(lax.stop_gradient(line))
    ratio = jnp.clip(jnp.nan_to_num(ratio), 0.1, 10)
    whole = jnp.arctan(1 / ratio)
    angles = whole * (nodes[:, 0] + 1) / 2
    return ratio * jnp.tan(angles), ratio * whole / 2 * nodes[:, 1] / jnp.cos(angles) ** 2
