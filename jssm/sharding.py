"""Where each array lies on a mesh, from the logical axes on its field. XLA derives the communication."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jssm.kernels import Cache
from jssm.kernels.paged_attention import Pages
from jssm.kernels.partitioning import DATA, MODEL, as_auto, call_with_auto_axes, devices_along, mesh_of
from jssm.layers.linear import Linear
from jssm.layers.recurrent import RecurrentState
from jssm.pytree import LogicalAxis, map_nodes, nodes_of

StateNode: Any = RecurrentState | Cache | Pages

MESH_AXES = {
    "batch": DATA,
    "heads": MODEL,
    "groups": MODEL,
    "query_heads": MODEL,
    "kv_heads": MODEL,
    "channels": MODEL,
    "experts": MODEL,
    "vocabulary": MODEL,
}
"""The mesh axis of each logical axis. One that the devices do not divide is replicated."""


class Axes(NamedTuple):
    """The logical axes of an array or a projection, and how many indivisible units each has."""

    names: tuple[LogicalAxis, ...] = ()
    units: Mapping[str, int] = {}

    def of_part(self, index: int) -> "Axes":
        return Axes(
            tuple(name[index] if isinstance(name, tuple) else name for name in self.names), self.units
        )

    def spec(self, mesh: Mesh | AbstractMesh, shape: tuple[int, ...]) -> PartitionSpec:
        def mesh_axis(name: LogicalAxis, size: int) -> str | None:
            if not isinstance(name, str) or MESH_AXES[name] in mesh.manual_axes:
                return None
            devices = mesh.shape.get(MESH_AXES[name], 1)
            divides = devices > 1 and size % devices == self.units.get(name, size) % devices == 0
            return MESH_AXES[name] if divides else None

        return PartitionSpec(*map(mesh_axis, (*self.names, *[None] * len(shape)), shape))


def map_with_axes(visit: Callable[[Any, Axes], object], node: Any, axes: Axes = Axes()) -> Any:  # noqa: B008
    """Replace each projection and each other leaf. A field's axes override those declared within it."""
    if isinstance(node, tuple):
        return tuple(map_with_axes(visit, each, axes.of_part(i)) for i, each in enumerate(node))
    if node is None:
        return None
    if isinstance(node, Linear) or jax.tree_util.all_leaves([node]):
        return visit(node, axes)
    fields = [field for field in dataclasses.fields(node) if not field.metadata.get("static")]
    units = dict(axes.units)
    for each in (node, *(getattr(node, field.name) for field in fields)):
        units |= _units_of(each)
    changed = {
        field.name: map_with_axes(
            visit, getattr(node, field.name), Axes(axes.names or field.metadata.get("axes", ()), units)
        )
        for field in fields
    }
    return dataclasses.replace(node, **changed)


def _units_of(node: object) -> dict[str, int]:
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return {axis: getattr(node, field.name) for field in fields if (axis := field.metadata.get("counts"))}


def _map_with_specs[T](
    change: Callable[[jax.Array, NamedSharding], object], tree: T, mesh: Mesh | AbstractMesh, batched: bool
) -> T:
    """Replace every array, given its sharding.

    Those of states go by their last axes; others are replicated.
    """

    def visit(x: jax.Array, axes: Axes) -> object:
        names: list[LogicalAxis] = [*[None] * (x.ndim - len(axes.names)), *axes.names]
        names[:batched] = ["batch"] * batched
        return change(x, NamedSharding(mesh, Axes(tuple(names), axes.units).spec(mesh, x.shape)))

    return map_nodes(
        functools.partial(map_with_axes, visit), tree, StateNode | jax.Array | jax.ShapeDtypeStruct
    )


def constrain[T](weights: object, tree: T, batched: bool = False) -> T:
    """Lay out states and activations on the mesh that `weights` lie on, if that divides them."""
    mesh = mesh_of(jax.tree.leaves(weights)[:1])
    if devices_along(mesh, MODEL) == 1 and not (batched and devices_along(mesh, DATA) > 1):
        return tree
    return _map_with_specs(jax.lax.with_sharding_constraint, tree, mesh, batched)


def abstract_on[T](mesh: Mesh, shapes: T, batched: bool) -> T:
    """Give the shapes of a state the shardings that it would have on a mesh."""
    return _map_with_specs(
        lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), shapes, mesh, batched
    )


def placed_beside[T](weights: object, tree: T, batched: bool = False) -> T:
    """Do as `constrain` does, for arrays that are not computed from the weights.

    `jit` drops an argument that nothing uses, and with it the devices that it lay on.
    """
    first = jax.tree.leaves(weights)[0]
    if mesh_of(first).size > 1:
        _, tree = jax.lax.optimization_barrier(
            (jax.lax.stop_gradient(first), constrain(weights, tree, batched))
        )
    return constrain(weights, tree, batched)


def with_auto_axes[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Let a function that is being traced, whose first argument holds weights, run on an Explicit mesh.

    Within it XLA propagates the shardings. A state comes back with Explicit types if it went in with them, as
    a loop needs, and other results if the mesh is the ambient one.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **options: P.kwargs) -> T:
        ambient, mesh = jax.sharding.get_abstract_mesh(), mesh_of((args, options))
        if not (outer := ambient if ambient.explicit_axes else mesh).explicit_axes:
            return function(*args, **options)
        results = call_with_auto_axes(function, outer, *args, **options)
        of_states = mesh_of(nodes_of((args, options), StateNode))

        def typed(node: object) -> object:
            wanted = ambient if isinstance(node, jax.Array) else of_states
            return _map_with_specs(jax.reshard, node, wanted, False) if wanted.explicit_axes else node

        return map_nodes(typed, results, StateNode | jax.Array)

    return wrapped


def on_auto_mesh[T](tree: T) -> T:
    """Give the same buffers, with Auto axes in place of Explicit ones.

    A tree with none is returned itself.
    """

    def one(x: jax.Array) -> jax.Array:
        if not isinstance(mesh := getattr(x.sharding, "mesh", None), Mesh) or not mesh.explicit_axes:
            return x
        return jax.device_put(x, NamedSharding(as_auto(mesh), jax.typeof(x).sharding.spec))

    return tree if all(one(x) is x for x in nodes_of(tree, jax.Array)) else map_nodes(one, tree, jax.Array)


def ambient_mesh_as_auto() -> contextlib.AbstractContextManager[object]:
    """Within this context, any mesh that is set has Auto axes in place of Explicit ones."""
    ambient = jax.sharding.get_mesh()
    return jax.set_mesh(as_auto(ambient)) if ambient.explicit_axes else contextlib.nullcontext()
