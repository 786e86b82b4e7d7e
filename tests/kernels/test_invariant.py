"""The layers that XLA computes on a CPU give a token the same bits in any batch, even when optimized."""

import jax
import numpy as np
import pytest

from jssm.layers.attention import Rotary
from jssm.layers.experts import Router
from jssm.layers.linear import Linear
from tests.files import random_matrix
from tests.oracle import assert_same

RANDOM = np.random.default_rng(0)


def assert_invariant(function, *arrays):
    optimized = jax.jit(function, compiler_options={"xla_backend_optimization_level": 3})
    alone = [optimized(*(each[i : i + 1] for each in arrays)) for i in range(len(arrays[0]))]
    assert_same(np.concatenate(alone), optimized(*arrays))


@pytest.mark.parametrize(("experts", "used", "sigmoid"), [(64, 6, False), (512, 22, True)])
def test_a_router_of_a_published_size(experts, used, sigmoid):
    router = Router(Linear(random_matrix("F32", experts, 32)[0]), experts, used, True, sigmoid=sigmoid)
    assert_invariant(lambda u: router(u)[1], RANDOM.standard_normal((256, 32), np.float32))


def test_a_rotation():
    x, positions = RANDOM.standard_normal((64, 4, 8), np.float32), 3 * np.arange(64, dtype=np.int32)
    assert_invariant(lambda *arrays: Rotary(8, 1e4, 1.0)(*arrays), x, positions)
