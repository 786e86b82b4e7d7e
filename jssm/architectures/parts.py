"""Keys and tensors that several architectures read in the same way."""

import dataclasses
from collections.abc import Callable, Iterable

from jssm.formats.checkpoint import Checkpoint
from jssm.layers.base import Mixer, Norm
from jssm.model import Block, Model

ATTENTION_KEYS = (
    *("attention.key_length", "attention.value_length", "attention.sliding_window"),
    *("rope.dimension_count", "rope.freq_base"),
)
"""Harmless in a file without attention layers."""


@dataclasses.dataclass(frozen=True)
class ScanSizes:
    taps: int
    inner: int
    state: int
    rank: int  # of dt in Mamba-1; the head count elsewhere


def scan_sizes(file: Checkpoint, *, has_heads: bool, least_taps: int = 1) -> ScanSizes:
    others = (file.size(f"ssm.{key}") for key in ("inner_size", "state_size", "time_step_rank"))
    sizes = ScanSizes(file.size("ssm.conv_kernel", least=least_taps), *others)
    if has_heads:
        file.require("ssm.inner_size", sizes.inner % sizes.rank == 0, f"a multiple of the {sizes.rank} heads")
    return sizes


def width(file: Checkpoint) -> int:
    return file.size("embedding_length")


def eps(file: Checkpoint) -> float:
    return file.positive("attention.layer_norm_rms_epsilon")


def norm(file: Checkpoint, name: str, *shape: int) -> Norm:
    """The norm whose weight is `name`, as llama.cpp spells it, with or without `.weight`."""
    other = name.removesuffix(".weight") if name.endswith(".weight") else f"{name}.weight"
    found = other if not file.has(name) and file.has(other) else name
    return Norm(dataclasses.replace(file.array(found, *shape), saved_as=name), eps(file))


def layers(file: Checkpoint) -> list[str]:
    """Each layer's prefix."""
    return [f"blk.{i}." for i in range(file.layer_count)]


def pure_model(file: Checkpoint, mixer: Callable[[Checkpoint, str], Mixer]) -> Model:
    """A stack of one kind of mixer, with no attention or feed-forward layer."""
    for key in ("feed_forward_length", "attention.head_count", "attention.head_count_kv"):
        file.require(key, not any(file.per_layer(key, 0)), f"0 in {file.architecture}")
    file.ignore(*ATTENTION_KEYS)
    blocks = (Block(norm(file, at + "attn_norm.weight", width(file)), mixer(file, at)) for at in layers(file))
    return model(file, blocks)


def vocabulary_size(file: Checkpoint) -> int:
    tokens = file.metadata.get("tokenizer.ggml.tokens", list, [], of=str)
    size = file.size("vocab_size", len(tokens) or ...)
    file.require(
        "vocab_size", not tokens or size == len(tokens), f"the {len(tokens)} tokens of the vocabulary"
    )
    return size


def model(file: Checkpoint, blocks: Iterable[Block]) -> Model:
    file.ignore("context_length")
    shape = vocabulary_size(file), width(file)
    return Model(
        embedding=file.matrix("token_embd.weight", *shape, sensitive=True),
        blocks=tuple(blocks),
        norm=norm(file, "output_norm.weight", width(file)),
        head=file.matrix("output.weight", *shape, sensitive=True) if file.has("output.weight") else None,
    )
