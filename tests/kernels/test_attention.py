import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jssm import kernels
from tests import oracle
from tests.oracle import assert_close, assert_same

attend = jax.jit(functools.partial(kernels.attend, scale=0.4))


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
def test_unfilled_blocks_are_never_read(form):
    cache, inputs = problem(12, 1024, sliding=False)
    poisoned = kernels.Cache(*(each.at[:, 256:].set(np.nan) for each in (cache.keys, cache.values)), 0, False)
    poisoned, _ = attend(poisoned, [each[:5] for each in inputs])
    assert_close(attend(poisoned, [each[5:] for each in inputs])[1], oracle.attention(*inputs, 0.4)[5:])
