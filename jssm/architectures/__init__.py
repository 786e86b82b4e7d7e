"""One file for each GGUF architecture, whose `build` turns its keys and tensors into a `Model`."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax

from jssm.architectures import mamba, mamba2, plamo2
from jssm.errors import ModelError
from jssm.formats.checkpoint import Checkpoint, Slot
from jssm.formats.reader import Header, Metadata, Tensor, read_header
from jssm.formats.sources import Source
from jssm.formats.weights import is_tensor, read_weights, slot_of
from jssm.formats.writer import fitting_type, stored_bytes, stored_type, write_gguf
from jssm.model import Model

BUILDERS: dict[str, Callable[[Checkpoint], Model]] = {
    "mamba": mamba.build,
    "mamba2": mamba2.build,
    "plamo2": plamo2.build,
}


@dataclasses.dataclass(frozen=True, repr=False)
class Origin:
    """A model's keys, the slot of each of its tensors, and the layers that they describe."""

    metadata: Metadata
    slots: tuple[Slot, ...] = dataclasses.field(hash=False)
    structure: Any = dataclasses.field(compare=False)  # the rest of the model's tree repeats it


def outline(file: Checkpoint) -> Model:
    """The model with slots for its weights, after every check on the file."""
    if file.architecture not in BUILDERS:
        raise ModelError(
            f"architecture {file.architecture!r} is not supported: jssm runs {', '.join(BUILDERS)}"
        )
    model = BUILDERS[file.architecture](file)
    file.finish()
    leaves, structure = jax.tree.flatten(model, is_tensor)
    return dataclasses.replace(model, origin=Origin(file.metadata, tuple(map(slot_of, leaves)), structure))


def open_checkpoint(
    header: Header, sliding_window: int | None = None, activation_bits: int = 16
) -> Checkpoint:
    if activation_bits not in (8, 16):
        raise ValueError(f"activation_bits must be 8 or 16, not {activation_bits}")
    metadata = header.metadata
    if metadata.get("split.count", int, 1) > 1:
        raise ModelError(
            f"{header.path} is one part of a split model: join the parts with llama-gguf-split --merge"
        )
    if sliding_window is not None:
        key = f"{metadata.get('general.architecture', str)}.attention.sliding_window"
        metadata = metadata.updated({key: operator.index(sliding_window)})
    return Checkpoint(metadata, header.tensors, activation_bits)


def load(source: Source, *, sliding_window: int | None = None, activation_bits: int = 16) -> Model:
    """Read a model from a GGUF file's path, or from `hf://owner/repo/file.gguf`.

    `sliding_window` is how many earlier tokens attention sees, 0 meaning all; it overrides the file.
    `activation_bits=8` rounds the inputs of large quantized products as coarsely as llama.cpp does, which
    makes prompts and batches faster on a CPU.
    """
    header = read_header(source)
    return read_weights(header, outline(open_checkpoint(header, sliding_window, activation_bits)))


def save(path: Source, model: Model, *, matrix_type: str | None = None) -> None:
    """Write a model, with the keys and vocabulary it was loaded with, as a GGUF file.

    Weights keep their values exactly, unless `matrix_type` ("Q8_0", say) names a type to round them to.
    """
    origin = model.origin
    leaves, structure = jax.tree.flatten(dataclasses.replace(model, origin=None), is_tensor)
    same_layers = isinstance(origin, Origin) and origin.structure == structure
    if not same_layers or [leaf.shape for leaf in leaves] != [slot.shape for slot in origin.slots]:
        raise ValueError("only weights may change before saving: the file's keys fix the layers and shapes")
    weights, tensors = {}, {}
    for slot, leaf in zip(origin.slots, leaves, strict=True):
        name = slot.saved_as or slot.name
        wanted = matrix_type and is_tensor(leaf) and fitting_type(matrix_type, leaf.shape[1])
        weights[name], tensors[name] = leaf, Tensor(wanted or stored_type(leaf), slot.stored_shape)
    write_gguf(path, origin.metadata, tensors, lambda name: stored_bytes(weights[name], tensors[name].type))
