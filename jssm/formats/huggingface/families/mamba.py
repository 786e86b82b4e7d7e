"""`mamba`, `falcon_mamba` and `mamba2`."""

import math
from collections.abc import Collection

from jssm.formats.huggingface.families import parts
from jssm.formats.huggingface.families.parts import Links, Translation, Values
from jssm.formats.huggingface.settings import Settings, Table

MAMBA1: Table = {
    "vocab_size": ("vocab_size", 50280),
    "embedding_length": ("hidden_size", 768),
    "block_count": ("num_hidden_layers", 32),
    "ssm.state_size": ("state_size", 16),
    "ssm.conv_kernel": ("conv_kernel", 4),
    parts.EPS: ("layer_norm_epsilon", 1e-5),
}
MAMBA2: Table = {
    **MAMBA1,
    "vocab_size": ("vocab_size", 32768),
    "embedding_length": ("hidden_size", 4096),
    "block_count": ("num_hidden_layers", 64),
    "ssm.state_size": ("state_size", 128),
    "ssm.time_step_rank": ("num_heads", 128),
    "ssm.group_count": ("n_groups", 8),
}


def read_mamba(config: Settings) -> Translation:
    keys = config.translated(MAMBA1)
    width = keys["embedding_length"]
    keys["ssm.inner_size"] = config.size("intermediate_size", config.size("expand", 2) * width)
    keys["ssm.time_step_rank"] = dt_rank(config, "time_step_rank", width)
    keys["ssm.dt_b_c_rms"] = config.key("model_type", str) == "falcon_mamba"
    if keys["ssm.dt_b_c_rms"]:
        keys["ssm.dt_b_c_rms_epsilon"] = config.positive("mixer_rms_eps", 1e-6)
    return _stack(config, "mamba", keys, parts.MAMBA1, tied=True)


def read_mamba2(config: Settings) -> Translation:
    keys = config.translated(MAMBA2) | parts.dt_limits(config)
    inner = keys["ssm.inner_size"] = config.size("expand", 2) * keys["embedding_length"]
    fits = config.size("head_dim", 64) * keys["ssm.time_step_rank"] == inner
    config.require(
        "head_dim", fits, f"expand * hidden_size / num_heads, {inner / keys['ssm.time_step_rank']:g}"
    )
    # Codestral's config says norm_before_gate, and neither its authors' code nor transformers does so.
    config.ignore("norm_before_gate", "time_step_rank", "intermediate_size")
    return _stack(config, "mamba2", keys, parts.MAMBA2, tied=False)


def dt_rank(config: Settings, key: str, width: int) -> int:
    is_given = config.keys.get(key, "auto") != "auto"
    config.ignore(key)
    return config.size(key) if is_given else math.ceil(width / 16)


def _stack(config: Settings, architecture: str, keys: Values, mixer: Links, tied: bool) -> Translation:
    parts.plain_mixer(config, "hidden_act", "use_conv_bias", "use_bias")
    # Left over from the configs of the `mamba_ssm` package.
    config.ignore("d_model", "d_inner", "n_layer", "fused_add_norm", "tie_embeddings", "attn_cfg")
    config.only("ssm_cfg", {}, {"layer": "Mamba2" if architecture == "mamba2" else "Mamba1"})
    for key, usual in {"rms_norm": True, "d_intermediate": 0, "attn_layer_idx": []}.items():
        config.only(key, usual)
    links = parts.ends(config, "backbone.embeddings", "backbone.norm_f", tied)
    layer = parts.weights(attn_norm="norm") | parts.within("mixer", mixer)
    for i in parts.layers(config, keys):
        links |= parts.within(f"backbone.layers.{i}", layer, i)
    unused = {"context_length": 1 << 20, "feed_forward_length": 0, "attention.head_count": 0}
    config.ignore("max_position_embeddings")
    return Translation(architecture, keys | unused, links)


def describe_mamba(keys: Values, tensors: Collection[str]) -> Values:
    inner = keys["ssm.inner_size"]
    config = parts.settings_for(MAMBA1, keys) | {"time_step_rank": keys["ssm.time_step_rank"]}
    config |= {"expand": max(inner // keys["embedding_length"], 1), "intermediate_size": inner}
    if not keys.get("ssm.dt_b_c_rms"):
        return config | {"model_type": "mamba"}
    return config | {"model_type": "falcon_mamba", "mixer_rms_eps": keys["ssm.dt_b_c_rms_epsilon"]}


def describe_mamba2(keys: Values, tensors: Collection[str]) -> Values:
    inner = keys["ssm.inner_size"]
    sizes = {"expand": inner // keys["embedding_length"], "head_dim": inner // keys["ssm.time_step_rank"]}
    return {"model_type": "mamba2"} | parts.settings_for(MAMBA2, keys) | sizes | parts.dt_limit_settings(keys)
