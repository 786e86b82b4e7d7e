import concurrent.futures
import dataclasses
import itertools

import jax
import numpy as np
import pytest

import jssm
from jssm import DEMO, Request
from jssm.engine import budget, speculation
from jssm.engine.decoding import Draw
from jssm.engine.outputs import Output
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
    expected = [alone.generate([request], logprobs=True)[0] for request in REQUESTS]
    assert together.generate(REQUESTS, logprobs=True) == expected
    assert together.generate(REQUESTS[::-1], logprobs=True) == expected[::-1]
    assert alone.counts["prompt tokens fed"] - together.counts["prompt tokens fed"] / 2 >= 3 * 64

    tokens = REQUESTS[0].prompt + expected[0].tokens
    exact = jax.nn.log_softmax(oracle.Model(path, window or None).logits(tokens[:-1])[-9:])
    assert_close(np.array(expected[0].logprobs), exact[np.arange(9), tokens[-9:]], 2e-3)


def test_requests_are_taken_as_needed_and_a_finished_row_is_refilled_at_once(demo):
    requests = (Request([5 + i % 100], max_new_tokens=3 if i else 60) for i in itertools.count())
    finished = (index for index, part in jssm.Engine(demo.model, batch_size=2).run(requests) if part.stopped)
    assert list(itertools.islice(finished, 20)) == list(range(1, 21))


def test_a_long_prompt_makes_the_batch_smaller_and_one_too_long_is_refused(tiny, monkeypatch):
    model, prompts = jssm.load(tiny("falcon-h1")), [[5], [6, 7], [8, 9] * 150, [9]]
    expected = jssm.Engine(model, batch_size=1).generate(prompts, 5)
    monkeypatch.setattr(budget, "free_memory", lambda: 500_000)
    engine = jssm.Engine(model)
    assert engine.generate(prompts, 5) == expected
    with pytest.raises(ValueError, match="memory has no room"):
        engine.generate([[5] * 600])


def test_prefixes_keep_within_their_memory(demo):
    prompts = [[first] * 48 + [last] for last in (5, 6) for first in (7, 8, 9)]
    size, fed = sum(leaf.nbytes for leaf in jax.tree.leaves(jssm.init_state(demo.model))), []
    for room in (0, 1, 3):
        engine = jssm.Engine(demo.model, prefix_memory=room * size)
        engine.generate(prompts, 1)
        fed.append(engine.counts["prompt tokens fed"])
    assert fed == [6 * 49, 5 * 49 + 1, 3 * 49 + 3]


def test_stop_strings_across_tokens_are_never_streamed(demo):
    (whole,) = demo.generate("It was", 40)
    stop = whole.text[50:61]
    parts = list(demo.stream("It was", 40, stop=["never said", stop]))
    assert ("".join(part.text for part in parts), parts[-1].stopped) == (whole.text.split(stop)[0], "stop")

    output = Output(0, 0, demo.prepare("It was", max_new_tokens=40, stop=[stop + "?"]), demo.tokenizer, None)
    texts = [output.add(Draw(np.array([token]), np.zeros(1), None)).text for token in whole.tokens]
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
def test_speculation_rolls_back_exactly(tiny, monkeypatch, window):
    model = jssm.load(tiny("falcon-h1", "Q8_0"), sliding_window=window)
    settings = {"max_new_tokens": 40, "logprobs": True, "keep_state": True, "repetition_penalty": 1.1}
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


def test_continuations_share_their_context(demo):
    engine, context = jssm.Engine(demo.model), "It was a very fine day, and she was glad of it. " * 6 + "Mr."
    texts = [" Darcy was there.", demo.generate(context, 4, temperature=0)[0].text]
    scores, wholes = engine.score(texts, context), demo.score([context + text for text in texts])
    for text, score, whole in zip(texts, scores, wholes, strict=True):
        assert_same(score.logprobs, whole.logprobs[-len(demo.tokenizer.encode_more(text)) :])
    assert [score.greedy for score in scores] == [False, True]
    assert engine.counts["prompt tokens fed"] < 0.7 * engine.counts["prompt tokens"]


def test_eight_threads_share_an_engine(demo):
    prompts = [f"Letter {i}" for i in range(8)]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        together = list(threads.map(lambda prompt: demo.generate(prompt, 30), prompts))
    assert together == [demo.generate(prompt, 30) for prompt in prompts]
