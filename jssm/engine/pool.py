"""The states of all running sequences, on the device: a row for each, and pages of attention cache."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jssm.engine.drawing import Sampler
from jssm.kernels import Cache
from jssm.kernels.kernel import lazy
from jssm.kernels.paged_attention import PAGE, Pages
from jssm.model import Model, State
from jssm.programs import kept
from jssm.pytree import map_nodes, nodes_of
from jssm.sharding import constrain, placed_beside
from jssm.states import abstract_state, caches_of

ELSEWHERE: Any = Pages(None, None)  # type: ignore[arg-type]
"""Marks the place of an attention cache in a row's state."""


class Row(NamedTuple):
    """All of a sequence's state but its attention caches."""

    state: State
    last: Float[Array, "*rows d"]  # the last block's output for the last token


class Pool(NamedTuple):
    """Each array leads with the rows or the pages, of one replica after another."""

    rows: Row
    pages: list[Pages]  # for each attention layer

    @classmethod
    def of(cls, state: State, last: Array) -> "Pool":
        return cls(Row(map_nodes(lambda _: ELSEWHERE, state, Pages), last), nodes_of(state, Pages))

    @property
    def state(self) -> State:
        """Give the state as the model takes it."""
        pages = iter(self.pages)
        return map_nodes(lambda _: next(pages), self.rows.state, Pages)


class Saved(NamedTuple):
    """A copy of one sequence's state, outside the pool."""

    row: Row
    pages: list[list[Pages]]  # each is one page of every attention layer
    skipped: int  # the pages before those, which its window has left behind


@functools.partial(jax.jit, static_argnames=("rows", "pages", "untouched"))
def empty(
    model: Model, ends: Bool[Array, " V"], rows: int, pages: int, untouched: bool
) -> tuple[Pool, Sampler]:
    """Make a pool. If it is `untouched`, it holds anything, and takes memory only as it comes into use."""

    def floats(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def pages_like(cache: Cache) -> Pages:
        return Pages(*[floats(pages, cache.keys.shape[0], PAGE, cache.keys.shape[2])] * 2)

    one = abstract_state(model, None, 1)
    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), map_nodes(lambda _: ELSEWHERE, one, Cache)
    )
    pool = Pool(Row(state, floats(rows, model.embedding.shape[1])), list(map(pages_like, caches_of(one))))
    shapes, tree = jax.tree.flatten((pool, [floats(rows, len(ends))] * 2))
    if untouched:
        arrays = _untouched([each.shape for each in shapes])
    else:
        arrays = [jnp.zeros(each.shape, each.dtype) for each in shapes]
    made = jax.tree.unflatten(tree, arrays), jnp.zeros(rows, jnp.int32)
    (pool, (counts, bias)), tokens = placed_beside(model.norm, made, batched=True)
    return pool, Sampler(tokens, counts, bias, placed_beside(model.norm, ends))


@kept
def _untouched(shapes: list[tuple[int, ...]]) -> list[Array]:
    return lazy("cpu.ops.pieces:untouched")(shapes)


@jax.jit
def rearranged(
    pool: Pool, sampler: Sampler, rows: Int[Array, " rows"], pages: Int[Array, " pages"]
) -> tuple[Pool, Sampler]:
    """Make a pool of some of the rows and pages of another."""
    by_row = jax.tree.map(lambda x: x[rows], (pool.rows, sampler.tokens, sampler.counts, sampler.bias))
    by_page = jax.tree.map(lambda x: x[pages], pool.pages)
    (own, tokens, counts, bias), by_page = constrain(pool, (by_row, by_page), batched=True)
    return Pool(own, by_page), dataclasses.replace(sampler, tokens=tokens, counts=counts, bias=bias)


@jax.jit
def taken[T](arrays: T, index: Int[Array, ""]) -> T:
    """Copy one row or one page."""
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), arrays)


@functools.partial(jax.jit, donate_argnames="arrays")
def replaced[T](arrays: T, index: Int[Array, ""], one: T) -> T:
    """Write one row or one page, in place."""
    written = jax.tree.map(lambda x, new: lax.dynamic_update_index_in_dim(x, new, index, 0), arrays, one)
    return constrain(arrays, written, batched=True)
