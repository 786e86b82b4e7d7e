"""Samples, penalties, biases, the likeliest tokens and embeddings."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

import jssm
from jssm import DEMO, Request
from tests.oracle import assert_close, assert_same

PROMPT = "It was a truth that she had never been able to think of, and she was very sorry for it. " * 2


@pytest.fixture(scope="module")
def engine():
    return jssm.Engine(DEMO, batch_size=2)


def logits_before_each(engine, tokens):
    prompt = engine.tokenizer.encode(PROMPT)
    _, logits = jssm.forward(engine.model, jssm.init_state(engine.model), prompt + tokens)
    return np.array(logits)[len(prompt) - 1 : -1]


def test_samples_differ_and_come_from_one_reading(engine):
    (alone,), (other,) = engine.generate(PROMPT, 8, seed=5), engine.generate("She", 8, seed=5)
    fed = engine.counts["prompt tokens fed"]
    *samples, last = engine.generate([Request(PROMPT, n=5), "She"], 8, seed=5)
    assert engine.counts["prompt tokens fed"] - fed == alone.prompt_tokens + other.prompt_tokens
    assert alone.prompt_tokens == len(engine.tokenizer.encode(PROMPT))
    assert (samples[0], last) == (alone, other)
    assert [each.sample for each in samples] == [0, 1, 2, 3, 4]
    assert len({each.text for each in samples}) == 5
    assert engine.generate(PROMPT, 8, seed=5, n=np.int64(3)) == samples[:3]


def test_penalties_and_biases_are_taken_off_and_the_likeliest_are_the_models_own(engine):
    comma = engine.tokenizer.encode(",")[-1]
    settings = {"presence_penalty": 1.5, "frequency_penalty": -0.7, "logit_bias": {str(comma): 3}}
    plain = engine.generate("She", 30)
    first, adjusted = engine.generate(["She", Request(PROMPT, temperature=0, top_logprobs=3, **settings)], 30)
    assert [first] == plain

    counts, all_logits = collections.Counter(), logits_before_each(engine, adjusted.tokens)
    for token, top, logprob, logits in zip(
        adjusted.tokens, adjusted.top_logprobs, adjusted.logprobs, all_logits, strict=True
    ):
        exact = np.array(jax.nn.log_softmax(logits))
        assert list(top) == np.argsort(-exact)[:3].tolist()
        assert_close(np.array([logprob, *top.values()]), exact[[token, *top]], 2e-3)
        logits[comma] += 3
        logits[list(counts)] -= 1.5 - 0.7 * np.array(list(counts.values()))
        assert token == logits.argmax()
        counts[token] += 1
    assert max(counts.values()) > 2


def test_nothing_ends_before_min_new_tokens(engine):
    ending = {"logit_bias": {engine.tokenizer.eos_id: 100}, "top_logprobs": 1}
    requests = [Request("It", min_new_tokens=least, **ending) for least in (0, 1, 7)]
    requests.append(Request("It", min_new_tokens=6, stop=" ", **ending | {"logit_bias": {}}))
    *ended, stopped = engine.generate(requests, 20, temperature=0)
    assert [(len(each.tokens), each.stopped) for each in ended] == [(0, "end"), (1, "end"), (7, "end")]
    assert (stopped.stopped, len(stopped.tokens) >= 6, stopped.text.count(" ") > 1) == ("stop", True, True)


@pytest.mark.parametrize(
    "setting",
    [
        {"n": 0},
        {"n": 5000},
        {"top_logprobs": 21},
        {"min_new_tokens": 129},
        {"presence_penalty": float("nan")},
        {"frequency_penalty": 2.5},
        {"logit_bias": {"the": 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {3: 101}},
        {"logit_bias": {3: 1, "3": 2}},
        {"logit_bias": {10**6: 1}},
    ],
    ids=str,
)
def test_a_setting_out_of_range_is_refused_by_name(engine, setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} "):
        engine.prepare("It", **setting)


def test_embeddings_are_the_normed_last_hidden_state(engine):
    texts = [PROMPT + "Yes", PROMPT + "No", "It"]
    last, mean = engine.embed(texts), engine.embed(texts, "mean")
    assert_same(engine.embed(texts[1]), last[1:2])
    head = engine.model.head or engine.model.embedding
    for i, text in enumerate(texts):
        _, logits = jssm.forward(engine.model, jssm.init_state(engine.model), engine.tokenizer.encode(text))
        assert_close((head @ last[i], head @ mean[i]), (logits[-1], np.mean(logits, axis=0)), 2e-3)
    assert engine.embed([]).shape == (0, last.shape[1])
    with pytest.raises(ValueError, match="pooling must be"):
        engine.embed("It", "max")


def test_one_failure_loses_no_other_result(tiny):
    model = jssm.load(tiny("mamba-odd"))
    weight = model.embedding.weight
    damaged = dataclasses.replace(
        model.embedding, weight=dataclasses.replace(weight, data=weight.data.at[0, :, 7].set(np.nan))
    )
    engine = jssm.Engine(dataclasses.replace(model, embedding=damaged), batch_size=1)
    with pytest.raises(jssm.ModelError, match="not finite") as generating:
        engine.generate([[7], [5]], 1)
    assert [(each.stopped, len(each.tokens)) for each in generating.value.results] == [
        ("error", 0),
        ("length", 1),
    ]
    with pytest.raises(jssm.ModelError, match="not finite") as embedding:
        engine.embed([[7], [5]])
    assert np.isfinite(embedding.value.results).all(axis=1).tolist() == [False, True]
