"""The grouped product, as an accelerator runs it."""

import dataclasses
import math
import re

import jax
import numpy as np
import pytest

import jssm
from jssm import kernels
from jssm.architectures.synthetic import abstract_model
from jssm.formats.configs import configs
from tests.gpu_cases import in_planes, normal
from tests.oracle import assert_close


@pytest.mark.parametrize("tokens", [2, 20, 400])
def test_uneven_groups_lose_no_token_and_other_devices_experts_give_zeros(tokens):
    matrix, x = in_planes("Q4_1", (8, 24, 64), None), normal(tokens, 3, 64)
    experts = np.stack([np.zeros(tokens), 1 + np.arange(tokens) % 9, np.full(tokens, -1)], axis=1).astype(
        np.int32
    )
    exact = np.pad(matrix.to_array(), ((0, 3), (0, 0), (0, 0)))[experts] @ x[..., None]
    with kernels.forms("accelerator"):
        assert_close(matrix.routed(x, experts, distinct=True), exact[..., 0])


def lowered_experts(mesh, tokens):
    config = configs()["granite-4.0-h-tiny"]
    keys = config.keys | {"block_count": 1, "attention.head_count_kv": [0]}
    with kernels.forms("accelerator"):
        experts = abstract_model(dataclasses.replace(config, keys=keys), "Q8_0", mesh).blocks[1].mixer
        u = jax.ShapeDtypeStruct((tokens, 1536), np.float32)
        return jax.jit(lambda experts, u: experts(None, u, jssm.kernels.segments.Segments(tokens))).lower(
            experts, u
        )


@pytest.mark.parametrize("tokens", [1, 64, 256])
def test_a_decode_step_has_no_loop(tokens):
    assert "stablehlo.while" not in lowered_experts(None, tokens).as_text()


def test_no_expert_is_copied_and_sharded_experts_divide_the_arithmetic():
    def products(mesh):
        found = re.findall(
            r"dot_general.*-> tensor<((?:\d+x){3,})f32>", lowered_experts(mesh, 1024).as_text()
        )
        return [tuple(map(int, each[:-1].split("x"))) for each in found]

    # Each expert has room for twice its share of 1,024 x 6. On a mesh, the first axis is the devices'.
    assert {each[:2] for each in products(None)} == {(64, 192)}
    assert {each[:3] for each in products("1x4")} == {(4, 16, 192)}
    assert sum(map(math.prod, products("1x4"))) == sum(map(math.prod, products(None)))
