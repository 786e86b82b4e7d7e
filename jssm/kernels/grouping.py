"""The grouped product: every expert of a stack multiplies the vectors that were assigned to it, at once.

There are E experts and A assignments. No expert's matrix is copied, and every shape is static.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jssm.kernels.partitioning import varying_alike
from jssm.kernels.planes import Planes
from jssm.pytree import map_nodes

Round = Callable[[Array, Array], Array]
"""From a round's number and the results so far to the results after it."""

OverRounds = Callable[[Round, Array, Int[Array, ""], int], Array]
"""Runs the rounds from results of zero, given how many are needed and the most that could be."""

ONE_ROUND = 256
"""Up to this many tokens, each expert has room for all: reading the weights still takes longer than that."""

HEADROOM = 2
"""Beyond that, a round gives each expert this many times its even share."""


class Groups(NamedTuple):
    """Assignments sorted by expert. One to an expert that the stack lacks comes last, in no group."""

    order: Int[Array, " A"]  # the assignment at each sorted position
    ranks: Int[Array, " A"]  # of each assignment, within its group
    starts: Int[Array, " E"]  # the sorted position of each group's first
    sizes: Int[Array, " E"]

    @classmethod
    def of(cls, experts: Int[Array, " A"], count: int) -> "Groups":
        index = jnp.arange(len(experts), dtype=jnp.int32)
        experts = jnp.where(holds(count, experts), experts, count).astype(jnp.int32)
        _, order = lax.sort_key_val(experts, index)
        each = jnp.arange(count, dtype=jnp.int32)[:, None]
        starts, sizes = (
            kept.sum(axis=1, dtype=jnp.int32) for kept in (experts[None] < each, experts[None] == each)
        )
        positions = jnp.zeros_like(index).at[order].set(index, unique_indices=True)
        return cls(order, positions - starts.at[experts].get(mode="clip"), starts, sizes)

    def vectors(self, x: Float[Array, "n in"], experts: Array, ranks: Array) -> Array:
        """Give the vector that has each rank in each expert's group, or any where there is none.

        Neighbouring assignments share a row of `x` if it has fewer than A.
        """
        assignments = self.order.at[self.starts[experts] + ranks].get(mode="clip")
        return x[assignments // (len(self.order) // len(x))]


def holds(count: int, experts: Int[Array, "*A"]) -> Bool[Array, "*A"]:
    """Say which assignments are to a stack of `count` experts."""
    return (experts >= 0) & (experts < count)


def in_groups[T](tree: T, count: int) -> T:
    """Cut the first axis of every array, and the rows of all planes, into a new first axis of `count`."""

    def cut(node: Planes | Array) -> Planes | Array:
        if not isinstance(node, Planes):
            return node.reshape(count, -1, *node.shape[1:])
        scales, offsets = jax.tree.map(
            lambda factor: factor.reshape(len(factor), count, -1).swapaxes(0, 1), (node.scales, node.offsets)
        )
        return dataclasses.replace(node, codes=cut(node.codes), scales=scales, offsets=offsets)  # type: ignore[arg-type]

    return map_nodes(cut, tree, Planes | jax.Array)  # type: ignore[arg-type]


def grouped_product[Stack](
    multiply: Callable[[Stack, Array], Array],
    stack: Stack,
    x: Float[Array, "*T #k in"],
    experts: Int[Array, "*T k"],
    *,
    distinct: bool,
    rows: int,
    shards: int,
    over_rounds: OverRounds | None = None,
) -> Float[Array, "*T k rows"]:
    """y[..., j] = multiply(stack[experts[..., j]], x[..., j]), or zeros for an expert that the stack lacks.

    The stack is one of `shards` that share the assignments. If a token's experts are `distinct`, no group
    outnumbers the tokens, and a decode step takes one round.
    """
    count, chosen, x = len(jax.tree.leaves(stack)[0]), experts.ravel(), x.reshape(-1, x.shape[-1])
    held = holds(count, chosen)[:, None]
    if len(chosen) <= count:  # XLA reads each matrix where it lies, within the product
        own = jax.tree.map(lambda each: each[chosen.clip(0, count - 1)], stack)
        y = jax.vmap(multiply)(own, jnp.repeat(x, len(chosen) // max(len(x), 1), axis=0))
        return jnp.where(held, y, 0).reshape(*experts.shape, rows)

    groups, largest = Groups.of(chosen, count), len(chosen) // (experts.shape[-1] if distinct else 1)
    share = -(-HEADROOM * len(chosen) // (count * shards))
    capacity = largest if largest <= ONE_ROUND else min(share + -share % 8, largest)

    @jax.checkpoint
    def one_round(number: Array, y: Array) -> Array:
        each, ranks = jnp.arange(count, dtype=jnp.int32)[:, None], jnp.arange(capacity, dtype=jnp.int32)[None]
        products = jax.vmap(multiply)(stack, groups.vectors(x, each, number * capacity + ranks))
        turn, rank = jnp.divmod(groups.ranks, capacity)
        return jnp.where(held & (turn == number)[:, None], products.at[chosen, rank].get(mode="clip"), y)

    if capacity == largest:
        y = one_round(jnp.int32(0), jnp.zeros((), x.dtype))
    else:
        needed, most = -(-groups.sizes.max() // capacity), -(-largest // capacity)
        zeros = varying_alike(jnp.zeros((len(chosen), rows), x.dtype), stack, x, chosen)
        y = (over_rounds or _skipping_unneeded)(one_round, zeros, needed, most)
    return y.reshape(*experts.shape, rows)


def _skipping_unneeded(one_round: Round, y: Array, needed: Array, most: int) -> Array:
    """Use a loop of fixed length, which has a transpose."""

    def step(y: Array, number: Array) -> tuple[Array, None]:
        return lax.cond(number < needed, functools.partial(one_round, number), lambda same: same, y), None

    return lax.scan(step, y, varying_alike(jnp.arange(most, dtype=jnp.int32), needed))[0]
