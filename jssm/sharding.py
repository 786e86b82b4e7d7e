"""Where each array lies on a mesh of devices. XLA derives the communication from that."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jssm.kernels import Cache
from jssm.layers.attention import Attention
from jssm.layers.base import RecurrentState
from jssm.layers.experts import Experts
from jssm.layers.feed_forward import FeedForward
from jssm.layers.linear import is_linear
from jssm.layers.mamba1 import Mamba1
from jssm.layers.mamba2 import Mamba2
from jssm.layers.parallel import Parallel
from jssm.layers.plamo2 import Plamo2Mamba

MESH_AXES = {
    "batch": "data",
    "heads": "model",
    "groups": "model",
    "channels": "model",
    "experts": "model",
    "vocabulary": "model",
}
"""The mesh axis of each logical axis. All others are replicated, as is one that the devices do not divide."""


class Axis(NamedTuple):
    name: str
    units: int  # that must stay whole, such as heads


class Cut(NamedTuple):
    """The logical axes of a projection's weight."""

    rows: tuple[Axis | None, ...] = (None,)  # of each run of rows, if it is fused
    ends: tuple[int, ...] = ()  # where each run but the last ends
    columns: Axis | None = None
    stack: Axis | None = None


def cuts_of(layer: Any) -> dict[str, Any]:
    """For the fields that are sharded. Inputs are cut by rows and outputs by columns: one sum a layer."""
    match layer:
        case Mamba1():
            channels = Axis("channels", inner := layer.out_proj.shape[-1])
            inputs = {"in_proj": Cut((channels, channels), (inner,)), "dt_proj": Cut((channels,))}
            return inputs | dict.fromkeys(("x_proj", "out_proj"), Cut(columns=channels))
        case Mamba2():
            heads, groups = Axis("heads", layer.a.shape[-1]), Axis("groups", layer.groups)
            return {
                "in_proj": Cut((heads, heads, groups, groups, heads), layer.ends),
                "out_proj": Cut(columns=heads),
            }
        case Plamo2Mamba():
            heads = Axis("heads", layer.a.shape[-1])
            inputs = dict.fromkeys(("in_proj", "dt_proj"), Cut((heads,)))
            return inputs | dict.fromkeys(("x_proj", "out_proj"), Cut(columns=heads))
        case Attention():
            heads, groups = Axis("heads", layer.heads), Axis("groups", layer.key_heads)
            apart = Cut((heads,)), Cut((groups,)), Cut((groups,))
            fused = (Cut((heads, groups, groups), layer.ends),)
            return {
                "qkv_projs": fused if len(layer.qkv_projs) == 1 else apart,
                "out_proj": Cut(columns=heads),
            }
        case FeedForward() if len(layer.up.shape) == 3:
            return dict.fromkeys(("gate", "up", "down"), Cut(stack=Axis("experts", layer.up.shape[0])))
        case FeedForward():
            channels = Axis("channels", hidden := layer.down.shape[-1])
            up = Cut((channels, channels), (hidden,)) if layer.is_fused else Cut((channels,))
            return {"gate": Cut((channels,)), "up": up, "down": Cut(columns=channels)}
    return {}


def state_axes(layer: Any, state: Any) -> Any:
    """The last logical axes of each array in a layer's state."""
    if isinstance(layer, Parallel):
        return state_axes(layer.first, state[0]), state_axes(layer.second, state[1])
    if state is None:
        return None
    inner = cuts_of(layer)["out_proj"].columns
    if isinstance(layer, Attention):
        slots = Axes(Axis("groups", layer.key_heads), None, None)
        return Cache(slots, slots, Axes(), state.sliding)  # type: ignore[arg-type]
    streams = cuts_of(layer)["in_proj"].rows[1:4] if isinstance(layer, Mamba2) else [inner]
    conv = jax.tree.unflatten(jax.tree.structure(state.conv), map(Axes, streams))
    return RecurrentState(conv, Axes(inner, None, None))  # type: ignore[arg-type]


class Axes:
    """A leaf, to JAX."""

    def __init__(self, *axes: Axis | None) -> None:
        self.axes = axes


def checked(mesh: Mesh) -> Mesh:
    """The same devices with both axes, and with the sharding of what lies between layers left to XLA."""
    if not mesh.axis_names or not set(mesh.axis_names) <= {"data", "model"}:
        raise ValueError(f'a mesh\'s axes must be "data" and "model", not {mesh.axis_names}')
    missing = tuple(name for name in ("data", "model") if name not in mesh.axis_names)
    devices = mesh.devices.reshape(mesh.devices.shape + (1,) * len(missing))
    return Mesh(devices, mesh.axis_names + missing, (AxisType.Auto,) * 2)


def shards(mesh: Any, axis: Axis | None, size: int = 0) -> int:
    """How many parts an axis is cut into."""
    devices = mesh.shape[MESH_AXES[axis.name]] if axis else 1
    return 1 if not axis or axis.units % devices or size % devices else devices


def sharding_of(
    mesh: Any, shape: tuple[int, ...], *last: Axis | None, batched: bool = False
) -> NamedSharding:
    axes = [*[None] * (len(shape) - len(last)), *last]
    if batched:
        axes[0] = Axis("batch", shape[0])
    names = (
        MESH_AXES[axis.name] if axis and shards(mesh, axis, size) > 1 else None
        for axis, size in zip(axes, shape, strict=True)
    )
    return NamedSharding(mesh, PartitionSpec(*names))


def constrain(mesh: Any, tree: Any, axes: Any = None, batched: bool = False) -> Any:
    """Lay `tree` out by a tree of `Axes`; without one, replicate it."""
    if mesh is None:
        return tree
    if jax.sharding.get_abstract_mesh().explicit_axes:
        raise ValueError(
            "jssm needs a mesh of Auto axes, and an Explicit one is set: use jax.set_mesh(model.mesh)"
        )

    def one(x: jax.Array, last: Axes) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, sharding_of(mesh, x.shape, *last.axes, batched=batched))

    return jax.tree.map(one, tree, jax.tree.map(lambda _: Axes(), tree) if axes is None else axes)


def pinned(mesh: Any, layer: Any) -> Any:
    """With its small weights held replicated, which XLA would otherwise shard and then exchange."""
    if mesh is None:
        return layer
    return jax.tree.map(
        lambda node: node if is_linear(node) else constrain(mesh, node), layer, is_leaf=is_linear
    )


def map_projections(change: Callable[[Any, Cut], Any], node: Any, mesh: Any) -> Any:
    """Replace each sharded projection within `node`, and tell experts how they are cut."""

    def visit(layer: Any) -> Any:
        if isinstance(layer, Experts):
            routed, shared = (map_projections(change, each, mesh) for each in (layer.routed, layer.shared))
            count = shards(mesh, cuts_of(layer.routed)["up"].stack)
            return dataclasses.replace(layer, routed=routed, shared=shared, shards=count)
        is_cut = lambda each: isinstance(each, Cut)  # noqa: E731
        fields = {
            name: jax.tree.map(
                lambda cut, linear: linear and change(linear, cut), cuts, getattr(layer, name), is_leaf=is_cut
            )
            for name, cuts in cuts_of(layer).items()
        }
        return dataclasses.replace(layer, **fields) if fields else layer

    return jax.tree.map(visit, node, is_leaf=lambda each: isinstance(each, Experts) or bool(cuts_of(each)))
