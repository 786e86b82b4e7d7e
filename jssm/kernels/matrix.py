"""A weight matrix in its stored type, and the matmul with it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from jssm.kernels import layouts
from jssm.kernels.dispatch import run
from jssm.kernels.float16 import widen
from jssm.kernels.gpu import on_hopper
from jssm.kernels.grouping import OverRounds, grouped_product, in_groups
from jssm.kernels.kernel import Implementation, Kernel, lazy
from jssm.kernels.layouts import LAYOUTS, PANEL, Layout
from jssm.kernels.partitioning import DATA, devices_along, mesh_of, on_any_mesh
from jssm.kernels.planes import Planes
from jssm.kernels.shapes import einsum, pad_to_multiple, require_shape
from jssm.pytree import pytree, static


@pytree
class Matrix:
    """A (rows, columns) matrix, whose `data` is packed as its device likes it. `to_array` unpacks it.

    For a CPU it is panels of `PANEL` rows, the last one padded with zeros. Floats are a differentiable
    (panels, columns, PANEL) array of their own dtype. Quantized blocks are (panels, blocks, PANEL * block
    bytes) bytes, with the words of a panel's rows interleaved. For an accelerator it is `Planes` for each
    run of rows that is sharded in its own way. A stack of experts' matrices has one after another.
    """

    data: Array | tuple[Planes, ...]
    shape: tuple[int, ...] = static()  # (rows, columns), or (experts, rows, columns)
    layout: str | None = static(default=None)  # a key of LAYOUTS, or None for floats
    activation_bits: int = static(default=16)  # how finely a CPU's quantized matmul may round its input
    compute_dtype: str | None = static(default=None)  # how coarsely planes are multiplied: see `einsum`

    def __repr__(self) -> str:
        first = next(iter(jax.tree.leaves(self.data)), None)
        return f"{self.layout or getattr(first, 'dtype', 'Matrix')}{list(self.shape)}"

    @classmethod
    def from_array(cls, array: Float[Array, "*experts rows columns"]) -> "Matrix":
        panels = pad_to_multiple(jnp.asarray(array), -2, PANEL).reshape(-1, PANEL, array.shape[-1])
        return cls(panels.swapaxes(1, 2), array.shape)

    @property
    def planes(self) -> tuple[Planes, ...]:
        """Give the planes of each run of rows, or none if the matrix is in panels."""
        return self.data if isinstance(self.data, tuple) else ()

    @property
    def shards(self) -> int:
        """Count the devices that divide the rows, or a stack's experts."""
        return self.planes[0].shards if self.planes else 1

    @property
    def panels(self) -> Array:
        assert not isinstance(self.data, tuple)
        return self.data

    @on_any_mesh
    def to_array(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "*experts rows columns"]:
        if self.planes:
            return jnp.concatenate([each.to_array(dtype) for each in self.planes]).reshape(self.shape)
        *stack, rows, columns = self.shape
        return _float_panels(self, dtype).swapaxes(1, 2).reshape(*stack, -1, columns)[..., :rows, :]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a Matrix is packed, so an array of it is always a copy")
        return np.array(self.to_array(), dtype)

    @on_any_mesh
    def take(self, rows: Int[Array, " T"], dtype: DTypeLike = jnp.float32) -> Float[Array, "T columns"]:
        """Dequantize some rows, which must exist."""
        if self.planes:
            if len(self.planes) > 1:  # a fused projection on a mesh, which is no embedding
                return self.to_array(dtype)[rows]
            return self.planes[0].take(rows).to_array(dtype)
        if self.layout is None:
            return widen(run(_FLOAT_ROWS, self.panels, None, rows)[1], dtype)
        layout, (panel, row) = LAYOUTS[self.layout], jnp.divmod(rows, PANEL)
        blocks = self.panels[panel[:, None], :, jnp.asarray(_byte_order(layout))[row]]
        return _dequantize(layout, blocks, dtype).swapaxes(1, 2).reshape(len(rows), self.shape[1])

    def __matmul__(self, x: Float[Array, "*T columns"]) -> Float[Array, "*T rows"]:
        """Multiply each vector along the last axis of `x`."""
        return self.split(x, ())[0]

    def split(self, x: Float[Array, "*T columns"], ends: Sequence[int]) -> list[Array]:
        """Multiply, and give the result in parts that end at these rows.

        Cutting it afterwards would copy it.
        """
        return run(_MATMUL, self, None, x, ends=tuple(ends))[1]

    def routed(
        self, x: Float[Array, "*T #k columns"], experts: Int[Array, "*T k"], *, distinct: bool = False
    ) -> Array:
        """Multiply each of a stack's `experts` by its vector of `x`, which they may share.

        An expert that the stack lacks gives zeros.
        `distinct=True` promises that no token has an expert twice, which spares an accelerator a loop.
        """
        return run(_ROUTED_MATMUL, self, None, (x, experts), distinct=distinct)[1]


def _float_panels(matrix: Matrix, dtype: DTypeLike) -> Float[Array, "panels columns PANEL"]:
    if matrix.layout is None:
        return widen(matrix.panels, dtype)
    layout = LAYOUTS[matrix.layout]
    blocks = matrix.panels[:, :, _byte_order(layout).T].reshape(-1, layout.size, PANEL)
    return _dequantize(layout, blocks, dtype).reshape(len(matrix.panels), matrix.shape[-1], PANEL)


