"""Reading PEFT's LoRA adapters, as the GGUF adapters that they amount to."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from jssm.errors import ModelError
from jssm.formats.gguf import packing
from jssm.formats.gguf.checkpoint import Placeholder
from jssm.formats.gguf.origin import origin_of
from jssm.formats.gguf.reader import Header, Metadata, Tensor, blaming
from jssm.formats.gguf.weights import Computed
from jssm.formats.huggingface.configs import links_of
from jssm.formats.huggingface.links import Link, as_stack
from jssm.formats.huggingface.settings import Settings, read_json
from jssm.formats.huggingface.tensors import bare, read_floats, read_tensors, require_floats, weight_files
from jssm.formats.patterns import compile_pattern, time_limit
from jssm.formats.sources import Folder
from jssm.lora import EMBEDDING
from jssm.model import Model

CONFIG, STEM = "adapter_config.json", "adapter_model"
MERGE = "merge it with PEFT's merge_and_unload, and load the result"

_HARMLESS = (
    *("_*", "*_version", "auto_mapping", "base_model_name_or_path", "revision", "task_type"),
    *("inference_mode", "unsloth_*"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "loftq_config"),
    # The tensors show what these chose.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _InMemory(Computed):
    array: np.ndarray = dataclasses.field(compare=False)

    def rows(self, first: int, end: int, tensor_type: str) -> np.ndarray:
        return packing.quantize(tensor_type, self.array.reshape(-1, self.shape[-1])[first:end])


def pair_names(module: str, is_embedding: bool) -> tuple[str, ...]:
    return tuple(
        f"{module}.lora_embedding_{x}" if is_embedding else f"{module}.lora_{x}.weight" for x in "AB"
    )


def read_peft(folder: Folder, model: Model) -> Header:
    """Give an adapter's tensors under GGUF's names, with each module's own scale folded into its b."""
    if CONFIG not in folder.files and "config.json" in folder.files:
        raise ModelError(f"{folder.name} has no {CONFIG}: it is a model, not an adapter")
    origin, values, links = origin_of(model), read_json(folder, CONFIG), links_of(model)
    arrays: dict[str, np.ndarray] = {}
    with blaming(path := folder.fetch(CONFIG)):
        adapter = _Adapter(Settings(values))
    adapter.stored = read_tensors(folder, weight_files(folder, STEM))
    for each in origin.placeholders:
        if each.name in origin.projections and each.name in links:
            arrays |= adapter.pair(each, links[each.name])
        elif "_norm" in each.name and each.name in links:
            arrays |= adapter.norm(each, links[each.name])
    for name in sorted(adapter.stored.keys() - adapter.used):
        raise ModelError(
            f"{adapter.stored[name].path}: jssm cannot apply tensor {name:.200} to this model: {MERGE}"
        )
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": adapter.alpha}
    tensors: dict[str, Tensor] = {name: _InMemory("F32", x.shape, array=x) for name, x in arrays.items()}
    architecture = origin.metadata.values["general.architecture"]
    return Header(path.parent, Metadata({"general.architecture": architecture} | keys), tensors)


class _Adapter:
    def __init__(self, config: Settings) -> None:
        config.only("peft_type", "LORA")
        config.only("bias", "none")
        # The other initializations change the base model's weights too.
        config.only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        self.alpha, self._is_stabilized = config.positive("lora_alpha", 8.0), config.flag("use_rslora")
        self._rank_of = _by_module(config, "rank_pattern", Settings.size, config.size("r", 8))
        self._alpha_of = _by_module(config, "alpha_pattern", Settings.positive, self.alpha)
        # Each variant of LoRA, such as DoRA, has a setting that is empty unless it is used.
        unused = [key for key, value in config.keys.items() if not value and key.isidentifier()]
        config.ignore(*_HARMLESS, *unused)
        config.refuse_other_keys(advice=f": {MERGE}")
        self.stored: dict[str, Tensor] = {}
        self.used: set[str] = set()

    def pair(self, weight: Placeholder, link: Link) -> dict[str, np.ndarray]:
        modules = [bare(name).removesuffix(".weight") for name in link.names(weight.shape)]
        names = [pair_names(module, weight.name == EMBEDDING) for module in modules]
        *stack, rows, columns = link.stored_shape(weight.shape)
        if stack or not any(name in self.stored for pair in names for name in pair):
            return {}
        if (base := f"{modules[0]}.base_layer.weight") in self.stored:  # PEFT keeps a copy of an embedding
            self.used.add(base)
            require_floats(base, self.stored[base], (rows, columns), "the model")
        rank, height = self._rank_of(modules[0]), weight.shape[-2]
        scale = self._alpha_of(modules[0]) / self.alpha * (math.sqrt(rank) if self._is_stabilized else 1)
        if weight.name == EMBEDDING:
            a, b = self._read(names[0][0], (rank, rows)).T, self._read(names[0][1], (columns, rank))
            b = b * np.float32(scale * link.multipliers[0])
        else:
            a = np.stack([self._read(name, (rank, columns)) for name, _ in names])
            b = np.stack([self._read(name, (rows, rank))[link.order(height)] for _, name in names])
            b = b * link.factors(height) * np.float32(scale)
            a, b = (each.reshape(*weight.shape[:-2], *each.shape[1:]) for each in (a, b))
        return {f"{weight.name}.lora_a": a, f"{weight.name}.lora_b": b}

    def norm(self, weight: Placeholder, link: Link) -> dict[str, np.ndarray]:
        if bare(link.name) not in self.stored:
            return {}
        theirs = self._read(bare(link.name), link.stored_shape(weight.shape))
        theirs = theirs.reshape(as_stack(weight.shape)[1:])
        return {weight.name: link.forward(theirs, link.factors(len(theirs))).reshape(weight.shape)}

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self.stored:
            raise ModelError(
                f"{next(iter(self.stored.values())).path} lacks tensor {name}, half of a LoRA pair"
            )
        self.used.add(name)
        tensor = require_floats(name, self.stored[name], shape, f"the model, with the rank in {CONFIG},")
        return read_floats(name, tensor).reshape(shape).astype(np.float32)


def _by_module[T](
    config: Settings, key: str, read: Callable[[Settings, str], T], usual: T
) -> Callable[[str], T]:
    """Give a function from a module to its value: that of the first pattern that fits the end of its name."""
    given = Settings(config.key(key, dict, {}))
    values = [(compile_pattern(rf"(.*\.)?({pattern})"), read(given, pattern)) for pattern in given.keys]

    def value_of(module: str) -> T:
        names = module, f"model.{module}", f"backbone.{module}"
        with time_limit(module) as timeout:
            for pattern, value in values:
                if any(pattern.fullmatch(name, timeout=timeout) for name in names):
                    return value
        return usual

    return value_of
