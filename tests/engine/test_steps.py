"""The packed step as accelerators and meshes get it: a token for every row, and lanes for the prompts."""

import dataclasses
import itertools
import re

import jax
import numpy as np
import pytest

import jssm
from jssm import Request, kernels
from jssm.architectures.synthetic import abstract_model
from jssm.engine import budget, drawing, steps
from jssm.engine.budget import Shape
from jssm.kernels.sampling import ALL_STAGES
from jssm.pytree import pytree
from tests import files, oracle
from tests.oracle import assert_close

RANDOM = np.random.default_rng(0)
COUNTS_TO_A_CONSTANT = (
    r"cond {\s+(%\w+) = stablehlo.constant.*\s+%\w+ = stablehlo.compare +LT, %iterArg\w*, \1,"
)


@pytest.fixture(autouse=True)
def one_shape_of_lanes(monkeypatch):
    monkeypatch.setattr(budget, "LANES", [(128, 2, 96)])
    with kernels.forms("accelerator"):
        yield


def exact_logprobs(exact, tokens):
    return jax.nn.log_softmax(exact.logits(tokens[:-1]))[np.arange(len(tokens) - 1), tokens[1:]]


def test_a_step_of_decoding_has_no_branch_no_loop_of_unknown_length_and_moves_no_state():
    model = abstract_model(files.SHAPES["falcon-h1"], "F32")
    pool, sampler, packed = files.pool_and_step(model, Shape(3, 3, 0, 1), rows=3, pages=5)

    def feed_and_draw(model, pool, sampler, step, words):
        pool, logits, _ = steps.feed(model, pool, sampler, step)
        return pool, drawing.draw(sampler, words, logits, drawing.Needs(ALL_STAGES, True, True))

    traced = jax.jit(feed_and_draw).trace(model, pool, sampler, packed.step, packed.draws)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.dot_general" in text
        assert not re.search(r"stablehlo\.(case|if)\b", text)
        assert text.count("stablehlo.while") == len(re.findall(COUNTS_TO_A_CONSTANT, text))
        assert "tensor<3x4x16x16xf32>" in text
        assert "tensor<5x2x256x8xf32>" in text
        assert not re.search(r"stablehlo.gather.*: \(tensor<(3x4x16x16|5x2x256x8)xf32>", text)


@pytest.mark.parametrize("window", [0, 40])
def test_rows_and_pages_that_grow_and_shrink_give_the_exact_results(tiny, window):
    path, prompts = tiny("falcon-h1"), [RANDOM.integers(1, 301, count).tolist() for count in (250, 1, 300)]
    engine = jssm.Engine(path, sliding_window=window, batch_size=2)
    requests = [
        Request(prompt, max_new_tokens=count) for prompt, count in zip(prompts, (24, 3, 4), strict=True)
    ]
    exact = oracle.Model(path, window or None)
    for prompt, made in zip(prompts, engine.generate(requests, logprobs=True), strict=True):
        assert_close(np.array(made.logprobs), exact_logprobs(exact, prompt + made.tokens)[len(prompt) - 1 :])


def test_a_few_decoding_rows_do_not_make_every_step_of_prompts_stream_the_pool(tiny, monkeypatch):
    model, feed, decodes = jssm.load(tiny("mamba")), steps.feed, []
    monkeypatch.setattr(steps, "feed", lambda *args: decodes.append(args[-1].singles > 0) or feed(*args))
    engine, prompts = jssm.Engine(model, batch_size=64), RANDOM.integers(1, 301, (64, 64)).tolist()
    parts = engine.run(prompts, max_new_tokens=2, temperature=0)
    first, second = itertools.islice((part.tokens for index, part in parts if index == 0), 2)
    assert decodes == [False, False, False, False, True, False]
    assert (
        first + second == oracle.Model(tiny("mamba")).logits(prompts[0] + first)[-2:].argmax(axis=1).tolist()
    )


def test_a_row_that_ends_sits_out_the_step_that_was_already_launched(tiny, tmp_path):
    engine, settings = jssm.Engine(tiny("mamba")), {"temperature": 9, "keep_state": True}
    (expected,), (longer,) = (engine.generate([[5]], count, **settings) for count in (3, 4))
    end = {"tokenizer.ggml.eot_token_id": longer.tokens[3]}
    (ended,) = jssm.Engine(files.rewrite(tiny("mamba"), tmp_path / "file", end)).generate(
        [[5]], 9, **settings
    )
    assert (ended.tokens, ended.stopped) == (expected.tokens, "end")
    assert_close((ended.state.state, ended.state.logits), (expected.state.state, expected.state.logits))


def test_what_is_not_finite_reaches_neither_a_neighbour_nor_the_next_owner_of_its_page(tiny):
    model = jssm.load(tiny("falcon-h1"))
    (planes,) = (weight := model.embedding.weight).data
    damaged = jax.tree.map(lambda x: x.at[7].set(np.nan), planes)
    embedding = dataclasses.replace(model.embedding, weight=dataclasses.replace(weight, data=(damaged,)))
    prompts, settings = [[7] * 30, [5, 6], [8]], {"logit_bias": {7: -100}}
    with pytest.raises(jssm.ModelError, match="not finite") as failure:
        jssm.Engine(dataclasses.replace(model, embedding=embedding), batch_size=2).generate(
            prompts, 6, **settings
        )
    assert failure.value.results[1:] == jssm.Engine(model, batch_size=2).generate(prompts[1:], 6, **settings)


def test_scores_are_divided_over_the_data_axis(tiny):
    path, texts = tiny("falcon-h1"), RANDOM.integers(1, 301, (8, 60))
    engine = jssm.Engine(path, mesh="4x1")
    for text, score in zip(texts, engine.score(texts), strict=True):
        assert_close(score.logprobs, exact_logprobs(oracle.Model(path), text))
    assert engine.counts["steps"] == 1

    pool, sampler, packed = files.pool_and_step(
        engine.model, Shape(128, 0, 2, 96), rows=2, pages=2, replicas=4
    )
    step = dataclasses.replace(packed.step, drawn_from=None)
    text = steps.feed.lower(engine.model, pool, sampler, step).compile().as_text()
    # The replicas agree only on how long attention loops.
    assert set(re.findall(r"= (\S+) (?:all-gather|all-reduce|all-to-all|collective-permute)", text)) <= {
        "pred[]"
    }


@pytree
class RunningSum:
    """A layer that knows only `Segments`, and whose empty state is not zeros."""

    def init_state(self, capacity, dtype):
        return jax.numpy.ones(32, dtype)

    def __call__(self, state, u, segments):
        sums = state[None] + kernels.shapes.zero_padding(u, segments.length).cumsum(axis=0)
        return sums[-1], sums


def test_a_layer_of_ones_own_runs_in_the_engine(tiny):
    model = jssm.load(tiny("mamba"))
    model = dataclasses.replace(model, blocks=(dataclasses.replace(model.blocks[0], mixer=RunningSum()),))
    prompts = [[5, 6, 7], [8]]
    for prompt, made in zip(prompts, jssm.Engine(model).generate(prompts, 4, temperature=0), strict=True):
        _, logits = jssm.forward(model, jssm.init_state(model), prompt + made.tokens)
        assert made.tokens == logits[len(prompt) - 1 : -1].argmax(axis=1).tolist()
