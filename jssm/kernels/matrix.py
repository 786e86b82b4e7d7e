"""A weight matrix in its stored type, and the product with it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt8

from jssm.kernels import layouts, routing
from jssm.kernels.dispatch import Kernel
from jssm.kernels.layouts import LAYOUTS, PANEL, Layout
from jssm.kernels.shapes import einsum, pad_to_multiple, require_shape
from jssm.pytree import pytree, static


@pytree
class Matrix:
    """A (rows, columns) matrix, kept in panels of `PANEL` rows, the last one padded with zeros.

    Floats are a differentiable (panels, columns, PANEL) array of their own dtype. Quantized blocks are
    (panels, blocks, PANEL * block bytes) bytes, with the words of a panel's rows interleaved. A stack
    of experts' matrices is the panels of one after another.
    """

    data: Array
    shape: tuple[int, ...] = static()  # (rows, columns), or (experts, rows, columns)
    layout: str | None = static(default=None)  # a key of LAYOUTS, or None for floats
    activation_bits: int = static(default=16)  # how finely a tuned quantized product may round its input

    @classmethod
    def from_array(cls, array: Float[Array, "*experts rows columns"]) -> "Matrix":
        panels = pad_to_multiple(jnp.asarray(array), -2, PANEL).reshape(-1, PANEL, array.shape[-1])
        return cls(panels.swapaxes(1, 2), array.shape)

    def to_array(self, dtype: Any = jnp.float32) -> Float[Array, "*experts rows columns"]:
        *stack, rows, columns = self.shape
        return self.panels(dtype).swapaxes(1, 2).reshape(*stack, -1, columns)[..., :rows, :]

    def take(self, rows: Int[Array, " T"], dtype: Any = jnp.float32) -> Float[Array, "T columns"]:
        """Dequantize some rows, which must exist."""
        if self.layout is None:
            return _rows_kernel(self.data, None, rows)[1].astype(dtype)
        layout, (panel, row) = LAYOUTS[self.layout], jnp.divmod(rows, PANEL)
        blocks = self.data[panel[:, None], :, jnp.asarray(_byte_order(layout))[row]]
        return _dequantize(layout, blocks, dtype).swapaxes(1, 2).reshape(len(rows), self.shape[1])

    def __matmul__(self, x: Float[Array, "*T columns"]) -> Float[Array, "*T rows"]:
        """The product with each vector along the last axis of `x`."""
        return self.split(x, ())[0]

    def split(self, x: Float[Array, "*T columns"], ends: Sequence[int]) -> list[Array]:
        """The product, cut after these rows. Cutting it afterwards would copy it."""
        return _kernel(self, None, x, ends=tuple(ends))[1]

    def routed(self, x: Float[Array, "*T #k columns"], experts: Int[Array, "*T k"]) -> Array:
        """For a stack: the product of each of `experts` with its vector of `x`, which they may share."""
        return _routed_kernel(self, None, (x, experts))[1]

    def panels(self, dtype: Any) -> Float[Array, "panels columns PANEL"]:
        if self.layout is None:
            return self.data.astype(dtype)
        layout = LAYOUTS[self.layout]
        blocks = self.data[:, :, _byte_order(layout).T].reshape(-1, layout.size, PANEL)
        return _dequantize(layout, blocks, dtype).reshape(len(self.data), self.shape[-1], PANEL)


def data_shape(shape: tuple[int, ...], layout: str | None) -> tuple[int, int, int]:
    """The shape of `Matrix.data`."""
    *stack, rows, columns = shape
    weights, size = (LAYOUTS[layout].weights, LAYOUTS[layout].size) if layout else (1, 1)
    return math.prod(stack) * -(-rows // PANEL), columns // weights, PANEL * size


@functools.cache
def _byte_order(layout: Layout) -> Int[np.ndarray, "PANEL bytes"]:
    """Where a panel keeps each byte of each row's block."""
    rows = np.arange(PANEL, dtype=np.int32)[:, None]
    words = [PANEL * word.start + rows * len(word) + np.arange(len(word)) for word in layout.words]
    return np.concatenate(words, axis=1, dtype=np.int32)


def _dequantize(layout: Layout, blocks: UInt8[Array, "a bytes b"], dtype: Any) -> Float[Array, "a weights b"]:
    def integers(spec: layouts.Integers) -> Array:
        return spec.unsigned(blocks, jnp).astype(dtype) - spec.zero

    def per_weight(number: layouts.Float, factors: layouts.Integers | None) -> Array:
        # Joined by hand: XLA folds a constant's widening bitcast wrongly.
        raw = [
            blocks[:, number.byte + i].astype(f"uint{8 * number.size}") << 8 * i for i in range(number.size)
        ]
        value = functools.reduce(jnp.bitwise_or, raw).view(f"float{8 * number.size}").astype(dtype)[:, None]
        value = -value if number.negated else value
        return jnp.repeat(value * integers(factors), layout.group, axis=1) if factors else value

    weights = per_weight(layout.scale, layout.subscales) * integers(layout.codes)
    return weights + per_weight(layout.offset, layout.suboffsets) if layout.offset else weights


def product(
    matrix: Matrix, state: None, x: Float[Array, "*T columns"], *, ends: tuple[int, ...] = ()
) -> tuple[None, list[Array]]:
    """y = W x, in the precision of x, cut after the rows `ends`."""
    rows, columns = matrix.shape
    _check_data(matrix)
    require_shape("x", x, (*x.shape[:-1], columns))
    y = einsum("pkr,...k->...pr", matrix.panels(x.dtype), x)
    return state, jnp.split(lax.collapse(y, -2)[..., :rows], ends, axis=-1)


def routed_product(matrix: Matrix, state: None, inputs: tuple[Array, Array]) -> tuple[None, Array]:
    _check_data(matrix)
    data = matrix.data.reshape(matrix.shape[0], -1, *matrix.data.shape[1:])
    stack = dataclasses.replace(matrix, data=data, shape=matrix.shape[1:])
    return state, routing.by_tiles(lambda one, x: product(one, None, x)[1][0], stack, *inputs)


def _check_data(matrix: Matrix) -> None:
    require_shape("the matrix's data", matrix.data, data_shape(matrix.shape, matrix.layout))
    if not jnp.issubdtype(matrix.data.dtype, jnp.uint8 if matrix.layout else jnp.floating):
        raise TypeError(
            f"the matrix's data is {matrix.data.dtype}, but must be {'uint8' if matrix.layout else 'floats'}"
        )


def float_rows(data: Array, state: None, rows: Int[Array, "*T"]) -> tuple[None, Array]:
    return state, data[rows // PANEL, :, rows % PANEL]


_rows_kernel = Kernel(float_rows, cpu="jssm.kernels.cpu.product:float_rows")
_kernel = Kernel(
    product,
    cpu="jssm.kernels.cpu.product:product",
    cpu_pullback="jssm.kernels.cpu.pullbacks.product:product",
    linear=True,
)
_routed_kernel = Kernel(
    routed_product,
    cpu="jssm.kernels.cpu.product:routed_product",
    cpu_pullback="jssm.kernels.cpu.pullbacks.product:routed_product",
    linear=True,
)
