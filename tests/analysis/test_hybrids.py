"""What analysis must do about attention caches."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jssm
from jssm import analysis
from jssm.analysis.algebra import recurrent_parts, with_recurrent
from jssm.states import caches_of
from tests.oracle import assert_close

KEY, STEPS = jax.random.key(0), 12


@pytest.fixture
def model(tiny):
    """Its second layer's scan reads what the first layer's attention gives."""
    whole = jssm.load(tiny("falcon-h1"))
    return dataclasses.replace(whole, blocks=whole.blocks[::2])


@pytest.mark.parametrize("closed", [True, False], ids=["closed loop", "fixed tokens"])
def test_the_top_exponent_is_that_of_one_jvp_through_all_steps(model, tokens, closed):
    state, table = jssm.init_state(model, capacity=STEPS), analysis.embed(model, np.arange(301))
    if closed:
        (exponent,) = analysis.closed_loop_exponents(model, state, 5, STEPS, KEY, 1)
    else:
        (exponent,) = analysis.lyapunov_exponents(model, state, tokens[:STEPS], KEY, 1)
    start, unravel = ravel_pytree((recurrent_parts(state), table[5] if closed else jnp.zeros(0)))

    def advance(carry, token):
        result = analysis.run(model, carry[0], (carry[1] if closed else table[token])[None])
        return (result.state, jax.nn.softmax(result.logits) @ table if closed else carry[1]), None

    def all_steps(vector):
        parts, loop = unravel(vector)
        (after, loop), _ = jax.lax.scan(advance, (with_recurrent(state, parts), loop), tokens[:STEPS])
        return ravel_pytree((recurrent_parts(after), loop))[0]

    direction = jax.random.normal(KEY, (1, start.size))[0]
    moved = jax.jit(lambda: jax.jvp(all_steps, (start,), (direction,))[1])()
    assert_close(exponent, np.log(np.linalg.norm(moved) / np.linalg.norm(direction)) / STEPS, 1e-3)


def test_the_jacobian_passes_through_attention_and_a_feed_forward_layer(tiny, tokens):
    whole = jssm.load(tiny("falcon-h1"))
    model = dataclasses.replace(whole, blocks=whole.blocks[:3])
    operator = analysis.jacobian(model, None, tokens[:STEPS], layers=[0, -1])
    vector = jax.random.normal(KEY, (operator.size,))

    def advance(vector):
        start = with_recurrent(operator.state, operator.unravel(vector))
        parts = recurrent_parts(analysis.run(model, start, tokens[:STEPS]).state)
        return ravel_pytree((parts[0], parts[2]))[0]

    image = operator @ vector
    assert_close(image, jax.jit(lambda v: jax.jvp(advance, (0 * v,), (v,))[1])(vector), 1e-4)
    assert_close(np.vdot(operator.transposed(image), vector), np.vdot(image, image), 1e-4)


def test_states_that_analysis_makes_have_room(model, tokens):
    default = jssm.init_state(model)
    state = analysis.run(model, None, tokens).state
    assert_close(jssm.step(model, state, 8)[1], jssm.prefill(model, default, [*tokens, 8])[1], 1e-4)
    tuned, _ = analysis.tune_state(model, None, [tokens[:3]], optax.sgd(0.1), steps=0)
    assert (
        jax.tree.map(jnp.shape, tuned) == jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, default)
    )
    long = jax.eval_shape(analysis.run, model, None, np.resize(tokens, 4096))
    assert caches_of(long.state)[0].capacity == 8192
