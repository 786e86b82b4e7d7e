"""The tuned forms are invisible to JAX's transformations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jssm import kernels
from tests.files import random_matrix, run_python
from tests.oracle import assert_close


def arguments(name, seed):
    """A kernel's weights, state and inputs."""
    random = np.random.default_rng(seed)

    def normal(*shape):
        return jnp.asarray(random.standard_normal(shape, np.float32))

    return {
        "conv": lambda: (normal(32, 4), normal(3, 32), normal(5, 32)),
        "scan": lambda: (
            -abs(normal(4)),
            normal(4, 16, 16),
            (normal(5, 4, 16), normal(5, 4), *normal(2, 5, 2, 16)),
        ),
        "quantized": lambda: (random_matrix("Q8_0", 40, 64, seed)[0], None, normal(5, 64)),
        "dense": lambda: (random_matrix("F32", 40, 24, seed)[0], None, normal(5, 24)),
        "norm": lambda: (normal(2, 16), None, normal(5, 2, 16)),
        "attention": lambda: (None, tuple(normal(2, 2, 7, 16)), (normal(5, 4, 16), *normal(2, 5, 2, 16))),
    }[name]()


def attention(_, state, inputs):
    cache, y = kernels.attend(kernels.Cache(*state, jnp.int32(3), True), inputs, scale=0.25)
    return cache.keys, cache.values, y


KERNELS = {
    "conv": kernels.conv,
    "scan": kernels.scan,
    "quantized": lambda matrix, _, x: matrix @ x,
    "dense": lambda matrix, _, x: matrix @ x,
    "norm": lambda weight, _, x: kernels.rms_norm(weight, x, 1e-5),
    "attention": attention,
}
each_kernel = pytest.mark.parametrize("name", KERNELS)


def stack(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@each_kernel
def test_the_tuned_form_runs_unless_switched_off(name):
    function = jax.jit(KERNELS[name])
    assert "jssm_cpu" in function.lower(*arguments(name, 0)).as_text()
    with kernels.forms("plain"):
        assert "jssm_cpu" not in function.lower(*arguments(name, 0)).as_text()


@each_kernel
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_other_platforms_get_the_definition(name, platform):
    text = jax.jit(KERNELS[name]).trace(*arguments(name, 0)).lower(lowering_platforms=(platform,)).as_text()
    assert "custom_call" not in text


@each_kernel
@pytest.mark.parametrize("axes", [(None, 0, 0), (0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap(name, axes):
    rows = [
        [arguments(name, 0 if axis is None else row)[i] for i, axis in enumerate(axes)] for row in range(3)
    ]
    batched = [rows[0][i] if axis is None else stack([row[i] for row in rows]) for i, axis in enumerate(axes)]
    ours = jax.jit(jax.vmap(KERNELS[name], axes, axis_size=3))(*batched)
    assert_close(ours, stack([KERNELS[name](*row) for row in rows]))


@each_kernel
@pytest.mark.parametrize("weights_outside", [True, False])
def test_vmap_over_weights_around_or_within_vmap_over_inputs(name, weights_outside):
    weights, sequences = [arguments(name, i)[0] for i in range(2)], [arguments(name, i)[1:] for i in range(3)]
    levels = [((None, 0, 0), 3), ((0, None, None), 2)][:: 1 if weights_outside else -1]
    function = KERNELS[name]
    for axes, size in levels:
        function = jax.vmap(function, axes, axis_size=size)
    ours = jax.jit(function)(stack(weights), *stack(sequences))
    for i, j in itertools.product(range(2), range(3)):
        index = (i, j) if weights_outside else (j, i)
        assert_close(
            [leaf[index] for leaf in jax.tree.leaves(ours)], KERNELS[name](weights[i], *sequences[j])
        )


def test_vmap_over_a_later_axis():
    taps, state, xs = arguments("conv", 0)
    ours = jax.vmap(kernels.conv, (None, None, 2))(taps, state, jnp.stack([xs, -xs], axis=2))
    assert_close(ours, stack([kernels.conv(taps, state, xs), kernels.conv(taps, state, -xs)]))


def as_function_of_floats(name):
    weights, *rest = arguments(name, 0)
    fixed = [weights] if name == "quantized" else []

    def total(floats):
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(KERNELS[name](*fixed, *floats)))

    return total, rest if fixed else [weights, *rest]


@each_kernel
def test_derivatives_are_those_of_the_definition(name):
    total, floats = as_function_of_floats(name)

    def derivatives(floats):
        in_a_loop = lambda floats: jax.lax.scan(lambda _, __: (None, total(floats)), None, length=2)[1].sum()  # noqa: E731
        return jax.jvp(jax.grad(in_a_loop), [floats], [floats])

    tuned = jax.jit(derivatives)(floats)
    with kernels.forms("plain"):
        assert_close(tuned, jax.jit(derivatives)(floats), 2e-3 if name == "quantized" else 1e-4)


@each_kernel
def test_derivatives_match_finite_differences(name):
    total, floats = as_function_of_floats(name)
    with jax.enable_x64():
        check_grads(jax.jit(total), [jax.tree.map(jnp.float64, floats)], order=1, eps=1e-6)


def test_the_caller_s_state_is_never_overwritten():
    a, state, inputs = arguments("scan", 0)
    before = np.array(state)
    jax.block_until_ready([kernels.scan(a, state, inputs), jax.jit(kernels.scan)(a, state, inputs)])
    np.testing.assert_array_equal(state, before)


def test_a_mesh_takes_the_definition():
    program = """
import jax, numpy as np, jssm
rows = jax.NamedSharding(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data"))
taps, state = np.ones((16, 2), "f4"), np.ones((2, 1, 16), "f4")
xs = jax.device_put(np.ones((2, 3, 16), "f4"), rows)
conv = jax.jit(jax.vmap(jssm.kernels.conv, (None, 0, 0)))
print("jssm_cpu" in conv.lower(taps, state, xs).as_text(), conv(taps, state, xs)[1].mean())
"""
    assert run_python("-c", program, JAX_NUM_CPU_DEVICES="2").stdout == "False 2.0\n"
