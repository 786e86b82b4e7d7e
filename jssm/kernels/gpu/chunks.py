"""What the chunked scan's two passes share: their operands, a chunk's decays, and where its tiles lie."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from jssm.kernels import decays
from jssm.kernels.gpu import hopper
from jssm.kernels.gpu.hopper import PER_COLUMN, PER_ROW, TILE, Ref, Stream, Terms

CHUNK = TILE
SQUARE = CHUNK, CHUNK


class Operands(NamedTuple):
    """Every head is 64 channels wide here, and T is whole chunks. The cotangents have the same shapes."""

    state: Float[Array, "H 64 N"]
    rates: Float[Array, "H T"]  # the logarithm of each decay
    u: Float[Array, "T H*64"]
    b: Float[Array, "T G*N"]
    c: Float[Array, "T G*N"]


class Decays(NamedTuple):
    """The decays of one chunk. They are computed on demand, so that each takes registers only briefly."""

    # Two copies of the (2, CHUNK) running sums, since the compiler gives all loads of one block one layout.
    for_rows: Ref
    for_columns: Ref

    def _of_rows(self) -> list[Array]:
        return [hopper.read(self.for_rows.at[part], PER_ROW) for part in range(2)]

    def _of_last(self) -> list[Array]:
        return [self.for_rows[part, CHUNK - 1] for part in range(2)]

    def between(self) -> Array:
        of_columns = (hopper.read(self.for_columns.at[part], PER_COLUMN) for part in range(2))
        rows = [hopper.along_rows(each, SQUARE) for each in self._of_rows()]
        columns = [hopper.along_columns(each, SQUARE) for each in of_columns]
        return jnp.where(lag() >= 0, decays.decay(rows, columns), 0.0)

    def since_start(self) -> Array:
        return hopper.along_rows(jnp.exp(jnp.add(*self._of_rows())), SQUARE)

    def until_end(self) -> Array:
        return hopper.along_rows(decays.decay(self._of_last(), self._of_rows()), SQUARE)

    def whole(self) -> Array:
        return jnp.exp(jnp.add(*self._of_last()))


def lag() -> Array:
    """Give row - column, for each element of a square tile."""
    row, column = (gpu.broadcasted_iota(jnp.int32, SQUARE, i, layout=hopper.TENSOR_CORE) for i in (0, 1))
    return row - column + hopper.opaque_zero()


def kernel_inputs(terms: int, operands: Operands) -> tuple[Any, ...]:
    """Give the running sums of the rates, and the terms of u, b and c."""
    sums = decays.running_sums(operands.rates.reshape(len(operands.rates), -1, CHUNK))
    return sums, *(hopper.terms(each, terms) for each in (operands.u, operands.b, operands.c))


def streams(
    operands: Operands, inputs: Sequence[Any], size: int, chunk_at: Callable[[Array], Array]
) -> list[Any]:
    """Say where this warpgroup finds its blocks of `kernel_inputs`, and of any more shaped like u.

    It has a part of `size` elements of one head's state.
    """
    (heads, _, whole_size), head = operands.state.shape, lax.axis_index("heads")
    group = lax.div(head, jnp.int32(heads * whole_size // operands.b.shape[1]))
    part = group * (whole_size // size) + lax.axis_index("parts")

    def tiles(terms: Terms, width: int, column: Array) -> list[Stream]:
        return [Stream(x, (CHUNK, width), lambda i: (chunk_at(i), column), is_swizzled=True) for x in terms]

    sums, u, b, c, *others = inputs
    return [
        Decays(*[Stream(sums, (None, None, 2, CHUNK), lambda i: (head, chunk_at(i), 0, 0))] * 2),
        *(tiles(u, TILE, head), tiles(b, size, part), tiles(c, size, part)),
        *(tiles(each, TILE, head) for each in others),
    ]
