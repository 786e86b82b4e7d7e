"""Requests that come and go while the engine runs, and failures that touch only their own."""

import concurrent.futures
import signal
import threading

import numpy as np
import pytest

import jssm
from jssm import DEMO, Request
from jssm.engine import steps
from jssm.engine.driver import Driver, Inbox
from jssm.engine.options import CompletionSettings
from jssm.engine.outputs import Output
from jssm.engine.requests import SETTINGS, Completion
from jssm.engine.scheduler import Scheduler
from tests.oracle import assert_same


@pytest.fixture(scope="module")
def model():
    return jssm.load(DEMO)


@pytest.fixture
def engine(model):
    return jssm.Engine(model)


def drained(engine, results=()):
    results = list(results)
    while engine.unfinished:
        results += engine.step()
    return results


def whole(results, number):
    return Completion.join([part for owner, part in results if owner == number])


def test_requests_of_every_kind_join_one_that_is_running(engine):
    first, early = engine.submit("It was", max_new_tokens=90, logprobs=True), []
    while not early:
        early = engine.step()
    second = engine.submit(Request("She", top_k=5), max_new_tokens=7)
    scored, embedded = map(
        engine.submit, (engine.prepare_score("Mr. Darcy"), engine.prepare_embedding("Oh!"))
    )
    results = drained(engine, early)
    assert results[-1][0] == first
    assert [whole(results, first)] == engine.generate("It was", 90, logprobs=True)
    assert [whole(results, second)] == engine.generate("She", 7, top_k=5)
    assert_same(dict(results)[scored].logprobs, engine.score("Mr. Darcy")[0].logprobs)
    assert_same(dict(results)[embedded], engine.embed("Oh!")[0])
    assert engine.step() == []


def test_an_aborted_request_gives_up_its_row_and_nothing_more(model):
    engine = jssm.Engine(model, batch_size=2)
    endless = [engine.submit("It", max_new_tokens=10**9, min_new_tokens=10**9, n=2) for _ in range(2)]
    assert {number for _ in range(4) for number, _ in engine.step()} <= set(endless)
    last = engine.submit("She", max_new_tokens=3)
    assert last not in dict(engine.step() + engine.step())
    for number in [*endless, 99]:
        engine.abort(number)
    results = drained(engine)
    assert {number for number, _ in results} == {last}
    assert [whole(results, last)] == engine.generate("She", 3)


def test_a_stream_that_is_left_is_aborted(model):
    engine = jssm.Engine(model, batch_size=1)
    next(engine.stream("It", 10**9, min_new_tokens=10**9))
    assert len(engine.generate("She", 2)[0].tokens) == 2


def test_one_thread_steps_while_others_submit_or_generate(engine):
    prompts = [f"Letter {i}" for i in range(8)]
    expected, results = [engine.generate(prompt, 30)[0] for prompt in prompts], []

    def serve():
        while sum(bool(part.stopped) for _, part in results) < 4:
            results.extend(engine.step(timeout=60))

    with concurrent.futures.ThreadPoolExecutor(9) as threads:
        server = threads.submit(serve)
        numbers = threads.map(lambda prompt: engine.submit(prompt, max_new_tokens=30), prompts[:4])
        generated = list(threads.map(lambda prompt: engine.generate(prompt, 30)[0], prompts[4:]))
        server.result()
    assert [whole(results, number) for number in numbers] + generated == expected


def test_a_slow_iterable_holds_up_no_result(engine):
    answered = threading.Event()

    def prompts():
        yield "It was"
        assert answered.wait(120)
        yield "She"

    finished = []
    for index, part in engine.run(prompts(), max_new_tokens=5):
        if part.stopped:
            finished.append(index)
            answered.set()
    assert finished == [0, 1]


def test_a_call_looks_ahead_by_samples(engine):
    taken = []
    next(engine.run_jobs(taken.append(i) or engine.prepare("It", n=400) for i in range(100)))
    assert len(taken) == 3


def test_a_bad_request_fails_alone(engine):
    def prompts():
        yield from ["It", Request("a", top_p=2), [10**6], Request("a", beams=2), None, "She"]
        raise OSError("the source broke")

    results = []
    with pytest.raises(OSError, match="the source broke"):
        results.extend(engine.run(prompts(), max_new_tokens=3))
    assert [whole(results, index) for index in (0, 5)] == engine.generate(["It", "She"], 3)
    for index, cause in enumerate(["top_p must be", "vocabulary", "no setting 'beams'", "each prompt"], 1):
        assert whole(results, index).stopped == "error"
        assert cause in whole(results, index).error
    with pytest.raises(ValueError, match="top_p must be"):
        engine.submit("a", top_p=2)
    with pytest.raises(TypeError, match="no setting 'beams'"):
        engine.run([], beams=2)
    assert not engine.unfinished


