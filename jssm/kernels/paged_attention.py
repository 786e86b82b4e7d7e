"""Attention for pieces of many sequences, whose caches are pages of one pool.

T tokens, H query heads, G key heads, D head width, N pages.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jssm.kernels.attention import NO_SCORE, Softmax, absorb_keys, empty_softmax
from jssm.kernels.dispatch import run
from jssm.kernels.gpu import on_hopper
from jssm.kernels.kernel import Implementation, Kernel, lazy
from jssm.kernels.partitioning import WHOLE, mesh_of
from jssm.kernels.pieces import NOBODY, Pieces
from jssm.kernels.segments import only_finite
from jssm.kernels.shapes import einsum, require_axes, require_shape, where_tokens
from jssm.pytree import axes, pytree

PAGE = 256
"""Tokens in a page."""


@pytree
class Pages:
    """The token at position p is in slot p % PAGE of its sequence's page number p // PAGE."""

    keys: Float[Array, "N G PAGE D"] = axes("kv_heads", None, None)
    values: Float[Array, "N G PAGE D"] = axes("kv_heads", None, None)

    @classmethod
    def of(cls, keys: Array, values: Array) -> "Pages":
        """Move what is not finite from the values into the keys.

        A page outlives its owner. The next one masks the scores of stale keys, but multiplies stale values
        by zero, and 0 * NaN is NaN.
        """
        is_sound = jnp.isfinite(values).all(axis=-1, keepdims=True)
        return cls(jnp.where(is_sound, keys, jnp.nan), only_finite(values))


class Inputs(NamedTuple):
    q: Float[Array, "T H D"]
    k: Float[Array, "T G D"]
    v: Float[Array, "T G D"]
    pieces: Pieces


class PageInputs(NamedTuple):
    """One token's queries, and a page of which it sees the slots from `oldest` until `filled`."""

    q: Float[Array, "G H/G D"]
    keys: Float[Array, "G PAGE D"]
    values: Float[Array, "G PAGE D"]
    oldest: Int[Array, ""]
    filled: Int[Array, ""]


Result = tuple[Pages, Float[Array, "T H D"]]


def attend_pieces(
    pages: Pages, inputs: Inputs, *, scale: float, window: int | None, compute_dtype: str | None
) -> Result:
    """Do as `attend` does for each piece, whose row must hold pages for all that it sees and adds."""
    scaled = inputs._replace(q=inputs.q * scale)
    return run(_PAGED, None, pages, scaled, window=window or 1 << 30, compute_dtype=compute_dtype)


