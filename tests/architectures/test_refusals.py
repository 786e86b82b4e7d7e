import re

import numpy as np
import pytest

import jssm
from tests.files import SHAPES, rewrite

ones = lambda *shape: np.ones(shape, np.float32)  # noqa: E731

BAD_KEYS = [
    ("mamba", "ssm.state_size", None, "key mamba.ssm.state_size is missing: one int is needed"),
    ("mamba", "ssm.state_size", "16", "key mamba.ssm.state_size is '16', but one int is needed"),
    ("mamba", "ssm.state_size", 8, "blk.0.ssm_x.weight has shape (36, 64), but the metadata needs (20, 64)"),
    ("mamba", "block_count", 3, "tensor blk.2.ssm_in.weight is missing: one of shape (128, 32) is"),
    ("mamba", "block_count", 1, "tensor blk.1.ssm_in.weight of shape (128, 32) is unexpected"),
    ("mamba", "logit_scale", 2.0, "key mamba.logit_scale = 2.0 is unexpected"),
    ("mamba", "vocab_size", 300, "mamba.vocab_size is 300, but must be the 301 tokens"),
    ("mamba", "feed_forward_length", 64, "mamba.feed_forward_length is 64, but must be 0"),
    ("mamba", "attention.layer_norm_rms_epsilon", -1.0, "is -1.0, but must be a positive number"),
    ("mamba2", "ssm.group_count", 4, "mamba2.ssm.group_count is 4, but must be a divisor of the 6 heads"),
    ("mamba2", "ssm.group_count", 0, "mamba2.ssm.group_count is 0, but must be at least 1"),
    ("plamo2", "ssm.group_count", 1, "plamo2.ssm.group_count is 1, but must be 0"),
    ("plamo2", "ssm.conv_kernel", 1, "plamo2.ssm.conv_kernel is 1, but must be at least 2"),
    ("plamo2", "ssm.time_step_rank", 5, "plamo2.ssm.inner_size is 64, but must be a multiple of the 5 heads"),
    *(
        ("plamo2", key, 0, f"plamo2.{key} is 0, but must be at least 1")
        for key in (
            "ssm.state_size",
            "ssm.inner_size",
            "ssm.time_step_rank",
            "embedding_length",
            "feed_forward_length",
        )
    ),
    ("plamo2", "attention.head_count", 3, "must be a multiple of 2 key heads"),
    ("plamo2", "attention.head_count_kv", [0, 2, 0], "is [0, 2, 0], but must be one count, or 2 of them"),
    ("plamo2", "rope.scaling.type", "yarn", "plamo2.rope.scaling.type is yarn, but must be none or linear"),
    ("granite-rotary", "rope.scaling.type", "yarn", "is yarn, but must be none or linear"),
    ("falcon-h1", "rope.scaling.attn_factor", 1.2, "key falcon-h1.rope.scaling.attn_factor = 1.2"),
    ("falcon-h1", "ssm.has_mup", True, "this is an early format"),
    ("jamba", "expert_used_count", 9, "jamba.expert_used_count is 9, but must be from 1 to 8"),
    ("jamba", "expert_weights_scale", 2.0, "key jamba.expert_weights_scale = 2.0 is unexpected"),
    ("nemotron-moe", "expert_gating_func", 1, "is 1, but must be 2 (sigmoid)"),
    ("nemotron-moe", "expert_group_count", 3, "must be a divisor of the 8 experts"),
]

BAD_TENSORS = [
    ("mamba", "blk.1.ssm_conv1d.bias", None, "is missing: one of shape (64,) is needed"),
    ("mamba", "blk.0.ssm_a", ones(16, 64), "has shape (16, 64), but the metadata needs (64, 16)"),
    ("mamba", "token_embd.weight", ones(300, 32), "has shape (300, 32), but the metadata needs (301, 32)"),
    ("mamba", "blk.0.ssm_d", np.ones(64, np.int32), "has type I32"),
    ("mamba", "blk.0.ssm_in.bias", ones(128), "of shape (128,) is unexpected"),
    ("granite-moe", "blk.0.ffn_up_exps.scale", ones(1), "has shape (1,), but the metadata needs (8,)"),
    ("jamba", "blk.0.ssm_dt_norm.weight", None, "is missing"),
    ("falcon-h1", "rope_freqs.weight", ones(4), "of shape (4,) is unexpected"),
    ("mamba-weighted-norms", "blk.0.ssm_b_norm.weight", None, "is missing"),
    ("plamo2", "blk.0.ssm_conv1d.bias", ones(64), "of shape (64,) is unexpected"),
    ("plamo2", "blk.0.ssm_dt.weight", ones(4, 2), "has shape (4, 2), but the metadata needs (4, 64)"),
]


@pytest.mark.parametrize(("shape", "key", "value", "message"), BAD_KEYS)
def test_bad_keys(tiny, tmp_path, shape, key, value, message):
    with pytest.raises(jssm.ModelError, match=re.escape(message)):
        jssm.load(
            rewrite(tiny(shape), tmp_path / "file", keys={f"{SHAPES[shape].architecture}.{key}": value})
        )


@pytest.mark.parametrize(("shape", "name", "value", "message"), BAD_TENSORS)
def test_bad_tensors(tiny, tmp_path, shape, name, value, message):
    with pytest.raises(jssm.ModelError, match=re.escape(f"tensor {name} {message}")):
        jssm.load(rewrite(tiny(shape), tmp_path / "file", tensors={name: value}))


def test_another_architecture(tiny, tmp_path):
    with pytest.raises(jssm.ModelError, match="architecture 'metis16' is not supported"):
        jssm.load(rewrite(tiny("mamba"), tmp_path / "file", keys={"general.architecture": "metis16"}))