def test_an_interrupted_step_loses_nothing(engine, monkeypatch):
    settings, burst = {"max_new_tokens": 70, "logprobs": True, "frequency_penalty": 0.5}, steps.burst

    def interrupted(*args):
        burst(*args)
        raise KeyboardInterrupt

    number = engine.submit("It was", **settings)
    early = [result for _ in range(3) for result in engine.step()]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(steps, "burst", interrupted) or engine.step()
    assert early
    assert [whole(drained(engine, early), number)] == engine.generate("It was", **settings)


def test_allowed_tokens_decide_each_draw_and_fail_only_their_request(engine):
    ids = np.arange(engine.model.vocabulary_size)
    requests = [
        Request("It", n=2, allowed_tokens=lambda sample, made: ids == 300 + 50 * sample + len(made)),
        Request("It", allowed_tokens=lambda _, made: ids < 1 / (2 - len(made)) + 300),
        Request("It", allowed_tokens=lambda *_: ids < 0),
        "She",
    ]
    with pytest.raises(jssm.ModelError, match="allowed_tokens failed: ZeroDivisionError") as failure:
        engine.generate(requests, 4, min_new_tokens=4)
    first, second, raised, empty, plain = failure.value.results
    assert (first.tokens, second.tokens) == ([300, 301, 302, 303], [350, 351, 352, 353])
    assert [(each.stopped, len(each.tokens)) for each in (raised, empty)] == [("error", 2), ("error", 0)]
    assert [plain] == engine.generate("She", 4, min_new_tokens=4)


def test_every_setting_is_typed():
    assert set(CompletionSettings.__annotations__) == {*SETTINGS, "state", "allowed_tokens"}


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Output, "_part"), (Scheduler, "_finish"), (Scheduler, "add"), (Driver, "_carry_out_orders")],
)
def test_ctrl_c_waits_for_the_end_of_the_step(engine, monkeypatch, owner, name):
    expected, method, results, interrupts = engine.generate("It was", 10), getattr(owner, name), [], 0
    number = engine.submit("It was", max_new_tokens=10)
    monkeypatch.setattr(owner, name, lambda *args: signal.raise_signal(signal.SIGINT) or method(*args))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    for _ in range(50):
        try:
            results += engine.step()
        except KeyboardInterrupt:
            interrupts += 1
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert interrupts
    assert [whole(results, number)] == expected


def test_ctrl_c_while_results_are_taken_leaves_them_for_the_next_step(engine, monkeypatch):
    number, take = engine.submit("It was", max_new_tokens=1), Inbox.take
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(
            Inbox, "take", lambda own: (own.results and signal.raise_signal(signal.SIGINT)) or take(own)
        )
        with pytest.raises(KeyboardInterrupt):
            drained(engine)
    signal.signal(signal.SIGINT, usual)
    assert [whole(drained(engine), number)] == engine.generate("It was", 1)


def test_a_request_whose_state_was_donated_fails_alone(engine, model):
    state = jssm.init_state(model)
    lost, other = engine.submit("It", state=state), engine.submit("She", max_new_tokens=2)
    state[0].scan.delete()
    results = drained(engine)
    assert "deleted or donated" in whole(results, lost).error
    assert [whole(results, other)] == engine.generate("She", 2)


def test_a_job_for_another_model_is_refused(engine, tiny):
    with pytest.raises(ValueError, match="vocabulary"):
        jssm.Engine(tiny("mamba2")).submit(engine.prepare([2000, 5]))


def test_allowed_tokens_that_cannot_be_honoured_say_why(engine):
    ends = np.isin(np.arange(engine.model.vocabulary_size), list(engine.tokenizer.end_ids))
    with pytest.raises(jssm.ModelError, match="min_new_tokens forbids"):
        engine.generate("It", min_new_tokens=1, allowed_tokens=lambda *_: ends)
    with pytest.raises(jssm.ModelError, match="cannot wait for that engine"):
        engine.generate("It", allowed_tokens=lambda *_: engine.generate("She"))


def test_callers_take_turns(model):
    engine = jssm.Engine(model, batch_size=2)
    many = engine.run([[5, 6 + i] for i in range(200)], max_new_tokens=2)
    next(many)
    engine.generate("She", 2)
    assert engine.counts["steps"] < 20
