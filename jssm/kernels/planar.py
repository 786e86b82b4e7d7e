"""A weight matrix as accelerators like it: plain arrays by row and column, which XLA can shard and fuse."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jssm.kernels import routing
from jssm.kernels.dispatch import Kernel
from jssm.kernels.shapes import einsum, require_shape
from jssm.pytree import pytree, static


@pytree
class Planar:
    """weight = codes * the product of `scales` + the product of `offsets`, dequantized at each product.

    Every array is (rows, n) or (experts, rows, n), and each of its numbers serves columns / n weights.
    """

    codes: Array  # integers of 4 or 8 bits, or the floats themselves
    scales: tuple[Array, ...] = ()
    offsets: tuple[Array, ...] = ()
    layout: str | None = static(default=None)  # that it came from
    operands: str | None = static(default=None)  # a coarser dtype to multiply in
    results: Any = static(default=None)  # the sharding of a product's one vector, on a mesh

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def to_array(self, dtype: Any = jnp.float32) -> Float[Array, "*experts rows columns"]:
        def spread(factors: tuple[Array, ...]) -> Array:
            each = (jnp.repeat(x.astype(dtype), self.shape[-1] // x.shape[-1], axis=-1) for x in factors)
            return functools.reduce(operator.mul, each)

        weights = spread((*self.scales, self.codes))
        return weights + spread(self.offsets) if self.offsets else weights

    def take(self, rows: Int[Array, " T"], dtype: Any = jnp.float32) -> Float[Array, "T columns"]:
        return jax.tree.map(lambda x: x[rows], self).to_array(dtype)

    def __matmul__(self, x: Float[Array, "*T columns"]) -> Float[Array, "*T rows"]:
        require_shape("x", x, (*x.shape[:-1], self.shape[-1]))
        return self.like_rows(einsum("rk,...k->...r", self.to_array(x.dtype), x, operands=self.operands))

    def split(self, x: Float[Array, "*T columns"], ends: Sequence[int]) -> list[Array]:
        return jnp.split(self @ x, ends, axis=-1)

    def like_rows(self, y: Float[Array, "*T rows"]) -> Float[Array, "*T rows"]:
        """Sharded as the matrix's rows are, whatever XLA would choose for the sake of later operations."""
        if self.results is None:
            return y
        spec = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * (y.ndim - 1), *self.results.spec)
        return jax.lax.with_sharding_constraint(y, self.results.update(spec=spec))

    def replicated(self, y: Array) -> Array:
        return (
            jax.lax.with_sharding_constraint(y, self.results.update(spec=PartitionSpec()))
            if self.results
            else y
        )

    def routed(self, x: Float[Array, "*T #k columns"], experts: Int[Array, "*T k"]) -> Array:
        return _routed_kernel(self, None, (x, experts))[1]


@pytree
class Joined:
    """A fused matrix, kept as its runs of rows so that each can be sharded in its own way."""

    parts: tuple[Planar, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(part.shape[-2] for part in self.parts), self.parts[0].shape[-1]

    def to_array(self, dtype: Any = jnp.float32) -> Float[Array, "rows columns"]:
        return jnp.concatenate([part.to_array(dtype) for part in self.parts])

    def __matmul__(self, x: Float[Array, "*T columns"]) -> Float[Array, "*T rows"]:
        return jnp.concatenate([part @ x for part in self.parts], axis=-1)

    def split(self, x: Float[Array, "*T columns"], ends: Sequence[int]) -> list[Array]:
        """`ends` are those of the parts, which are never put together."""
        return [part @ x for part in self.parts]


def routed_product(stack: Planar, state: None, inputs: tuple[Array, Array]) -> tuple[None, Array]:
    multiply = functools.partial(routing.by_tiles, operator.matmul, dataclasses.replace(stack, results=None))
    replicas = stack.results.mesh.shape["data"] if stack.results else 1
    if replicas == 1 or len(inputs[0]) % replicas:
        return state, multiply(*inputs)
    # Each replica sorts its own share of a batch.
    shares = (each.reshape(replicas, -1, *each.shape[1:]) for each in inputs)
    return state, jax.lax.collapse(jax.vmap(multiply)(*shares), 0, 2)


_routed_kernel = Kernel(routed_product)
