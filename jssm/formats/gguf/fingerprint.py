"""A digest of everything that decides a model's results."""

import json
import weakref

import numpy as np
import xxhash

from jssm.formats.gguf.origin import origin_of, tensors_of
from jssm.formats.gguf.writer import stored_slabs, stored_type
from jssm.layers.attention import Attention
from jssm.lora import adapters_of, without_adapters
from jssm.machine import borrow_on_host
from jssm.model import Model
from jssm.pytree import nodes_of

_known: dict[int, str] = {}


def fingerprint(model: Model) -> str:
    """Files hold it, so it is taken over GGUF's names and bytes, not over how jssm keeps them.

    It is taken from the devices, a tensor at a time, since the weights or the file may have changed since
    loading. With several processes, all must call this.
    """
    if id(model) not in _known:
        model.require_weights()
        _known[id(model)] = _digest(model)
        weakref.finalize(model, _known.pop, id(model), None)
    return _known[id(model)]


def _digest(model: Model) -> str:
    origin, tensors = origin_of(model), tensors_of(without_adapters(model))
    values = origin.vouched(*origin.arithmetic_keys).values
    prefix, adapters = values["general.architecture"] + ".", adapters_of(model)
    keys = {key: values[key] for key in values if key.startswith(prefix) and "sliding_window" not in key}
    windows = [layer.window for layer in nodes_of(model, Attention)]
    scales = {name: [np.float32(each.scale).item() for each in some] for name, some in adapters.items()}
    digest = xxhash.xxh3_128(json.dumps([keys, windows, scales], sort_keys=True).encode())

    for name, some in adapters.items():
        for i, adapter in enumerate(some):
            tensors |= {f"{name}.lora_a.{i}": adapter.a, f"{name}.lora_b.{i}": adapter.b}
    for name in sorted(tensors):
        tensor_type = stored_type(tensors[name])
        digest.update(f"{name} {tensor_type}".encode())
        for slab in stored_slabs(borrow_on_host(tensors[name]), tensor_type):
            digest.update(np.ascontiguousarray(slab).data)
    return digest.hexdigest()
