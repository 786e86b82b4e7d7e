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
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.shapes import pad_to_multiple, zero_padding

SPAN = 512
QUERIES = 32  # the most query heads that share a key head
WIDTHS = 64, 128


def sliding_attention(
    weights: None, state: State, inputs: Inputs, *, in_place: bool, compute_dtype: str | None
) -> Result:
    (q, k, v, position, segments), (groups, slots, width) = inputs, state[0].shape
    is_tiled = slots % TILE == 0 and width in WIDTHS and q.shape[1] <= QUERIES * groups
    if len(q) != 1 or not is_tiled or segments.starts is not None or q.dtype != jnp.float32:
        raise UncoveredError
    terms, spans = hopper.term_count(compute_dtype), -(-slots // SPAN)
    q, k, v = q.reshape(groups, -1, width), k[0], v[0]
    target = jnp.where(segments.length > 0, position % slots, -1)
    counts = jnp.stack([jnp.minimum(position, slots), target]).astype(jnp.int32)
    state, softmax = hopper.launch(
        _kernel,
        (hopper.terms(pad_to_multiple(q, 1, QUERIES), terms), (k, v), counts),
        ((*[floats(groups, spans, QUERIES)] * 2, floats(groups, spans, width, QUERIES)),),
        updated=state,
        in_place=True,  # a new cache would be a copy anyway
        scratch=[hopper.staging(terms, columns, like=QUERIES) for columns in (width, QUERIES)],
        name="attention_step",
        grid={"groups": groups, "spans": spans},
    )
    tops, totals, ys = (each[..., : q.shape[1]] for each in softmax)
    own = (q * k[:, None]).sum(axis=2)
    top = jnp.maximum(tops.max(axis=1), own)
    fades, own_share = jnp.exp(tops - top[:, None]), jnp.exp(own - top)
    y = (fades[:, :, None] * ys).sum(axis=1) + own_share[:, None] * v[:, :, None]
    y /= ((fades * totals).sum(axis=1) + own_share)[:, None]
    return state, zero_padding(y.swapaxes(1, 2).reshape(1, -1, width), segments.length)


def _kernel(q: Any, new: Any, counts: Ref, cache: Any, _: Any, results: Any, *scratch: Any) -> None:
    (group, span), width = map(lax.axis_index, ("groups", "spans")), cache[0].shape[2]
    first, filled, target = span * SPAN, counts[0], counts[1]

    def absorb(block: jax.Array, blocks: Any, softmax: Softmax) -> Softmax:
        (keys, values, q), (old_top, totals, y) = blocks, softmax
        values = staged(scratch[0], gpu.load(values, layout=hopper.TENSOR_CORE))
        scores = product((hopper.terms(gpu.load(keys, layout=hopper.TENSOR_CORE), len(q)), transposed(q)))
        slot = (
            first + block * TILE + gpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=hopper.TENSOR_CORE)
        )
        scores = jnp.where(slot < filled, scores, -jnp.inf)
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
    is_owner = (target >= first) & (target < first + SPAN)
    pallas.when(is_owner)(functools.partial(_write, cache, new, group, target))


def _write(cache: Any, new: Any, group: jax.Array, slot: jax.Array) -> None:
    for cached, each in zip(cache, new, strict=True):
        cached[group, slot] = hopper.read(each.at[group], PER_ROW)
