"""Reading the shards of a matrix's planes, and no more of the file than they need."""

import concurrent.futures
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from jssm.formats.gguf import packing
from jssm.formats.gguf.checkpoint import Placeholder
from jssm.formats.gguf.planes import by_rows, to_planes
from jssm.formats.gguf.tensor_types import TENSOR_TYPES
from jssm.formats.gguf.weights import SLAB, read_rows
from jssm.kernels.planes import Planes
from jssm.machine import allocate, as_bits

Index = tuple[range, ...]
"""The part of an array that a device holds."""


class _Shard(NamedTuple):
    """A part of the codes or of a factor, in the rows and columns of the matrix."""

    leaf: int  # which of the arrays of the planes it is a part of
    rows: range
    columns: range
    array: np.ndarray  # to fill, with the rows first


@functools.cache
def abstract_planes(tensor_type: str, rows: int, columns: int) -> Planes:
    """Give the shapes and dtypes of a matrix's planes."""
    row = to_planes(tensor_type, np.zeros((1, packing.row_bytes(tensor_type, columns)), np.uint8))
    factors = jax.tree.map(
        lambda factor: jax.ShapeDtypeStruct((len(factor), rows), factor.dtype), (row.scales, row.offsets)
    )
    return Planes(jax.ShapeDtypeStruct((rows, columns), row.codes.dtype), *factors)  # type: ignore[arg-type]


def as_index(slices: Iterable[slice], shape: tuple[int, ...]) -> Index:
    return tuple(range(size)[each] for each, size in zip(slices, shape, strict=True))


def read_shards(
    placeholder: Placeholder, first_row: int, shapes: Planes, threads: concurrent.futures.Executor
) -> list[dict[Index, np.ndarray]]:
    """Read, for each array of the planes that start at this row, the parts on this process's devices."""
    parts = [_allocate_parts(leaf) for leaf in jax.tree.leaves(shapes)]
    shards = [_Shard(0, index[0], index[1], array) for index, array in parts[0].items()]
    for leaf, factor in enumerate(jax.tree.leaves(shapes)[1:], 1):
        group = placeholder.shape[-1] // factor.shape[0]
        for (groups, rows), array in parts[leaf].items():
            shards.append(_Shard(leaf, rows, range(groups.start * group, groups.stop * group), array.T))

    slabs = []
    for rows in dict.fromkeys(shard.rows for shard in shards):
        alike, step = [shard for shard in shards if shard.rows == rows], max(SLAB // placeholder.shape[-1], 1)
        slabs += [(rows[start : start + step], alike) for start in range(0, len(rows), step)]
    list(threads.map(lambda slab: _fill(placeholder, first_row, *slab), slabs))
    return parts


def _allocate_parts(leaf: jax.ShapeDtypeStruct) -> dict[Index, np.ndarray]:
    """Make an array for each part. Devices that hold the same part share it."""
    held = leaf.sharding.addressable_devices_indices_map(leaf.shape).values()
    indices = dict.fromkeys(as_index(each, leaf.shape) for each in held)
    part = jax.ShapeDtypeStruct(leaf.sharding.shard_shape(leaf.shape), leaf.dtype)
    return dict(zip(indices, allocate([part] * len(indices)), strict=True))


def _fill(placeholder: Placeholder, first_row: int, rows: range, shards: list[_Shard]) -> None:
    """Unpack some rows, from the first block that any of the shards needs to the last."""
    block = max(TENSOR_TYPES[each].block_weights for each in (placeholder.tensor.type, placeholder.read_as))
    start = min(shard.columns.start for shard in shards) // block * block
    stop = -(-max(shard.columns.stop for shard in shards) // block) * block
    data = read_rows(placeholder, first_row + rows.start, first_row + rows.stop, range(start, stop))
    unpacked = by_rows(to_planes(placeholder.read_as, data))
    for shard in shards:
        width = shard.array.shape[1]
        column, row = (shard.columns.start - start) * width // len(shard.columns), rows[0] - shard.rows[0]
        as_bits(shard.array)[row : row + len(rows)] = as_bits(unpacked[shard.leaf])[
            :, column : column + width
        ]
