"""Settings and tensors that several families have in common."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jssm.formats.gguf.keys import MOST_LAYERS
from jssm.formats.huggingface.links import Link
from jssm.formats.huggingface.settings import Settings, Table

Links = dict[str, Link]
"""By GGUF's names."""

Values = dict[str, Any]

EPS = "attention.layer_norm_rms_epsilon"

HYBRID: Table = {
    "embedding_length": ("hidden_size", 4096),
    "block_count": ("num_hidden_layers", 32),
    "attention.head_count": ("num_attention_heads", 32),
    "ssm.conv_kernel": ("mamba_d_conv", 4),
}
MAMBA2_HYBRID: Table = {
    **HYBRID,
    "ssm.time_step_rank": ("mamba_n_heads", 128),
    "ssm.state_size": ("mamba_d_state", 256),
    "ssm.group_count": ("mamba_n_groups", 1),
}

NO_POSITIONS = "rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"
"""Some configs have these although their attention has no rotary positions."""


@dataclasses.dataclass(frozen=True)
class Translation:
    """A checkpoint in GGUF's terms. It has a link for each tensor that its config calls for, and no other."""

    architecture: str
    keys: Values  # without the architecture's prefix
    links: Links


def layers(config: Settings, keys: Values) -> range:
    config.require("num_hidden_layers", keys["block_count"] <= MOST_LAYERS, f"at most {MOST_LAYERS}")
    return range(keys["block_count"])


def within(prefix: str, links: Links, layer: int | None = None) -> Links:
    """Put tensors inside a module of the checkpoint, and perhaps inside one of GGUF's layers."""
    ours = "" if layer is None else f"blk.{layer}."
    return {ours + name: dataclasses.replace(x, name=f"{prefix}.{x.name}") for name, x in links.items()}


def weights(**modules: str) -> Links:
    """Link the weights of modules that are only renamed."""
    return {f"{ours}.weight": Link(f"{theirs}.weight") for ours, theirs in modules.items()}


def linear(
    ours: str, theirs: str, bias: bool, before: float = 1.0, after: float = 1.0, zipped: int = 0
) -> Links:
    """Link a projection, with the multipliers of its input and its output."""
    links = {f"{ours}.weight": Link(f"{theirs}.weight", zipped=zipped, multipliers=(before * after,))}
    return links | (
        {f"{ours}.bias": Link(f"{theirs}.bias", zipped=zipped, multipliers=(after,))} if bias else {}
    )


def ends(config: Settings, embedding: str, norm: str, tied: bool = False) -> Links:
    """Link the embedding, the last norm and any head. `tied` is the family's default."""
    head = {} if config.flag("tie_word_embeddings", tied) else weights(output="lm_head")
    return weights(token_embd=embedding, output_norm=norm) | head


_MIXER = weights(ssm_in="in_proj", ssm_out="out_proj") | {
    "ssm_conv1d.weight": Link("conv1d.weight", reshape=(0, 1, -1)),
    "ssm_conv1d.bias": Link("conv1d.bias"),
    "ssm_a": Link("A_log", is_log=True),
    "ssm_d": Link("D"),
}
MAMBA1 = _MIXER | weights(ssm_x="x_proj") | linear("ssm_dt", "dt_proj", bias=True)
MAMBA2 = _MIXER | {"ssm_dt.bias": Link("dt_bias"), "ssm_norm.weight": Link("norm.weight", reshape=(-1,))}


def plain_mixer(config: Settings, activation: str, conv_bias: str, *other_biases: str) -> None:
    """Refuse the variants of a mixer that GGUF has no place for, by the family's names for their settings."""
    config.only(activation, "silu", "swish")
    config.only(conv_bias, True)
    for key in other_biases:
        config.only(key, False)


def dt_limits(config: Settings, key: str = "time_step_limit") -> Values:
    low, high = config.limits(key)
    return {"ssm.time_step_min": low or None, "ssm.time_step_max": high if high < math.inf else None}


