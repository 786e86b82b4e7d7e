"""Reading a model onto its devices, packed as they like it."""

import concurrent.futures
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jssm.formats.gguf import packing
from jssm.formats.gguf.checkpoint import Placeholder
from jssm.formats.gguf.planes import to_planes
from jssm.formats.gguf.weights import (
    SLAB,
    abstract_weights,
    as_dense,
    placeholder_of,
    read_array,
    read_rows,
    read_weights,
)
from jssm.kernels.choice import current_forms
from jssm.kernels.partitioning import MODEL
from jssm.kernels.planes import Planes
from jssm.layers.linear import FusedLinear, Linear
from jssm.model import Model
from jssm.sharding import Axes, map_with_axes, with_auto_axes

T = TypeVar("T")


def uses_planes(mesh: Mesh | None) -> bool:
    """Say whether matrices are packed for XLA. Panels suit only CPUs that each hold a matrix whole."""
    platform = jax.default_backend() if mesh is None else mesh.devices.flat[0].platform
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
        if uses_planes(self.mesh):
            return map_with_axes(self._sharded, model)
        return self._replicated(as_dense(model, self.dense) if self.dense else model)

    def _replicated(self, tree: T) -> T:
        if self.abstract:
            return abstract_weights(tree, self._sharding(Axes(), ()))
        return read_weights(tree, NamedSharding(self.mesh, PartitionSpec()) if self.mesh else None)

    def _sharded(self, node: Linear | Placeholder, axes: Axes) -> object:
        if isinstance(node, Placeholder):
            return self._put(
                jax.ShapeDtypeStruct(node.shape, np.float32) if self.abstract else read_array(node), axes
            )
        matrix, placeholder = node.weight, placeholder_of(node.weight)
        # The parts of a fused projection lie apart only if a mesh divides them.
        apart = isinstance(node, FusedLinear) and _model_axis(self.mesh) > 1 and any(axes.names[:1])
        sizes = node.sizes if isinstance(node, FusedLinear) and apart else (math.prod(matrix.shape[:-1]),)
        edges = itertools.pairwise(itertools.accumulate((0, *sizes)))
        runs = tuple(self._planes(placeholder, *rows, axes.of_part(i)) for i, rows in enumerate(edges))
        layout = None if self.dense and not placeholder.keeps_float32 else matrix.layout
        rest = self._replicated(dataclasses.replace(node, weight=None))  # type: ignore[arg-type]
        return dataclasses.replace(rest, weight=dataclasses.replace(matrix, data=runs, layout=layout))

    def _planes(self, placeholder: Placeholder, first: int, end: int, axes: Axes) -> Planes:
        tensor_type, columns = placeholder.read_as, placeholder.shape[-1]
        step = max(SLAB // columns, 1)

        def slab(start: int) -> Planes:
            return to_planes(tensor_type, read_rows(placeholder, start, min(start + step, end)))

        def joined(*parts: np.ndarray, axis: int) -> object:
            if self.abstract:
                shape = list(parts[0].shape)
                shape[axis] = end - first
                return jax.ShapeDtypeStruct(tuple(shape), parts[0].dtype)
            return np.concatenate(parts, axis)

        if self.abstract:
            slabs = [to_planes(tensor_type, np.zeros((1, packing.row_bytes(tensor_type, columns)), np.uint8))]
        else:
            with concurrent.futures.ThreadPoolExecutor() as threads:
                slabs = list(threads.map(slab, range(first, end, step)))
        transposed = Axes((*axes.names, None, None)[1::-1], axes.units)
        planes = Planes(
            self._put(joined(*(each.codes for each in slabs), axis=0), axes),
            *jax.tree.map(
                lambda *each: self._put(joined(*each, axis=1), transposed),
                *((each.scales, each.offsets) for each in slabs),
            ),
        )
        if self.dense and not placeholder.keeps_float32:
            dense: Any = jax.ShapeDtypeStruct(planes.codes.shape, self.dense, sharding=planes.codes.sharding)
            planes = Planes(dense if self.abstract else _expander(self.dense, dense.sharding)(planes))
        return dataclasses.replace(
            planes, shards=(end - first) // planes.codes.sharding.shard_shape(planes.codes.shape)[0]
        )

    def _sharding(self, axes: Axes, shape: tuple[int, ...]) -> Sharding:
        if self.mesh is None:
            return jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return NamedSharding(self.mesh, axes.spec(self.mesh, shape))

    def _put(self, array: np.ndarray | jax.ShapeDtypeStruct, axes: Axes) -> jax.Array | jax.ShapeDtypeStruct:
        sharding = self._sharding(axes, array.shape)
        if isinstance(array, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        if self.mesh is None:
            return jax.device_put(array)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


@functools.cache
def _expander(dtype: str, sharding: Sharding) -> Callable[[Planes], jax.Array]:
    """Make the function that dequantizes planes where they lie."""
    return jax.jit(with_auto_axes(lambda planes: planes.to_array().astype(dtype)), out_shardings=sharding)
