"""Small GGUF files for tests."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import gguf
import jax.numpy as jnp
import numpy as np

from jssm.architectures.synthetic import write_random
from jssm.engine import pool
from jssm.engine.packing import blank_step
from jssm.formats.configs import Config
from jssm.formats.gguf import packing
from jssm.kernels import Matrix
from jssm.kernels.matrix import data_shape

__all__ = ["write_random"]

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
CONFORMANCE = SHARED / "conformance"


def _shape(architecture, width, inner, state, rank, taps, has="", **more):
    keys = {"block_count": 2, "embedding_length": width, "context_length": 4096}
    keys |= {"ssm.inner_size": inner, "ssm.state_size": state, "ssm.time_step_rank": rank}
    keys |= {"ssm.conv_kernel": taps, "attention.layer_norm_rms_epsilon": 1e-5}
    return Config(
        "tiny", architecture, 301, keys | {k.replace("__", "."): v for k, v in more.items()}, has.split()
    )


def _attention(heads, num_kv_heads, width):
    keys = {"head_count": heads, "head_count_kv": num_kv_heads, "key_length": width, "value_length": width}
    return {f"attention.{key}": value for key, value in keys.items()}


def _plamo2(*sizes, hidden, **more):
    return _shape("plamo2", *sizes, ssm__group_count=0, feed_forward_length=hidden, **more)


def _hybrid(architecture, has, num_kv_heads, **more):
    """Of sizes that llama.cpp takes."""
    keys = {"ssm.group_count": 2, "feed_forward_length": 64} | _attention(4, num_kv_heads, 8) | more
    return _shape(architecture, 32, 64, 16, 4, 4, "ssm_conv1d.bias " + has, **keys)


def _granite(has, **more):
    scales = {"embedding_scale": 6.0, "residual_scale": 0.4, "attention.scale": 0.5, "logit_scale": 3.0}
    return _hybrid("granitehybrid", "ssm_norm.weight " + has, [0, 2], **scales, **more)


def _nemotron(architecture, has, **more):
    keys = {"block_count": 3, "feed_forward_length": [0, 64, 0], "attention.layer_norm_epsilon": 1e-3}
    return _hybrid(architecture, "ssm_norm.weight output.weight " + has, [0, 0, 2], **keys | more)


EXPERTS = {"expert_count": 8, "expert_used_count": 3, "expert_shared_feed_forward_length": 32}
BIASES = "attn_q.bias attn_k.bias attn_v.bias ffn_up.bias ffn_gate.bias ffn_down.bias attn_output.bias "
SCALES = "ssm_in.scale ffn_up.scale ffn_up_exps.scale ffn_down_exps.scale attn_k.scale output.scale "

SHAPES = {
    "mamba": _shape("mamba", 32, 64, 16, 4, 4),
    "mamba-odd": _shape("mamba", 21, 43, 5, 3, 2, "output.weight"),
    "mamba-weighted-norms": _shape("mamba", 24, 48, 7, 5, 5, "output.weight ssm_dt_norm.weight"),
    "mamba-weightless-norms": _shape("mamba", 24, 48, 16, 5, 3, "output.weight", ssm__dt_b_c_rms=True),
    "mamba2": _shape("mamba2", 32, 96, 16, 6, 4, "ssm_norm.weight", ssm__group_count=2),
    "mamba2-odd": _shape("mamba2", 19, 42, 9, 6, 5, "ssm_norm.weight output.weight", ssm__group_count=3),
    "mamba2-no-norm": _shape("mamba2", 32, 96, 16, 6, 1, "output.weight", ssm__group_count=3),
    "plamo2": _plamo2(32, 64, 16, 4, 4, hidden=64, **_attention(4, [0, 2], 16)),
    "plamo2-odd": _plamo2(23, 35, 6, 5, 2, hidden=17, **_attention([0, 3], [0, 1], 6)),
    "jamba": _hybrid("jamba", "blk.1.ffn_gate_inp.weight", [0, 2], **EXPERTS, **{"ssm.group_count": 0}),
    "granite-moe": _granite("ffn_gate_exps.weight", **EXPERTS, rope__scaling__finetuned=False),
    "granite-rotary": _granite(BIASES + "rope_freqs.weight"),
    "granite-half-rotary": _granite("attn_qkv.weight " + BIASES, **EXPERTS, rope__dimension_count=4),
    "falcon-h1": _hybrid("falcon-h1", "ssm_norm.weight output.weight", 2, rope__freq_base=1e11),
    "nemotron": _nemotron("nemotron_h", "attn_qkv.weight attn_qkv.bias " + BIASES),
    "nemotron-moe": _nemotron(
        "nemotron_h_moe",
        SCALES,
        **EXPERTS,
        expert_feed_forward_length=24,
        expert_weights_scale=2.5,
        expert_group_count=4,
        expert_group_used_count=2,
        moe_latent_size=16,
    ),
}
MAIN_SHAPES = ["mamba", "mamba2", "plamo2"]
HYBRIDS = ["jamba", "granite-moe", "falcon-h1", "nemotron-moe"]


def write_with_subnormal_scales(path):
    """A Mamba-2 in Q6_K, whose float16 scales are all subnormal, as nearly all are in published files."""
    config = SHAPES["mamba2"]
    keys = {"block_count": 1, "embedding_length": 256, "ssm.inner_size": 256, "ssm.time_step_rank": 4}
    write_random(floats := path.with_suffix(".f32"), dataclasses.replace(config, keys=config.keys | keys))
    random, tensors = np.random.default_rng(0), {}
    for tensor in gguf.GGUFReader(floats).tensors:
        if tensor.name.endswith(("token_embd.weight", "ssm_in.weight", "ssm_out.weight")):
            blocks = random.integers(256, size=(len(tensor.data), 210), dtype=np.uint8)
            blocks[:, -1] = 2  # the scale's high byte: 3e-5 to 5e-5
            tensors[tensor.name] = blocks, "Q6_K"
    return rewrite(floats, path, tensors=tensors)


def rewrite(source, target, keys=None, tensors=None, **splitting):
    """Copy a file with the gguf package alone, setting some keys and tensors, or dropping them with None."""
    reader, keys, tensors = gguf.GGUFReader(source), dict(keys or {}), dict(tensors or {})
    architecture = keys.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(target, architecture, **splitting)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")) and name not in keys:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, value in tensors.items():
        if value is not None:
            data, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def retyped(path, tensor, type_id):
    """Change a tensor's type in place, to one that the gguf package would not write."""
    reader = gguf.GGUFReader(path, "r+")
    next(each for each in reader.tensors if each.name == tensor).field.parts[4][0] = type_id
    reader.data.flush()
    return path


