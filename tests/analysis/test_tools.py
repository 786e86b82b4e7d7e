"""Each tool against an identity."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jssm
from jssm import analysis
from jssm.analysis import Record, run
from jssm.analysis.attribution import mean_baseline
from tests.oracle import assert_close, assert_same

KEY = jax.random.key(0)


@pytest.fixture
def shape():
    return "mamba2"


@pytest.mark.parametrize("shape", ["mamba", "mamba2"])
def test_hidden_attention_gives_the_scans_output(model, tokens):
    traces, skip = run(model, None, tokens, record=["x", "y"]).traces, model.blocks[1].mixer.ssm.skip
    attention, x = analysis.hidden_attention(model, None, tokens, 1), traces["x"][1]
    assert_close(np.einsum("hij,jhp->ihp", attention, x) + skip[None, :, None] * x, traces["y"][1])
    assert_close(analysis.hidden_attention(model, None, tokens, 1, row=-3), attention[:, -3])


def test_negative_layers_count_from_the_end(model, tokens):
    lives = analysis.half_life(model, None, tokens, [1, -1])
    assert_same(lives[-1], lives[1])
    assert_same(*(analysis.hidden_attention(model, None, tokens, layer) for layer in (1, -1)))


def test_token_losses_hold_only_some_logits(model):
    random = np.random.default_rng(0)
    hidden, targets = random.standard_normal((70, 32), np.float32), random.integers(301, size=70)
    expected = optax.softmax_cross_entropy_with_integer_labels(model.logits(hidden), targets)
    assert_close(analysis.token_losses(model, hidden, targets), expected)
    assert_close(jax.jit(analysis.token_losses)(model, hidden, targets), expected)
    gradient = jax.jit(jax.grad(lambda *given: analysis.token_losses(model, *given).sum()))
    compiled = gradient.lower(np.resize(hidden, (4096, 32)), np.resize(targets, 4096)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 301 * 4 / 2
    with pytest.raises(ValueError, match=r"69 targets need \(69, 32\)"):
        analysis.token_losses(model, hidden, targets[1:])


def test_attention_distance():
    assert_close(analysis.attention_distance(-jnp.tri(5)[None]), np.arange(5)[None] / 2)


def test_retention_half_life_and_norms(model, warm, tokens):
    left = run(model, warm, tokens).state[0].scan - run(model, analysis.forget(warm), tokens).state[0].scan
    retention = analysis.retention(model, warm, tokens)[0]
    assert_close(left, retention[:, None, None] * warm[0].scan, 1e-4)
    assert_close(0.5 ** (len(tokens) / analysis.half_life(model, warm, tokens)[0]), retention)
    end = run(model, warm, tokens).state[1].scan
    assert_close(analysis.state_norms(model, warm, tokens)[1][-1], np.linalg.norm(end, axis=(1, 2)))


@pytest.mark.parametrize("shape", ["mamba2-odd"])
def test_the_jacobian_against_its_matrix(model, tokens):
    operator = analysis.jacobian(model, None, tokens[:4], layers=-1)
    matrix = np.asarray(jax.vmap(operator.__matmul__)(np.eye(operator.size, dtype=np.float32))).T
    vector = jax.random.normal(KEY, (operator.size,))
    assert_close(operator.transposed(vector), matrix.T @ vector)
    assert_close(operator.singular_values(KEY, 3, 60), np.linalg.svd(matrix, compute_uv=False)[:3], 1e-3)
    assert jax.eval_shape(lambda operator: operator.singular_values(KEY, 3), operator).shape == (3,)


def test_one_layers_exponents_are_a_times_mean_dt(model):
    tokens = np.random.default_rng(0).integers(301, size=900)
    dt = run(model, None, tokens, record=Record("dt", 0)).traces["dt"][0]
    rates = model.blocks[0].mixer.ssm.a * dt[600:].mean(axis=0)
    exponents = analysis.lyapunov_exponents(model, None, tokens, KEY, 2, layers=0, warmup=600)
    assert_close(exponents, np.full(2, rates.max()), 1e-3)


def test_the_closed_loop_exponent_is_how_two_runs_part(model):
    with jax.enable_x64():
        state, table = (
            jssm.init_state(model, dtype=jnp.float64),
            analysis.embed(model, np.arange(301), jnp.float64),
        )
        (exponent,) = analysis.closed_loop_exponents(model, state, 5, 30, KEY, 1, warmup=10)

        def step(carry, _):
            result = run(model, carry[0], carry[1][None])
            carry = result.state, jax.nn.softmax(result.logits) @ table
            return carry, ravel_pytree(carry)[0]

        start, unravel = ravel_pytree((state, table[5]))
        starts = jnp.stack([start, start + 1e-11 * jax.random.normal(KEY, start.shape, start.dtype)])
        paths = np.asarray(jax.vmap(lambda start: jax.lax.scan(step, unravel(start), length=30)[1])(starts))
    gaps = np.linalg.norm(paths[0] - paths[1], axis=1)
    assert float(exponent) == pytest.approx(np.log(gaps[29] / gaps[9]) / 20, rel=1e-3)


def test_attributions(model, warm, tokens):
    embeddings = analysis.embed(model, tokens)

    def metric(embeddings):
        return jax.nn.log_softmax(run(model, warm, embeddings).logits)[7]

    total = analysis.integrated_gradients(model, warm, tokens, 7, steps=64).sum()
    assert_close(total, metric(embeddings) - metric(mean_baseline(embeddings)), 1e-3)
    slope = jax.jvp(metric, (embeddings,), (embeddings * (np.arange(20) == 18)[:, None],))[1]
    assert_close(analysis.gradient_times_input(model, warm, tokens, 7)[18], slope, 1e-3)


def test_patching_and_its_estimate(model, tokens):
    source, metric = np.where(np.arange(20) == 12, 7, tokens), lambda logits: logits[3]
    change = metric(run(model, None, source).logits) - metric(run(model, None, tokens).logits)
    effects = analysis.patching(model, None, tokens, source, metric)
    assert_close(effects[1], change * (np.arange(20) == 19))
    assert not effects[0][:12].any()
    exact, estimate = (
        sweep(model, None, tokens, source, metric, "state", 1)[1]
        for sweep in (analysis.patching, analysis.estimate_patching)
    )
    assert_close(estimate, exact, 0.1)


def test_a_tuned_state_steers_generation(model, tmp_path):
    state, losses = analysis.tune_state(model, None, [[5, 9, 8, 7], [6, 9]], optax.adam(0.1), 60)
    jssm.save_state(tmp_path / "state", model, state)
    hidden = run(model, jssm.load_state(tmp_path / "state", model), [5, 9, 8]).hidden
    assert (model.logits(hidden).argmax(axis=1).tolist(), losses[-1] < losses[0] - 1) == ([9, 8, 7], True)
