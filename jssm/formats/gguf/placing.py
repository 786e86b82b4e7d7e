"""Reading a model onto its devices, packed as they like it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jssm.formats.gguf.checkpoint import Placeholder
from jssm.formats.gguf.shards import Index, abstract_planes, as_index, read_shards
from jssm.formats.gguf.weights import (
    abstract_weights,
    as_dense,
    placeholder_of,
    read_array,
    read_weights,
    reading_threads,
    unwidened,
)
from jssm.kernels.choice import current_forms
from jssm.kernels.partitioning import MODEL
from jssm.kernels.planes import Planes
from jssm.layers.linear import FusedLinear, Linear
from jssm.machine import default_device, to_device
from jssm.model import Model
from jssm.sharding import Axes, map_with_axes, with_auto_axes


def uses_planes(mesh: Mesh | None) -> bool:
    """Say whether matrices are packed for XLA. Panels suit only CPUs that each hold a matrix whole."""
    platform = (default_device() if mesh is None else mesh.devices.flat[0]).platform
    return platform != "cpu" or _model_axis(mesh) > 1 or current_forms.value in ("accelerator", "pallas")


def _model_axis(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.shape.get(MODEL, 1)


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Mesh | None = None
    dense: str | None = None  # a dtype to expand matrices to
    abstract: bool = False  # give shapes and shardings, and read nothing

    def fill(self, model: Model) -> Model:
        """Replace every placeholder. Planes go a tensor at a time, and each shard to its own device."""
        if not uses_planes(self.mesh):
            return self._replicated(as_dense(model, self.dense) if self.dense else unwidened(model))
        with reading_threads() as threads:
            return map_with_axes(functools.partial(self._sharded, threads), model)

    def _replicated[T](self, tree: T) -> T:
        if self.abstract:
            return abstract_weights(tree, self._sharding(Axes(), ()))
        return read_weights(tree, NamedSharding(self.mesh, PartitionSpec()) if self.mesh else None)

    def _sharded(self, threads: Executor, node: Linear | Placeholder, axes: Axes) -> object:
        if isinstance(node, Placeholder):
            like = self._laid_out(jax.ShapeDtypeStruct(node.shape, np.float32), axes)
            return like if self.abstract else self._put(like, read_array(node).__getitem__)
        matrix, placeholder = node.weight, placeholder_of(node.weight)
        # The parts of a fused projection lie apart only if a mesh divides them.
        apart = isinstance(node, FusedLinear) and _model_axis(self.mesh) > 1 and any(axes.names[:1])
        sizes = node.sizes if isinstance(node, FusedLinear) and apart else (math.prod(matrix.shape[:-1]),)
        edges = itertools.pairwise(itertools.accumulate((0, *sizes)))
        runs = tuple(
            self._planes(threads, placeholder, range(*rows), axes.of_part(i)) for i, rows in enumerate(edges)
        )
        layout = None if self.dense and not placeholder.keeps_float32 else matrix.layout
        rest = self._replicated(dataclasses.replace(node, weight=None))  # type: ignore[arg-type]
        return dataclasses.replace(rest, weight=dataclasses.replace(matrix, data=runs, layout=layout))

    def _planes(self, threads: Executor, placeholder: Placeholder, rows: range, axes: Axes) -> Planes:
        planes = self._abstract_planes(placeholder, len(rows), axes)
        codes = planes.codes
        if not self.abstract:
            leaves, structure = jax.tree.flatten(planes)
            parts = read_shards(placeholder, rows.start, planes, threads)
            planes = jax.tree.unflatten(structure, map(self._put_parts, leaves, parts))
        if self.dense and not placeholder.keeps_float32:
            dense: Any = jax.ShapeDtypeStruct(codes.shape, self.dense, sharding=codes.sharding)
            planes = Planes(dense if self.abstract else _expander(self.dense, codes.sharding)(planes))
        return dataclasses.replace(planes, shards=len(rows) // codes.sharding.shard_shape(codes.shape)[0])

    def _abstract_planes(self, placeholder: Placeholder, rows: int, axes: Axes) -> Planes:
        shapes = abstract_planes(placeholder.read_as, rows, placeholder.shape[-1])
        row_axis, column_axis, *_ = (*axes.names, None, None)
        transposed = Axes((column_axis, row_axis), axes.units)
        factors = jax.tree.map(lambda x: self._laid_out(x, transposed), (shapes.scales, shapes.offsets))
        return Planes(self._laid_out(shapes.codes, axes), *factors)

    def _laid_out(self, like: jax.Array | jax.ShapeDtypeStruct, axes: Axes) -> Any:
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=self._sharding(axes, like.shape))

    def _sharding(self, axes: Axes, shape: tuple[int, ...]) -> Sharding:
        if self.mesh is None:
            return jax.sharding.make_single_device_sharding(default_device())
        return NamedSharding(self.mesh, axes.spec(self.mesh, shape))

    def _put_parts(self, like: jax.ShapeDtypeStruct, parts: dict[Index, np.ndarray]) -> jax.Array:
        return self._put(like, lambda slices: parts[as_index(slices, like.shape)])

    def _put(self, like: jax.ShapeDtypeStruct, part: Callable[[Any], Any]) -> jax.Array:
        """Make an array from a function that gives the part for a device's slices."""
        if self.mesh is None:
            return to_device(part((slice(None),) * like.ndim))
        return jax.make_array_from_callback(like.shape, like.sharding, part)


@functools.cache
def _expander(dtype: str, sharding: Sharding) -> Callable[[Planes], jax.Array]:
    """Make the function that dequantizes planes where they lie."""
    return jax.jit(with_auto_axes(lambda planes: planes.to_array().astype(dtype)), out_shardings=sharding)
