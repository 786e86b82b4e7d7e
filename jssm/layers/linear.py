"""A projection: a stored matrix, with the scale, adapters and bias that a file may add to it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jssm.kernels import Matrix
from jssm.kernels.shapes import along_last
from jssm.pytree import pytree, static


@pytree
class Adapter:
    """The low-rank term scale * b (a x)."""

    a: Matrix  # (r, in); for an embedding, (V, r)
    b: Matrix  # (out, r)
    scale: float = static()


@pytree
class Linear:
    """y = scale * W x + the adapters' terms + bias. For experts, each matrix is a stack."""

    weight: Any  # a Matrix on a CPU; on an accelerator, a Planar or a Joined
    scale: Float[Array, " E"] | None = None  # one for each expert, or just one
    bias: Float[Array, " out"] | None = None
    adapters: tuple[Adapter, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def __matmul__(self, x: Float[Array, "*T in"]) -> Float[Array, "*T out"]:
        return self._sum(lambda matrix: matrix @ x, operator.matmul)

    def split(self, x: Float[Array, "*T in"], ends: Sequence[int]) -> list[Array]:
        """The product, cut after these rows."""
        products = list(map(self._scaled, self.weight.split(x, ends)))
        if not self.adapters and self.bias is None:
            return products
        zeros = jnp.zeros((*x.shape[:-1], self.shape[-2]), x.dtype)
        others = self._with_terms(zeros, lambda matrix: matrix @ x, operator.matmul)
        return list(map(operator.add, products, jnp.split(others, ends, axis=-1)))

    def routed(self, x: Float[Array, "T #k in"], experts: Int[Array, "T k"]) -> Float[Array, "T k out"]:
        def multiply(matrix: Matrix, x: Array) -> Array:
            return matrix.routed(x, experts)

        return self._sum(lambda matrix: multiply(matrix, x), multiply, experts[..., None])

    def take(self, tokens: Int[Array, " T"], dtype: Any) -> Float[Array, "T d"]:
        """As an embedding."""
        return self._sum(lambda matrix: matrix.take(tokens, dtype), operator.matmul)

    def _sum(
        self, apply: Callable[[Matrix], Array], multiply: Callable[[Matrix, Array], Array], expert: Any = 0
    ) -> Array:
        return self._with_terms(self._scaled(apply(self.weight), expert), apply, multiply)

    def _scaled(self, y: Array, expert: Any = 0) -> Array:
        return y if self.scale is None else y * self.scale[expert].astype(y.dtype)

    def _with_terms(
        self, y: Array, apply: Callable[[Matrix], Array], multiply: Callable[[Matrix, Array], Array]
    ) -> Array:
        for adapter in self.adapters:
            y += multiply(adapter.b, adapter.scale * apply(adapter.a))
        return y if self.bias is None else y + along_last(self.bias, y)


def is_linear(node: Any) -> bool:
    return isinstance(node, Linear)
