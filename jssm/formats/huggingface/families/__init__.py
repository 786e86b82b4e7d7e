"""One file for each family's `config.json`: `read` gives GGUF's keys and tensors, and `describe` goes back.

A setting that a config leaves out has transformers' default. One that nothing reads is refused.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jssm.errors import ModelError
from jssm.formats.huggingface.families import falcon_h1, granite, jamba, mamba, nemotron_h, plamo2
from jssm.formats.huggingface.families.parts import Translation, Values
from jssm.formats.huggingface.settings import Settings

SOURCE_CONFIG = "general.source.config"
"""The key in which a model keeps its config.json, and so its multipliers."""


class Family(NamedTuple):
    class_name: str
    read: Callable[[Settings], Translation]
    pre_tokenizer: str = "default"  # llama.cpp's name for its published vocabularies


FAMILIES = {
    "mamba": Family("MambaForCausalLM", mamba.read_mamba, "olmo"),
    "falcon_mamba": Family("FalconMambaForCausalLM", mamba.read_mamba, "falcon"),
    "mamba2": Family("Mamba2ForCausalLM", mamba.read_mamba2, "olmo"),
    "plamo2": Family("Plamo2ForCausalLM", plamo2.read),
    "jamba": Family("JambaForCausalLM", jamba.read),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", granite.read_granite, "dbrx"),
    "bamba": Family("BambaForCausalLM", granite.read_bamba, "llama-bpe"),
    "falcon_h1": Family("FalconH1ForCausalLM", falcon_h1.read, "falcon-h1"),
    "nemotron_h": Family("NemotronHForCausalLM", nemotron_h.read, "pixtral"),
}
"""By `model_type`."""

_DESCRIBERS = {
    "mamba": mamba.describe_mamba,
    "mamba2": mamba.describe_mamba2,
    "plamo2": plamo2.describe,
    "jamba": jamba.describe,
    "granitehybrid": granite.describe,
    "falcon-h1": falcon_h1.describe,
    "nemotron_h": nemotron_h.describe,
    "nemotron_h_moe": nemotron_h.describe,
}

HARMLESS = (
    # Labels.
    *("_*", "architectures", "auto_map", "*_version", "unsloth_*", "id2label", "label2id", "problem_type"),
    *("task_specific_params", "finetuning_task", "tokenizer_class", "*_token_id", "pad_vocab_size_multiple"),
    *("name_or_path", "model_max_length", "max_seq_len", "transformers.js_config"),
    # Training.
    *("initializer_range", "rescale_prenorm_residual", "*_dropout", "gradient_checkpointing"),
    *("time_step_min", "time_step_max", "time_step_floor", "time_step_scale", "time_step_init_scheme"),
    *("router_aux_loss_coef", "z_loss_coefficient", "keys_to_ignore_at_inference", "pretraining_tp"),
    # How PyTorch is to compute the same function, and what it is to return.
    *("dtype", "torch_dtype", "residual_in_fp32", "mamba_ssm_cache_dtype", "attn_implementation"),
    *("use_cache", "use_mamba_kernels", "use_*mambapy", "use_associative_scan"),
    *("chunk_size", "mamba_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "is_decoder"),
    *("num_logits_to_keep", "chunk_size_feed_forward", "torchscript", "is_encoder_decoder"),
    *("use_bfloat16", "tf_legacy_loss", "tie_encoder_decoder"),
    # Defaults for generation.
    *("max_length", "min_length", "do_sample", "temperature", "top_k", "top_p", "num_beams", "*_penalty"),
    *("max_new_tokens", "typical_p", "early_stopping", "num_beam_groups", "*no_repeat_ngram_size"),
    *("num_return_sequences", "output_scores", "return_dict_in_generate", "remove_invalid_values"),
    *("bad_words_ids", "*suppress_tokens"),
)
"""Settings that bear on no logit."""


def translate(values: Mapping[str, Any]) -> Translation:
    """Put a config in GGUF's terms, or refuse it."""
    config = Settings(values)
    if "model_type" not in config.keys and "d_model" in config.keys:
        raise ModelError(
            "this is a config of the mamba_ssm package: use a copy for transformers, often named -hf"
        )
    if (kind := config.key("model_type", str)) not in FAMILIES:
        raise ModelError(f"model_type {kind!r:.60} is not supported: jssm runs {', '.join(FAMILIES)}")
    for key in ("quantization_config", "quantization"):
        config.require(key, key not in config.keys, "absent: load the unquantized weights, with matrix_type")
    translation = FAMILIES[kind].read(config)
    config.only("pruned_heads", {})
    config.only("add_cross_attention", False)
    config.ignore(*HARMLESS)
    config.refuse_other_keys(advice=". If it is only a note, remove it or start its name with _")
    return translation


def describe(architecture: str, keys: Values, tensors: Collection[str]) -> Values:
    """Give the nearest config for a GGUF model. Not all have one, so translate it back to check."""
    config = _DESCRIBERS[architecture](keys, tensors)
    classes = [FAMILIES[config["model_type"]].class_name]
    return {"architectures": classes, "tie_word_embeddings": "output.weight" not in tensors} | config
