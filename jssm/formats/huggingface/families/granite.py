"""`granitemoehybrid` and `bamba`, which GGUF gives one architecture."""

from collections.abc import Collection

from jssm.formats.huggingface.families import parts
from jssm.formats.huggingface.families.parts import Links, Translation, Values
from jssm.formats.huggingface.links import Link
from jssm.formats.huggingface.settings import Settings, Table

GRANITE: Table = {
    **parts.MAMBA2_HYBRID,
    "vocab_size": ("vocab_size", 32000),
    "context_length": ("max_position_embeddings", 2048),
    "feed_forward_length": ("intermediate_size", 11008),
    "expert_shared_feed_forward_length": ("shared_intermediate_size", 1024),
    "embedding_scale": ("embedding_multiplier", 1.0),
    "residual_scale": ("residual_multiplier", 1.0),
    "attention.scale": ("attention_multiplier", 1.0),
    "logit_scale": ("logits_scaling", 1.0),
    parts.EPS: ("rms_norm_eps", 1e-6),
}
BAMBA: Table = {
    **parts.MAMBA2_HYBRID,
    "vocab_size": ("vocab_size", 128000),
    "context_length": ("max_position_embeddings", 262144),
    "feed_forward_length": ("intermediate_size", 14336),
    parts.EPS: ("rms_norm_eps", 1e-5),
}
ATTENDS = {"mamba": False, "linear_attention": False, "attention": True, "full_attention": True}


def read_granite(config: Settings) -> Translation:
    keys = config.translated(GRANITE)
    name = "layer_types" if "layer_types" in config.keys else "layers_block_type"
    kinds = config.items(name, str, ["mamba"] * len(parts.layers(config, keys)))
    sound = len(kinds) == keys["block_count"] and set(kinds) <= ATTENDS.keys()
    config.require(name, sound, f"mamba or attention for each of the {keys['block_count']} layers")
    kv_heads, head_dim = parts.attention_sizes(config, keys, kv_heads=None)
    keys |= parts.attention_keys([kv_heads * ATTENDS[kind] for kind in kinds], head_dim)
    keys["rope.scaling.finetuned"] = config.only("position_embedding_type", "nope", "rope") == "rope"
    if keys["rope.scaling.finetuned"]:
        keys |= parts.rotary(config, head_dim)
    config.only("normalization_function", "rmsnorm")
    config.ignore("init_method", *parts.NO_POSITIONS)

    layer = parts.weights(ffn_norm="post_attention_layernorm")
    if experts := config.size("num_local_experts", 8, least=0):
        keys |= {"expert_count": experts, "expert_used_count": config.size("num_experts_per_tok", 2)}
        routed = parts.weights(ffn_gate_inp="router.layer") | _swiglu("_exps")
        layer |= parts.within("block_sparse_moe", routed) | parts.within("shared_mlp", _swiglu("_shexp"))
    else:
        config.ignore("num_experts_per_tok")
        keys["feed_forward_length"] = keys["expert_shared_feed_forward_length"]
        layer |= parts.within("shared_mlp", _swiglu(""))
    return _stack(config, keys, layer, "model.norm")


def read_bamba(config: Settings) -> Translation:
    keys, attending = config.translated(BAMBA), set(config.items("attn_layer_indices", int))
    kv_heads, head_dim = parts.attention_sizes(config, keys, kv_heads=8)
    keys |= parts.attention_keys([kv_heads * (i in attending) for i in parts.layers(config, keys)], head_dim)
    keys |= parts.rotary(config, head_dim, partial=True) | {"rope.scaling.finetuned": True}
    config.only("attn_rotary_emb", keys["rope.dimension_count"])
    config.ignore("mamba_dt_rank")
    network = parts.within("feed_forward", parts.feed_forward(bias=config.flag("mlp_bias")))
    return _stack(config, keys, parts.weights(ffn_norm="pre_ff_layernorm") | network, "model.final_layernorm")


def _swiglu(suffix: str) -> Links:
    halves = {
        f"ffn_{x}{suffix}.weight": Link("input_linear.weight", half=i) for i, x in enumerate(("gate", "up"))
    }
    return halves | {f"ffn_down{suffix}.weight": Link("output_linear.weight")}


def _stack(config: Settings, keys: Values, feed_forward: Links, last_norm: str) -> Translation:
    parts.plain_mixer(config, "hidden_act", "mamba_conv_bias", "mamba_proj_bias")
    inner = config.size("mamba_expand", 2) * keys["embedding_length"]
    keys |= parts.heads_of(config, "mamba_d_head", inner, keys["ssm.time_step_rank"]) | parts.dt_limits(
        config
    )
    attention = parts.zipped_attention(config, keys["attention.key_length"], config.flag("attention_bias"))
    links = parts.ends(config, "model.embed_tokens", last_norm)
    for i, kv_heads in enumerate(keys["attention.head_count_kv"]):
        mixer = parts.within("self_attn", attention) if kv_heads else parts.within("mamba", parts.MAMBA2)
        layer = parts.weights(attn_norm="input_layernorm") | mixer | feed_forward
        links |= parts.within(f"model.layers.{i}", layer, i)
    return Translation("granitehybrid", keys, links)


def describe(keys: Values, tensors: Collection[str]) -> Values:
    config = parts.attention_settings(keys) | parts.dt_limit_settings(keys)
    keys = {"ssm.inner_size": keys["embedding_length"], "ssm.time_step_rank": 1} | keys  # if it only attends
    config["mamba_expand"] = keys["ssm.inner_size"] // keys["embedding_length"]
    config["attention_bias"] = any(name.endswith("attn_q.bias") for name in tensors)
    attending, head_dim = parts.attending(keys), config["head_dim"]
    turns = keys.get("rope.scaling.finetuned", True)
    if turns and (share := keys.get("rope.dimension_count", head_dim) / head_dim) < 1:
        config |= parts.settings_for(BAMBA, keys) | parts.rotary_settings(keys, partial_rotary_factor=share)
        bias = "blk.0.ffn_up.bias" in tensors
        return config | {"model_type": "bamba", "attn_layer_indices": attending, "mlp_bias": bias}
    config |= {"model_type": "granitemoehybrid", "attention_multiplier": head_dim**-0.5}
    config |= parts.settings_for(GRANITE, keys) | parts.rotary_settings(keys)
    config["position_embedding_type"] = "rope" if turns else "nope"
    config["layer_types"] = ["attention" if i in attending else "mamba" for i in range(keys["block_count"])]
    config["num_local_experts"] = keys.get("expert_count", 0)
    config["num_experts_per_tok"] = parts.largest(keys.get("expert_used_count", 0))
    if not config["num_local_experts"]:
        config["shared_intermediate_size"] = config["intermediate_size"]
    return config
