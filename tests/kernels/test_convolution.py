import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jssm import kernels
from tests import oracle
from tests.oracle import assert_close, assert_same


def problem(steps, channels, width):
    random = np.random.default_rng(0)
    return [
        random.standard_normal(shape, np.float32)
        for shape in [(channels, width), (width - 1, channels), (steps, channels)]
    ]


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5])
@pytest.mark.parametrize(("steps", "channels"), [(1, 16), (2, 7), (70, 333)])
def test_agrees_with_the_loop(form, steps, channels, width):
    taps, state, xs = problem(steps, channels, width)
    assert_close(kernels.conv(taps, state, xs), oracle.conv(taps, state, xs))


@pytest.mark.parametrize("width", [1, 4])
def test_is_the_scan_of_its_step(form, width):
    taps, state, xs = problem(9, 20, width)
    stepped = jax.lax.scan(lambda state, x: kernels.conv_step(taps, state, x), state, xs)
    assert_close(stepped, oracle.conv(taps, state, xs))


def test_the_newest_input_meets_the_last_tap(form):
    state, y = kernels.conv_step(np.array([[100.0, 10, 1]]), np.array([[1.0], [2]]), np.array([3.0]))
    assert (state.tolist(), y.tolist()) == ([[2], [3]], [123])


def test_bias_and_silu(form):
    taps, state, xs = problem(5, 48, 4)
    _, y = kernels.conv(taps, state, 30 * xs, bias=xs[0], silu=True)
    assert_close(y, oracle.silu(oracle.conv(taps, state, 30 * xs)[1] + xs[0]))


@pytest.mark.parametrize("length", [0, 1, 2, 3, 39, 40])
def test_padding_does_not_shift_the_history(form, length):
    taps, state, xs = problem(40, 20, 4)
    xs[length:] = np.nan
    new_state, y = jax.jit(kernels.conv)(taps, state, xs, length)
    exact_state, exact = oracle.conv(taps, state, xs[:length])
    assert_same(new_state, exact_state)
    assert_close(y, np.pad(exact, ((0, 40 - length), (0, 0))))


@given(st.integers(0, 80), st.integers(1, 300), st.integers(2, 4))
def test_any_shape(steps, channels, width):
    taps, state, xs = problem(steps, channels, width)
    assert_close(kernels.conv(taps, state, xs), oracle.conv(taps, state, xs))


def test_shapes_are_checked(form):
    taps, state, xs = problem(3, 16, 4)
    with pytest.raises(ValueError, match=r"the state has shape \(2, 16\), but needs \(3, 16\)"):
        kernels.conv(taps, state[1:], xs)
    with pytest.raises(ValueError, match="x has shape"):
        kernels.conv(taps, state, xs[:, :8])
