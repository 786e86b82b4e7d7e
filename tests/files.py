"""Small GGUF files for tests."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import jax.numpy as jnp
import numpy as np

from jssm.architectures.synthetic import write_random
from jssm.formats import packing
from jssm.formats.configs import Config
from jssm.kernels import Matrix
from jssm.kernels.matrix import data_shape

__all__ = ["write_random"]

ROOT = Path(__file__).parents[1]
CONFORMANCE = ROOT.parent / "shared" / "conformance"
NO_NORMS = ["ssm_dt_norm", "ssm_b_norm", "ssm_c_norm"]


def _shape(architecture, width, inner, state, rank, taps, omit=(), **more):
    keys = {"block_count": 2, "embedding_length": width, "context_length": 4096}
    keys |= {"ssm.inner_size": inner, "ssm.state_size": state, "ssm.time_step_rank": rank}
    keys |= {"ssm.conv_kernel": taps, "attention.layer_norm_rms_epsilon": 1e-5}
    return Config(
        "tiny", architecture, 301, keys | {k.replace("__", "."): v for k, v in more.items()}, list(omit)
    )


def _plamo2(*sizes, heads, key_heads, head_width, hidden):
    attention = {"attention.head_count": heads, "attention.head_count_kv": [0, key_heads]}
    attention |= {"attention.key_length": head_width, "attention.value_length": head_width}
    return _shape("plamo2", *sizes, ["output"], ssm__group_count=0, feed_forward_length=hidden, **attention)


SHAPES = {
    "mamba": _shape("mamba", 32, 64, 16, 4, 4, ["output", *NO_NORMS]),
    "mamba-odd": _shape("mamba", 21, 43, 5, 3, 2, NO_NORMS),
    "mamba-weighted-norms": _shape("mamba", 24, 48, 7, 5, 5),
    "mamba-weightless-norms": _shape("mamba", 24, 48, 16, 5, 3, NO_NORMS, ssm__dt_b_c_rms=True),
    "mamba2": _shape("mamba2", 32, 96, 16, 6, 4, ["output"], ssm__group_count=2),
    "mamba2-odd": _shape("mamba2", 19, 42, 9, 6, 5, ssm__group_count=3),
    "mamba2-no-norm": _shape("mamba2", 32, 96, 16, 6, 1, ["ssm_norm"], ssm__group_count=3),
    "plamo2": _plamo2(32, 64, 16, 4, 4, heads=4, key_heads=2, head_width=16, hidden=64),
    "plamo2-odd": _plamo2(23, 35, 6, 5, 2, heads=[0, 3], key_heads=1, head_width=6, hidden=17),
}
MAIN_SHAPES = ["mamba", "mamba2", "plamo2"]


def rewrite(source, target, keys=None, tensors=None):
    """Copy a file with the gguf package alone, setting some keys and tensors, or dropping them with None."""
    reader, keys, tensors = gguf.GGUFReader(source), dict(keys or {}), dict(tensors or {})
    architecture = keys.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(target, architecture)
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


def run_python(*arguments, stdin=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "timeout": 600}
    result = subprocess.run(command, input=stdin, encoding="utf-8", check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result
