"""Safetensors files: where their tensors lie, and writing them one at a time."""

import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import safetensors

from jssm.errors import ModelError
from jssm.formats.gguf import packing
from jssm.formats.gguf.diagnosis import AGAIN, failed_download
from jssm.formats.gguf.reader import Tensor, blaming, open_file, within_limit
from jssm.formats.gguf.weights import read_spans
from jssm.formats.huggingface.settings import Settings, read_json
from jssm.formats.sources import Folder

_WRAPPERS = re.compile(r"^((base_model|_orig_mod|module|model|backbone)\.)+")
_PICKLES = re.compile(r".*(model.*\.bin|\.pt|\.pth|\.ckpt)")


def bare(name: str) -> str:
    """Drop the prefixes that depend on what wrapped a model when it was saved."""
    return _WRAPPERS.sub("", name)


def weight_files(folder: Folder, stem: str = "model") -> list[str]:
    """List the files that hold a checkpoint's weights, as transformers chooses them."""
    if (whole := f"{stem}.safetensors") in folder.files:
        return [whole]
    if (index := f"{whole}.index.json") in folder.files:
        values = read_json(folder, index)
        with blaming(folder.fetch(index)):
            names = Settings(values).key("weight_map", dict).values()
            if absent := [name for name in names if type(name) is not str or name not in folder.files]:
                raise ModelError(f"it lists {absent[0]!s:.100}, which {folder.name} lacks: download the rest")
        return sorted(set(names))
    if others := sorted(file for file in folder.files if file.endswith(".safetensors")):
        is_shard = len(others) > 1 or re.search(r"\d-of-\d", others[0])
        advice = AGAIN if is_shard else f"rename it {whole}, if it has transformers' names for its tensors"
        raise ModelError(f"{folder.name} has {others[0]}, but neither {whole} nor {index}: {advice}")
    if pickles := sorted(filter(_PICKLES.fullmatch, folder.files)):
        raise ModelError(
            f"{folder.name} has its weights only in {pickles[0]}, a pickle, which could run any code. "
            "Use a copy in safetensors, such as a repository that ends in -hf, or make one if you trust it: "
            "load it with transformers or PEFT, and call save_pretrained"
        )
    raise ModelError(f"{folder.name} has no {whole} or {index}: the checkpoint is incomplete")


def read_tensors(folder: Folder, files: list[str]) -> dict[str, Tensor]:
    """Say where each tensor lies, by its bare name."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        with blaming(path := folder.fetch(file)):
            for name, tensor in _read_header(path).items():
                if (other := tensors.setdefault(bare(name), tensor)) is not tensor:
                    raise ModelError(f"tensor {name:.200} is also in {other.path}")
            within_limit(len(tensors), "tensors")
    return tensors


def _read_header(path: Path) -> dict[str, Tensor]:
    with open_file(path) as file:
        start = file.read(64)
        if start[8:9] != b"{":
            raise ModelError(
                failed_download(start) or f"not a safetensors file: it starts with {start[:24]!r}"
            )
        size = within_limit(int.from_bytes(start[:8], "little"), "bytes in a string")
        try:
            safetensors.safe_open(path, "numpy")  # checks every type, shape and offset, but gives no offsets
        except safetensors.SafetensorError as error:
            raise ModelError(f"the file is cut short or damaged ({error!s:.200}): {AGAIN}") from None
        file.seek(8)
        entries = json.loads(file.read(size))
    entries.pop("__metadata__", None)
    if not all(isinstance(entry, dict) for entry in entries.values()):
        raise ModelError(f"the header is damaged: {AGAIN}")
    return {
        name: Tensor(entry["dtype"], tuple(entry["shape"]), 8 + size + entry["data_offsets"][0], path)
        for name, entry in entries.items()
    }


def require_floats(name: str, tensor: Tensor, shape: tuple[int, ...], needed_by: str) -> Tensor:
    if tensor.shape != shape:
        raise ModelError(
            f"{tensor.path}: tensor {name} has shape {tensor.shape!s:.100}, but {needed_by} needs {shape}"
        )
    if tensor.type not in packing.FLOATS:
        raise ModelError(
            f"{tensor.path}: tensor {name} has type {tensor.type}: use a copy in {', '.join(packing.FLOATS)}"
        )
    return tensor


def read_floats(name: str, tensor: Tensor, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Read a run of a tensor's weights, flat and in their own dtype."""
    dtype, stop = packing.FLOATS[tensor.type], math.prod(tensor.shape) if stop is None else stop
    return read_spans(name, tensor, [start * dtype.itemsize], (stop - start) * dtype.itemsize)[0].view(dtype)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], contents: Callable[[str], np.ndarray]) -> None:
    """Write one tensor at a time, as `contents` gives its floats. The library's writer needs all at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    # Wide types go first, so that every tensor is aligned.
    names, end = sorted(tensors, key=lambda name: tensors[name].type != "F32"), 0
    for name in names:
        offsets = end, (end := end + tensors[name].nbytes)
        header[name] = {"dtype": tensors[name].type, "shape": tensors[name].shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file, np.errstate(all="ignore"):
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            data = packing.quantize(kind := tensors[name].type, contents(name))
            if not packing.is_finite(kind, data):
                raise ValueError(f"{name} has weights that are not finite as {kind}: nothing is saved")
            file.write(data.data)
