"""Running an implementation on each shard of a mesh.

XLA cannot divide a foreign call among devices, and would gather every operand for it. So the call goes in a
`shard_map`, with its heads divided over the mesh's "model" axis and its batch over the others.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jssm.pytree import map_nodes

Flat = Callable[..., list[jax.Array]]

DATA, MODEL = "data", "model"
WHOLE = -1
"""In place of the axis of an array that has no heads, or no batch."""


class UncoveredError(Exception):
    """Raised by an implementation for a case that it leaves to the next one."""


class Division(NamedTuple):
    """The axes along which one array can be divided."""

    batch: int
    heads: int | None  # None if the kernel does not say


def mesh_of(tree: object) -> AbstractMesh:
    """Find the mesh in the types of some arrays. It is empty if they have none."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def devices_along(mesh: AbstractMesh, axis: str) -> int:
    """Count the devices that XLA may divide an array among, along one axis of a mesh."""
    return mesh.shape[axis] if axis in mesh.auto_axes else 1


def as_auto[AnyMesh: (Mesh, AbstractMesh)](mesh: AnyMesh) -> AnyMesh:
    types = tuple(AxisType.Auto if each == AxisType.Explicit else each for each in mesh.axis_types)
    return mesh.update(axis_types=types)


def call_with_auto_axes[T](
    function: Callable[..., T], mesh: AbstractMesh, *args: object, **options: object
) -> T:
    """Call a function with an Explicit mesh made Auto, so that XLA propagates the shardings within it."""
    anywhere = NamedSharding(as_auto(mesh), PartitionSpec())
    with jax.sharding.use_abstract_mesh(as_auto(mesh)):
        args, options = map_nodes(lambda x: jax.reshard(x, anywhere), (args, options), jax.Array)
        return function(*args, **options)


def on_any_mesh[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Let an operation take arrays of an Explicit mesh. Its results are then replicated."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **options: P.kwargs) -> T:
        if not (mesh := mesh_of(args)).explicit_axes:
            return function(*args, **options)
        results = call_with_auto_axes(function, mesh, *args, **options)
        return jax.reshard(results, NamedSharding(mesh, PartitionSpec()))

    return wrapped


def varying_alike[T](tree: T, *others: object) -> T:
    """Within `shard_map`, mark every leaf as varying over each mesh axis that any leaf varies over."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    every = frozenset[str]().union(*map(varying, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(sorted(every - varying(x))), to="varying"), tree)


def replicated[T](tree: T) -> T:
    """Keep small weights whole on every device, which XLA would otherwise shard and then exchange."""
    if devices_along(mesh := mesh_of(tree), MODEL) == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def divided_by_heads(operands: Sequence[jax.Array], divisions: Sequence[Division]) -> list[jax.Array]:
    """Keep whole each operand whose heads the devices do not divide, which XLA would cut and then gather."""
    shards = devices_along(mesh := mesh_of(operands), MODEL)

    def one(x: jax.Array, division: Division) -> jax.Array:
        if division.heads is None or division.heads == WHOLE or x.shape[division.heads] % shards == 0:
            return x
        spec = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * (division.batch != WHOLE))
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    return list(map(one, operands, divisions))


def for_each_shard(
    function: Flat,
    operands: Sequence[jax.Array],
    results: Sequence[jax.core.ShapedArray],
    divisions: Sequence[Division],
) -> list[jax.Array]:
    """Give `function(*operands)`. There is a division for each operand, and then for each result."""
    mesh = mesh_of(operands)
    if mesh.empty:
        raise UncoveredError
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    batch_axes = tuple(name for name in free if name != MODEL)
    replicas, shards = (
        math.prod(mesh.shape[name] for name in batch_axes),
        mesh.shape[MODEL] if MODEL in free else 1,
    )

    def spec(shape: tuple[int, ...], division: Division) -> PartitionSpec:
        names: list[str | tuple[str, ...] | None] = [None] * len(shape)
        if division.batch != WHOLE and shape[division.batch] % replicas == 0:
            names[division.batch] = batch_axes or None
        # One group, which all heads share, goes whole to each shard.
        if shards > 1 and division.heads != WHOLE and (division.heads is None or shape[division.heads] > 1):
            if division.heads is None or shape[division.heads] % shards:
                raise UncoveredError
            names[division.heads] = MODEL
        return PartitionSpec(*names)

    specs = list(map(spec, [x.shape for x in operands] + [x.shape for x in results], divisions))
    in_specs, out_specs = tuple(specs[: len(operands)]), specs[len(operands) :]
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=set(free), check_vma=False
    )(*operands)
