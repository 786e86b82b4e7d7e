"""`falcon_h1`, whose multipliers are folded into its weights."""

import dataclasses
from collections.abc import Collection

from jssm.formats.huggingface.families import parts
from jssm.formats.huggingface.families.parts import Links, Translation, Values, linear
from jssm.formats.huggingface.links import Link
from jssm.formats.huggingface.settings import Settings, Table, as_float32

TABLE: Table = {
    **parts.MAMBA2_HYBRID,
    "vocab_size": ("vocab_size", 128000),
    "context_length": ("max_position_embeddings", 8192),
    "feed_forward_length": ("intermediate_size", 14336),
    parts.EPS: ("rms_norm_eps", 1e-5),
}


def read(config: Settings) -> Translation:
    parts.plain_mixer(config, "hidden_act", "mamba_conv_bias", "mamba_proj_bias", "projectors_bias")
    config.only("mamba_use_mlp", True)
    config.ignore("mlp_expansion_factor", "expansion_factor")
    keys = config.translated(TABLE) | parts.dt_limits(config)
    expanded = config.size("mamba_expand", 2) * keys["embedding_length"]
    inner = config.size("mamba_d_ssm", expanded if "mamba_d_ssm" in config.nulls else 1024)
    keys |= parts.heads_of(config, "mamba_d_head", inner, keys["ssm.time_step_rank"])
    kv_heads, head_dim = parts.attention_sizes(config, keys, kv_heads=8)
    keys |= parts.attention_keys(kv_heads, head_dim) | parts.rotary(config, head_dim)

    links = parts.ends(config, "model.embed_tokens", "model.final_layernorm")
    embedding, head = (config.multiplier(f"{name}_multiplier") for name in ("embedding", "lm_head"))
    links |= linear("token_embd", "model.embed_tokens", bias=False, after=embedding)
    if "output.weight" in links:
        links |= linear("output", "lm_head", bias=False, after=head)
    else:
        config.require("lm_head_multiplier", 1e-30 < embedding / head < 1e30, "nearer embedding_multiplier")
        keys["logit_scale"] = as_float32(embedding / head)
    layer = parts.weights(attn_norm="input_layernorm") | {"ffn_norm": Link("pre_ff_layernorm.weight")}
    layer |= parts.within("self_attn", _attention(config)) | parts.within("mamba", _mamba(config, keys))
    layer |= parts.within("feed_forward", _feed_forward(config))
    for i in parts.layers(config, keys):
        links |= parts.within(f"model.layers.{i}", layer, i)
    return Translation("falcon-h1", keys, links)


def _attention(config: Settings) -> Links:
    before, key, after = (
        config.multiplier(f"{x}_multiplier") for x in ("attention_in", "key", "attention_out")
    )
    bias = config.flag("attention_bias")
    links = linear("attn_q", "q_proj", bias, before) | linear("attn_k", "k_proj", bias, before, key)
    return (
        links | linear("attn_v", "v_proj", bias, before) | linear("attn_output", "o_proj", bias, after=after)
    )


def _mamba(config: Settings, keys: Values) -> Links:
    before, after = (config.multiplier(f"ssm_{x}_multiplier") for x in ("in", "out"))
    inner, shared = keys["ssm.inner_size"], keys["ssm.group_count"] * keys["ssm.state_size"]
    links = parts.MAMBA2 | linear("ssm_out", "out_proj", bias=False, after=after)
    links["ssm_in.weight"] = dataclasses.replace(
        links["ssm_in.weight"],
        multipliers=tuple(before * each for each in config.multipliers("ssm_multipliers", 5)),
        parts=(inner, inner, shared, shared, keys["ssm.time_step_rank"]),
    )
    norm_first = config.flag("mamba_norm_before_gate", True)
    if config.flag("mamba_rms_norm"):
        config.require("mamba_norm_before_gate", not norm_first, "False for jssm to run it")
    else:
        del links["ssm_norm.weight"]
    return links


def _feed_forward(config: Settings) -> Links:
    (gate, down), bias = config.multipliers("mlp_multipliers", 2), config.flag("mlp_bias")
    links = parts.feed_forward(bias=bias) | linear("ffn_gate", "gate_proj", bias, after=gate)
    return links | linear("ffn_down", "down_proj", bias, after=down)


def describe(keys: Values, tensors: Collection[str]) -> Values:
    return {
        "model_type": "falcon_h1",
        **parts.settings_for(TABLE, keys),
        **parts.attention_settings(keys),
        **parts.rotary_settings(keys),
        **parts.dt_limit_settings(keys),
        "mamba_d_ssm": keys["ssm.inner_size"],
        "mamba_rms_norm": "blk.0.ssm_norm.weight" in tensors,
        "mamba_norm_before_gate": False,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "lm_head_multiplier": 1 / (keys.get("logit_scale") or 1.0),
    }
