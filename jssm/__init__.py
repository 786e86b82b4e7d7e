"""Mamba-family language models from GGUF files, as pure JAX functions `(state, inputs) -> (state, y)`."""

import importlib
from typing import TYPE_CHECKING

from jssm import forks  # noqa: F401 (it must see every fork from now on)
from jssm.errors import ModelError
from jssm.formats.sources import DEMO

if TYPE_CHECKING:
    from jssm import analysis, kernels
    from jssm.architectures import load
    from jssm.calls import forward, prefill, step
    from jssm.engine.engine import Engine
    from jssm.engine.requests import Request
    from jssm.engine.sampling import sample
    from jssm.formats.gguf.adapters import save_adapter
    from jssm.formats.gguf.saving import save
    from jssm.formats.states import load_state, save_state
    from jssm.kernels.sampling import Sampling
    from jssm.layers.linear import Adapter
    from jssm.lora import add_adapter
    from jssm.model import Model
    from jssm.pytree import combine, partition
    from jssm.states import init_state
    from jssm.text import load_tokenizer

__all__ = [
    "DEMO",
    "Adapter",
    "Engine",
    "Model",
    "ModelError",
    "Request",
    "Sampling",
    "add_adapter",
    "analysis",
    "combine",
    "forward",
    "init_state",
    "kernels",
    "load",
    "load_state",
    "load_tokenizer",
    "partition",
    "prefill",
    "sample",
    "save",
    "save_adapter",
    "save_state",
    "step",
]

# Names load on first use, so that the command's help does not wait for JAX.
_HOMES = {
    "architectures": ("load",),
    "formats.gguf.adapters": ("save_adapter",),
    "lora": ("add_adapter",),
    "formats.gguf.saving": ("save",),
    "formats.states": ("load_state", "save_state"),
    "engine.requests": ("Request",),
    "layers.linear": ("Adapter",),
    "pytree": ("combine", "partition"),
    "engine.engine": ("Engine",),
    "calls": ("forward", "prefill", "step"),
    "engine.sampling": ("sample",),
    "kernels.sampling": ("Sampling",),
    "model": ("Model",),
    "states": ("init_state",),
    "text": ("load_tokenizer",),
}


def __getattr__(name: str) -> object:
    if name in ("analysis", "kernels"):
        return importlib.import_module(f"jssm.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"jssm.{home}"), name))
    raise AttributeError(f"module 'jssm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
