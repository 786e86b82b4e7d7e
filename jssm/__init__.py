"""Mamba-family language models from GGUF files, as pure JAX functions `(state, inputs) -> (state, y)`."""

# These load on first use, so that the command's help does not wait for JAX.
__lazy_modules__ = [
    "jssm.analysis",
    "jssm.architectures",
    "jssm.architectures.conversion",
    "jssm.cache",
    "jssm.calls",
    "jssm.engine.engine",
    "jssm.engine.requests",
    "jssm.engine.sampling",
    "jssm.formats.gguf.adapters",
    "jssm.formats.gguf.saving",
    "jssm.formats.huggingface.saving",
    "jssm.formats.states",
    "jssm.kernels",
    "jssm.kernels.sampling",
    "jssm.layers.linear",
    "jssm.lora",
    "jssm.model",
    "jssm.pytree",
    "jssm.states",
    "jssm.text",
    "jssm.weights",
]

import jssm.analysis as analysis
import jssm.cache as cache
import jssm.kernels as kernels
from jssm import forks  # noqa: F401 (it must see every fork from now on)
from jssm.architectures import load
from jssm.architectures.conversion import save_pretrained
from jssm.calls import forward, prefill, step
from jssm.engine.engine import Engine
from jssm.engine.requests import Request
from jssm.engine.sampling import sample
from jssm.errors import ModelError
from jssm.formats.gguf.adapters import save_adapter
from jssm.formats.gguf.saving import save
from jssm.formats.huggingface.saving import save_peft_adapter
from jssm.formats.sources import DEMO
from jssm.formats.states import load_state, save_state
from jssm.kernels.sampling import Sampling
from jssm.layers.linear import Adapter
from jssm.lora import add_adapter, merge_adapters
from jssm.model import Model
from jssm.pytree import combine, partition
from jssm.states import init_state
from jssm.text import load_tokenizer
from jssm.weights import parameters, with_parameters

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
    "cache",
    "combine",
    "forward",
    "init_state",
    "kernels",
    "load",
    "load_state",
    "load_tokenizer",
    "merge_adapters",
    "parameters",
    "partition",
    "prefill",
    "sample",
    "save",
    "save_adapter",
    "save_peft_adapter",
    "save_pretrained",
    "save_state",
    "step",
    "with_parameters",
]
