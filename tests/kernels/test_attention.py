import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jssm import kernels
from jssm.architectures.synthetic import abstract_model
from jssm.kernels.segments import Segments
from jssm.layers.attention import Attention
from jssm.pytree import nodes_of
from tests import files, oracle
from tests.oracle import assert_close, assert_same

attend = jax.jit(functools.partial(kernels.attend, scale=0.4), static_argnames="operands")


def problem(steps, slots, sliding, heads=6, groups=2, width=16):
    random = np.random.default_rng(0)
    inputs = [random.standard_normal((steps, count, width), np.float32) for count in (heads, groups, groups)]
    return kernels.Cache(*jnp.zeros((2, groups, slots, width)), jnp.int32(0), sliding), inputs


@pytest.mark.parametrize("window", [None, 1, 5, 70])
@pytest.mark.parametrize(("heads", "groups", "width"), [(6, 2, 16), (16, 1, 16), (3, 3, 6)])
def test_in_pieces_agrees_with_the_loop(form, window, heads, groups, width):
    cache, inputs = problem(164, window or 164, window is not None, heads, groups, width)
    ys = []
    for piece in zip(*(np.split(each, np.cumsum([1, 80, 1, 1, 80])) for each in inputs), strict=True):
        cache, y = attend(cache, piece)
        ys.append(y)
    assert_close(np.concatenate(ys), oracle.attention(*inputs, 0.4, window))


@pytest.mark.parametrize("length", [0, 3, 9])
def test_padding_leaves_the_cache_alone(form, length):
    cache, inputs = problem(12, 5, sliding=True)
    cache, _ = attend(cache, inputs)
    solo_cache, solo = attend(cache, [each[:length] for each in inputs])
    for each in inputs:
        each[length:] = np.nan
    new_cache, y = attend(cache, inputs, length)
    assert_same(new_cache, solo_cache)
    assert_close(y, np.pad(solo, ((0, 12 - length), (0, 0), (0, 0))))


def test_tokens_past_the_capacity_give_nan(form):
    cache, inputs = problem(12, 10, sliding=False)
    _, y = attend(cache, inputs)
    assert_close(y[:10], oracle.attention(*inputs, 0.4)[:10])
    assert np.isnan(y[10:]).all()


@pytest.mark.parametrize("form", ["tuned", "plain", "accelerator"], indirect=True)
def test_a_cache_of_several_blocks_and_its_gradient(form):
    cache, inputs = problem(700, 600, sliding=True)
    cache, _ = attend(cache, [each[:690] for each in inputs])
    last = [each[690:] for each in inputs]
    assert_close(attend(cache, last)[1], oracle.attention(*inputs, 0.4, 600)[690:])

    q, k, v = np.float64(inputs[0]), *inputs[1:]
    direction = np.random.default_rng(1).standard_normal(q.shape)
    ahead, behind = (oracle.attention(q + e * direction, k, v, 0.4, 600)[690:].sum() for e in (1e-6, -1e-6))
    gradient = jax.grad(lambda q: attend(cache, (q, *last[1:]))[1].sum())(last[0])
    assert np.vdot(gradient, direction[690:]) == pytest.approx((ahead - behind) / 2e-6, rel=1e-4)


@pytest.mark.parametrize("form", ["tuned", "plain", "accelerator"], indirect=True)
def test_a_prefill_never_reads_unfilled_blocks(form):
    read = 1024 if form == "accelerator" else 256
    cache, inputs = problem(18, 2048, sliding=False)
    poisoned = kernels.Cache(
        *(each.at[:, read:].set(np.nan) for each in (cache.keys, cache.values)), 0, False
    )
    poisoned, _ = attend(poisoned, [each[:9] for each in inputs])
    assert_close(attend(poisoned, [each[9:] for each in inputs])[1], oracle.attention(*inputs, 0.4)[9:])


@pytest.mark.parametrize(("steps", "slots"), [(2, 5), (10, 1030)])
def test_accelerators_read_a_wrapped_cache_whole_or_by_blocks(steps, slots):
    _, inputs = problem(slots + 3 + steps, slots, sliding=True, heads=2, groups=1)
    keys, values = (np.roll(each[3:-steps], 3, axis=0).swapaxes(0, 1) for each in inputs[1:])
    with kernels.forms("accelerator"):
        _, y = attend(kernels.Cache(keys, values, np.int32(slots + 3), True), [x[-steps:] for x in inputs])
    assert_close(y, oracle.attention(*inputs, 0.4, slots)[-steps:])


@pytest.mark.parametrize("form", ["tuned", "accelerator"], indirect=True)
def test_bfloat16_rounds_the_factors_on_accelerators_but_never_the_cache(form):
    cache, inputs = problem(9, 9, sliding=False)
    cache, y = attend(cache, inputs, operands="bfloat16")
    assert_close(y, oracle.attention(*inputs, 0.4), 1e-2 if form == "accelerator" else 1e-6)
    assert_same(cache.values, inputs[2].swapaxes(0, 1))


@pytest.mark.parametrize("steps", [1, 16])
def test_a_model_in_bfloat16_has_no_exact_matmul_in_its_attention(steps):
    model = abstract_model(files.SHAPES["granite-rotary"], "BF16", "1x2", precision="bfloat16")
    (layer,) = nodes_of(model, Attention)
    cache, u = layer.init_state(32, np.float32), np.zeros((steps, model.embedding.shape[1]), np.float32)
    traced = jax.jit(Attention.__call__).trace(
        layer, cache, u, Segments.of(steps, None, np.arange(steps) == 3)
    )
    products = re.findall(r"dot_general.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert len(products) >= 4
    assert all("bf16" in each and "HIGHEST" not in each for each in products)