def paged_attention(
    weights: None, pages: Pages, inputs: Inputs, *, window: int, compute_dtype: str | None
) -> Result:
    q, k, v, pieces = inputs
    count, groups, _, width = require_axes("the cached keys", pages.keys, "NGSD")
    steps, heads, _ = require_axes("q", q, "THD")
    require_shape("the cached keys", pages.keys, (count, groups, PAGE, width))
    require_shape("the cached values", pages.values, pages.keys.shape)
    require_shape("the page table", pieces.pages.following, (count,))
    require_shape("q", q, (steps, heads // groups * groups, width))
    require_shape("k", k, (steps, groups, width))
    require_shape("v", v, k.shape)

    pages, q, ys = _written(pages, Pages.of(k, v), pieces), q.reshape(steps, groups, -1, width), []
    if pieces.singles:
        ys.append(_page_by_page(pages, q[: pieces.singles], pieces, window, compute_dtype))
    if pieces.has_lanes:
        lanes = _lane_by_lane(pages, pieces.in_lanes(q), pieces, window, compute_dtype)
        ys.append(pieces.from_lanes(lanes, steps))
    return pages, jnp.concatenate(ys).reshape(steps, heads, width)


def _written(pages: Pages, new: Pages, pieces: Pieces) -> Pages:
    (count, groups, *_), steps, table = pages.keys.shape, len(new.keys), pieces.pages
    (piece, _, is_real), (ordinal, slot) = pieces.locate(steps), divmod(pieces.token_positions(steps), PAGE)
    is_own = (table.owners[None] == pieces.rows[piece, None]) & (table.ordinals[None] == ordinal[:, None])
    page = jnp.where(is_real, is_own.argmax(axis=1), count)
    # As in `attention._written`: a slice of the heads suits a mesh, and their indices one device.
    heads = np.arange(groups, dtype=np.int32)[None]
    at = (page, slice(None), slot) if mesh_of(pages).size > 1 else (page[:, None], heads, slot[:, None])
    return jax.tree.map(lambda old, each: old.at[at].set(each, mode="drop"), pages, new)


def _visible(
    queries: Int[Array, "B T"], first: Int[Array, " B"], count: int, window: int
) -> Bool[Array, "B T S"]:
    """Say which of `count` keys, from position `first` on, the queries at some positions see."""
    ages = (queries - first[:, None])[:, :, None] - jnp.arange(count, dtype=jnp.int32)[None, None]
    return (ages >= 0) & (ages <= window)


def _page_by_page(
    pages: Pages, q: Float[Array, "rows G _ D"], pieces: Pieces, window: int, compute_dtype: str | None
) -> Array:
    """Let every page meet its owner's one query, and merge their softmaxes. Nothing loops or is copied."""
    owners = pieces.pages.owners
    newest = pieces.positions[owners] - PAGE * pieces.pages.ordinals
    filled = jnp.where((owners != NOBODY) & (pieces.lengths[owners] > 0), jnp.minimum(newest + 1, PAGE), 0)
    meet = functools.partial(run, _ONE_PAGE, None, None, compute_dtype=compute_dtype)
    _, (tops, totals, ys) = jax.vmap(meet)(
        PageInputs(q[owners], pages.keys, pages.values, newest - window, filled)
    )

    is_own = (owners[None] == jnp.arange(len(q), dtype=jnp.int32)[:, None])[:, :, None, None]
    top = jnp.where(is_own, tops[None], NO_SCORE).max(axis=1, keepdims=True)
    fades = jnp.where(is_own, jnp.exp(tops[None] - top), 0)
    total = jnp.where(is_own, fades * totals[None], 0).sum(axis=1)
    y = einsum("rngh,nghd->rghd", fades, only_finite(ys), compute_dtype=compute_dtype) / total[..., None]
    return where_tokens(pieces.lengths[: len(q)] > 0, y)


def page_softmax(
    weights: None, state: None, inputs: PageInputs, *, compute_dtype: str | None
) -> tuple[None, Softmax]:
    (q, keys, values, oldest, filled), slots = inputs, jnp.arange(PAGE, dtype=jnp.int32)[None]
    visible = (slots >= oldest) & (slots < filled)
    top, total, y = absorb_keys(empty_softmax(q[None]), q[None], keys, values, visible, compute_dtype)
    return state, (top[0], total[0], y[0])


def _lane_by_lane(
    pages: Pages, q: Float[Array, "lanes width G _ D"], pieces: Pieces, window: int, compute_dtype: str | None
) -> Array:
    """Let all lanes walk their lists of pages together, taking as many keys at once as they are wide."""
    table, at_once = pieces.pages, max(pieces.width // PAGE, 1)
    oldest, lengths, starts = (x[pieces.singles :] for x in (table.oldest, pieces.lengths, pieces.positions))
    positions = starts[:, None] + jnp.arange(pieces.width, dtype=jnp.int32)[None]
    first, size = PAGE * table.ordinals[oldest], at_once * PAGE
    absorb = jax.vmap(functools.partial(absorb_keys, compute_dtype=compute_dtype))

    def next_pages(turn: Array, carry: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        page, softmax = carry
        taken = []
        for _ in range(at_once):
            taken.append(page)
            page = table.following[page]
        keys, values = (
            lax.collapse(each[jnp.stack(taken, axis=1)].swapaxes(1, 2), 2, 4)
            for each in (pages.keys, pages.values)
        )
        return page, absorb(softmax, q, keys, values, _visible(positions, first + turn * size, size, window))

    turns = -(-jnp.where(lengths > 0, starts + lengths - first, 0).max() // size)
    _, (_, total, y) = lax.fori_loop(jnp.int32(0), turns, next_pages, (oldest, empty_softmax(q)))
    return y / total[..., None]


_ONE_PAGE = Kernel(
    "page_softmax",
    page_softmax,
    gpu=Implementation(on_hopper("attention:page_softmax"), only_by_name=True),
    head_axes=((WHOLE, WHOLE, PageInputs._make([0, 0, 0, WHOLE, WHOLE])), (WHOLE, 0)),
)
_PAGED = Kernel(
    "paged_attention", paged_attention, cpu=Implementation(lazy("cpu.ops.paged_attention:paged_attention"))
)
