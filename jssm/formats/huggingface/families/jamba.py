"""`jamba`."""

from collections.abc import Collection

from jssm.formats.huggingface.families import mamba, parts
from jssm.formats.huggingface.families.parts import Translation, Values
from jssm.formats.huggingface.settings import Settings, Table

TABLE: Table = {
    **parts.HYBRID,
    "vocab_size": ("vocab_size", 65536),
    "context_length": ("max_position_embeddings", 262144),
    "feed_forward_length": ("intermediate_size", 14336),
    "ssm.state_size": ("mamba_d_state", 16),
    "expert_count": ("num_experts", 16),
    "expert_used_count": ("num_experts_per_tok", 2),
    parts.EPS: ("rms_norm_eps", 1e-6),
}

_NORMS = parts.weights(attn_norm="input_layernorm", ffn_norm="pre_ff_layernorm")
_MIXER_NORMS = parts.weights(ssm_dt_norm="dt_layernorm", ssm_b_norm="b_layernorm", ssm_c_norm="c_layernorm")
_MAMBA = parts.within("mamba", parts.MAMBA1 | _MIXER_NORMS)
_ATTENTION = parts.within(
    "self_attn", parts.weights(attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_output="o_proj")
)
_EXPERTS = parts.weights(ffn_gate_inp="router") | parts.within("experts.{}", parts.feed_forward("_exps"))


def read(config: Settings) -> Translation:
    parts.plain_mixer(config, "hidden_act", "mamba_conv_bias", "mamba_proj_bias")
    keys = config.translated(TABLE)
    width, layers = keys["embedding_length"], parts.layers(config, keys)
    keys["ssm.inner_size"] = config.size("mamba_expand", 2) * width
    keys["ssm.time_step_rank"] = mamba.dt_rank(config, "mamba_dt_rank", width)
    attending, routed = layers[_every(config, "attn", 8, 4)], layers[_every(config, "expert", 2, 1)]
    kv_heads, head_dim = parts.attention_sizes(config, keys, kv_heads=8)
    keys |= parts.attention_keys([kv_heads * (i in attending) for i in layers], head_dim)
    config.only("mamba_inner_layernorms", True)
    config.ignore("n_ctx", "calc_logits_for_entire_prompt")

    links = parts.ends(config, "model.embed_tokens", "model.final_layernorm")
    for i in layers:
        network = _EXPERTS if i in routed and keys["expert_count"] > 1 else parts.feed_forward()
        layer = _NORMS | (_ATTENTION if i in attending else _MAMBA) | parts.within("feed_forward", network)
        links |= parts.within(f"model.layers.{i}", layer, i)
    return Translation("jamba", keys, links)


def _every(config: Settings, kind: str, period: int, offset: int) -> slice:
    period, offset = (
        config.size(f"{kind}_layer_period", period),
        config.size(f"{kind}_layer_offset", offset, 0),
    )
    config.require(f"{kind}_layer_offset", offset < period, f"less than its period of {period}")
    return slice(offset, None, period)


def describe(keys: Values, tensors: Collection[str]) -> Values:
    count = keys["block_count"]
    config = {"model_type": "jamba", "num_experts": 1} | parts.settings_for(TABLE, keys)
    config["mamba_expand"] = keys["ssm.inner_size"] // keys["embedding_length"]
    config["mamba_dt_rank"] = keys["ssm.time_step_rank"]
    routed = [i for i in range(count) if f"blk.{i}.ffn_gate_inp.weight" in tensors]
    for kind, layers in (("attn", parts.attending(keys)), ("expert", routed)):
        config[f"{kind}_layer_period"] = layers[1] - layers[0] if len(layers) > 1 else count + 1
        config[f"{kind}_layer_offset"] = layers[0] if layers else count
    return config | parts.attention_settings(keys)
