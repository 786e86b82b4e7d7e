"""A projection: a stored matrix, with the scale, adapters and bias that a file may add to it."""

import itertools
import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from jssm.kernels import Matrix
from jssm.kernels.invariant import rounded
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

    weight: Matrix
    scale: Float[Array, " E"] | None = None  # one for each expert, or just one
    bias: Float[Array, " out"] | None = None
    adapters: tuple[Adapter, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def __matmul__(self, x: Float[Array, "*T in"]) -> Float[Array, "*T out"]:
        return self._sum(lambda matrix: matrix @ x, operator.matmul)

    def routed(self, x: Float[Array, "T #k in"], experts: Int[Array, "T k"]) -> Float[Array, "T k out"]:
        """Multiply by each token's experts, which must differ."""

        def multiply(matrix: Matrix, x: Array) -> Array:
            return matrix.routed(x, experts, distinct=True)

        return self._sum(lambda matrix: multiply(matrix, x), multiply, experts[..., None])

    def take(self, tokens: Int[Array, " T"], dtype: DTypeLike) -> Float[Array, "T d"]:
        """Look up the rows of an embedding."""
        return self._sum(lambda matrix: matrix.take(tokens, dtype), operator.matmul)

    def _sum(
        self,
        apply: Callable[[Matrix], Array],
        multiply: Callable[[Matrix, Array], Array],
        expert: ArrayLike = 0,
    ) -> Array:
        return self._with_terms(self._scaled(apply(self.weight), expert), apply, multiply)

    def _scaled(self, y: Array, expert: ArrayLike = 0) -> Array:
        return y if self.scale is None else rounded(y * self.scale[expert].astype(y.dtype))

    def _with_terms(
        self, y: Array, apply: Callable[[Matrix], Array], multiply: Callable[[Matrix, Array], Array]
    ) -> Array:
        for adapter in self.adapters:
            y += multiply(adapter.b, adapter.scale * apply(adapter.a))
        return y if self.bias is None else y + along_last(self.bias, y)


@pytree
class FusedLinear(Linear):
    """Several projections of one input, whose rows lie one after another in one matrix."""

    sizes: tuple[int, ...] = static(kw_only=True)  # the rows of each
    part_biases: tuple[Array, ...] | None = None  # if the file has one for each, in place of `bias`

    def __call__(self, x: Float[Array, "*T in"]) -> list[Array]:
        ends = list(itertools.accumulate(self.sizes[:-1]))
        parts = list(map(self._scaled, self.weight.split(x, ends)))
        if self.part_biases:
            parts = [y + along_last(bias, y) for y, bias in zip(parts, self.part_biases, strict=True)]
        if not self.adapters and self.bias is None:
            return parts
        zeros = jnp.zeros((*x.shape[:-1], self.shape[-2]), x.dtype)
        others = self._with_terms(zeros, lambda matrix: matrix @ x, operator.matmul)
        return list(map(operator.add, parts, jnp.split(others, ends, axis=-1)))


@pytree
class SeparateLinears:
    """The same as a `FusedLinear`, for a file that stores each projection apart."""

    parts: tuple[Linear, ...]

    def __call__(self, x: Float[Array, "*T in"]) -> list[Array]:
        return [part @ x for part in self.parts]