def heads_of(config: Settings, key: str, inner: int, heads: int) -> Values:
    """Give the mixer's width, after checking any width of a head that the config states."""
    config.only(key, "auto", inner // heads)
    return {"ssm.inner_size": inner}


def attention_sizes(
    config: Settings, keys: Values, kv_heads: int | None, head_dim: int = 0
) -> tuple[int, int]:
    """Give the count of key heads and their width. A `kv_heads` of None is one for each query head."""
    heads = keys["attention.head_count"]
    default = heads if kv_heads is None or "num_key_value_heads" in config.nulls else kv_heads
    groups = config.size("num_key_value_heads", default)
    return groups, config.size("head_dim", head_dim or keys["embedding_length"] // heads)


def attention_keys(kv_heads: int | list[int], head_dim: int) -> Values:
    sizes = {"head_count_kv": kv_heads, "key_length": head_dim, "value_length": head_dim}
    return {f"attention.{key}": value for key, value in sizes.items()}


def zipped_attention(config: Settings, head_dim: int, bias: bool) -> Links:
    """Link an attention layer whose queries and keys are ordered for llama.cpp's usual rotary pairs."""
    config.require("head_dim", head_dim % 2 == 0, f"even, where it is {head_dim}")
    links = linear("attn_q", "q_proj", bias, zipped=head_dim) | linear(
        "attn_k", "k_proj", bias, zipped=head_dim
    )
    return links | linear("attn_v", "v_proj", bias) | linear("attn_output", "o_proj", bias)


def feed_forward(suffix: str = "", *, gated: bool = True, bias: bool = False) -> Links:
    names = ("gate", "up", "down") if gated else ("up", "down")
    return {k: v for x in names for k, v in linear(f"ffn_{x}{suffix}", f"{x}_proj", bias).items()}


def rotary(config: Settings, head_dim: int, partial: bool = False) -> Values:
    """Read rotary positions. Only a `partial` family turns less than a whole head, by default half."""
    given = config.key("rope_parameters", dict, {})
    rope = Settings(config.key("rope_scaling", dict, {}) or given)
    is_linear = (
        rope.only("rope_type", rope.only("type", "default", "linear"), "default", "linear") == "linear"
    )
    if partial:
        config.only("partial_rotary_factor", 0.5)
        share = rope.positive("partial_rotary_factor", 0.5)
    else:
        share = min(each.only("partial_rotary_factor", 1) for each in (config, rope))
    keys: Values = {
        "rope.freq_base": rope.positive("rope_theta", config.positive("rope_theta", 10000.0)),
        "rope.dimension_count": int(head_dim * share),
    }
    if is_linear:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.positive("factor")}
    rope.refuse_other_keys()
    return keys


def settings_for(table: Table, keys: Mapping[str, Any]) -> Values:
    """Undo `Settings.translated`. A key with a count for each layer gives the largest."""
    return {name: largest(keys[key]) for key, (name, _) in table.items() if keys.get(key)}


def largest(value: Any) -> Any:
    return max(value) if isinstance(value, list) else value


def attending(keys: Mapping[str, Any]) -> list[int]:
    """List the layers that have key heads."""
    counts = keys.get("attention.head_count_kv", keys["attention.head_count"])
    return [i for i in range(keys["block_count"]) if (counts[i] if isinstance(counts, list) else counts)]


def attention_settings(keys: Mapping[str, Any]) -> Values:
    heads = largest(keys["attention.head_count"])
    return {
        "num_key_value_heads": largest(keys.get("attention.head_count_kv", heads)) or heads,
        "head_dim": keys.get("attention.key_length", keys["embedding_length"] // max(heads, 1)),
    }


def rotary_settings(keys: Mapping[str, Any], **more: float) -> Values:
    factor = keys.get("rope.scaling.factor") if keys.get("rope.scaling.type") != "none" else None
    rope: Values = {"rope_type": "linear", "factor": factor} if factor else {"rope_type": "default"}
    rope["rope_theta"] = keys.get("rope.freq_base", 10000.0)
    return {"rope_parameters": rope | more}


def dt_limit_settings(keys: Mapping[str, Any]) -> Values:
    limits = [keys.get("ssm.time_step_min", 0.0), keys.get("ssm.time_step_max") or {"__float__": "Infinity"}]
    return {"time_step_limit": limits}
