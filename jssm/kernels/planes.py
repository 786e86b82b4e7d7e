"""Weights as accelerators like them: plain arrays by row and column, which XLA can shard and fuse."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jssm.kernels.float16 import widen
from jssm.kernels.partitioning import MODEL, devices_along, mesh_of
from jssm.kernels.shapes import einsum
from jssm.pytree import pytree, static


@pytree
class Planes:
    """A run of a matrix's rows: weight = codes * the product of `scales` + the product of `offsets`.

    The codes are (rows, columns). A factor is (n, rows), and each of its numbers serves columns / n weights:
    n is small, and as the last axis it would be padded to a TPU's 128 lanes. A factor of uint16 holds the
    bits of float16s, so that no copy or gather on a TPU can flush their subnormals.
    """

    codes: Array  # integers of 4 or 8 bits, or the floats themselves
    scales: tuple[Array, ...] = ()
    offsets: tuple[Array, ...] = ()
    shards: int = static(default=1)  # devices that divide the rows

    def to_array(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "rows columns"]:
        def spread(factor: Array) -> Array:
            if self.shards == 1:
                factor = lax.platform_dependent(factor, cuda=_gathered, default=lambda same: same)
            return jnp.repeat(widen(factor.T, dtype), self.codes.shape[1] // len(factor), axis=1)

        weights = functools.reduce(operator.mul, (*map(spread, self.scales), widen(self.codes, dtype)))
        return (
            weights + functools.reduce(operator.mul, map(spread, self.offsets)) if self.offsets else weights
        )

    def multiply(self, x: Float[Array, "*T columns"], compute_dtype: str | None) -> Float[Array, "*T rows"]:
        weights, vectors = self.to_array(x.dtype), lax.collapse(x, 0, -1)
        if self.scales and len(vectors) == 1:
            # XLA dequantizes within a sum, but would write the weights out for the matrix units.
            # Without the barrier, each part of a fused projection would be a launch.
            y = lax.optimization_barrier((weights * vectors).sum(axis=1))
        else:
            stored = None if self.scales or compute_dtype == self.codes.dtype.name else 0
            y = einsum("rk,tk->tr", weights, vectors, compute_dtype=compute_dtype, stored=stored)
        return y.reshape(*x.shape[:-1], len(weights))

    def take(self, rows: Int[Array, " T"]) -> "Planes":
        """Give some of the rows."""
        scales, offsets = jax.tree.map(lambda factor: factor[:, rows], (self.scales, self.offsets))
        return Planes(self.codes[rows], scales, offsets)

    def sharded_like_rows(self, y: Float[Array, "*T rows"]) -> Float[Array, "*T rows"]:
        """Keep a result where its rows lie, whatever XLA would choose for the sake of later operations."""
        if devices_along(mesh := mesh_of(self), MODEL) == 1:
            return y
        spec = PartitionSpec(
            *[PartitionSpec.UNCONSTRAINED] * (y.ndim - 1), MODEL if self.shards > 1 else None
        )
        return jax.lax.with_sharding_constraint(y, NamedSharding(mesh, spec))


def _gathered(factor: Array) -> Array:
    """Give the same numbers. On a GPU, XLA fuses the transpose of a gather, and launches any other apart."""
    return factor[:, jnp.arange(factor.shape[1], dtype=jnp.int32)]
