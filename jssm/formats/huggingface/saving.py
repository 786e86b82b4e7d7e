"""Writing a model's weights as a checkpoint's, and its adapters as PEFT's."""

import collections
import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jssm.errors import ModelError
from jssm.formats.gguf import packing
from jssm.formats.gguf.adapters import joined_adapters
from jssm.formats.gguf.origin import origin_of, tensors_of
from jssm.formats.gguf.reader import Tensor
from jssm.formats.gguf.weights import is_matrix
from jssm.formats.gguf.writer import stored_bytes, stored_type
from jssm.formats.huggingface import adapters, families
from jssm.formats.huggingface.configs import adapted_config
from jssm.formats.huggingface.families.parts import Links
from jssm.formats.huggingface.links import as_stack
from jssm.formats.huggingface.tensors import weight_files, write_tensors
from jssm.formats.replacing import copy_permissions
from jssm.formats.sources import Source, local_folder
from jssm.lora import EMBEDDING, adapter_scale
from jssm.machine import borrow_on_host
from jssm.model import Model

PEFT_LACKS = {
    "ssm_out": ("mamba", "falcon_mamba", "mamba2", "falcon_h1", "nemotron_h"),  # it refuses these
    "ssm_dt": ("mamba", "falcon_mamba", "jamba"),  # transformers reads the weight, and so skips an adapter
}


@contextlib.contextmanager
def replacing_checkpoint(path: Source, stem: str, stale: tuple[str, ...] = ()) -> Iterator[Path]:
    """Give a folder to write in, whose files move to `path` only if all goes well.

    `path` must be new, empty, or hold weights of this `stem`. They and `stale` files go, and others stay.
    """
    target = Path(path).expanduser().resolve()
    old, folder = [], local_folder(target)
    if folder and folder.files:
        with contextlib.suppress(ModelError):
            old = [*weight_files(folder, stem), f"{stem}.safetensors.index.json", *stale]
    if target.suffix in (".gguf", ".safetensors"):
        raise ValueError(f"this writes a folder, and the name {target.name} promises a file: choose another")
    if target.exists() and not old and (not folder or folder.files):
        raise FileExistsError(
            f"{target} exists and has no {stem}.safetensors: choose another name, or remove it"
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target if folder else target.parent) as temporary:
        yield Path(temporary)
        written = {file.name: file for file in Path(temporary).iterdir()}
        for file in written.values():
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        target.mkdir(exist_ok=True)
        for name, file in written.items():
            if (target / name).exists():
                copy_permissions(target / name, file)
            file.replace(target / name)
        for name in set(old) - written.keys():
            (target / name).unlink(missing_ok=True)


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")


def matrix_types(model: Model, links: Links, config: Mapping[str, Any]) -> dict[str, str]:
    """Give the float type that holds each matrix: F32 for a quantized one."""
    was_bf16, types = "bfloat16" in (config.get("dtype"), config.get("torch_dtype")), {}
    for name, weights in tensors_of(model).items():
        if is_matrix(weights) and "ffn_gate_inp" not in name:
            own = stored_type(weights)
            is_folded = own == "F16" and was_bf16 and not links[name].is_exact  # see `links.linked`
            types[name] = "BF16" if is_folded else own if own in packing.FLOATS else "F32"
    return types


