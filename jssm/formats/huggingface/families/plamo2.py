"""`plamo2`. transformers lacks it, so the defaults are those of the code in its repositories."""

from collections.abc import Collection

from jssm.formats.huggingface.families import parts
from jssm.formats.huggingface.families.parts import Translation, Values
from jssm.formats.huggingface.links import Link
from jssm.formats.huggingface.settings import Settings, Table, as_float32

TABLE: Table = {
    **parts.HYBRID,
    "vocab_size": ("vocab_size", 32000),
    "context_length": ("max_position_embeddings", 2048),
    "feed_forward_length": ("intermediate_size", 13312),
    "attention.sliding_window": ("attention_window_size", 2048),
    "rope.freq_base": ("rope_local_theta", 10000.0),
    "ssm.state_size": ("mamba_d_state", 64),
    "ssm.time_step_rank": ("mamba_num_heads", 64),
    parts.EPS: ("rms_norm_eps", 1e-6),
}
QK_EPS = as_float32(1e-6)

_LAYER = parts.weights(ffn_up="mlp.gate_up_proj", ffn_down="mlp.down_proj") | {
    "attn_norm.weight": Link("pre_mixer_norm.weight", offset=1.0),
    "post_attention_norm": Link("post_mixer_norm.weight", offset=1 / 5),
    "ffn_norm.weight": Link("pre_mlp_norm.weight", offset=1.0),
    "post_ffw_norm": Link("post_mlp_norm.weight", offset=1 / 5**1.5),
}
_MAMBA = {
    **{
        name: link
        for name, link in parts.MAMBA2.items()
        if name not in ("ssm_conv1d.bias", "ssm_norm.weight")
    },
    **parts.weights(ssm_x="bcdt_proj", ssm_dt="dt_proj"),
    **{f"ssm_{part.lower()}_norm": Link(f"{part}_norm_weight") for part in ("dt", "B", "C")},
}
_ATTENTION = {
    **parts.weights(attn_qkv="qkv_proj", attn_output="o_proj"),
    **{f"attn_{part}_norm.weight": Link(f"{part}_weight") for part in ("q", "k")},
}


def read(config: Settings) -> Translation:
    config.only("mamba_enabled", True)
    config.only("use_predefined_initial_state", False)
    config.only("hidden_act", "silu")
    config.only("scale_embedding", False)
    # `linear_type` and `fp8_accum_dtype` say how it was trained. The others are unread.
    config.ignore("linear_type", "fp8_accum_dtype", "image_proj_type", "sliding_window")
    config.ignore("capacity_factor", "eval_offload_moe", "group_size")  # for experts, which it lacks
    keys = config.translated(TABLE)
    layers, step = parts.layers(config, keys), config.size("mamba_step", 2, least=2)
    attending = layers[step // 2 :: step] or layers[-1:]
    head_dim, kv_heads = config.size("hidden_size_per_head", 128), config.size("num_key_value_heads", 4)
    keys |= parts.attention_keys([kv_heads * (i in attending) for i in layers], head_dim)
    keys |= {"ssm.inner_size": keys["ssm.time_step_rank"] * head_dim, "ssm.group_count": 0}
    if keys[parts.EPS] != QK_EPS:
        keys["attention.qk_norm_epsilon"] = QK_EPS
    base = config.positive("rope_theta", 10000.0)
    if (unwindowed := set(config.items("full_attention_idx", int)) & set(attending)) == set(attending):
        keys |= {"attention.sliding_window": 0, "rope.freq_base": base}
    elif unwindowed:
        keys |= {
            "attention.is_global": [int(i in unwindowed) for i in layers],
            "attention.global_freq_base": base,
        }

    links = parts.ends(config, "model.embed_tokens", "model.norm", tied=True)
    links["output_norm.weight"] = Link("model.norm.weight", offset=1.0)
    for i in layers:
        mixer = parts.within("mixer", _ATTENTION if i in attending else _MAMBA)
        links |= parts.within(f"model.layers.layers.{i}", _LAYER | mixer, i)
    return Translation("plamo2", keys, links)


def describe(keys: Values, tensors: Collection[str]) -> Values:
    attention, attending = parts.attention_settings(keys), parts.attending(keys)
    is_global = keys.get("attention.is_global", [0] * keys["block_count"])
    return {
        "model_type": "plamo2",
        **parts.settings_for(TABLE, keys),
        "num_key_value_heads": attention["num_key_value_heads"],
        "hidden_size_per_head": attention["head_dim"],
        "mamba_step": attending[1] - attending[0] if len(attending) > 1 else 2 * sum(attending) + 1,
        "rope_theta": keys.get("attention.global_freq_base", keys.get("rope.freq_base", 10000.0)),
        "full_attention_idx": [
            i for i in attending if is_global[i] or not keys.get("attention.sliding_window")
        ],
    }
