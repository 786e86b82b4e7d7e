"""Attention for one token, which reads only the filled part of the cache and writes its own slot in place.

A warpgroup takes one key head through a span of the slots. Keys lie along the rows of its tiles, and query
heads along the columns. XLA merges the spans' softmaxes, and the token's own.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu as gpu

from jssm.kernels.attention import NO_SCORE, Inputs, Result, Softmax, State
from jssm.kernels.gpu import hopper
from jssm.kernels.gpu.hopper import (
    PER_COLUMN,
    PER_ROW,
    TILE,
    Ref,
    Stream,
    floats,
    product,
    staged,
    transposed,
)
from jssm.kernels.paged_attention import PageInputs
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.shapes import pad_to_multiple, zero_padding

SPAN = 512
QUERIES = 32  # the most query heads that share a key head
WIDTHS = 64, 128


def sliding_attention(
    weights: None, state: State, inputs: Inputs, *, in_place: bool, compute_dtype: str | None
) -> Result:
    (q, k, v, position, segments), (groups, slots, width) = inputs, state[0].shape
    if len(q) != 1 or segments.starts is not None:
        raise UncoveredError
    q, k, v = q.reshape(groups, -1, width), k[0], v[0]
    target = jnp.where(segments.length > 0, position % slots, -1)
    state, (tops, totals, ys) = _by_span(
        state, q, (k, v), (0, jnp.minimum(position, slots), target), compute_dtype
    )
    own = (q * k[:, None]).sum(axis=2)
    top = jnp.maximum(tops.max(axis=1), own)
    fades, own_share = jnp.exp(tops - top[:, None]), jnp.exp(own - top)
    y = (fades[:, :, None] * ys).sum(axis=1) + own_share[:, None] * v[:, :, None]
    y /= ((fades * totals).sum(axis=1) + own_share)[:, None]
    return state, zero_padding(y.swapaxes(1, 2).reshape(1, -1, width), segments.length)


def page_softmax(
    weights: None, state: None, inputs: PageInputs, *, in_place: bool, compute_dtype: str | None
) -> tuple[None, Softmax]:
    """Take a page as a cache of one span, which is only read."""
    q, keys, values, oldest, filled = inputs
    _, (top, total, y) = _by_span((keys, values), q, None, (oldest, filled, -1), compute_dtype)
    return state, (top[:, 0], total[:, 0], y[:, 0].swapaxes(1, 2))


def _by_span(
    cache: State, q: jax.Array, new: State | None, counts: tuple[Any, Any, Any], compute_dtype: str | None
) -> tuple[State, Softmax]:
    """Give each span's softmax. `counts` are the visible slots' start and end, and the slot for `new`."""
    (groups, slots, width), terms = cache[0].shape, hopper.term_count(compute_dtype)
    if slots % TILE or width not in WIDTHS or q.shape[1] > QUERIES or q.dtype != jnp.float32:
        raise UncoveredError
    spans, queries = -(-slots // SPAN), hopper.terms(pad_to_multiple(q, 1, QUERIES), terms)
    *written, softmax = hopper.launch(
        _kernel,
        (queries, new, jnp.array(counts, jnp.int32), *([] if new else [cache, None])),
        ((*[floats(groups, spans, QUERIES)] * 2, floats(groups, spans, width, QUERIES)),),
        updated=cache if new else None,
        in_place=True,  # a new cache would be a copy anyway
        scratch=[hopper.staging(terms, columns, like=QUERIES) for columns in (width, QUERIES)],
        name="attention_step",
        grid={"groups": groups, "spans": spans},
    )
    return written[0] if new else cache, jax.tree.map(lambda x: x[..., : q.shape[1]], softmax)


def _kernel(q: Any, new: Any, counts: Ref, cache: Any, _: Any, results: Any, *scratch: Any) -> None:
    (group, span), width = map(lax.axis_index, ("groups", "spans")), cache[0].shape[2]
    first, oldest, filled, target = span * SPAN, counts[0], counts[1], counts[2]

    def absorb(block: jax.Array, blocks: Any, softmax: Softmax) -> Softmax:
        (keys, values, q), (old_top, totals, y) = blocks, softmax
        values = staged(scratch[0], gpu.load(values, layout=hopper.TENSOR_CORE))
        scores = product((hopper.terms(gpu.load(keys, layout=hopper.TENSOR_CORE), len(q)), transposed(q)))
        slot = (
            first + block * TILE + gpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=hopper.TENSOR_CORE)
        )
        scores = jnp.where((slot >= oldest) & (slot < filled), scores, -jnp.inf)
        top = jnp.maximum(old_top, scores.max(axis=0))
        shares, fade = jnp.exp(scores - hopper.along_columns(top, scores.shape)), jnp.exp(old_top - top)
        added = transposed(values), staged(scratch[1], shares)
        totals = hopper.along_columns(fade, totals.shape) * totals + shares
        return top, totals, product(added, plus=hopper.along_columns(fade, y.shape) * y)

    streams = [
        *(
            Stream(each, (None, TILE, width), lambda i: (group, span * (SPAN // TILE) + i, 0), True)
            for each in cache
        ),
        [Stream(term, (None, QUERIES, width), lambda i: (group, 0, 0), True) for term in q],
    ]
    blocks = lax.div(jnp.clip(filled - first, 1, SPAN) + TILE - 1, jnp.int32(TILE))
    nothing = gpu.layout_cast(jnp.full(QUERIES, NO_SCORE, jnp.float32), PER_COLUMN)
    start = nothing, hopper.zeros((TILE, QUERIES)), hopper.zeros((width, QUERIES))
    top, totals, y = hopper.stream(absorb, streams, steps=blocks, stages=2, carry=start)
    for result, value in zip(results, (top, totals.sum(axis=0), y), strict=True):
        result[group, span] = value

    # Only this warpgroup reads the slot that the token takes, and it has done so.
    if new:
        is_owner = (target >= first) & (target < first + SPAN)
        pallas.when(is_owner)(functools.partial(_write, cache, new, group, target))


def _write(cache: Any, new: Any, group: jax.Array, slot: jax.Array) -> None:
    for cached, each in zip(cache, new, strict=True):
        cached[group, slot] = hopper.read(each.at[group], PER_ROW)