def write_weights(path: Path, model: Model, links: Links, types: Mapping[str, str]) -> None:
    """Write a safetensors file. Tensors that `types` leaves out are F32."""
    weights, sources = tensors_of(model), collections.defaultdict(list)
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        for expert, theirs in enumerate(links[name].names(weight.shape)):
            kind = types.get(name, "F32")
            kind = "F32" if theirs in tensors and tensors[theirs].type != kind else kind
            tensors[theirs] = Tensor(kind, links[name].stored_shape(weight.shape))
            sources[theirs].append((name, slice(expert, expert + 1 if "{}" in links[name].name else None)))

    @functools.lru_cache(maxsize=1)  # a stack's experts are written one after another
    def floats(name: str) -> np.ndarray:
        kind = stored_type(weights[name])
        stored = np.ascontiguousarray(stored_bytes(borrow_on_host(weights[name]), kind)).view(np.uint8)
        values = (
            stored.view(packing.FLOATS[kind]) if kind in packing.FLOATS else packing.dequantize(kind, stored)
        )
        return links[name].backward(values.reshape(as_stack(weights[name].shape)))

    def contents(theirs: str) -> np.ndarray:
        halves = [(links[name], floats(name)[experts]) for name, experts in sources[theirs]]
        link, first = halves[0]
        if link.half is None and not link.zipped:
            return first
        count, rows, columns = first.shape
        whole = np.empty((count, rows * len(halves), columns), np.float32)
        for link, half in halves:
            whole[:, link.order(rows)] = half
        return whole

    write_tensors(path, tensors, contents)


def save_peft_adapter(path: Source, model: Model) -> None:
    """Write the model's adapters as one folder that PEFT loads, with the effect that they have now.

    It refuses projections that PEFT cannot adapt, and replaces only another such adapter.
    """
    (alpha, pairs), config = joined_adapters(model), adapted_config(model)
    if origin_of(model).adapted_norms:
        raise ValueError("this model's adapters change its norms, which only save_adapter can write")
    links, modules = families.translate(config).links, collections.defaultdict(list)
    _require_adaptable(pairs, links, config["model_type"])
    for name, (a, b) in pairs.items():
        link, rank = links[name], b.shape[-1]
        if name == EMBEDDING:
            a, theirs = a.T, b / np.float32(link.multipliers[0])
        else:
            theirs = np.zeros(link.stored_shape(b.shape), np.float32)
            theirs[link.order(len(b))] = link.backward(b[None])[0]
        module = link.name.removesuffix(".weight")
        if config["model_type"] == "nemotron_h":  # transformers renames it on loading
            module = module.replace("backbone.", "model.")
        modules[module, name == EMBEDDING].append((a, theirs, adapter_scale(alpha, rank)))

    arrays, ranks = {}, {}
    for (module, is_embedding), terms in modules.items():  # a gate and an up projection may share a module
        rank = ranks[module] = sum(len(a) for a, _, _ in terms)
        a_name, b_name = adapters.pair_names(f"base_model.model.{module}", is_embedding)
        arrays[a_name] = np.concatenate([a for a, _, _ in terms])
        arrays[b_name] = np.concatenate(
            [b * (scale * rank / (abs(alpha) or 1)) for _, b, scale in terms], axis=1
        )
    ((usual, _),) = collections.Counter(ranks.values()).most_common(1)
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": usual, "lora_alpha": abs(alpha) or 1}
    settings |= {
        "target_modules": list(ranks),
        "rank_pattern": {k: v for k, v in ranks.items() if v != usual},
    }
    with replacing_checkpoint(path, adapters.STEM) as folder:
        tensors = {name: Tensor("F32", array.shape) for name, array in arrays.items()}
        write_tensors(folder / f"{adapters.STEM}.safetensors", tensors, arrays.__getitem__)
        write_json(folder / adapters.CONFIG, settings)


def is_adaptable(name: str, links: Links, model_type: str) -> bool:
    """Say whether PEFT can apply an adapter to the projection of this GGUF name."""
    target = name.split(".")[-2]
    is_linear = name in links and not target.endswith(("_exps", "_inp"))
    return is_linear and model_type not in PEFT_LACKS.get(target, ())


def _require_adaptable(names: Iterable[str], links: Links, model_type: str) -> None:
    targets = {name: name.split(".")[-2] for name in names}
    if refused := {target for name, target in targets.items() if not is_adaptable(name, links, model_type)}:
        others = sorted(set(targets.values()) - refused)
        raise ValueError(
            f"PEFT cannot apply an adapter to {' or '.join(sorted(refused))} in a {model_type}: "
            f"choose other targets{f', such as {others}' if others else ''}, "
            "write it with save_adapter, or merge it into the model"
        )
