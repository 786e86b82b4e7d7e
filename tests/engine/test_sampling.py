import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jssm import Sampling, kernels, sample
from jssm.kernels import sampling as reference
from jssm.kernels.cpu.ops import sampling as on_cpu
from jssm.kernels.sampling import ALL_STAGES, Stages

LOGITS = np.float32(np.random.default_rng(0).standard_normal(700) * 2)


@functools.partial(jax.jit, static_argnums=0)
def cut(kernel, options, logits):
    return reference.cut_logits(options, logits, kernel.keep_top)


def survivors(kernel, options, logits):
    return np.flatnonzero(np.isfinite(cut(kernel, options, logits))).tolist()


def by_sorting(options, logits):
    weights = np.exp((np.float64(logits) - logits.max()) / options.temperature)
    order = np.argsort(-weights)
    weights[order[options.top_k or len(order) :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= options.top_p * weights.sum()]] = 0
    return np.where(weights >= options.min_p, weights, 0)


@settings(max_examples=60)
@given(
    st.sampled_from([0.5, 1.0, 3.0]),
    st.sampled_from([0, 1, 5, 64, 65, 300, 5000]),
    st.sampled_from([1e-6, 0.3, 0.9, 0.99, 1.0]),
    st.sampled_from([0.0, 0.05, 1.0]),
)
def test_cuts_agree_with_sorting(temperature, top_k, top_p, min_p):
    options = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    expected = np.where(by_sorting(options, LOGITS) > 0, LOGITS, -np.inf)
    for kernel in (reference, on_cpu):
        np.testing.assert_array_equal(cut(kernel, options, LOGITS), expected)


def test_draws_follow_the_probabilities():
    options, keys = Sampling(temperature=2.0, top_k=20), jax.random.split(jax.random.key(0), 4000)
    counts = np.bincount(jax.lax.map(lambda key: sample(options, key, LOGITS), keys), minlength=len(LOGITS))
    weights = by_sorting(options, LOGITS)
    expected = weights[weights > 0] / weights.sum() * len(keys)
    assert not counts[weights == 0].any()
    assert np.sum((counts[weights > 0] - expected) ** 2 / expected) < 44  # chi-squared, 19 degrees, p = 0.001


@pytest.mark.parametrize(("logits", "chosen"), [([3, 2], 1), ([3, 1], 0), ([-2, -3], 1), ([-2, -5], 0)])
def test_greedy_with_a_repetition_penalty(logits, chosen):
    options, key = Sampling(temperature=0.0, repetition_penalty=2.0), jax.random.key(0)
    assert sample(options, key, np.float32(logits)) == 0
    assert sample(options, key, np.float32(logits), np.array([True, False])) == chosen


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", np.nan),
        ("top_k", 1.5),
        ("top_p", 0),
        ("min_p", 2),
        ("repetition_penalty", 0),
    ],
)
def test_settings_out_of_range_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        Sampling(**{name: value}).checked()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(
    ("logits", "chosen"), [([0, np.nan], -1), ([0, np.inf], -1), ([-np.inf] * 2, -1), ([-np.inf, 0], 1)]
)
def test_logits_that_are_not_finite(temperature, logits, chosen):
    assert sample(Sampling(temperature=temperature), jax.random.key(0), np.float32(logits)) == chosen


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 1}, 1),
        ({"top_k": 3}, 3),
        ({"top_k": 70}, 70),
        ({"top_k": 128}, 128),
        ({"top_k": 129}, 129),
        ({"top_p": 0.007}, 3),
        ({"top_p": 0.895}, 314),
        ({"top_k": 300, "top_p": 0.895}, 269),
    ],
)
def test_a_cut_among_ties_keeps_the_first_ids(options, kept):
    logits = np.float32([-50, 5] * 350)
    for kernel in (reference, on_cpu):
        assert survivors(kernel, Sampling(**options), logits) == list(range(1, 2 * kept, 2))


@pytest.mark.parametrize(
    ("rows", "stages"),
    [
        ([{}, {"temperature": 0.0, "top_k": 5, "top_p": 0.5}], (False, False, False)),
        ([{"min_p": 0.1}, {}], (True, False, False)),
        ([{"repetition_penalty": 1.1, "temperature": 0.0}], (True, False, False)),
        ([{"top_k": 5}, {}], (True, True, False)),
        ([{"top_k": 5}, {"top_p": 0.5}], (True, True, True)),
    ],
)
def test_stages_are_those_that_some_row_uses(rows, stages):
    assert Stages.used_by(Sampling(**row) for row in rows) == stages


def test_accelerators_draw_what_a_cpu_draws_whatever_the_neighbours_use():
    random, count = np.random.default_rng(0), 400
    choices = [1.0, 1.3], [0.0, 0.8, 3.0], [0, 0, 5, 300], [1.0, 1.0, 0.3, 0.9], [0.0, 0.0, 0.05]
    options = Sampling(*(random.choice(each, count) for each in choices))
    logits = np.float32(random.integers(-12, 12, (count, 700)) / 4)  # with many ties
    logits[:20, 7], logits[20:40, 7], logits[40:60], logits[60:80, ::2] = np.nan, np.inf, -np.inf, -np.inf
    noise, seen = np.float32(random.gumbel(size=(count, 259))), random.random(logits.shape) < 0.3
    draw = functools.partial(jax.jit(reference.sample_rows, static_argnums=4), options, noise, logits, seen)

    expected = np.array(draw(ALL_STAGES))
    assert np.flatnonzero(expected == -1).tolist() == list(range(60))
    with kernels.forms("accelerator"):
        np.testing.assert_array_equal(draw(ALL_STAGES), expected)
        served = (options.top_k == 0) & (options.top_p == 1)
        np.testing.assert_array_equal(np.array(draw(Stages(True, False, False)))[served], expected[served])
