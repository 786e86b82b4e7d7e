"""Against the real lm-evaluation-harness, on local task files."""

import json
import math
import random

import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM, hash_args

import jssm
from jssm import DEMO
from jssm.harness import HarnessModel
from tests.files import rewrite, run_python

TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{{ 'She' if add_generation_prompt }}"
)
DOCUMENT = {"start": "She was very glad to", "choices": ["see him", "of the are"], "label": 0}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric": "acc",
    },
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_target": "start", "metric": "bits_per_byte"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "continuation",
        "generation_kwargs": {"until": [","], "max_gen_toks": 12, "do_sample": False},
        "metric": "exact_match",
    },
}


def test_three_kinds_of_task_through_the_command(tmp_path):
    engine = jssm.Engine(DEMO)
    (completion,) = engine.generate(DOCUMENT["start"], 12, temperature=0, stop=",")
    (tmp_path / "data.jsonl").write_text(json.dumps(DOCUMENT | {"continuation": completion.text}))
    for name, task in TASKS.items():
        keys = {"task": name, "dataset_path": "json", "test_split": "test", "doc_to_text": "start"} | task
        keys |= {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}}}
        keys["metric_list"] = [{"metric": keys.pop("metric")}]
        (tmp_path / f"{name}.yaml").write_text(json.dumps(keys))
    arguments = "--model", "jssm", "--model_args", f"pretrained={DEMO}", "--tasks", ",".join(TASKS)
    places = "--include_path", tmp_path, "--output_path", tmp_path / "out"
    run_python("-m", "jssm.harness", *arguments, *places, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    results = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())["results"]
    bits = -engine.score(DOCUMENT["start"], "")[0].logprob / math.log(2) / len(DOCUMENT["start"])
    assert results["choose"]["acc,none"] == results["write"]["exact_match,none"] == 1
    assert results["roll"]["bits_per_byte,none"] == pytest.approx(bits)


@pytest.fixture(scope="module")
def model():
    return HarnessModel(str(DEMO), chat_template=TEMPLATE)


def ask(model, kind, *arguments):
    return getattr(model, kind)([Instance(kind, {}, each, 0) for each in arguments])


@pytest.mark.parametrize(
    ("context", "text"), [("She was th", "e"), ("She was th", "e one"), ("She was ", "the"), (" ", "a")]
)
def test_a_token_that_spans_the_join_is_scored(model, context, text):
    ((logprob, _),) = ask(model, "loglikelihood", (context, text))
    assert logprob == model.engine.score(text, context)[0].logprob < 0


@pytest.mark.parametrize(
    "keys",
    [
        {"max_gen_toks": 3, "num_beams": 1, "do_sample": False, "temperature": 1},
        {"max_tokens": 3, "until": "", "top_k": -1},
        {"max_completion_tokens": 3, "until": [], "temperature": 0},
        {"max_new_tokens": 3, "skip_special_tokens": True},
        {"max_length": 5},
    ],
)
def test_generation_keys(model, keys):
    assert ask(model, "generate_until", ("It was", keys)) == [
        model.engine.generate("It was", 3, temperature=0)[0].text
    ]


@pytest.mark.parametrize(
    ("keys", "message"), [({"num_beams": 4}, "no beam search"), ({"typical_p": 0.5}, "typical_p")]
)
def test_a_key_that_cannot_be_honoured_is_refused(model, keys, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ask(model, "generate_until", ("It was", keys))


def test_samples_follow_the_harnesss_seed():
    def samples(seed):
        random.seed(seed)  # as the harness does for --seed
        return ask(
            HarnessModel(model=str(DEMO)),
            "generate_until",
            *[("It", {"do_sample": True, "max_gen_toks": 8})] * 2,
        )

    assert samples(1) == samples(1) != samples(2)
    assert len(set(samples(1))) == 2


def test_max_length_rolls_windows_and_cuts_contexts():
    model, text = (
        HarnessModel(str(DEMO), max_length=4, batch_size="auto:2"),
        "It was a very good thing, and she said",
    )
    ids, score = (
        model.tok_encode(text),
        lambda text, context: model.engine.score([text], [context])[0].logprob,
    )
    assert len(ids) == 10
    windows = score(ids[:4], [0]) + score(ids[4:8], ids[3:4]) + score(ids[8:], ids[5:8])
    assert ask(model, "loglikelihood_rolling", (text,), ("",)) == [pytest.approx(windows), 0]
    assert ask(model, "loglikelihood", (text.removesuffix(" said"), " said"))[0][0] == score(
        ids[9:], ids[5:9]
    )
    expected = model.engine.generate([ids[-2:]], 2, temperature=0)[0].text
    assert ask(model, "generate_until", (text, {"max_gen_toks": 2})) == [expected]


def test_the_default_length_and_batch_size(tiny):
    assert HarnessModel(str(DEMO)).max_length == 2048
    hybrid = HarnessModel(str(tiny("jamba")), batch_size=4)
    assert (hybrid.max_length, hybrid.engine._budget.batch_size) == (4096, 4)


def test_chat_templates_and_special_tokens(model, tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It"}]
    assert model.tok_encode(model.apply_chat_template(messages)) == model.engine.tokenizer.encode_chat(
        messages
    )
    assert model.apply_chat_template(messages, add_generation_prompt=False) == "Hi<|endoftext|>It"
    assert model.chat_template(True) == TEMPLATE
    with_bos = HarnessModel(str(rewrite(DEMO, tmp_path / "file", {"tokenizer.ggml.add_bos_token": True})))
    assert with_bos.tok_encode("It") == with_bos.tok_encode("<|endoftext|>It") == [0, *model.tok_encode("It")]
    assert with_bos.tokenizer_name != model.tokenizer_name


def test_reasoning_is_left_out_of_an_answer(model):
    text = model.engine.generate("It was", 12, temperature=0)[0].text
    first, second, *_ = text.split()
    thinker = HarnessModel(str(DEMO), think_end_token=second)
    assert ask(
        thinker, "generate_until", ("It was", {"max_gen_toks": 12, "until": [f" {first} {second}"]})
    ) == [text.split(second)[-1].lstrip()]


def test_each_answer_is_cached_as_it_comes_with_progress(tmp_path, capsys):
    model = HarnessModel(str(DEMO))
    cache = CachingLM(model, str(tmp_path / "cache.db")).dbdict
    requests = {
        "loglikelihood": ("It", " was"),
        "loglikelihood_rolling": ("It",),
        "generate_until": ("It", {"max_tokens": 2}),
    }
    for kind, arguments in requests.items():
        assert ask(model, kind, arguments) == [cache[hash_args(kind, arguments)]]
        assert f"Running {kind} requests: 100%" in capsys.readouterr().err
