"""Sorting tokens into tiles that each meet one expert's matrix."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

UNUSED = -1


class Schedule(NamedTuple):
    places: Int[Any, " slots"]  # the row of the result that each slot fills, or UNUSED
    runs: Int[Any, "runs 3"]  # a matrix of the stack, its first slot and its end; in the order of the slots


def by_expert(experts: Int[Array, " A"], stack: int, tile: int) -> Schedule:
    """Each expert's run is whole tiles. Experts that no token chose cost nothing."""
    count = len(experts)
    experts, index = jnp.clip(experts, 0, stack - 1).astype(jnp.int32), np.arange(count, dtype=np.int32)
    if tile == 1 and 4 * count <= stack:  # few would share an expert
        return Schedule(index, jnp.stack([experts, index, index + 1], axis=1))

    runs = min(count, stack)
    order = jnp.argsort(experts).astype(jnp.int32)
    ordered = experts[order]
    run = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) > 0, dtype=jnp.int32)
    sizes = jnp.zeros(runs, jnp.int32).at[run].add(1)
    padding = -sizes % tile
    slots = index + (jnp.cumsum(padding, dtype=jnp.int32) - padding)[run]
    places = jnp.full((count + runs * (tile - 1)) // tile * tile, UNUSED, jnp.int32).at[slots].set(order)
    ends = jnp.cumsum(sizes + padding, dtype=jnp.int32)
    owners = jnp.zeros(runs, jnp.int32).at[run].set(ordered)
    return Schedule(places, jnp.stack([owners, ends - sizes - padding, ends], axis=1))


def in_order(count: int, tile: int, run: int) -> Schedule:
    """For a single matrix."""
    slots = np.arange(count + -count % tile, dtype=np.int32)
    runs = [(0, first, min(first + run, len(slots))) for first in range(0, count, run)]
    return Schedule(np.where(slots < count, slots, UNUSED), np.array(runs, np.int32))
