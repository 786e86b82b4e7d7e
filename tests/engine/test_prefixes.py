"""What is read once, and what is kept for later."""

import jax
import numpy as np
import pytest

import jssm
from jssm import DEMO
from tests.oracle import assert_same

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{{ 'assistant: I think' if add_generation_prompt }}"
)
OPENING = "It was a very fine day, and she was glad of it. " * 6


@pytest.fixture(scope="module")
def model():
    return jssm.load(DEMO)


def fed_by(call, engine, *args, **settings):
    before = engine.counts["prompt tokens fed"]
    return call(engine, *args, **settings), engine.counts["prompt tokens fed"] - before


def test_prefixes_keep_within_their_memory(model):
    prompts = [[first] * 48 + [last] for last in (5, 6) for first in (7, 8, 9)]
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(jssm.init_state(model)))
    engines = [jssm.Engine(model, prefix_memory=room * size, batch_size=1) for room in (0, 1, 3)]
    fed = [fed_by(jssm.Engine.generate, engine, prompts, 1)[1] for engine in engines]
    assert fed == [6 * 49, 5 * 49 + 1, 3 * 49 + 3]


@pytest.mark.parametrize("room", [1, 9])
def test_continuations_read_their_context_once_however_short(model, room):
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(jssm.init_state(model)))
    contexts, labels = (
        [[5, 6], [7, 8, 9], list(range(20, 31))],
        [[40], [41], [42, 43], [42, 44], [45, 46, 47]],
    )
    pairs = [(label, context) for context in contexts for label in labels]
    engine = jssm.Engine(model, prefix_memory=room * size)
    scores, fed = fed_by(jssm.Engine.score, engine, *zip(*pairs, strict=True))
    assert fed == sum(map(len, contexts)) + len(contexts) * sum(len(label) - 1 for label in labels)
    wholes = jssm.Engine(model, prefix_memory=0).score([context + label for label, context in pairs])
    for (label, _), score, whole in zip(pairs, scores, wholes, strict=True):
        assert_same(score.logprobs, whole.logprobs[-len(label) :])


def test_a_continuation_is_greedy_only_if_all_its_tokens_are(model):
    engine, context = jssm.Engine(model), OPENING + "Mr."
    texts = [" Darcy was there.", engine.generate(context, 4, temperature=0)[0].text]
    assert [score.greedy for score in engine.score(texts, context)] == [False, True]


def test_samples_read_their_prompt_once_with_no_memory_for_prefixes(model):
    engine = jssm.Engine(model, prefix_memory=0, batch_size=2)
    assert fed_by(jssm.Engine.generate, engine, [[5, 6, 7]], 3, n=5)[1] == 3


def test_a_later_call_goes_on_from_a_reply_and_gives_the_same_bits(tiny):
    model = jssm.load(tiny("falcon-h1", "Q8_0"))
    engine, prompt = jssm.Engine(model), np.random.default_rng(0).integers(1, 301, 250).tolist()
    longer = [[*prompt, *engine.generate([prompt], 20, min_new_tokens=20)[0].tokens, 5, 6]]
    completions, fed = fed_by(jssm.Engine.generate, engine, longer, 9, logprobs=True)
    assert fed == 3
    assert completions == jssm.Engine(model, prefix_memory=0).generate(longer, 9, logprobs=True)


def test_a_chat_is_not_read_again_even_if_its_template_rewrites_the_reply(model):
    engine, messages = jssm.Engine(model, chat_template=TEMPLATE), [{"role": "user", "content": OPENING}]
    (reply,) = engine.generate(messages, 5)
    messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "Why?"}]
    (second,), fed = fed_by(jssm.Engine.generate, engine, messages, 5)
    assert fed == second.prompt_tokens - reply.prompt_tokens + 8


def test_a_submitted_chat_is_kept_even_while_others_wait(model):
    engine = jssm.Engine(model, chat_template=TEMPLATE, batch_size=4)
    messages = [{"role": "user", "content": OPENING}]
    first, *_ = [engine.submit(prompt, max_new_tokens=3) for prompt in [messages, *["It"] * 12]]
    results = {}
    while engine.unfinished:
        results.update(engine.step())
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    (second,), fed = fed_by(jssm.Engine.generate, engine, messages, 1)
    assert fed == second.prompt_tokens - results[first].prompt_tokens + 8


def test_requests_that_come_one_by_one_learn_their_common_opening(model):
    engine = jssm.Engine(model)
    fed = [fed_by(jssm.Engine.generate, engine, [[*range(5, 55), last]], 2)[1] for last in (1, 2, 3, 4)]
    assert fed == [51, 51, 1, 1]


def test_a_long_job_leaves_few_states_behind(model):
    engine, random = jssm.Engine(model, batch_size=4), np.random.default_rng(0)
    openings = random.integers(1, 2000, (12, 33)).tolist()
    engine.generate([[*opening, last] for opening in openings for last in (1, 2)], 2)
    nodes = [engine._driver._scheduler._waiting.prefixes._root]
    for node in nodes:
        nodes += node.children.values()
    assert sum(node.saved is not None for node in nodes) == 4
    assert len(nodes) <= 2 + 2 * 4
    assert not any(node.waiting or node.users or node.ending for node in nodes)
