"""Where two texts part ways: putting one's values into the other's run, a layer and a position at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jssm.analysis.attribution import Metric, as_function
from jssm.analysis.running import run
from jssm.analysis.sites import Edit, Layers, Record
from jssm.checks import Tokens, checked_tokens
from jssm.model import Model, State
from jssm.sharding import with_auto_axes

TOKENS_AT_ONCE = 256

Effects = dict[int, Float[Array, " T"]]


def patching(
    model: Model,
    state: State | None,
    tokens: Tokens,
    source: Tokens,
    metric: Metric,
    site: str = "residual",
    layers: Layers = None,
) -> Effects:
    """metric(tokens, with the site's value at one layer and position taken from `source`) - metric(tokens).

    It takes a run for each, several at once under `vmap`.
    """
    return _sweep(_exactly, model, state, tokens, source, metric, site, layers)


def estimate_patching(
    model: Model,
    state: State | None,
    tokens: Tokens,
    source: Tokens,
    metric: Metric,
    site: str = "residual",
    layers: Layers = None,
) -> Effects:
    """Estimate `patching` to first order, in one backward pass.

    Each effect is (source's value - value) . d metric / d value.
    """
    return _sweep(_to_first_order, model, state, tokens, source, metric, site, layers)


def _sweep(
    method: Callable[..., Array],
    model: Model,
    state: State | None,
    tokens: Tokens,
    source: Tokens,
    metric: Metric,
    site: str,
    layers: Layers,
) -> Effects:
    if len(source) != len(tokens):
        raise ValueError(f"the texts must be equally long, but have {len(tokens)} and {len(source)} tokens")
    if site == "experts":
        raise ValueError("experts are integers, which cannot be blended: patch the site router")
    values = run(model, state, source, record=Record(site, layers)).traces[site]
    operands = model, state, checked_tokens(model, tokens, ndim=1), values, as_function(model, metric)
    return dict(zip(sorted(values), _effects(method, site, *operands), strict=True))


@functools.partial(jax.jit, static_argnames=("method", "site"))
@with_auto_axes
def _effects(
    method: Callable[..., Array],
    site: str,
    model: Model,
    state: State | None,
    tokens: Array,
    values: dict[int, Array],
    metric: Partial,
) -> Float[Array, "layers T"]:
    def measure(shares: Float[Array, "layers T"]) -> Array:
        pairs = zip(sorted(values), shares, strict=True)
        edits = [Edit(site, Partial(_blend, values[layer], each), layer) for layer, each in pairs]
        return metric(run(model, state, tokens, edit=edits).logits)

    return method(measure, jnp.zeros((len(values), len(tokens)), values[min(values)].dtype))


def _blend(source: Array, shares: Array, value: Array, position: Array) -> Array:
    return (1 - shares[position]) * value + shares[position] * source[position]


def _exactly(measure: Callable[[Array], Array], zeros: Array) -> Array:
    def patched(place: Array) -> Array:
        return measure(jax.nn.one_hot(place, zeros.size, dtype=zeros.dtype).reshape(zeros.shape))

    at_once = min(max(TOKENS_AT_ONCE // zeros.shape[1], 1), 8)
    places = jnp.arange(zeros.size + at_once - zeros.size % at_once)  # the last patches nothing
    results = lax.map(patched, places, batch_size=at_once)
    return (results[: zeros.size] - results[-1]).reshape(zeros.shape)


def _to_first_order(measure: Callable[[Array], Array], zeros: Array) -> Array:
    return jax.grad(measure)(zeros)
