import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jssm import kernels
from jssm.kernels.selective_scan import CHUNK
from tests import oracle
from tests.oracle import assert_close, assert_same

both_decays = pytest.mark.parametrize("per_state", [False, True], ids=["per-head", "per-state"])


def problem(steps, per_state=False, heads=6, width=16, size=16, groups=2, rate=1.0):
    random = np.random.default_rng(0)
    normal = functools.partial(random.standard_normal, dtype=np.float32)
    a = -rate * random.uniform(0.1, 2, (heads, size) if per_state else heads).astype(np.float32)
    inputs = normal((steps, heads, width)), normal((steps, heads)), *normal((2, steps, groups, size))
    return a, normal((heads, width, size)), inputs


def stepwise(a, state, inputs):
    return jax.lax.scan(functools.partial(kernels.scan_step, a), state, inputs)


@both_decays
@pytest.mark.parametrize("run", [kernels.scan, stepwise])
@pytest.mark.parametrize(
    ("heads", "width", "size", "groups"),
    [(6, 16, 16, 2), (6, 32, 32, 3), (2, 80, 128, 1), (80, 1, 16, 1), (6, 5, 7, 3), (3, 1, 1, 3)],
)
def test_agrees_with_the_loop(form, run, per_state, heads, width, size, groups):
    case = problem(37, per_state, heads, width, size, groups)
    assert_close(run(*case), oracle.scan(*case))


@given(
    st.integers(0, 70),
    st.booleans(),
    st.integers(1, 3),
    st.integers(1, 5),
    st.sampled_from([1, 3, 16, 48]),
    st.integers(1, 32),
)
def test_any_shape(steps, per_state, groups, sharing, width, size):
    case = problem(steps, per_state, groups * sharing, width, size, groups)
    assert_close(kernels.scan(*case), oracle.scan(*case))


@both_decays
@pytest.mark.parametrize("steps", [3, 40])
def test_bias_skip_and_gate(form, per_state, steps):
    a, state, (x, dt, b, c) = problem(steps, per_state)
    bias, skip, gate = dt[0], dt[1], 5 * x[::-1]
    exact_state, y = oracle.scan(a, state, (x, dt + np.float64(bias), b, c))
    ours = kernels.scan(a, state, (x, dt, b, c), dt_bias=bias, skip=skip, gate=gate)
    assert_close(ours, (exact_state, (y + skip[:, None] * x) * oracle.silu(gate)))


@both_decays
@pytest.mark.parametrize("length", [0, 1, CHUNK, CHUNK + 1, 50])
def test_padding_does_not_decay_the_state(form, per_state, length):
    a, state, inputs = problem(50, per_state)
    exact_state, exact = oracle.scan(a, state, [each[:length] for each in inputs])
    for each in inputs:
        each[length:] = np.nan
    new_state, y = jax.jit(kernels.scan)(a, state, inputs, length)
    assert_close((new_state, y[:length]), (exact_state, exact), 1e-5 if length else 0)
    assert_same(y[length:], np.zeros_like(y[length:]))


@both_decays
@pytest.mark.parametrize("steps", [CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK + 1])
def test_chunks_hand_over_a_slowly_decaying_state(form, per_state, steps):
    case = problem(steps, per_state, rate=1e-3)
    assert_close(kernels.scan(*case), oracle.scan(*case))


@both_decays
@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("steps", [4, 40])
def test_heads_meet_groups_in_blocks(form, per_state, groups, steps):
    a, state, (x, dt, b, c) = problem(steps, per_state, groups=groups)
    case = a, 0 * state, (x, dt, b * np.float32(100) ** np.arange(groups, dtype=np.float32)[:, None], c)
    assert_close(list(kernels.scan(*case)[1].swapaxes(0, 1)), list(oracle.scan(*case)[1].swapaxes(0, 1)))


@both_decays
def test_a_tiny_dt_is_not_clamped(form, per_state):
    a, state, (x, dt, b, c) = problem(2048, per_state)
    case = a, 0 * state, (x, 0.1 * dt - 12, b, c)
    assert_close(kernels.scan(*case), oracle.scan(*case), 1e-4)


def test_softplus_over_its_whole_range(form):
    dt = np.float32([-80, -30, -12, -1, 0, 1e-3, 5, 19.9, 20.1, 100, 1e30])
    ones = np.ones((len(dt), 1, 1), np.float32)
    _, y = kernels.scan_step(-ones[:, 0], 0 * ones, (ones[:, 0], dt, ones[0], ones[0]))
    np.testing.assert_allclose(y[:, 0], np.logaddexp(0, np.float64(dt)), rtol=1e-5)
    assert_same(y[dt > 20, 0], dt[dt > 20])


@both_decays
def test_huge_decay_then_tiny_decay_keeps_its_digits(form, per_state):
    a, state, (x, dt, b, c) = problem(CHUNK, per_state)
    dt[:] = -3
    dt[2], x[2] = 1e6, 0
    assert_close(kernels.scan(a, state, (x, dt, b, c)), oracle.scan(a, state, (x, dt, b, c)))


@both_decays
def test_gradients_stay_finite_under_extreme_decay(form, per_state):
    case = problem(2 * CHUNK, per_state, rate=300)
    gradients = jax.grad(lambda case: sum(map(jnp.sum, kernels.scan(*case))))(case)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(gradients))
    assert np.abs(gradients[2][0]).max() > 0


@both_decays
def test_the_state_does_not_drift_over_single_steps(form, per_state):
    a, state, (x, dt, b, c) = problem(10_000, per_state, heads=2)
    case = np.full_like(a, np.log(0.9999) / np.log(2)), state, (x, 0 * dt, b, c)
    # Rounding the decay to float32 alone may cost 3e-8 a step.
    assert_close(stepwise(*case), oracle.scan(*case), 3e-4)


def test_narrow_inputs_get_a_float32_state(form):
    a, state, inputs = jax.tree.map(lambda x: x.astype(jnp.bfloat16), problem(5))
    ours = kernels.scan(a, state, inputs)
    assert ours[0].dtype == jnp.float32
    assert_close(ours, oracle.scan(*jax.tree.map(np.float32, (a, state, inputs))))


@both_decays
def test_float64_on_request(form, per_state):
    case = jax.tree.map(np.float64, problem(40, per_state))
    with jax.enable_x64():
        assert_close(kernels.scan(*case), oracle.scan(*case), 1e-13)


def test_shapes_are_checked(form):
    a, state, (x, dt, b, c) = problem(3)
    with pytest.raises(ValueError, match="4 groups do not divide 6 heads"):
        kernels.scan(a, state, (x, dt, np.tile(b, (1, 2, 1)), np.tile(c, (1, 2, 1))))
    with pytest.raises(ValueError, match=r"a has shape \(5,\), but needs \(6,\) or \(6, 16\)"):
        kernels.scan(a[1:], state, (x, dt, b, c))
    with pytest.raises(ValueError, match="dt has shape"):
        kernels.scan(a, state, (x, dt[1:], b, c))
    with pytest.raises(TypeError, match="length must be one integer"):
        kernels.scan(a, state, (x, dt, b, c), 1.5)
