"""The weighted sum over each token's experts, wherever their weights lie."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jssm.kernels.grouping import holds, in_groups
from jssm.kernels.invariant import rounded
from jssm.kernels.matrix import Matrix
from jssm.pytree import map_nodes, nodes_of


def mix_experts[Stacks](
    apply: Callable[[Stacks, Int[Array, "T k"]], Float[Array, "T k d"]],
    stacks: Stacks,
    chosen: Int[Array, "T k"],
    weights: Float[Array, "T k"],
) -> Float[Array, "T d"]:
    """Give sum_i weights[:, i] apply(stacks, chosen)[:, i]. Every leaf of `stacks` leads with the experts."""

    first = nodes_of(stacks, Matrix)[0]

    def weighted(stacks: Stacks, chosen: Array, weights: Array) -> Array:
        each = apply(stacks, chosen)
        if first.planes:
            return (weights[:, :, None] * each).sum(axis=1)
        # On a CPU the order is fixed, so that a result does not depend on its batch.
        terms = (rounded(weights[:, i, None] * each[:, i]) for i in range(chosen.shape[1]))
        return sum(terms, jnp.zeros_like(each[:, 0]))

    if (shards := first.shards) == 1:
        return weighted(stacks, chosen, weights)

    # Each device sums over its own experts, so that no weight ever leaves it, and skips the others.
    count = first.shape[0] // shards
    own = map_nodes(lambda stack: dataclasses.replace(stack, shape=(count, *stack.shape[1:])), stacks, Matrix)

    def share(stacks: Stacks, shard: Array) -> Array:
        local = chosen - shard * count
        return weighted(stacks, local, jnp.where(holds(count, local), weights, 0))

    return jax.vmap(share)(in_groups(own, shards), jnp.arange(shards, dtype=chosen.dtype)).sum(axis=0)
