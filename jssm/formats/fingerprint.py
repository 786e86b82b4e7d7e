"""A digest of everything that decides a model's results."""

import json
import weakref

import jax
import numpy as np
import xxhash

from jssm.formats.adapters import adapters_of, without_adapters
from jssm.formats.origin import on_host, tensors_of
from jssm.formats.writer import stored_bytes, stored_type
from jssm.layers.attention import Attention
from jssm.model import Model

_known: dict[int, str] = {}


def fingerprint(model: Model) -> str:
    """Files hold it, so it is taken over GGUF's names and bytes, not over how jssm keeps them."""
    if id(model) not in _known:
        _known[id(model)] = _digest(on_host(model))
        weakref.finalize(model, _known.pop, id(model), None)
    return _known[id(model)]


def _digest(model: Model) -> str:
    values = model.origin.metadata.values
    prefix, adapters = values["general.architecture"] + ".", adapters_of(model)
    keys = {key: values[key] for key in values if key.startswith(prefix) and "sliding_window" not in key}
    layers = jax.tree.leaves(model, lambda node: isinstance(node, Attention))
    windows = [layer.window for layer in layers if isinstance(layer, Attention)]
    scales = {name: [np.float32(each.scale).item() for each in some] for name, some in adapters.items()}
    digest = xxhash.xxh3_128(json.dumps([keys, windows, scales], sort_keys=True).encode())

    tensors = {slot.name: weights for slot, weights in tensors_of(without_adapters(model))}
    for name, some in adapters.items():
        for i, adapter in enumerate(some):
            tensors |= {f"{name}.lora_a.{i}": adapter.a, f"{name}.lora_b.{i}": adapter.b}
    for name in sorted(tensors):
        tensor_type = stored_type(tensors[name])
        digest.update(f"{name} {tensor_type}".encode())
        digest.update(np.ascontiguousarray(stored_bytes(tensors[name], tensor_type)).data)
    return digest.hexdigest()
