"""Small Hugging Face checkpoints for tests, with every setting away from its default."""

import json
import shutil
import struct

import gguf
import jax
import numpy as np
import safetensors.numpy

from jssm.architectures import with_placeholders
from jssm.architectures.folders import ConfigOnly
from jssm.architectures.synthetic import byte_pair_keys
from jssm.formats.gguf.origin import tensors_of
from jssm.formats.gguf.reader import Metadata
from jssm.formats.gguf.writer import stored_bytes, stored_type
from jssm.formats.huggingface.families import translate
from jssm.text import Tokenizer
from jssm.text.huggingface.writing import write_tokenizer

MERGES = ["t h", "th e", "Ġ the", "1 2", "12 3", "123 4", "Ã ©", "! !", "Ġ Ġ", "Ġ !", "Â ²"]

_BASE = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2}
_MAMBA = _BASE | {"state_size": 8, "conv_kernel": 3, "layer_norm_epsilon": 1e-2}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
_HYBRID = _BASE | _ATTENTION | {"mamba_d_state": 8, "mamba_d_conv": 3, "rms_norm_eps": 1e-2}
_HEADS = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_chunk_size": 8}
_LIMITS = {"time_step_limit": [0.4, 0.9]}
_LINEAR_ROPE = {"rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
_MULTIPLIERS = {"embedding": 1.7, "lm_head": 0.8, "attention_in": 1.2, "key": 0.7, "attention_out": 0.9}

CONFIGS = {
    "mamba": _MAMBA | {"expand": 3},
    "falcon_mamba": _MAMBA | {"mixer_rms_eps": 0.1, "time_step_rank": 4, "tie_word_embeddings": False},
    "mamba2": _MAMBA | _LIMITS | {"num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 8},
    "jamba": _HYBRID | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "head_dim": 16},
    "granitemoehybrid": {
        **(_HYBRID | _HEADS | _LINEAR_ROPE),
        **{"layer_types": ["mamba", "attention"], "position_embedding_type": "rope", "attention_bias": True},
        **{"num_local_experts": 4, "shared_intermediate_size": 32, "tie_word_embeddings": True},
        **{"embedding_multiplier": 3, "residual_multiplier": 0.4, "logits_scaling": 2.0},
    },
    "bamba": _HYBRID | _HEADS | {"attn_layer_indices": [1], "mlp_bias": True, "rope_theta": 50.0},
    "falcon_h1": {
        **(_HYBRID | _HEADS | _LINEAR_ROPE),
        **{f"{name}_multiplier": value for name, value in _MULTIPLIERS.items()},
        **{"ssm_in_multiplier": 0.85, "ssm_out_multiplier": 0.75, "mlp_multipliers": [1.25, 0.65]},
        **{"ssm_multipliers": [1.1, 1.3, 0.9, 1.4, 0.8], "mamba_d_ssm": None, "head_dim": 16},
        **{"mamba_rms_norm": True, "mamba_norm_before_gate": False, "tie_word_embeddings": True},
        **{"attention_bias": True, "mlp_bias": True},
    },
    "nemotron_h": {
        **(_BASE | _ATTENTION | {"num_hidden_layers": 4, "hybrid_override_pattern": "M*E-", "head_dim": 16}),
        **{"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 8},
        **{"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64, "moe_latent_size": 64},
        **{"n_group": 2, "routed_scaling_factor": 2.5, "layer_norm_epsilon": 1e-2},
    },
    "plamo2": {
        **(_HYBRID | {"num_hidden_layers": 4, "hidden_size_per_head": 16, "mamba_num_heads": 4}),
        **{"attention_window_size": 5, "full_attention_idx": [3], "rope_theta": 50, "rope_local_theta": 20},
    },
}
CONFIGS = {name: {"model_type": name} | config for name, config in CONFIGS.items()}


def write_folder(folder, config, dtype=np.float32):
    """With random weights, and a byte-level tokenizer."""
    translation, random, tensors = translate(config), np.random.default_rng(0), {}
    for each in with_placeholders(ConfigOnly(translation)).origin.placeholders:
        link = translation.links[each.name]
        for name in link.names(each.shape):
            drawn = random.standard_normal(shape := link.stored_shape(each.shape))
            tensors[name] = (1 + drawn / 4 if "norm" in name else drawn / np.sqrt(shape[-1])).astype(dtype)
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"dtype": np.dtype(dtype).name}))
    write_tokenizer(folder, Tokenizer(Metadata(byte_pair_keys(MERGES))))
    return folder


def edited(source, target, tensors=None, **settings):
    """Copy a folder, setting some of its config's keys and its tensors, or dropping tensors with None."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    target.chmod(0o755)
    edit_json(target / "config.json", **settings)
    if tensors:
        stored = {name: x for name, x in (stored_tensors(target) | tensors).items() if x is not None}
        safetensors.numpy.save_file(stored, target / "model.safetensors")
    return target


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))


def stored_tensors(folder, stem="model"):
    return safetensors.numpy.load_file(folder / f"{stem}.safetensors")


def shard(folder):
    """Put every other tensor in a second file."""
    stored, index = list(stored_tensors(folder).items()), {}
    for i in range(2):
        file = f"model-{i + 1:05}-of-00002.safetensors"
        safetensors.numpy.save_file(dict(stored[i::2]), folder / file)
        index |= {name: file for name, _ in stored[i::2]}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "model.safetensors").unlink()
    return folder


def floats_of(model):
    """A model's weights by GGUF's names, unpacked without compiling anything."""

    def floats(weights):
        data = np.ascontiguousarray(stored_bytes(weights, kind := stored_type(weights))).view(np.uint8)
        return gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).reshape(weights.shape)

    return {name: floats(weights) for name, weights in tensors_of(jax.device_get(model)).items()}


def write_adapter(folder, base, modules, **settings):
    """A PEFT adapter of rank 2 and alpha 6, on the modules of a checkpoint whose names end so."""
    random, tensors = np.random.default_rng(0), {}
    for name, weight in stored_tensors(base).items():
        if name.endswith(tuple(f"{module}.weight" for module in modules)):
            (rows, columns), module = weight.shape, "base_model.model." + name.removesuffix(".weight")
            shapes = {"lora_A.weight": (2, columns), "lora_B.weight": (rows, 2)}
            if "embed" in name:
                shapes = {"lora_embedding_A": (2, rows), "lora_embedding_B": (columns, 2)}
            tensors |= {f"{module}.{half}": random.normal(size=x).astype("f") for half, x in shapes.items()}
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": modules, "use_dora": False}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder


PIECES = [
    *(("<unk>", 0.0, "UNKNOWN"), ("<s>", 0.0, "CONTROL"), ("</s>", 0.0, "CONTROL")),
    *((f"<0x{byte:02X}>", 0.0, "BYTE") for byte in range(256)),
    *((text, -1.0 - i, "NORMAL") for i, text in enumerate(["he", "th", "▁t", "▁the", "▁", "t", "h", "e"])),
]


def sentencepiece_model(pieces, model_type=2):
    """Each field is its number times 8 plus its kind, and then its value."""

    def message(number, contents):
        return bytes([8 * number + 2, len(contents)]) + contents

    def piece(text, score, kind):
        return message(1, text.encode()) + struct.pack("<BfBB", 2 * 8 + 5, score, 3 * 8, gguf.TokenType[kind])

    rules = message(2, bytes([3 * 8, model_type])) + message(3, bytes([4 * 8, 0]))
    return b"".join(message(1, piece(*each)) for each in pieces) + rules
