"""Writing GGUF files."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import jax
import numpy as np

from jssm.formats.gguf import packing, planes
from jssm.formats.gguf.reader import Metadata, Tensor, Value
from jssm.formats.gguf.tensor_types import TENSOR_TYPES
from jssm.formats.gguf.transcoding import TRANSCODINGS
from jssm.formats.gguf.weights import SLAB, slabs_of_panels
from jssm.formats.replacing import replacing
from jssm.formats.sources import Source
from jssm.kernels import Matrix
from jssm.kernels.layouts import LAYOUTS, WIDENED

_CHECKED_TYPES = packing.FLOATS.keys() | LAYOUTS.keys() - TRANSCODINGS.keys()
WRITABLE = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
"""The types that weights can be rounded to."""

OTHER_SUFFIXES = frozenset(
    ".safetensors .pt .pth .ckpt .pkl .pickle .npz .npy .h5 .hdf5 .keras .msgpack .onnx .pb .tflite .ggml "  # noqa: SIM905
    ".json .jsonl .yaml .yml .toml .txt .md .csv .tsv .parquet .html .py .zip .tar .gz .zst".split()
)


def require_writable(tensor_type: str) -> None:
    if tensor_type not in WRITABLE:
        raise ValueError(f"jssm cannot write matrices as {tensor_type}: choose from {', '.join(WRITABLE)}")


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
            kind: Any = TENSOR_TYPES[tensor.type].id
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
        with contextlib.closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in tensors.items():
                with np.errstate(all="ignore"):
                    data = np.ascontiguousarray(contents(name)).view(np.uint8)
                if tensor.type in _CHECKED_TYPES and not packing.is_finite(tensor.type, data):
                    raise ValueError(
                        f"{name} has weights that are not finite as {tensor.type}: nothing is saved"
                    )
                writer.write_tensor_data(data)


def require_gguf_name(path: Source) -> None:
    """Other programs go by a file's name, so it must not promise what the file is not."""
    name = Path(path).name
    if Path(name.lower()).suffix in OTHER_SUFFIXES or name in ("pytorch_model.bin", "adapter_model.bin"):
        raise ValueError(f"jssm writes GGUF, and the name {name} promises another format: end it in .gguf")
    if re.search(r"-\d{5}-of-(?!00001)\d{5}\.gguf$", name):
        raise ValueError(f"jssm writes one file, and the name {name} is that of a part: choose another")


def _types_of(value: object) -> tuple[Value, ...]:
    """Give the types that llama.cpp expects of such a value."""
    if isinstance(value, list):
        return Value.ARRAY, Value.get_type(value[0])
    return (Value.UINT32 if type(value) is int and value >= 0 else Value.get_type(value),)


def _encoded(value: object) -> object:
    if isinstance(value, list) and isinstance(value[0], str):
        return [text.encode(errors="surrogateescape") for text in value]
    return value


def _own_type(matrix: Matrix) -> str | None:
    floats = {dtype: name for name, dtype in packing.PANEL_FLOATS.items()}
    return matrix.layout or floats.get(jax.tree.leaves(matrix)[0].dtype)


def stored_type(weights: Matrix | np.ndarray) -> str:
    """Give the tensor type that holds these weights without loss."""
    own = _own_type(weights) if isinstance(weights, Matrix) else None
    return "F32" if own is None or own in (WIDENED, *TRANSCODINGS) else packing.HELD_AS.get(own, own)


def stored_bytes(weights: Matrix | np.ndarray, tensor_type: str) -> np.ndarray:
    """Give these weights as a tensor of `tensor_type`, rounded if that is not their own."""
    return np.concatenate(list(stored_slabs(weights, tensor_type)))


def stored_slabs(weights: Matrix | np.ndarray, tensor_type: str) -> Iterator[np.ndarray]:
    """Give `stored_bytes` a few rows at a time, from weights on the host."""
    if not isinstance(weights, Matrix):
        yield np.asarray(weights, np.float32)
    elif _own_type(weights) != tensor_type:
        floats = np.asarray(weights.to_array())
        if weights.layout in TRANSCODINGS:
            floats = floats + 0  # turns -0 into 0, as in the fingerprints that saved states hold
        yield gguf.quantize(floats, gguf.GGMLQuantizationType[tensor_type])
    elif weights.planes:
        step = max(SLAB // weights.shape[-1], 1)
        for run in weights.planes:
            for first in range(0, len(run.codes), step):
                yield planes.from_planes(run.take(slice(first, first + step)), weights.layout)  # type: ignore[arg-type]
    else:
        for panels, rows in slabs_of_panels(np.asarray(weights.panels), weights.shape):
            yield packing.unpack(tensor_type, panels, len(rows))