def data_shape(shape: tuple[int, ...], layout: str | None) -> tuple[int, int, int]:
    """Give the shape of a matrix's panels."""
    *stack, rows, columns = shape
    weights, size = (LAYOUTS[layout].weights, LAYOUTS[layout].size) if layout else (1, 1)
    return math.prod(stack) * -(-rows // PANEL), columns // weights, PANEL * size


@functools.cache
def _byte_order(layout: Layout) -> Int[np.ndarray, "PANEL bytes"]:
    """Say where a panel keeps each byte of each row's block."""
    rows = np.arange(PANEL, dtype=np.int32)[:, None]
    words = [PANEL * word.start + rows * len(word) + np.arange(len(word)) for word in layout.words]
    return np.concatenate(words, axis=1, dtype=np.int32)


def _dequantize(
    layout: Layout, blocks: UInt8[Array, "a bytes b"], dtype: DTypeLike
) -> Float[Array, "a weights b"]:
    def integers(spec: layouts.Integers) -> Array:
        return spec.unsigned(blocks, jnp).astype(dtype) - spec.zero

    def per_weight(number: layouts.Float, factors: layouts.Integers | None) -> Array:
        # Joined by hand: XLA folds a constant's widening bitcast wrongly.
        raw = [
            blocks[:, number.byte + i].astype(f"uint{8 * number.size}") << 8 * i for i in range(number.size)
        ]
        bits = functools.reduce(jnp.bitwise_or, raw)
        value = widen(bits if number.dtype == "float16" else bits.view(number.dtype), dtype)[:, None]
        value = -value if number.negated else value
        return jnp.repeat(value * integers(factors), layout.group, axis=1) if factors else value

    weights = per_weight(layout.scale, layout.subscales) * integers(layout.codes)
    return weights + per_weight(layout.offset, layout.suboffsets) if layout.offset else weights


def matmul(
    matrix: Matrix, state: None, x: Float[Array, "*T columns"], *, ends: tuple[int, ...] = ()
) -> tuple[None, list[Array]]:
    """y = W x, in the precision of x, cut after the rows `ends`."""
    _check_panels(matrix)
    require_shape("x", x, (*x.shape[:-1], matrix.shape[1]))
    ys = _multiply_runs(matrix, x)
    if matrix.planes:
        ys = list(map(Planes.sharded_like_rows, matrix.planes, ys))
    if tuple(itertools.accumulate(y.shape[-1] for y in ys[:-1])) == ends:
        return state, ys
    return state, jnp.split(jnp.concatenate(ys, axis=-1), ends, axis=-1)


def _multiply_runs(matrix: Matrix, x: Float[Array, "*T columns"]) -> list[Array]:
    if not matrix.planes:
        y = einsum("pkr,...k->...pr", _float_panels(matrix, x.dtype), x)
        return [lax.collapse(y, -2)[..., : matrix.shape[0]]]
    return [each.multiply(x, matrix.compute_dtype) for each in matrix.planes]


def routed_matmul(
    matrix: Matrix,
    state: None,
    inputs: tuple[Array, Array],
    *,
    distinct: bool,
    over_rounds: OverRounds | None = None,
) -> tuple[None, Array]:
    _check_panels(matrix)
    (x, experts), (count, rows, columns) = inputs, matrix.shape
    require_shape("x", x, (*experts.shape, columns), (*experts.shape[:-1], 1, columns))
    multiply = functools.partial(
        grouped_product,
        lambda one, x: _multiply_runs(one, x)[0],
        dataclasses.replace(matrix, data=in_groups(matrix.data, count), shape=(rows, columns)),
        distinct=distinct,
        rows=rows,
        shards=matrix.shards,
        over_rounds=over_rounds,
    )
    replicas = devices_along(mesh_of((matrix, inputs)), DATA)
    if replicas == 1 or experts.ndim < 3 or len(experts) % replicas:
        return state, multiply(x, experts)
    # Each replica sorts its own share of a batch.
    return state, lax.collapse(jax.vmap(multiply)(*in_groups(inputs, replicas)), 0, 2)


def _check_panels(matrix: Matrix) -> None:
    if matrix.planes:
        return
    require_shape("the matrix's data", matrix.panels, data_shape(matrix.shape, matrix.layout))
    if not jnp.issubdtype(matrix.panels.dtype, jnp.uint8 if matrix.layout else jnp.floating):
        raise TypeError(
            f"the matrix's data is {matrix.panels.dtype}, not {'uint8' if matrix.layout else 'floats'}"
        )


def float_rows(panels: Array, state: None, rows: Int[Array, "*T"]) -> tuple[None, Array]:
    return state, panels[rows // PANEL, :, rows % PANEL]


_FLOAT_ROWS = Kernel("take", float_rows, cpu=Implementation(lazy("cpu.ops.matmul:float_rows")), rowwise=True)
_MATMUL = Kernel(
    "matmul",
    matmul,
    cpu=Implementation(
        lazy("cpu.ops.matmul:matmul"), lazy("cpu.ops.backward.matmul:matmul"), weight_gradients=True
    ),
    gpu=Implementation(on_hopper("matmul:matmul"), only_by_name=True),
    rowwise=True,
    linear=True,
)
_ROUTED_MATMUL = Kernel(
    "routed_matmul",
    routed_matmul,
    cpu=Implementation(lazy("cpu.ops.matmul:routed_matmul"), lazy("cpu.ops.backward.matmul:routed_matmul")),
    gpu=Implementation(on_hopper("matmul:routed_matmul"), only_by_name=True),
    xla=Implementation(lazy("xla.matmul:routed_matmul")),
    rowwise=True,
    linear=True,
)
