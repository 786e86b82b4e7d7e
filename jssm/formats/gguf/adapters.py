"""LoRA adapters: reading them onto a model, and writing them."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jssm.errors import ModelError
from jssm.formats.gguf.checkpoint import Checkpoint, Placeholder
from jssm.formats.gguf.origin import TENSORS, origin_of, tensors_of
from jssm.formats.gguf.reader import Header, Metadata, Tensor, read_header
from jssm.formats.gguf.weights import placeholder_of
from jssm.formats.gguf.writer import require_gguf_name, write_gguf
from jssm.formats.huggingface.adapters import read_peft
from jssm.formats.replacing import require_replaceable
from jssm.formats.sources import Locator, Source
from jssm.kernels import Matrix
from jssm.layers.linear import Adapter
from jssm.lora import (
    EMBEDDING,
    adapter_scale,
    adapter_shapes,
    adapters_of,
    attach,
    projections_by_name,
    without_adapters,
)
from jssm.machine import to_host
from jssm.model import Model

Lora = Source | tuple[Source, float]
"""An adapter's file or folder, with its scale if that is not 1."""


def with_adapters(abstract: Model, lora: Source | Iterable[Lora], locator: Locator) -> Model:
    """Add placeholders for each adapter's weights, after every check that it fits."""
    for source, scale in _with_scales(lora):
        folder = locator.folder(source)
        header = read_peft(folder, abstract) if folder else read_header(locator.locate(source))
        try:
            abstract = attach(abstract, _read(header, abstract, scale))
            abstract = _blend_norms(abstract, header, scale)
        except ModelError as error:
            raise ModelError(f"adapter {header.path} cannot be applied: {error}") from None
    return abstract


def joined_adapters(model: Model) -> tuple[float, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """Give an alpha, and for each adapted projection one a and b with the effect of all its adapters."""
    if not (adapted := {name: to_host(some) for name, some in adapters_of(model).items()}):
        raise ValueError("this model has no adapter to save: load it with lora=, or use add_adapter")
    first = next(iter(adapted.values()))[0]
    alpha, pairs = float(np.float32(first.scale * first.b.shape[-1])), {}
    for name, adapters in adapted.items():
        scale = adapter_scale(alpha, sum(each.b.shape[-1] for each in adapters))
        a = np.concatenate([each.a.to_array() for each in adapters], axis=-1 if name == EMBEDDING else -2)
        b = np.concatenate([each.b.to_array() * (each.scale / scale) for each in adapters], axis=-1)
        pairs[name] = a, b
    return alpha, pairs


def save_adapter(path: Source, model: Model) -> None:
    """Write the model's adapters as one GGUF adapter that has, at scale 1, the effect they have now."""
    alpha, pairs = joined_adapters(model := to_host(model))
    require_gguf_name(path)
    require_replaceable(path, "an adapter", lambda path: _is_adapter(read_header(path).metadata))
    arrays = {f"{name}.lora_{x}": half for name in pairs for x, half in zip("ab", pairs[name], strict=True)}
    if norms := origin_of(model).adapted_norms:
        tensors = tensors_of(without_adapters(model))
        arrays |= {name: np.asarray(weight) for name, weight in tensors.items() if name in norms}
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
    metadata = Metadata({"general.architecture": _architecture(model)} | keys)
    write_gguf(
        path, metadata, {name: Tensor("F32", x.shape) for name, x in arrays.items()}, arrays.__getitem__
    )


def _with_scales(lora: Source | Iterable[Lora]) -> list[tuple[Source, float]]:
    is_source: Callable[[object], bool] = lambda each: isinstance(each, str | os.PathLike)  # noqa: E731
    items: Any = [lora] if is_source(lora) else lora.items() if isinstance(lora, Mapping) else lora
    pairs = [(each, 1.0) if is_source(each) else each for each in items]
    for pair in pairs:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and is_source(pair[0])
        if not (is_pair and isinstance(pair[1], numbers.Real) and math.isfinite(pair[1])):
            raise ValueError(f"each item of lora must be a file, or a file and a finite scale, not {pair!r}")
    return [(source, float(scale)) for source, scale in pairs]


def _is_adapter(keys: Metadata) -> bool:
    return (keys.get("general.type", str, "model"), keys.get("adapter.type", str, "")) == ("adapter", "lora")


def _read(header: Header, model: Model, scale: float) -> dict[str, Adapter]:
    keys, named = header.metadata, projections_by_name(model)
    if not _is_adapter(keys):
        raise ModelError("it is not a LoRA adapter")
    if (theirs := keys.get("general.architecture", str)) != _architecture(model):
        raise ModelError(f"it was made for {theirs}, and the model is {_architecture(model)}")
    if "adapter.alora.invocation_tokens" in keys.values:
        raise ModelError("it has adapter.alora.invocation_tokens, and activated LoRA is not supported")
    alpha = keys.get("adapter.lora.alpha", float, 0.0)
    if not math.isfinite(alpha):
        raise ModelError(f"key adapter.lora.alpha is {alpha}")

    file, adapters = Checkpoint(keys, header.tensors), {}
    for tensor, found in header.tensors.items():
        name, _, half = tensor.rpartition(".")
        if _is_norm(tensor):
            continue
        if half not in ("lora_a", "lora_b"):
            raise ModelError(f"tensor {tensor} is not half of a LoRA pair")
        if name not in named:
            raise ModelError(f"it adapts {name}, and the model has no such projection")
        if name not in adapters:
            axis = -1 if half == "lora_b" or name == EMBEDDING else -2
            rank = max((1, 1, *found.shape)[axis], 1)
            a, b = adapter_shapes(name, named[name], rank)
            pair = _trainable(file, f"{name}.lora_a", a), _trainable(file, f"{name}.lora_b", b)
            adapters[name] = Adapter(*pair, scale * adapter_scale(alpha, rank))
    if not adapters:
        raise ModelError("it adapts nothing")
    return adapters


def _is_norm(name: str) -> bool:
    return name.removesuffix(".weight").endswith("_norm")


def _blend_norms(abstract: Model, header: Header, scale: float) -> Model:
    """An adapter holds a norm's weight whole. The model's moves towards it by `scale` of the difference."""
    if not (norms := list(filter(_is_norm, header.tensors))):
        return abstract
    file, blends = Checkpoint(header.metadata, header.tensors), {}
    own = {
        placeholder.name.removesuffix(".weight"): placeholder
        for placeholder in origin_of(abstract).placeholders
    }
    for name in norms:
        if not (placeholder := own.get(name.removesuffix(".weight"))):
            raise ModelError(f"it adapts {name}, and the model has no such norm")
        blends[placeholder.name] = file.array(name, *placeholder.shape), scale

    def blend(placeholder: Placeholder) -> Placeholder:
        return (
            dataclasses.replace(placeholder, blends=(*placeholder.blends, blends[placeholder.name]))
            if placeholder.name in blends
            else placeholder
        )

    origin = origin_of(abstract)
    origin = dataclasses.replace(origin, adapted_norms=origin.adapted_norms.union(blends))
    return dataclasses.replace(jax.tree.map(blend, abstract), origin=origin)


def _trainable(file: Checkpoint, name: str, shape: tuple[int, ...]) -> Matrix:
    placeholder: Any = dataclasses.replace(placeholder_of(file.matrix(name, *shape)), converted="F32")
    return Matrix(placeholder, shape)


def _architecture(model: Model) -> str:
    return origin_of(model).vouched("general.architecture", TENSORS).get("general.architecture", str)
