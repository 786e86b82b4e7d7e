"""The experts' matmul in XLA, with a loop that ends after the largest group even under `vmap`."""

import jax
import jax.numpy as jnp
from jax import lax

from jssm.kernels import matrix as reference
from jssm.kernels.grouping import Round
from jssm.kernels.matrix import Matrix


def routed_matmul(
    matrix: Matrix, state: None, inputs: tuple[jax.Array, jax.Array], *, distinct: bool, **hints: bool
) -> tuple[None, jax.Array]:
    return reference.routed_matmul(matrix, state, inputs, distinct=distinct, over_rounds=_until_done)


def _until_done(one_round: Round, y: jax.Array, needed: jax.Array, most: int) -> jax.Array:
    return lax.fori_loop(jnp.int32(0), needed, one_round, y)
