"""Real weights. SmolLM2 is a Granite hybrid of attention layers alone, so the scan is not covered."""

import json
from pathlib import Path

import gguf
import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import jssm
from tests import oracle
from tests.files import run_python

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in "
    "want of a wife. However little known the feelings or views of such a man may be on his first entering a "
    "neighbourhood, this truth is so well fixed in the minds of the surrounding families, that he is "
    "considered as the rightful property of some one or other of their daughters.\n\n"
    "def mean(values):\n    return sum(values) / len(values)  # 1813, 28 January"
)


def download():
    try:
        names = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
        return Path(huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=names))
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError):
        pytest.skip("the hub is out of reach")


def write_as_q8_0(folder, path):
    """With the gguf package alone, as llama.cpp's converter would."""
    config, vocabulary, chat = (
        json.loads((folder / f"{name}.json").read_text("utf-8"))
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    width, heads, num_kv_heads = (
        config[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads")
    )
    writer = gguf.GGUFWriter(path, "granitehybrid")
    sizes = {"block_count": config["num_hidden_layers"], "embedding_length": width, "context_length": 8192}
    sizes |= {"feed_forward_length": config["intermediate_size"], "rope.dimension_count": width // heads}
    sizes |= {"attention.head_count": heads, "attention.head_count_kv": num_kv_heads}
    sizes |= {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * width, "ssm.state_size": 16}
    for key, size in (sizes | {"ssm.time_step_rank": 18, "ssm.group_count": 1}).items():
        writer.add_uint32(f"granitehybrid.{key}", size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokens = sorted(vocabulary["model"]["vocab"], key=vocabulary["model"]["vocab"].get)
    added = {token["id"] for token in vocabulary["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if i in added else 1 for i in range(len(tokens))])
    writer.add_token_merges(vocabulary["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in safetensors.numpy.load_file(folder / "model.safetensors").items():
        name, weight = names.get_name(name, try_suffixes=[".weight"]), weight.astype(np.float32)
        if count := {"attn_q": heads, "attn_k": num_kv_heads}.get(name.split(".")[-2]):
            weight = weight.reshape(count, 2, -1, width).swapaxes(1, 2).reshape(weight.shape)
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_smollm2_answers_and_is_close_to_exact(tmp_path):
    path = write_as_q8_0(folder := download(), tmp_path / "smollm2-q8_0.gguf")
    question = "What is the capital of France?", "--chat", "-t", 0, "-n", 16
    assert "Paris" in run_python("-m", "jssm", "generate", *question, "-m", path, JSSM_FORMS="tuned").stdout

    model, tokens = jssm.load(path), jssm.load_tokenizer(path).encode(TEXT)
    assert tokens == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    assert tokens == jssm.load_tokenizer(folder).encode(TEXT)
    with jssm.kernels.forms("tuned"):
        _, logits = jax.jit(jssm.forward)(
            model, jssm.init_state(model, capacity=len(tokens)), np.array(tokens)
        )
    exact = oracle.Model(path).logits(tokens)
    oracle.assert_close(logits, exact, 2e-3)
    assert np.mean(logits.argmax(axis=1) == exact.argmax(axis=1)) > 0.98
