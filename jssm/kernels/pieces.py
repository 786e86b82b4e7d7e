"""Pieces of many sequences side by side, each going on from its own row of a pool of states.

T tokens, K pieces, N pages of attention cache.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jssm.kernels.segments import Segments
from jssm.kernels.shapes import where_tokens
from jssm.pytree import pytree, static

NOBODY = -1


@pytree
class PageTable:
    """The pages that a row holds form a list, from its oldest tokens to its newest."""

    oldest: Int[Array, " K"]  # the first page of each piece's row
    following: Int[Array, " N"]  # the next page in the list
    owners: Int[Array, " N"]  # a row, or NOBODY
    ordinals: Int[Array, " N"]  # which page of its sequence each is


@pytree
class Pieces:
    """What a layer gets in place of `Segments` when its state leads with the rows of a pool.

    Pieces lie in order, and those that have tokens have different rows. Other tokens are padding.
    The first `singles` are one for each row: piece i is at most token i, and goes on from row i.
    """

    rows: Int[Array, " K"]
    firsts: Int[Array, " K"]  # where each starts among the tokens
    lengths: Int[Array, " K"]
    positions: Int[Array, " K"]  # the tokens that its sequence has had
    is_new: Bool[Array, " K"]  # it meets the empty state, whatever its row holds
    pages: PageTable
    singles: int = static()
    width: int = static()  # the most tokens in any other piece

    @property
    def has_lanes(self) -> bool:
        """Say whether there are pieces besides the singles."""
        return len(self.rows) > self.singles

    def locate(self, steps: int) -> tuple[Int[Array, " T"], Int[Array, " T"], Bool[Array, " T"]]:
        """Give each token's piece and its place in that, and say which tokens are not padding."""
        index = jnp.arange(steps, dtype=jnp.int32)
        if not self.has_lanes:
            return index, jnp.zeros_like(index), self.lengths > 0
        piece = (self.firsts[None] <= index[:, None]).sum(axis=1, dtype=jnp.int32) - 1
        offset = index - self.firsts[piece]
        return piece, offset, offset < self.lengths[piece]

    def token_positions(self, steps: int) -> Int[Array, " T"]:
        piece, offset, _ = self.locate(steps)
        return self.positions[piece] + offset

    def in_lanes(self, x: Array) -> Array:
        """From an array of (T, ...), give a lane of (width, ...) for each piece after the singles."""
        places = self.firsts[self.singles :, None] + jnp.arange(self.width, dtype=jnp.int32)[None]
        return x.at[places].get(mode="clip")

    def from_lanes(self, lanes: Array, steps: int) -> Array:
        """Undo `in_lanes` for the tokens after the singles. Padding gets zeros."""
        piece, offset, is_real = (each[self.singles :] for each in self.locate(steps))
        return where_tokens(is_real, lanes.at[piece - self.singles, offset].get(mode="clip"))


def each_piece[Pool](
    advance: Callable[[Any, Any, Segments], tuple[Any, Any]],
    pool: Pool,
    streams: object,
    pieces: Pieces,
    empty: Pool | None = None,
) -> tuple[Pool, Any]:
    """Run a function `(state, streams, segments) -> (state, y)` of one sequence on every piece.

    The singles' states stay where they lie, and only the others are gathered.
    `empty` is the state before any token, if that is not zeros.
    """
    singles, steps, ys = pieces.singles, len(jax.tree.leaves(streams)[0]), []
    if singles:
        tokens = jax.tree.map(lambda x: x[:singles, None], streams)
        pool, y = jax.vmap(advance)(pool, tokens, Segments(pieces.lengths[:singles]))
        if pieces.has_lanes:  # or XLA reads all the states once more, to write y beside the lanes'
            pool, y = jax.lax.optimization_barrier((pool, y))
        ys.append(jax.tree.map(lambda y: y[:, 0], y))
    if pieces.has_lanes:
        rows, lengths, is_new = (each[singles:] for each in (pieces.rows, pieces.lengths, pieces.is_new))
        empty = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), pool) if empty is None else empty
        states = jax.tree.map(lambda x, start: where_tokens(~is_new, x[rows], start[None]), pool, empty)
        states, y = jax.vmap(advance)(states, jax.tree.map(pieces.in_lanes, streams), Segments(lengths))

        def put_back(x: Array, new: Array) -> Array:
            return x.at[jnp.where(lengths > 0, rows, len(x))].set(new, mode="drop")

        pool = jax.tree.map(put_back, pool, states)
        ys.append(jax.tree.map(lambda y: pieces.from_lanes(y, steps), y))
    return pool, jax.tree.map(lambda *parts: jnp.concatenate(parts), *ys)
