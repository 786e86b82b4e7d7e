"""The tuned backward passes, against the derivatives of the definitions."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jssm
from jssm import kernels
from tests.files import random_matrix
from tests.oracle import assert_close

RANDOM = np.random.default_rng(0)


def draw(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def assert_tuned_pullback_agrees(function, *primals):
    cotangents = jax.tree.map(lambda x: draw(*x.shape), jax.eval_shape(function, *primals))
    pull = jax.jit(lambda primals, cotangents: jax.vjp(function, *primals)[1](cotangents))
    chosen = kernels.implementations(pull, primals, cotangents)
    assert {each.implementation for each in chosen if each.operation.endswith("_backward")} == {"cpu"}
    with kernels.forms("plain"):
        exact = pull(primals, cotangents)
    assert_close(pull(primals, cotangents), exact)


@pytest.mark.parametrize(
    ("tensor_type", "tokens"), [("BF16", 1), ("Q8_0", 300), ("Q4_K", 3), ("Q6_K", 9), ("IQ4_XS", 9)]
)
def test_product(tensor_type, tokens):
    (matrix, exact), x = random_matrix(tensor_type, 170, 512), draw(tokens, 512)
    assert_tuned_pullback_agrees(lambda x: matrix @ x, x)
    assert_close(jax.jvp(lambda x: matrix @ x, (x,), (x,))[1], x @ exact.T, 2e-6)  # a tangent is not rounded


@pytest.mark.parametrize(("tokens", "vectors"), [(1, 1), (9, 3), (400, 1)])
def test_routed_matmul(tokens, vectors):
    stack = dataclasses.replace(random_matrix("Q8_0", 16 * 64, 96)[0], shape=(16, 50, 96))
    experts = np.minimum(RANDOM.geometric(0.4, (tokens, 3)) - 1, 15).astype(np.int32)
    assert_tuned_pullback_agrees(lambda x: stack.routed(x, experts), draw(tokens, vectors, 96))


def test_norm():
    weight = draw(3, 48)
    assert_tuned_pullback_agrees(lambda x: kernels.rms_norm(weight, x, 1e-5), draw(7, 3, 48))
    assert_tuned_pullback_agrees(lambda *primals: kernels.rms_norm(*primals, 1e-5), weight, draw(7, 3, 48))


@pytest.mark.parametrize(("dtype", "tokens"), [("float32", 1), ("float32", 45), ("bfloat16", 9)])
def test_a_matrix_s_own_gradient(dtype, tokens):
    def in_float32(weights, x):
        return kernels.Matrix.from_array(weights.astype(dtype)).split(x, [20])

    assert_tuned_pullback_agrees(jax.vmap(in_float32, (None, 0)), draw(70, 64), draw(2, tokens, 64))


@pytest.mark.parametrize("starts", [None, np.arange(9) == 3], ids=["one document", "packed"])
def test_ragged_convolutions(starts):
    def conv(taps, bias, state, xs, length):
        return kernels.conv(taps, state, xs, length, bias=bias, silu=True, starts=starts)

    def ragged(*primals):
        return jax.vmap(conv, (None, None, 0, 0, 0))(*primals, np.array([0, 1, 5, 9]))

    weights, primals = (draw(272, 4), draw(272)), (draw(4, 3, 272), draw(4, 9, 272))
    assert_tuned_pullback_agrees(functools.partial(ragged, *weights), *primals)
    assert_tuned_pullback_agrees(ragged, *weights, *primals)


@pytest.mark.parametrize("starts", [None, np.arange(37) == 20], ids=["one document", "packed"])
@pytest.mark.parametrize(
    ("a", "width", "size"),
    [
        (-np.abs(draw(6)), 16, 16),
        (np.float32([-1e-4, -1, -300, -1e4]), 64, 32),
        (-np.exp(3 * draw(96, 16)), 1, 16),
    ],
    ids=["per head", "extreme decay", "per element"],
)
def test_ragged_scans(a, width, size, starts):
    def scan(a, terms, state, inputs, gate, length):
        return kernels.scan(a, state, inputs, length, gate=gate, starts=starts, **terms)

    def ragged(*primals):
        return jax.vmap(scan, (None, None, 0, 0, 0, 0))(*primals, np.array([0, 1, 16, 37]))

    heads = len(a)
    terms, groups = {"dt_bias": draw(heads), "skip": draw(heads)}, 2 if a.ndim == 1 else 1
    inputs = (
        draw(4, 37, heads, width),
        draw(4, 37, heads) - 2,
        draw(4, 37, groups, size),
        draw(4, 37, groups, size),
    )
    primals = draw(4, heads, width, size), inputs, draw(4, 37, heads, width)
    if starts is None:
        assert_tuned_pullback_agrees(functools.partial(ragged, a, terms), *primals)
    assert_tuned_pullback_agrees(ragged, a, terms, *primals)


@pytest.mark.parametrize("recompute", [True, False])
def test_every_weight_of_a_model_has_the_same_gradient_however_it_is_recomputed(tiny, recompute):
    def gradient(model):
        loss = jax.grad(lambda model: jssm.prefill(model, jssm.init_state(model), np.arange(20))[1][3])
        return jax.tree.leaves(jax.jit(loss)(model))

    model = jssm.load(tiny("mamba2"))
    with kernels.forms("plain"):
        exact = gradient(model)
    assert_close(gradient(dataclasses.replace(model, recompute=recompute)), exact, 1e-4)
