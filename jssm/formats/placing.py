"""Reading a model onto accelerators: a tensor at a time, packed, and each shard to its own device."""

import concurrent.futures
import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jssm import sharding
from jssm.formats import packing, planes
from jssm.formats.checkpoint import Slot
from jssm.formats.weights import SLAB, is_tensor, read_array, read_rows, slot_of
from jssm.kernels import Matrix, scan
from jssm.kernels.planar import Joined, Planar
from jssm.layers.base import is_recurrent
from jssm.model import Block, Model, Repeat
from jssm.sharding import Axis, Cut

CHUNK = 1024
"""Tokens that pass through the stack together: enough to be bound by arithmetic, not by reading weights."""

LONGEST_PERIOD = 24
"""Blocks in a pattern that may repeat."""


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Any
    dense: str | None = None  # a dtype to expand matrices to
    precision: str = "float32"
    abstract: bool = False  # give shapes and shardings, and read nothing

    @property
    def operands(self) -> str | None:
        return None if self.precision == "float32" else self.precision


@dataclasses.dataclass(frozen=True)
class _Pending:
    """A matrix with the way to cut it."""

    matrix: Matrix
    cut: Cut

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape


def place(skeleton: Model, how: Placement) -> Model:
    """Fill every slot, with runs of like blocks stacked."""
    vocabulary = Cut((Axis("vocabulary", skeleton.vocabulary_size),))
    embedding, head = (
        _to_cut(skeleton.embedding, vocabulary),
        skeleton.head and _to_cut(skeleton.head, vocabulary),
    )
    ends = _read(dataclasses.replace(skeleton, embedding=embedding, head=head, blocks=()), how)
    blocks = [_prepare(block, how) for block in skeleton.blocks]
    kinds, placed = [_kind(block) for block in blocks], []
    while blocks:
        period, count = _repetition(kinds)
        stacks = (_read_stack(blocks[i : period * count : period], how) for i in range(period))
        placed.append(Repeat(tuple(stacks), count) if count > 1 else _read(blocks[0], how))
        del blocks[: period * count], kinds[: period * count]
    return dataclasses.replace(ends, blocks=tuple(placed), mesh=how.mesh, chunk=CHUNK)


def _to_cut(linear: Any, cut: Cut) -> Any:
    return dataclasses.replace(linear, weight=_Pending(linear.weight, cut))


@functools.cache
def _scan_with(operands: str) -> Any:
    return functools.partial(scan, operands=operands)


def _prepare(block: Any, how: Placement) -> Block:
    def coarsen(node: Any) -> Any:
        return (
            dataclasses.replace(node, scan=_scan_with(how.operands))
            if how.operands and is_recurrent(node)
            else node
        )

    block = dataclasses.replace(block, mesh=how.mesh)
    return sharding.map_projections(_to_cut, jax.tree.map(coarsen, block, is_leaf=is_recurrent), how.mesh)


def _kind(block: Block) -> Any:
    """Blocks of one kind have the same layers, shapes and types."""
    leaves, structure = jax.tree.flatten(block, is_tensor)
    slots = (slot_of(leaf.matrix if isinstance(leaf, _Pending) else leaf) for leaf in leaves)
    return structure, [(slot.shape, slot.read_as) for slot in slots]


def _repetition(kinds: list[Any]) -> tuple[int, int]:
    """The pattern at the start that spares the most blocks from compiling: its length, and its count."""

    def count(period: int) -> int:
        starts = range(0, len(kinds), period)
        return len(list(itertools.takewhile(lambda i: kinds[i : i + period] == kinds[:period], starts)))

    period = max(
        range(1, min(LONGEST_PERIOD, len(kinds)) + 1), key=lambda period: period * (count(period) - 1)
    )
    return period, count(period)


def _read_stack(blocks: list[Block], how: Placement) -> Block:
    def stacked(leaf: Any) -> Any:
        spec = jax.sharding.PartitionSpec(None, *leaf.sharding.spec)
        return jax.ShapeDtypeStruct(
            (len(blocks), *leaf.shape), leaf.dtype, sharding=leaf.sharding.update(spec=spec)
        )

    types = jax.tree.map(stacked, _read(blocks[0], dataclasses.replace(how, abstract=True)))
    if how.abstract:
        return types
    shardings = jax.tree.map(lambda leaf: leaf.sharding, types)
    stack = jax.jit(
        lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types), out_shardings=shardings
    )()
    put = jax.jit(_with_layer, donate_argnums=0, out_shardings=shardings)
    for i, block in enumerate(blocks):
        stack = jax.block_until_ready(put(stack, _read(block, how), i))
    return stack


def _with_layer(stack: Block, block: Block, index: jax.Array) -> Block:
    return jax.tree.map(lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, index, 0), stack, block)


def _read(tree: Any, how: Placement) -> Any:
    def one(leaf: Slot | Matrix | _Pending) -> Any:
        if isinstance(leaf, Slot):
            return _put(
                jax.ShapeDtypeStruct(leaf.shape, np.float32) if how.abstract else read_array(leaf), how
            )
        matrix, cut = (leaf.matrix, leaf.cut) if isinstance(leaf, _Pending) else (leaf, Cut())
        slot, edges = slot_of(matrix), itertools.pairwise([0, *cut.ends, math.prod(matrix.shape[:-1])])
        parts = tuple(
            _read_part(slot, *rows, (cut.stack, axis, cut.columns), how)
            for rows, axis in zip(edges, cut.rows, strict=True)
        )
        return Joined(parts) if cut.ends else parts[0]

    return jax.tree.map(one, tree, is_leaf=is_tensor)


def _read_part(slot: Slot, first: int, end: int, axes: tuple[Axis | None, ...], how: Placement) -> Planar:
    leading = slot.shape[:-1] if len(slot.shape) == 3 else (end - first,)
    axes, step = axes[-len(slot.shape) :], max(SLAB // slot.shape[-1], 1)

    def slab(start: int) -> Planar:
        return planes.to_planar(slot.read_as, read_rows(slot, start, min(start + step, end)))

    if how.abstract:
        row = planes.to_planar(
            slot.read_as, np.zeros((1, packing.row_bytes(slot.read_as, slot.shape[-1])), np.uint8)
        )
        planar = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, x.shape[1]), x.dtype), row)
    else:
        with concurrent.futures.ThreadPoolExecutor() as threads:
            slabs = list(threads.map(slab, range(first, end, step)))
        planar = jax.tree.map(lambda *each: np.concatenate(each).reshape(*leading, -1), *slabs)
    planar = jax.tree.map(lambda x: _put(x, how, *axes), planar)
    if how.dense and not slot.keeps_float32:
        layout = planar.codes.sharding
        dense: Any = (
            jax.ShapeDtypeStruct(planar.shape, how.dense, sharding=layout)
            if how.abstract
            else _expander(how.dense, layout)(planar)
        )
        planar = Planar(dense)
    results = sharding.sharding_of(how.mesh, leading[-1:], axes[-2]) if how.mesh.size > 1 else None
    return dataclasses.replace(planar, operands=None if slot.keeps_float32 else how.operands, results=results)


@functools.cache
def _expander(dtype: str, layout: Any) -> Any:
    return jax.jit(lambda planar: planar.to_array().astype(dtype), out_shardings=layout)


def _put(array: Any, how: Placement, *axes: Axis | None) -> Any:
    layout = sharding.sharding_of(how.mesh, array.shape, *axes)
    if how.abstract:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=layout)
    return jax.make_array_from_callback(array.shape, layout, array.__getitem__)
