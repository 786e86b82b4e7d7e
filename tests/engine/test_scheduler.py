import dataclasses
import itertools

import jax
import numpy as np
import pytest

import jssm
from jssm import DEMO, Request
from jssm.engine import budget, speculation
from jssm.engine.outputs import Output, Token
from tests import oracle
from tests.oracle import assert_close, assert_same

RANDOM = np.random.default_rng(0)
PREFIX = RANDOM.integers(1, 301, 70).tolist()
SETTINGS = [{}, {"temperature": 0}, {"top_k": 9, "seed": 3}, {"top_p": 0.8, "repetition_penalty": 1.3}]
REQUESTS = [
    Request(PREFIX[:shared] + RANDOM.integers(1, 301, own).tolist(), max_new_tokens=new, **settings)
    for (shared, own, new), settings in zip(
        [(70, 5, 9), (0, 1, 30), (70, 20, 1), (40, 9, 12), (0, 3, 0), (70, 0, 17), (64, 0, 4)],
        itertools.cycle(SETTINGS),
    )
]


@pytest.fixture(scope="module")
def demo():
    return jssm.Engine(DEMO)


@pytest.mark.parametrize(
    ("shape", "matrix_type", "window"), [("falcon-h1", "Q8_0", 24), ("granite-moe", "F32", 0)]
)
def test_not_a_bit_depends_on_neighbours_order_batch_size_or_shared_prefixes(
    tiny, shape, matrix_type, window
):
    path = tiny(shape, matrix_type)
    model = jssm.load(path, sliding_window=window)
    alone, together = jssm.Engine(model, batch_size=1, prefix_memory=0), jssm.Engine(model, batch_size=2)
    packed = jssm.Engine(model)
    expected = [alone.generate([request], logprobs=True)[0] for request in REQUESTS]
    assert together.generate(REQUESTS, logprobs=True) == expected
    assert together.generate(REQUESTS[::-1], logprobs=True) == expected[::-1]
    assert packed.generate(REQUESTS, logprobs=True) == expected
    assert alone.counts["prompt tokens fed"] - packed.counts["prompt tokens fed"] >= 3 * 64 + 40

    tokens = REQUESTS[0].prompt + expected[0].tokens
    exact = jax.nn.log_softmax(oracle.Model(path, window or None).logits(tokens[:-1])[-9:])
    assert_close(np.array(expected[0].logprobs), exact[np.arange(9), tokens[-9:]], 2e-3)


def test_short_prompts_share_a_step_with_the_rows_that_decode(demo):
    engine, prompts = jssm.Engine(demo.model), RANDOM.integers(1, 2000, (60, 8)).tolist()
    engine.generate([Request("It", max_new_tokens=3, min_new_tokens=3), *prompts], 1)
    assert engine.counts["steps"] == 3
    engine.score(prompts)
    assert engine.counts["steps"] == 3 + 2


def test_a_long_prompt_does_not_hold_up_short_ones(demo):
    finished = [index for index, part in demo.run([[5] * 600, [6] * 9], max_new_tokens=1) if part.stopped]
    assert finished == [1, 0]


def test_requests_are_taken_as_needed_and_a_finished_row_is_refilled_at_once(demo):
    requests = (Request([5 + i % 100], max_new_tokens=3 if i else 60) for i in itertools.count())
    finished = (index for index, part in jssm.Engine(demo.model, batch_size=2).run(requests) if part.stopped)
    assert list(itertools.islice(finished, 19)) == list(range(1, 20))


def test_rows_that_outgrow_the_memory_take_turns_and_one_too_long_fails_alone(tiny, monkeypatch):
    model, prompts = jssm.load(tiny("falcon-h1", "Q8_0")), [[5] * 250, [6, 7] * 124, [8, 9] * 150, [9]]
    settings = {"min_new_tokens": 12, "logprobs": True, "frequency_penalty": 0.3}
    expected = jssm.Engine(model).generate(prompts, 12, **settings)
    monkeypatch.setattr(budget, "free_memory", lambda: 500_000)  # two rows, and two pages
    engine = jssm.Engine(model)
    assert engine.generate(prompts, 12, **settings) == expected
    assert engine.counts["prompt tokens fed"] > engine.counts["prompt tokens"]
    with pytest.raises(ValueError, match="memory has no room"):
        engine.generate([[5] * 600])
    with pytest.raises(jssm.ModelError, match="513 tokens need") as failure:
        engine.generate([[5] * 505, [9]], 12, **settings)
    assert (len(failure.value.results[0].tokens), failure.value.results[1]) == (8, expected[-1])


