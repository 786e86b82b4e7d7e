"""From one kind of file to the other."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jssm.architectures import open_checkpoint, read_model, with_placeholders
from jssm.architectures.folders import ConfigOnly
from jssm.errors import ModelError
from jssm.formats.gguf import packing
from jssm.formats.gguf.checkpoint import Placeholder
from jssm.formats.gguf.origin import origin_of, tensors_of
from jssm.formats.gguf.reader import Header, Tensor
from jssm.formats.gguf.saving import require_model_path
from jssm.formats.gguf.weights import SLAB, read_array, read_rows, reading_threads
from jssm.formats.gguf.writer import require_writable, write_gguf
from jssm.formats.huggingface import families
from jssm.formats.huggingface.configs import described_config, source_config
from jssm.formats.huggingface.families.parts import Links
from jssm.formats.huggingface.links import as_stack
from jssm.formats.huggingface.saving import matrix_types, replacing_checkpoint, write_json, write_weights
from jssm.formats.huggingface.settings import as_float32, read_json
from jssm.formats.sources import Source, local_folder
from jssm.layers.linear import Linear
from jssm.model import Model
from jssm.pytree import nodes_of
from jssm.text import Tokenizer
from jssm.text.huggingface.reading import GENERATION, read_vocabulary
from jssm.text.huggingface.writing import FILES, generation_ids, has_vocabulary, write_tokenizer


def convert(source: Source, path: Source, matrix_type: str | None = None) -> Header:
    """Write a GGUF file, holding one tensor at a time, and give its keys and tensors."""
    if matrix_type:
        require_writable(matrix_type)
    require_model_path(path)
    file = open_checkpoint(read_model(source))
    if Path(path).expanduser().resolve() in {each.path.resolve() for each in file.tensors.values()}:
        raise ValueError(f"{path} is the model to convert: choose another name")
    file.matrix_type = matrix_type
    origin = origin_of(with_placeholders(file))
    if file.metadata.get("tokenizer.ggml.tokens", list, []):
        Tokenizer(file.metadata)  # so that a file with a broken vocabulary is not written
    wanted, matrices = {each.name: each for each in origin.placeholders}, set(origin.projections)
    tensors = {
        name: Tensor(x.read_as if name in matrices else "F32", x.stored_shape) for name, x in wanted.items()
    }

    def contents(name: str) -> np.ndarray:
        if name not in matrices:
            return read_array(wanted[name])
        experts, rows, columns = as_stack(wanted[name].shape)
        data = np.empty((experts * rows, packing.row_bytes(tensors[name].type, columns)), np.uint8)

        def fill(first: int) -> None:
            data[first : first + step] = read_rows(wanted[name], first, min(first + step, len(data)))

        list(threads.map(fill, range(0, len(data), step := max(SLAB // columns, 1))))
        return data

    metadata = file.metadata.updated({"general.file_type": None} if matrix_type else {})
    with reading_threads() as threads:
        write_gguf(path, metadata, tensors, contents)
    return Header(Path(path), metadata, tensors)


def save_pretrained(path: Source, model: Model, *, matrix_type: str | None = None) -> None:
    """Write a model, with its tokenizer, as a folder that transformers loads.

    Matrices keep their type, and quantized ones become F32, unless `matrix_type` is "F32", "F16" or "BF16".
    It replaces only another checkpoint, and leaves the folder's other files.
    """
    if matrix_type and matrix_type not in packing.FLOATS:
        raise ValueError(
            f"a folder's matrix_type must be one of {', '.join(packing.FLOATS)}, not {matrix_type!r}"
        )
    model.require_weights()
    if any(linear.adapters for linear in nodes_of(model, Linear)):
        raise ValueError(
            "a model's folder cannot hold adapters: merge them, or write them with save_peft_adapter"
        )
    tensors_of(model)  # refuses a model whose layers have changed
    config, links = _config_and_links(model)
    types = {name: matrix_type or own for name, own in matrix_types(model, links, config).items()}
    dtype = packing.FLOATS[min(types.values()) if len(set(types.values())) == 1 else "F32"]
    # `auto_map` names code that is not written here, which only PLaMo cannot do without.
    dropped = "torch_dtype", *["auto_map"] * (config["model_type"] != "plamo2")
    config = {key: value for key, value in config.items() if key not in dropped} | {"dtype": dtype.name}

    metadata, old = origin_of(model).vouched("tokenizer."), local_folder(path)
    tokenizer = Tokenizer(metadata) if "tokenizer.ggml.tokens" in metadata.values else None
    ids = generation_ids(tokenizer) if tokenizer else {}
    if old and not tokenizer:
        try:
            read_vocabulary(old, model.vocabulary_size)
        except ModelError as error:
            raise ValueError(
                f"this model has no tokenizer, and the one in {path} does not fit it ({error}): "
                "choose another name"
            ) from None
    elif old and has_vocabulary(old, metadata):
        tokenizer = None  # the folder's own files say more than ours would
    with replacing_checkpoint(path, "model", FILES if tokenizer else ()) as folder:
        write_weights(folder / "model.safetensors", model, links, types)
        write_json(folder / "config.json", ids | config)
        if tokenizer:
            write_tokenizer(folder, tokenizer)
            write_json(folder / GENERATION, (read_json(old, GENERATION, optional=True) if old else {}) | ids)


def _config_and_links(model: Model) -> tuple[dict[str, Any], Links]:
    """Give a config that translates back to this very model: the one it came with, if that still does."""
    problem = "one of its tensors or settings has no place there"
    for config in filter(None, (source_config(model), described_config(model))):
        try:
            translation = families.translate(config)
            if _arithmetic(with_placeholders(ConfigOnly(translation))) == _arithmetic(model):
                return config, translation.links
        except ModelError as error:
            problem = str(error)
    if model.max_length:
        problem = "its attention window is unknown, so load it with sliding_window"
    raise ValueError(f"no config.json describes this model ({problem}): write it with save")


def _arithmetic(model: Model) -> object:
    """Give a model's layers, settings and tensors' names, as a value to compare."""

    def plain(node: Any) -> object:
        if isinstance(node, Placeholder):
            return node.name, node.shape
        if dataclasses.is_dataclass(node):
            return type(node), [plain(value) for name, value in vars(node).items() if name != "compute_dtype"]
        if isinstance(node, tuple):
            return list(map(plain, node))
        return as_float32(node) if isinstance(node, float) else node

    return plain(jax.tree.unflatten(origin_of(model).structure, origin_of(model).placeholders))
