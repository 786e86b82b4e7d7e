"""The keys and tensors of an attention layer."""

from collections.abc import Callable
from typing import Any

from jssm.architectures import parts
from jssm.formats.checkpoint import Checkpoint
from jssm.layers.attention import Attention, Rotary


def key_heads(file: Checkpoint, i: int) -> int:
    """0 if layer `i` has no attention."""
    heads = file.per_layer("attention.head_count")
    return file.per_layer("attention.head_count_kv", heads[i])[i]


def mixer(
    file: Checkpoint,
    i: int,
    *,
    rotary: Callable[[Checkpoint, int], Rotary] | None = None,
    scale: float = 0.0,
    fused: bool = False,
    window: Any = ...,
) -> Attention:
    """`rotary` is given the head width. A `scale` of 0 is the usual one."""
    layer, width = f"blk.{i}.", parts.width(file)
    heads, groups = file.per_layer("attention.head_count")[i], key_heads(file, i)
    file.require("attention.head_count_kv", groups, "at least 1")
    file.require("attention.head_count", heads and heads % groups == 0, f"a multiple of {groups} key heads")
    size = file.size("attention.key_length", width // heads)
    same = file.size("attention.value_length", size) == size
    file.require("attention.value_length", same, f"{size}, as for keys")
    file.require("attention.causal", file.key("attention.causal", bool, True), "true")

    rows, biases = {"q": heads * size, "k": groups * size, "v": groups * size}, None
    if fused or file.has(layer + "attn_qkv.weight"):
        if not file.has(layer + "attn_qkv.bias") and any(file.has(f"{layer}attn_{x}.bias") for x in rows):
            biases = tuple(file.array(f"{layer}attn_{x}.bias", count) for x, count in rows.items())
        rows = {"qkv": sum(rows.values())}
    return Attention(
        qkv_projs=tuple(
            file.linear(f"{layer}attn_{x}", count, width, bias=True) for x, count in rows.items()
        ),
        qkv_biases=biases,
        out_proj=file.linear(layer + "attn_output", width, heads * size, bias=True),
        heads=heads,
        key_heads=groups,
        scale=scale or size**-0.5,
        window=window_of(file) if window is ... else window,
        rotary=rotary(file, size) if rotary else None,
    )


def rotary(file: Checkpoint, head_width: int) -> Rotary:
    turned = file.size("rope.dimension_count", head_width)
    fits = turned % 2 == 0 and turned <= head_width
    file.require("rope.dimension_count", fits, f"even, and {head_width} at most")
    scaling = file.key("rope.scaling.type", str, "linear")
    file.require("rope.scaling.type", scaling in ("none", "linear"), "none or linear")
    base, stretch = file.positive("rope.freq_base", 10000.0), file.factor("rope.scaling.factor")
    file.ignore("rope.scaling.finetuned", "rope.scaling.original_context_length")
    file.refuse_other_keys("rope.")
    return Rotary(turned, base, stretch if scaling == "linear" else 1.0)


def window_of(file: Checkpoint, default: int | None = None, source: str = "none given") -> int | None:
    window = default
    if file.key("attention.sliding_window", int, None) is not None:
        window, source = (
            file.size("attention.sliding_window", least=0) or None,
            "from attention.sliding_window",
        )
    seen = f"{window:,} earlier tokens and the current one" if window else "all earlier tokens"
    file.notes["attention window"] = f"{seen} ({source})"
    return window
