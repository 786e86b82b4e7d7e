"""`nemotron_h`, with or without experts."""

from collections.abc import Collection

from jssm.formats.gguf.keys import MOST_LAYERS
from jssm.formats.huggingface.families import parts
from jssm.formats.huggingface.families.parts import Links, Translation, Values
from jssm.formats.huggingface.links import Link
from jssm.formats.huggingface.settings import Settings, Table

TABLE: Table = {
    "vocab_size": ("vocab_size", 131072),
    "context_length": ("max_position_embeddings", 4096),
    "embedding_length": ("hidden_size", 4096),
    "attention.head_count": ("num_attention_heads", 32),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon", 1e-5),
    "ssm.state_size": ("ssm_state_size", 128),
    "ssm.time_step_rank": ("mamba_num_heads", 128),
    "ssm.group_count": ("n_groups", 8),
    "ssm.conv_kernel": ("conv_kernel", 4),
}
EXPERTS: Table = {
    "expert_count": ("n_routed_experts", 8),
    "expert_used_count": ("num_experts_per_tok", 2),
    "expert_feed_forward_length": ("moe_intermediate_size", 7688),
    "expert_shared_feed_forward_length": ("moe_shared_expert_intermediate_size", 7688),
    "expert_weights_scale": ("routed_scaling_factor", 1.0),
    "expert_group_count": ("n_group", 1),
    "expert_group_used_count": ("topk_group", 1),
}
SYMBOLS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}

_UNREAD = (
    *("expand", "mamba_expand", "mamba_d_head", "mamba_state_dim", "mamba_num_groups", "num_query_groups"),
    *("rms_norm_eps", "norm_eps", "time_step_rank", "mamba_dt_min", "mamba_dt_max", "mamba_dt_init_floor"),
    *("num_hidden_layers", "moe_shared_expert_overlap", "num_nextn_predict_layers", "mtp_*"),
)
"""They repeat other settings, or concern the start of training or the draft layers."""


def read(config: Settings) -> Translation:
    parts.plain_mixer(
        config, "mamba_hidden_act", "use_conv_bias", "use_bias", "mamba_proj_bias", "attention_bias"
    )
    config.only("mamba_conv_bias", True)
    config.only("mlp_hidden_act", "relu2")
    config.ignore(*_UNREAD, *parts.NO_POSITIONS)
    keys, pattern = config.translated(TABLE) | parts.dt_limits(config), _pattern(config)
    for key, older in (("ssm.group_count", "mamba_n_groups"), ("ssm.conv_kernel", "mamba_d_conv")):
        keys[key] = config.size(older, keys[key])
    if "mamba_dt_limit" in config.keys:
        keys |= parts.dt_limits(config, "mamba_dt_limit")
    keys |= {"block_count": len(pattern), "rope.scaling.finetuned": False}
    keys["ssm.inner_size"] = keys["ssm.time_step_rank"] * config.size("mamba_head_dim", 64)
    kv_heads, head_dim = parts.attention_sizes(config, keys, 8, config.size("attention_head_dim", 128))
    keys |= parts.attention_keys([kv_heads * (symbol == "*") for symbol in pattern], head_dim)

    expert_keys, experts = _experts(config, "E" in pattern)
    widths = {
        "-": config.size("intermediate_size", 21504),
        "E": expert_keys.get("expert_feed_forward_length"),
    }
    keys |= expert_keys | {"feed_forward_length": [widths.get(symbol, 0) for symbol in pattern]}
    mixers = {"M": parts.MAMBA2, "*": parts.zipped_attention(config, head_dim, bias=False), "E": experts}
    mixers["-"] = parts.feed_forward(gated=False, bias=config.flag("mlp_bias"))
    links = parts.ends(config, "backbone.embeddings", "backbone.norm_f")
    for i, symbol in enumerate(pattern):
        layer = parts.weights(attn_norm="norm") | parts.within("mixer", mixers[symbol])
        links |= parts.within(f"backbone.layers.{i}", layer, i)
    return Translation("nemotron_h_moe" if experts else "nemotron_h", keys, links)


def _pattern(config: Settings) -> str:
    """Give a symbol for each layer."""
    key, pattern = "hybrid_override_pattern", config.key("hybrid_override_pattern", str, "ME*-")
    for name in ("layer_types", "layers_block_type"):
        if name in config.keys:
            key, pattern = name, "".join(SYMBOLS.get(kind, "?") for kind in config.items(name, str))
    sound = 0 < len(pattern) <= MOST_LAYERS and set(pattern) <= set(SYMBOLS.values())
    config.require(key, sound, f"1 to {MOST_LAYERS} layers of mamba (M), attention (*), mlp (-) or moe (E)")
    return pattern


def _experts(config: Settings, are_used: bool) -> tuple[Values, Links]:
    if not are_used:
        config.ignore(
            "n_shared_experts", "norm_topk_prob", "moe_latent_size", *(x for x, _ in EXPERTS.values())
        )
        return {}, {}
    config.only("mlp_bias", False)
    keys = config.translated(EXPERTS) | {"expert_weights_norm": config.flag("norm_topk_prob", True)}
    keys["expert_shared_count"] = int(config.only("n_shared_experts", 1))
    links = parts.weights(ffn_gate_inp="gate") | {"exp_probs_b.bias": Link("gate.e_score_correction_bias")}
    links |= parts.within("experts.{}", parts.feed_forward("_exps", gated=False))
    links |= parts.within("shared_experts", parts.feed_forward("_shexp", gated=False))
    if "moe_latent_size" in config.keys:
        keys["moe_latent_size"] = config.size("moe_latent_size")
        links |= parts.weights(ffn_latent_down="fc1_latent_proj", ffn_latent_up="fc2_latent_proj")
    return keys, links


def describe(keys: Values, tensors: Collection[str]) -> Values:
    marks = {"ssm_a": "M", "attn_output.weight": "*", "ffn_up.weight": "-", "ffn_gate_inp.weight": "E"}
    layers = range(keys["block_count"])
    return {
        "model_type": "nemotron_h",
        **parts.settings_for({**TABLE, **EXPERTS, parts.EPS: TABLE["attention.layer_norm_epsilon"]}, keys),
        **parts.attention_settings(keys),
        **parts.dt_limit_settings(keys),
        "hybrid_override_pattern": "".join(
            marks[x] for i in layers for x in marks if f"blk.{i}.{x}" in tensors
        ),
        "mamba_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
        "intermediate_size": parts.largest(keys["feed_forward_length"]) or 1,
        "mlp_bias": any(name.endswith("ffn_up.bias") for name in tensors),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "moe_latent_size": keys.get("moe_latent_size") or None,
    }
