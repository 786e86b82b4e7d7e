"""The decode step and loop that accelerators get."""

import re

import jax
import numpy as np
import pytest

import jssm
from jssm import kernels
from jssm.architectures.synthetic import abstract_model
from jssm.engine import decoding, speculation
from jssm.engine.decoding import DecodeState
from jssm.engine.requests import Job
from jssm.kernels.sampling import ALL_STAGES, Stages
from tests import files
from tests.oracle import assert_same

NO_ENDS, ONLY_TEMPERATURE = np.zeros(301, bool), Stages(False, False, False)
COUNTS_TO_A_CONSTANT = (
    r"cond {\s+(%\w+) = stablehlo.constant.*\s+%\w+ = stablehlo.compare +LT, %iterArg\w*, \1,"
)


@pytest.fixture(autouse=True)
def accelerator_forms():
    with kernels.forms("accelerator"):
        yield


def after(*prompts):
    return jax.tree.map(
        lambda *rows: jax.device_put(np.concatenate(rows)),
        *(DecodeState.after(Job(np.array(each)), 301) for each in prompts),
    )


def test_a_decode_step_has_no_branch_and_no_loop_of_unknown_length():
    model = abstract_model(files.SHAPES["falcon-h1"], "F32")
    state, live = jax.eval_shape(lambda model: jssm.init_state(model, 1, 2048), model), np.ones(1, bool)

    def step_and_check_a_draft(model, state, cursor):
        state, logits = decoding.feed_step(model, state, cursor.token, live, NO_ENDS)
        cursor, _ = decoding.choose_step(cursor, logits, NO_ENDS, ALL_STAGES)
        draft, slots = np.zeros(speculation.WIDTH - 1, np.int32), speculation._slots(state)
        return speculation._verify(model, state, slots, cursor, NO_ENDS, draft, 3, ONLY_TEMPERATURE)

    traced = jax.jit(step_and_check_a_draft).trace(model, state, after([5]))
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.dot_general" in text
        assert not re.search(r"stablehlo\.(case|if)\b", text)
        assert text.count("stablehlo.while") == len(re.findall(COUNTS_TO_A_CONSTANT, text))


def test_a_row_that_ends_sits_out_the_step_that_was_already_queued(tiny):
    model, live = jssm.load(tiny("falcon-h1")), np.ones(2, bool)

    def decode(ends, steps):
        start = jssm.init_state(model, 2, 16), after([5], [6])
        state, _, sampled = decoding.decode_queued(model, *start, live, ends, steps, ONLY_TEMPERATURE)
        return jax.device_get(state), sampled.draws.token

    (third, _), (fourth, expected) = decode(NO_ENDS, 3), decode(NO_ENDS, 4)
    state, tokens = decode(np.arange(301) == expected[2, 0], 9)
    assert (tokens[:3, 0].tolist(), tokens[:, 1].tolist()) == (
        expected[:3, 0].tolist(),
        expected[:, 1].tolist(),
    )
    assert_same(state, jax.tree.map(lambda x, y: np.stack([x[0], y[1]]), third, fourth))


def test_a_draft_checked_at_once_gives_what_single_steps_give():
    width = speculation.WIDTH
    logits = np.random.default_rng(0).standard_normal((width, 301), np.float32)
    steps = [(after([5]), None)]
    for row in logits:
        steps.append(decoding.choose_first(steps[-1][0], row, ONLY_TEMPERATURE))
    truth = np.concatenate([cursor.token for cursor, _ in steps])

    @jax.jit
    def check(tokens):
        goes_on = lambda cursor, step: (step < width) & (cursor.token == tokens[step])  # noqa: E731
        return speculation._choose_at_once(after([5]), logits, goes_on, tokens[1:], ONLY_TEMPERATURE)

    for count in (1, 3, width):
        cursor, sampled = check(truth[:width] + (np.arange(width) == count))
        assert (
            np.array(sampled.draws.token)[: int(sampled.steps), 0].tolist() == truth[1 : count + 1].tolist()
        )
        assert_same(cursor, steps[count][0])
