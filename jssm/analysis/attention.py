"""A scan, written out as the attention that it amounts to."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jssm.analysis.running import rates, run
from jssm.analysis.sites import Record, as_tree
from jssm.checks import Tokens
from jssm.kernels.selective_scan import log_decay
from jssm.machine import require_memory
from jssm.model import Model, State
from jssm.states import bytes_of


def hidden_attention(
    model: Model,
    state: State | None,
    tokens: Tokens,
    layer: int,
    row: ArrayLike | None = None,
    reduce: Callable[[Float[Array, "H T"]], Array] | None = None,
) -> Array:
    """M[h, i, j] = sum_n C[i, n] exp(A[h, n] sum(dt[j+1..i, h])) dt[j, h] B[j, n], for j <= i.

    From an empty state, y = M x + D x. Gives (H, T, T), or (H, T) for one `row` i. `reduce` is applied to
    each row as it is made: to average over heads, say.
    """
    if isinstance(row, int | np.integer) and not -len(tokens) <= row < len(tokens):
        raise ValueError(f"row {row} is not among the {len(tokens)} tokens")
    traces = run(model, state, tokens, record=[Record(site, layer) for site in ("dt", "B", "C")]).traces
    terms = rates(model)[layer], *(traces[site][layer] for site in ("dt", "B", "C"))
    reducer = as_tree(reduce or jnp.asarray)
    if row is not None:
        return reducer(_row(*terms, jnp.mod(row, len(tokens))))
    size = 2 * bytes_of(attention_rows.eval_shape(reducer, terms))
    require_memory(size, "this hidden attention", "take one row, or pass reduce=")
    return attention_rows(reducer, terms)


@jax.jit
def attention_rows(reduce: Callable[[Array], Array], terms: tuple[Array, ...]) -> Array:
    """Give `reduce` of every row, from A and the traces of dt, B and C."""
    rows = lax.map(jax.checkpoint(lambda i: reduce(_row(*terms, i))), jnp.arange(len(terms[1])))
    return jnp.moveaxis(rows, 0, max(rows.ndim - 2, 0))


def attention_distance(attention: Float[Array, "*H T T"]) -> Float[Array, "*H T"]:
    """sum_j |M[i, j]| (i - j) / sum_j |M[i, j]|: how far back each token looks, on average."""
    weights, positions = jnp.abs(attention), jnp.arange(attention.shape[-1], dtype=attention.dtype)
    distances = jnp.broadcast_to(positions[:, None] - positions[None], weights.shape)
    return (weights * distances).sum(axis=-1) / jnp.maximum(
        weights.sum(axis=-1), jnp.finfo(weights.dtype).tiny
    )


@jax.jit
def _row(
    a: Array, dt: Float[Array, "T H"], b: Float[Array, "T G N"], c: Array, i: Array
) -> Float[Array, "H T"]:
    dt = jnp.where(jnp.arange(len(dt))[:, None] <= i, dt, 0)
    # Summed back from i, since a difference of running sums would lose the small terms.
    after = lax.cumsum(jnp.pad(dt[1:], ((0, 1), (0, 0))), reverse=True)
    decay, overlap = jnp.exp(log_decay(a, after)), b * c[i][None]
    if a.ndim == 1:
        return (dt * decay * jnp.repeat(overlap.sum(axis=2), len(a) // b.shape[1], axis=1)).T
    return (dt * (decay * jnp.repeat(overlap, len(a) // b.shape[1], axis=1)).sum(axis=2)).T
