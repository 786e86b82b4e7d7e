"""A projection: a stored matrix, with the scale, adapters and bias that a file may add to it."""

from collections.abc import Callable
from typing import Any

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

    weight: Matrix
    scale: Float[Array, " E"] | None = None  # one for each expert, or just one
    bias: Float[Array, " out"] | None = None
    adapters: tuple[Adapter, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def __matmul__(self, x: Float[Array, "*T in"]) -> Float[Array, "*T out"]:
        return self._sum(lambda matrix: matrix @ x, Matrix.__matmul__)

    def routed(self, x: Float[Array, "T #k in"], experts: Int[Array, "T k"]) -> Float[Array, "T k out"]:
        def multiply(matrix: Matrix, x: Array) -> Array:
            return matrix.routed(x, experts)

        return self._sum(lambda matrix: multiply(matrix, x), multiply, experts[..., None])

    def take(self, tokens: Int[Array, " T"], dtype: Any) -> Float[Array, "T d"]:
        """As an embedding."""
        return self._sum(lambda matrix: matrix.take(tokens, dtype), Matrix.__matmul__)

    def _sum(
        self, apply: Callable[[Matrix], Array], multiply: Callable[[Matrix, Array], Array], expert: Any = 0
    ) -> Array:
        y = apply(self.weight)
        if self.scale is not None:
            y *= self.scale[expert].astype(y.dtype)
        for adapter in self.adapters:
            y += multiply(adapter.b, adapter.scale * apply(adapter.a))
        return y if self.bias is None else y + along_last(self.bias, y)


def is_linear(node: Any) -> bool:
    return isinstance(node, Linear)
