"""The matmul with packed weights, which are dequantized in registers on their way to the tensor cores.

A warpgroup computes W x' for a tile of rows and a tile of tokens. The weights are the left operand, which
alone may lie in registers, and so the tokens can be as few as eight.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float, Int

from jssm.kernels.gpu import hopper
from jssm.kernels.gpu.hopper import MULTIPROCESSORS, TILE, Ref, Stream, Terms
from jssm.kernels.grouping import Groups, holds
from jssm.kernels.matrix import Matrix
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.shapes import pad_to_multiple

MOST_TOKENS, MOST_COLUMNS, MOST_SPLITS = 128, 128, 8
STAGES = 4
ALIGNMENT = 16  # in bytes, of every row that the copy engine reads

# Layouts from which narrow integers widen by a few bit operations.
_UNPACKING = {4: gpu.Layout.WGMMA_UPCAST_4X, 8: gpu.Layout.WGMMA_UPCAST_2X}


class Tiling(NamedTuple):
    rows: int
    tokens: int
    columns: int  # that one step takes
    splits: int  # of the columns among warpgroups, if there are too few tiles to fill the chip


def matmul(
    matrix: Matrix, state: None, x: Float[Array, "*T columns"], *, ends: tuple[int, ...], **hints: bool
) -> tuple[None, list[Array]]:
    _require_covered(matrix, x, row_multiple=8)
    if not matrix.planes[0].scales:
        raise UncoveredError  # XLA's own product of floats moves no more
    vectors = x.reshape(-1, x.shape[-1])
    tiling = _tiling(matrix, len(vectors))
    owners = jnp.zeros(-(-len(vectors) // tiling.tokens), jnp.int32)
    y = _tiled_product(matrix, tiling, pad_to_multiple(vectors, 0, tiling.tokens), owners)
    return state, jnp.split(y[: len(vectors)].reshape(*x.shape[:-1], -1), ends, axis=-1)


def routed_matmul(
    matrix: Matrix, state: None, inputs: tuple[Array, Array], *, distinct: bool, **hints: bool
) -> tuple[None, Array]:
    """Pad each expert's group to whole tiles of tokens. Tiles past the last group do nothing."""
    (x, experts), count = inputs, matrix.shape[0]
    _require_covered(matrix, x, row_multiple=ALIGNMENT)
    chosen, tiling = experts.ravel(), _tiling(matrix, min(-(-experts.size // count), TILE))._replace(splits=1)
    groups, size = Groups.of(chosen, count), tiling.tokens
    tiles = -(-groups.sizes // size)
    ends = jnp.tril(jnp.broadcast_to(tiles, (count, count))).sum(axis=1, dtype=jnp.int32)
    tile = jnp.arange((len(chosen) + min(len(chosen), count) * (size - 1)) // size, dtype=jnp.int32)
    owners = (ends[None] <= tile[:, None]).sum(axis=1, dtype=jnp.int32)

    ranks = (tile - (ends - tiles)[owners])[:, None] * size + jnp.arange(size, dtype=jnp.int32)[None]
    vectors = groups.vectors(x.reshape(-1, x.shape[-1]), owners[:, None], ranks)
    y = _tiled_product(matrix, tiling, lax.collapse(vectors, 0, 2), owners)
    y = y.at[(ends - tiles)[chosen] * size + groups.ranks].get(mode="clip")
    return state, jnp.where(holds(count, chosen)[:, None], y, 0).reshape(*experts.shape, -1)


def _require_covered(matrix: Matrix, x: Array, row_multiple: int) -> None:
    rows, columns = matrix.shape[-2:]
    if len(matrix.planes) != 1 or x.dtype != jnp.float32:
        raise UncoveredError
    is_4_bit = jax.dtypes.itemsize_bits(matrix.planes[0].codes.dtype) == 4
    if not x.size or rows % row_multiple or columns % (64 if is_4_bit else 32):
        raise UncoveredError


def _tiling(matrix: Matrix, tokens: int) -> Tiling:
    rows, columns = matrix.shape[-2:]
    token_tiles = -(-tokens // MOST_TOKENS)
    token_tile = 8 * -(-tokens // (8 * token_tiles))
    is_one_pass = hopper.term_count(matrix.compute_dtype) == 1
    row_tile = 2 * TILE if token_tile > TILE and is_one_pass else TILE
    column_tile = math.gcd(columns, MOST_COLUMNS if token_tile <= TILE and is_one_pass else MOST_COLUMNS // 2)
    wanted = -(-MULTIPROCESSORS // (token_tiles * -(-rows // row_tile)))
    # More splits would write partial sums that outweigh the weights.
    most = min(max(columns // (16 * tokens), 1), MOST_SPLITS)
    divisors = [each for each in range(1, most + 1) if columns // column_tile % each == 0]
    return Tiling(row_tile, token_tile, column_tile, next((n for n in divisors if n >= wanted), divisors[-1]))


def _tiled_product(
    matrix: Matrix, tiling: Tiling, x: Float[Array, "T columns"], owners: Int[Array, " tiles"]
) -> Float[Array, "T rows"]:
    """Multiply each tile of tokens by the matrix of the stack that owns it, if there is one."""
    (planes,), (*stack, rows, columns) = matrix.planes, matrix.shape
    steps, row_tiles = columns // tiling.columns // tiling.splits, -(-rows // tiling.rows)
    scales, offsets = jax.tree.map(
        lambda factor: pad_to_multiple(factor, 1, ALIGNMENT // factor.itemsize),
        (planes.scales, planes.offsets),
    )

    def kernel(codes: Ref, factors: Any, x: Terms, owners: Ref, y: Ref) -> None:
        row_tile, token_tile, split = map(lax.axis_index, ("rows", "tokens", "splits"))
        owner, first_step = owners[token_tile] if stack else 0, split * steps
        own_rows = pallas.ds(owner * rows, rows)

        def factor_stream(factor: Ref) -> Stream:
            span = max(columns // factor.shape[0], tiling.columns)
            block = factor.shape[0] * span // columns, tiling.rows
            source = factor.at[:, own_rows] if stack else factor
            return Stream(source, block, lambda i: ((first_step + i) * tiling.columns // span, row_tile))

        def tile_stream(source: Ref, size: int, tile: Array) -> Stream:
            return Stream(source, (size, tiling.columns), lambda i: (tile, first_step + i), is_swizzled=True)

        streams = [
            tile_stream(codes.at[own_rows] if stack else codes, tiling.rows, row_tile),
            jax.tree.map(factor_stream, factors),
            [tile_stream(term, tiling.tokens, token_tile) for term in x],
        ]

        def multiply(total: Ref) -> Array:
            def step(_: Array, blocks: Any, carry: tuple[()]) -> tuple[()]:
                weights = _dequantized(blocks[0], *blocks[1])
                left = [weights] if weights.dtype == jnp.bfloat16 else hopper.terms(weights, len(x))
                hopper.accumulate(total, left, hopper.transposed(blocks[2]))
                return carry

            hopper.stream(step, streams, steps=steps, stages=STAGES)
            return total[...]

        @pallas.when(owner < math.prod(stack))
        def _() -> None:
            total = pallas.run_scoped(multiply, gpu.ACC((tiling.rows, tiling.tokens), jnp.float32))
            tokens = pallas.ds(token_tile * tiling.tokens, tiling.tokens)
            tile = y.at[split, tokens, pallas.ds(row_tile * tiling.rows, tiling.rows)]
            tile.transpose((1, 0))[...] = gpu.layout_cast(total, gpu.Layout.WGMMA_TRANSPOSED)

    (partial_sums,) = hopper.launch(
        kernel,
        (planes.codes, (scales, offsets), hopper.terms(x, hopper.term_count(matrix.compute_dtype)), owners),
        (hopper.floats(tiling.splits, len(x), row_tiles * tiling.rows),),
        name="packed_matmul",
        grid={"rows": row_tiles, "tokens": len(owners), "splits": tiling.splits},
    )
    return functools.reduce(operator.add, partial_sums)[:, :rows]


def _dequantized(codes: Ref, scales: Sequence[Ref], offsets: Sequence[Ref]) -> Array:
    """Give a tile of weights, as `Planes.to_array` would."""
    if not scales:
        weights = gpu.load(codes, layout=hopper.TENSOR_CORE)
        return weights if weights.dtype == jnp.bfloat16 else weights.astype(jnp.float32)
    integers = gpu.load(codes, layout=_UNPACKING[jax.dtypes.itemsize_bits(codes.dtype)])
    weights = gpu.layout_cast(integers, hopper.TENSOR_CORE).astype(jnp.bfloat16).astype(jnp.float32)
    weights *= _spread(scales, codes.shape)
    return weights + _spread(offsets, codes.shape) if offsets else weights


def _spread(factors: Sequence[Ref], shape: tuple[int, int]) -> Array:
    """Give the product of some factors for each weight of a tile."""
    groups = max(factor.shape[0] for factor in factors)

    def value(factor: Ref, group: int) -> Array:
        stored = hopper.read(factor.at[group * factor.shape[0] // groups], hopper.PER_ROW)
        is_bits = stored.dtype == jnp.uint16
        return (lax.bitcast_convert_type(stored, jnp.float16) if is_bits else stored).astype(jnp.float32)

    def of_group(group: int) -> Array:
        product = functools.reduce(operator.mul, (value(factor, group) for factor in factors))
        return hopper.along_rows(product, (shape[0], shape[1] // groups))

    return jnp.concatenate(list(map(of_group, range(groups))), axis=1)