def split(source, folder, tensors_in_each, **options):
    rewrite(source, folder / "model.gguf", split_max_tensors=tensors_in_each, **options)
    return sorted(folder.glob("model-*.gguf"))


def random_rows(tensor_type, rows, columns, seed=0):
    """A tensor's bytes, with every bit pattern that gives weights of an ordinary size."""
    kind, random = gguf.GGMLQuantizationType[tensor_type], np.random.default_rng(seed)
    if tensor_type in packing.FLOATS:
        return gguf.quantize(random.standard_normal((rows, columns), np.float32), kind).view(np.uint8)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.empty((0, size), np.uint8)
    while len(blocks) < rows * columns // weights:
        drawn = random.integers(256, size=(4096, size), dtype=np.uint8)
        with np.errstate(all="ignore"):
            peak = np.abs(gguf.dequantize(drawn, kind)).max(axis=1)
        blocks = np.concatenate([blocks, drawn[(peak > 1e-3) & (peak < 4)]])
    return blocks[: rows * columns // weights].reshape(rows, -1)


def random_matrix(tensor_type, rows, columns, seed=0):
    """A `Matrix`, and what the gguf package says that it holds."""
    stored, layout = random_rows(tensor_type, rows, columns, seed), packing.layout_of(tensor_type)
    data = np.empty(data_shape((rows, columns), layout), packing.FLOATS.get(tensor_type, np.uint8))
    packing.pack(tensor_type, stored, data)
    exact = gguf.dequantize(stored, gguf.GGMLQuantizationType[tensor_type]).astype(np.float64)
    return Matrix(jnp.asarray(data), (rows, columns), layout), exact


def run_python(*arguments, stdin=None, status=0, **environment):
    command = [sys.executable, *map(str, arguments)]
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "timeout": 600}
    result = subprocess.run(command, input=stdin, encoding="utf-8", check=False, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def pool_and_step(model, shape, rows, pages, replicas=1):
    """The shapes of an engine's pool and sampler, and a step of no pieces."""
    ends = np.zeros(model.vocabulary_size, bool)
    arrays = pool.empty.eval_shape(model, ends, replicas * rows, replicas * pages, False)
    return *arrays, blank_step(shape, replicas, rows, pages)
