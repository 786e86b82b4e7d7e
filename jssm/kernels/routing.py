"""Sorting tokens into tiles that each meet one expert's matrix, for the CPU's kernels."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

UNUSED = -1


class Schedule(NamedTuple):
    places: Int[Array, " entries"]  # the row of the result that each entry fills, or UNUSED
    runs: Int[Array, "runs 3"]  # a matrix of the stack, its first entry and its end; in order


def by_expert(experts: Int[Array, " A"], stack: int, tile: int) -> Schedule:
    """Each expert's run is whole tiles. Experts that no token chose cost nothing."""
    count = len(experts)
    experts, index = jnp.clip(experts, 0, stack - 1).astype(jnp.int32), np.arange(count, dtype=np.int32)
    if tile == 1 and 4 * count <= stack:  # few would share an expert
        return Schedule(jnp.asarray(index), jnp.stack([experts, index, index + 1], axis=1))

    runs = min(count, stack)
    order = jnp.argsort(experts).astype(jnp.int32)
    ordered = experts[order]
    run = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) > 0, dtype=jnp.int32)
    sizes = jnp.zeros(runs, jnp.int32).at[run].add(1)
    padding = -sizes % tile
    entries = index + (jnp.cumsum(padding, dtype=jnp.int32) - padding)[run]
    places = jnp.full((count + runs * (tile - 1)) // tile * tile, UNUSED, jnp.int32).at[entries].set(order)
    ends = jnp.cumsum(sizes + padding, dtype=jnp.int32)
    owners = jnp.zeros(runs, jnp.int32).at[run].set(ordered)
    return Schedule(places, jnp.stack([owners, ends - sizes - padding, ends], axis=1))


def in_order(count: int, tile: int, run: int) -> Schedule:
    """Schedule the tokens of a single matrix."""
    entries = np.arange(count + -count % tile, dtype=np.int32)
    runs = [(0, first, min(first + run, len(entries))) for first in range(0, count, run)]
    return Schedule(jnp.asarray(np.where(entries < count, entries, UNUSED)), jnp.array(runs, np.int32))
