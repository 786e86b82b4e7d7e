"""Saving a model as a GGUF file."""

from pathlib import Path

import numpy as np

from jssm.formats.gguf.origin import Origin, origin_of, tensors_of
from jssm.formats.gguf.packing import fitting_type
from jssm.formats.gguf.reader import Metadata, Tensor, read_header
from jssm.formats.gguf.weights import is_matrix, read_bytes
from jssm.formats.gguf.writer import (
    require_gguf_name,
    require_writable,
    stored_bytes,
    stored_type,
    write_gguf,
)
from jssm.formats.replacing import require_replaceable
from jssm.formats.sources import Source
from jssm.layers.linear import Linear
from jssm.machine import to_host
from jssm.model import Model
from jssm.pytree import nodes_of


def save(path: Source, model: Model, *, matrix_type: str | None = None) -> None:
    """Write a model, with the keys and vocabulary it was loaded with, as a GGUF file.

    Weights keep their values exactly, unless `matrix_type` ("Q8_0", say) names a type to round them to.
    It replaces only another model.
    """
    if matrix_type:
        require_writable(matrix_type)
    require_model_path(path)
    model.require_weights()
    origin = origin_of(model)
    metadata = origin.vouched(*origin.arithmetic_keys, "tokenizer.")
    if any(linear.adapters for linear in nodes_of(model, Linear)):
        raise ValueError("a model file cannot hold adapters: write them with save_adapter")
    weights, tensors = tensors_of(to_host(model)), {}
    for name, shape in ((each.name, each.stored_shape) for each in origin.placeholders):
        wanted = (
            fitting_type(name, matrix_type, shape[-1]) if matrix_type and is_matrix(weights[name]) else None
        )
        tensors[name] = Tensor(wanted or stored_type(weights[name]), shape)
    metadata, kept = _with_unloaded_tensors(Path(path).expanduser(), origin, metadata)

    def contents(name: str) -> np.ndarray:
        return (
            read_bytes(name, kept[name]) if name in kept else stored_bytes(weights[name], tensors[name].type)
        )

    write_gguf(path, metadata, tensors | kept, contents)


def require_model_path(path: Source) -> None:
    """Refuse a path that a GGUF model should not be written to."""
    require_gguf_name(path)
    require_replaceable(path, "a GGUF model", _is_model)


def _is_model(path: Path) -> bool:
    header = read_header(path)
    return bool(header.tensors) and header.metadata.get("general.type", str, "model") == "model"


def _with_unloaded_tensors(
    path: Path, origin: Origin, metadata: Metadata
) -> tuple[Metadata, dict[str, Tensor]]:
    """Give the keys to write, and the tensors, such as draft layers, that only the old file holds."""
    if not origin.left_out or not path.exists() or not path.stat().st_size:
        return metadata, {}
    old = read_header(path)
    if (
        len(old.tensors) != len(origin.placeholders) + len(origin.left_out)
        or not origin.left_out <= old.tensors.keys()
    ):
        return metadata, {}  # it is another model
    kept = {name: tensor for name, tensor in old.tensors.items() if name in origin.left_out}
    if unknown := [name for name, tensor in kept.items() if not tensor.nbytes]:
        raise ValueError(f"{path} holds {unknown[0]} in a type that jssm cannot copy: choose another name")
    # The keys that count layers must count the draft layers again.
    prefix = metadata.values["general.architecture"] + "."
    keys = {key: value for key, value in old.metadata.values.items() if key.startswith(prefix)}
    counts = {
        k: v for k, v in keys.items() if isinstance(v, list) or k.endswith(("block_count", "predict_layers"))
    }
    return metadata.updated(counts), kept
