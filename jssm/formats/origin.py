"""What a model remembers of its file, and saving it as one again."""

import dataclasses
from typing import Any

import jax

from jssm.formats.checkpoint import Slot
from jssm.formats.reader import Metadata, Tensor
from jssm.formats.sources import Source
from jssm.formats.weights import is_tensor, slot_of
from jssm.formats.writer import fitting_type, stored_bytes, stored_type, write_gguf
from jssm.kernels import scan
from jssm.layers.base import is_recurrent
from jssm.layers.experts import Experts
from jssm.layers.linear import Linear, is_linear
from jssm.machine import to_host
from jssm.model import Model, unstacked


@dataclasses.dataclass(frozen=True, repr=False)
class Origin:
    """A model's keys, the slot of each of its tensors, and the layers that they describe."""

    metadata: Metadata
    slots: tuple[Slot, ...] = dataclasses.field(hash=False)
    projections: tuple[str, ...] = dataclasses.field(compare=False)  # the name of each `Linear`'s weight
    structure: Any = dataclasses.field(compare=False)  # the rest of the model's tree repeats it

    @classmethod
    def of(cls, skeleton: Model, metadata: Metadata) -> "Origin":
        leaves, structure = jax.tree.flatten(skeleton, is_tensor)
        names = tuple(slot_of(linear.weight).name for linear in projections_of(skeleton))
        return cls(metadata, tuple(map(slot_of, leaves)), names, structure)


def projections_of(model: Model) -> list[Linear]:
    return list(filter(is_linear, jax.tree.leaves(model, is_linear)))


def on_host(model: Model) -> Model:
    """A model from accelerators with a block for each layer, as `Origin` describes it."""
    if model.mesh is None:
        return model

    def unsharded(node: Any) -> Any:
        if is_recurrent(node):
            return dataclasses.replace(node, scan=scan)
        return dataclasses.replace(node, shards=1) if isinstance(node, Experts) else node

    model = to_host(model)
    is_layer = lambda node: is_recurrent(node) or isinstance(node, Experts)  # noqa: E731
    blocks = jax.tree.map(unsharded, tuple(unstacked(model.blocks)), is_leaf=is_layer)
    return dataclasses.replace(
        model,
        blocks=tuple(dataclasses.replace(block, mesh=None) for block in blocks),
        mesh=None,
        chunk=Model.chunk,
    )


def tensors_of(model: Model) -> list[tuple[Slot, Any]]:
    """Each array and matrix of a model without adapters, and its place in the file."""
    origin = model.origin
    leaves, structure = jax.tree.flatten(dataclasses.replace(model, origin=None), is_tensor)
    same_layers = isinstance(origin, Origin) and origin.structure == structure
    if not same_layers or [leaf.shape for leaf in leaves] != [slot.shape for slot in origin.slots]:
        raise ValueError(
            "only weights may change before a model or its state is saved: not its layers, shapes or edits"
        )
    return list(zip(origin.slots, leaves, strict=True))


def save(path: Source, model: Model, *, matrix_type: str | None = None) -> None:
    """Write a model, with the keys and vocabulary it was loaded with, as a GGUF file.

    Weights keep their values exactly, unless `matrix_type` ("Q8_0", say) names a type to round them to.
    """
    model = on_host(model)
    if any(linear.adapters for linear in projections_of(model)):
        raise ValueError("a model file cannot hold adapters: write them with save_adapter")
    weights, tensors = {}, {}
    for slot, leaf in tensors_of(model):
        wanted = matrix_type and is_tensor(leaf) and fitting_type(slot.name, matrix_type, leaf.shape[-1])
        weights[slot.name], tensors[slot.name] = leaf, Tensor(wanted or stored_type(leaf), slot.stored_shape)
    write_gguf(
        path, model.origin.metadata, tensors, lambda name: stored_bytes(weights[name], tensors[name].type)
    )
