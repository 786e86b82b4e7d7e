"""The keys and tensors of an attention layer."""

import dataclasses
from collections.abc import Callable
from types import EllipsisType

from jssm.architectures import parts
from jssm.formats.gguf.checkpoint import Checkpoint
from jssm.layers.attention import Attention, Rotary
from jssm.layers.linear import FusedLinear, SeparateLinears


def num_kv_heads(file: Checkpoint, i: int) -> int:
    """Count them; 0 if layer `i` has no attention."""
    heads = file.per_layer("attention.head_count")
    return file.per_layer("attention.head_count_kv", heads[i])[i]


def mixer(
    file: Checkpoint,
    i: int,
    *,
    rotary: Callable[[Checkpoint, int], Rotary] | None = None,
    scale: float = 0.0,
    fused: bool = False,
    window: int | EllipsisType | None = ...,
) -> Attention:
    """`rotary` is given the head width. A `scale` of 0 is the usual one."""
    layer, width = f"blk.{i}.", parts.width(file)
    heads, groups = file.per_layer("attention.head_count")[i], num_kv_heads(file, i)
    file.require("attention.head_count_kv", groups, "at least 1")
    file.require("attention.head_count", heads and heads % groups == 0, f"a multiple of {groups} key heads")
    size = file.size("attention.key_length", width // heads)
    same = file.size("attention.value_length", size) == size
    file.require("attention.value_length", same, f"{size}, as for keys")
    file.require("attention.causal", file.key("attention.causal", bool, True), "true")

    return Attention(
        qkv_proj=_qkv(file, layer, {"q": heads * size, "k": groups * size, "v": groups * size}, fused),
        out_proj=file.linear(layer + "attn_output", width, heads * size, bias=True),
        num_heads=heads,
        num_kv_heads=groups,
        head_dim=size,
        scale=scale or size**-0.5,
        window=window_of(file) if window is ... else window,
        rotary=rotary(file, size) if rotary else None,
        compute_dtype=file.compute_dtype,
    )


def _qkv(file: Checkpoint, layer: str, rows: dict[str, int], fused: bool) -> FusedLinear | SeparateLinears:
    width = parts.width(file)
    if not fused and not file.has(layer + "attn_qkv.weight"):
        return SeparateLinears(
            tuple(file.linear(f"{layer}attn_{x}", rows[x], width, bias=True) for x in rows)
        )
    whole = file.fused(layer + "attn_qkv", tuple(rows.values()), width, bias=True)
    if whole.bias is not None or not any(file.has(f"{layer}attn_{x}.bias") for x in rows):
        return whole
    return dataclasses.replace(
        whole, part_biases=tuple(file.array(f"{layer}attn_{x}.bias", rows[x]) for x in rows)
    )


def rotary(file: Checkpoint, head_dim: int) -> Rotary:
    turned = file.size("rope.dimension_count", head_dim)
    fits = turned % 2 == 0 and turned <= head_dim
    file.require("rope.dimension_count", fits, f"even, and {head_dim} at most")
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