def test_a_window_gives_its_old_pages_back(tiny, monkeypatch):
    path, text = tiny("falcon-h1", "Q8_0"), RANDOM.integers(1, 301, 1400).tolist()
    monkeypatch.setattr(budget, "free_memory", lambda: 700_000)  # three pages
    engine = jssm.Engine(path, sliding_window=24)
    (first,) = engine.generate([text[:1290]], 0, keep_state=True)
    (rest,), (whole,) = (
        engine.generate([text[1290:]], 3, logprobs=True, state=first.state),
        engine.generate([text], 3, logprobs=True),
    )
    assert rest == whole
    _, logits = jssm.prefill(engine.model, jssm.init_state(engine.model), text)
    assert_close(jssm.prefill(engine.model, first.state.state, text[1290:])[1], logits, 2e-3)
    assert_close(np.array(whole.logprobs[:1]), jax.nn.log_softmax(logits)[np.array(whole.tokens[:1])], 2e-3)


def test_stop_strings_across_tokens_are_never_streamed(demo):
    (whole,) = demo.generate("It was", 40)
    stop = whole.text[50:61]
    parts = list(demo.stream("It was", 40, stop=["never said", stop]))
    assert ("".join(part.text for part in parts), parts[-1].stopped) == (whole.text.split(stop)[0], "stop")

    output = Output(0, demo.prepare("It was", max_new_tokens=40, stop=[stop + "?"]), demo.tokenizer, None)
    texts = [output.add([Token(token, 0.0)]).text for token in whole.tokens]
    assert "".join(texts) == whole.text
    assert any(stop in text for text in texts)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": -1}, "seed must be"),
        ({"stop": [""]}, "stop must be"),
        ({"top_p": "1"}, "top_p must be"),
        ({"beams": 2}, "no setting 'beams'"),
    ],
)
def test_bad_settings_are_named(demo, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        demo.generate([Request("a", **settings)])


@pytest.mark.parametrize("window", [0, 24])
def test_speculation_rolls_back_exactly_and_takes_no_second_pass(tiny, monkeypatch, window):
    model = jssm.load(tiny("falcon-h1", "Q8_0"), sliding_window=window)
    settings = {"max_new_tokens": 40, "logprobs": True, "keep_state": True, "repetition_penalty": 1.1}
    settings |= {"frequency_penalty": 0.4}
    (expected,) = jssm.Engine(model).generate([PREFIX], **settings)
    right = itertools.cycle([0, 7, 3, 1, 6])

    def draft(self, most):
        truth, count = expected.tokens[len(self._tokens) - len(PREFIX) :], next(right)
        return [token + (i >= count) for i, token in enumerate(truth[: min(most, 7)])]

    monkeypatch.setattr(speculation.Lookup, "draft", draft)
    engine = jssm.Engine(model, speculate=True)
    (completion,) = engine.generate([PREFIX], **settings)
    assert completion == expected
    assert 0 < engine.counts["accepted tokens"] < engine.counts["drafted tokens"]
    # Each pass gives one token besides those guessed, and the last feeds the state that is kept.
    assert engine.counts["steps"] == len(completion.tokens) - engine.counts["accepted tokens"] + 1
    assert_same(*(jssm.step(model, each.state.state, 1)[1] for each in (completion, expected)))
    np.testing.assert_equal(completion.state.logits, expected.state.logits)


def test_drafts_are_checked_only_where_the_text_repeats(demo):
    looping = jssm.Engine(dataclasses.replace(demo.model, embedding_scale=1e3), speculate=True)
    assert looping.generate("It", 50, temperature=0) == jssm.Engine(looping.model).generate(
        "It", 50, temperature=0
    )
    assert looping.counts["accepted tokens"] > 25
    lookup = speculation.Lookup([*range(30), *range(12)])
    assert lookup.draft(9) == []
    lookup.extend(range(12, 17))
    assert lookup.draft(9) == list(range(17, 24))
    lookup.extend([99])
    assert lookup.draft(9) == []
