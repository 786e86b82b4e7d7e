"""Writing GGUF files."""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import jax
import numpy as np

from jssm.errors import ModelError
from jssm.formats import packing, planes
from jssm.formats.reader import Metadata, Tensor, Value
from jssm.formats.sources import Source
from jssm.formats.weights import is_tensor
from jssm.kernels.layouts import WIDENED
from jssm.kernels.planar import Joined, Planar

WRITABLE = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
"""The types that weights can be rounded to."""


def fitting_type(name: str, tensor_type: str, columns: int) -> str:
    """The type itself if rows are whole blocks of it; else F16. Routers stay F32. All as in llama.cpp."""
    if tensor_type not in WRITABLE:
        raise ValueError(f"jssm cannot write matrices as {tensor_type}: choose from {', '.join(WRITABLE)}")
    if name.endswith("ffn_gate_inp.weight"):
        return "F32"
    block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor_type]]
    return "F16" if columns % block else tensor_type


def write_gguf(
    path: Source, metadata: Metadata, tensors: Mapping[str, Tensor], contents: Callable[[str], np.ndarray]
) -> None:
    """Write one tensor at a time, as `contents` gives its bytes. `path` changes only once all is written."""
    with replacing(path) as temporary:
        writer = gguf.GGUFWriter(temporary, metadata.values["general.architecture"])
        for key, value in metadata.values.items():
            if key not in ("general.architecture", "general.alignment") and value != []:
                writer.add_key_value(key, _encoded(value), *metadata.types.get(key, _types_of(value)))
        for name, tensor in tensors.items():
            kind = gguf.GGMLQuantizationType[tensor.type]
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
        with contextlib.closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name in tensors:
                writer.write_tensor_data(np.ascontiguousarray(contents(name)).view(np.uint8))


def require_replaceable(path: Source, kind: str, is_one: Callable[[Path], bool]) -> None:
    """So that a slip of the name cannot destroy a file of another kind, such as the model."""
    target = Path(path).expanduser()
    target.resolve().parent.stat()
    if not target.exists() or (target.is_file() and not target.stat().st_size):
        return
    with contextlib.suppress(ModelError):
        if target.is_file() and is_one(target):
            return
    raise FileExistsError(f"{target} exists and is not {kind}: choose another name, or remove it")


@contextlib.contextmanager
def replacing(path: Source) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only if all goes well."""
    target = Path(path).expanduser().resolve()
    target.parent.stat()  # so that an error names the folder, not a temporary file
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        yield (temporary := Path(folder) / target.name)
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary, target)


def _types_of(value: Any) -> tuple[Value, ...]:
    """The types that llama.cpp expects of such a value."""
    if isinstance(value, list):
        return Value.ARRAY, Value.get_type(value[0])
    return (Value.UINT32 if type(value) is int and value >= 0 else Value.get_type(value),)


def _encoded(value: Any) -> Any:
    if isinstance(value, list) and isinstance(value[0], str):
        return [text.encode(errors="surrogateescape") for text in value]
    return value


def _own_type(weights: Any) -> str | None:
    if not is_tensor(weights):
        return None
    first = weights.parts[0] if isinstance(weights, Joined) else weights
    floats = {dtype: name for name, dtype in packing.FLOATS.items()}
    return first.layout or floats.get(jax.tree.leaves(first)[0].dtype)


def stored_type(weights: Any) -> str:
    """The tensor type that holds these weights without loss."""
    return "F32" if (own := _own_type(weights)) in (None, WIDENED) else str(own)


def stored_bytes(weights: Any, tensor_type: str) -> np.ndarray:
    """These weights as a tensor of `tensor_type`, rounded if that is not their own."""
    if not is_tensor(weights):
        return np.asarray(weights, np.float32)
    if isinstance(weights, Joined):
        return np.concatenate([stored_bytes(part, tensor_type) for part in weights.parts])
    if _own_type(weights) != tensor_type:
        return gguf.quantize(np.asarray(weights.to_array()), gguf.GGMLQuantizationType[tensor_type])
    if isinstance(weights, Planar):
        return planes.from_planar(weights)
    stack = np.split(np.asarray(weights.data), math.prod(weights.shape[:-2]))
    return np.stack([packing.unpack(tensor_type, panels, weights.shape[-2]) for panels in stack])
