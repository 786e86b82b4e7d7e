"""OpenAI's batch file, samples in a record, and `jssm embed`."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import jssm
from jssm import DEMO
from jssm.cli import main
from tests.oracle import assert_close, assert_same

TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}"
MESSAGES = [{"role": "user", "content": "It was"}]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("template").write_text(TEMPLATE)


@pytest.fixture(scope="module")
def engine():
    return jssm.Engine(DEMO, batch_size=2, chat_template=TEMPLATE)


def invoke(command, rows, *arguments):
    more = ["--batch-size", "2"] * (command == "batch")
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    return CliRunner().invoke(
        main, [command, "-m", str(DEMO), "--chat-template", "template", *more, *arguments], input=lines
    )


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def request(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": {"model": "toy", **body}}


def test_each_endpoint_answers_as_the_engine_does_and_resumes(engine):
    rows = [
        request("a", "completions", prompt=["It was", "She"], n=2, seed=3, logprobs=2),
        request("b", "embeddings", input=["It was", "She"], encoding_format="base64"),
        request(
            "c", "chat/completions", messages=MESSAGES, max_completion_tokens=5, logprobs=True, top_logprobs=1
        ),
        request("d", "chat/completions", messages=MESSAGES, stream=True),
    ]
    assert invoke("batch", rows, "-o", "out.jsonl").exit_code == 1
    first = records(Path("out.jsonl").read_text())
    assert [(each["custom_id"], each["error"]) for each in first[:3]] == [(name, None) for name in "abc"]
    assert (first[3]["response"], first[3]["error"]["message"]) == (
        None,
        "jssm cannot honour stream=True: leave it out",
    )
    text, vectors, chat = (each["response"]["body"] for each in first[:3])

    expected = engine.generate(["It was", "She"], 16, n=2, seed=3, temperature=1, top_logprobs=2)
    found = [(each["index"], each["text"], each["logprobs"]["token_logprobs"]) for each in text["choices"]]
    assert found == [(i, each.text, each.logprobs) for i, each in enumerate(expected)]
    assert text["usage"]["prompt_tokens"] == sum(each.prompt_tokens for each in expected[::2])
    assert (text["model"], text["usage"]["completion_tokens"]) == ("toy", 64)

    exact = engine.embed(["It was", "She"])
    decoded = [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in vectors["data"]]
    assert_close(np.stack(decoded), exact / np.linalg.norm(exact, axis=1, keepdims=True))

    (reply,), (choice,) = engine.generate(MESSAGES, 5, temperature=1, top_logprobs=1), chat["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (reply.text, "length")
    assert (
        bytes(byte for each in choice["logprobs"]["content"] for byte in each["bytes"]).decode() == reply.text
    )

    rows[3]["body"] |= {"stream": False, "max_tokens": 1}
    assert invoke("batch", rows, "-o", "out.jsonl").exit_code == 0
    *kept, mended = records(Path("out.jsonl").read_text())
    assert (kept, mended["response"]["status_code"]) == (first[:3], 200)


def test_what_cannot_be_honoured_fails_its_own_row():
    causes = {
        "url must be one of": request("a", "images", prompt="It"),
        "custom_id must be a string": request(None, "completions", prompt="It"),
        "no parameter 'top_kk'": request("a", "completions", prompt="It", top_kk=1),
        "no parameter 'state'": request("a", "completions", prompt="It", state="file"),
        "honour response_format": request(
            "a", "chat/completions", messages=MESSAGES, response_format={"type": "json_object"}
        ),
        "needs logprobs": request("a", "chat/completions", messages=MESSAGES, top_logprobs=2),
        "messages must be a list": request("a", "chat/completions", messages="It"),
        "prompt must be a string": request("a", "completions", prompt=MESSAGES),
        "belongs in its body": request("a", "completions", prompt="It") | {"n": 2},
        "body must be an object": {"custom_id": "a", "method": "POST", "url": "/v1/completions"},
        "dimensions must be": request("a", "embeddings", input="It", dimensions=3),
    }
    *failed, good = records(
        invoke("batch", [*causes.values(), request("b", "completions", prompt="It")], "-n", "3").stdout
    )
    assert [
        cause for cause, each in zip(causes, failed, strict=True) if cause not in each["error"]["message"]
    ] == []
    assert good["response"]["body"]["usage"]["completion_tokens"] == 3


def test_repeats_are_fresh_samples_and_typed_options_fill_in_a_body():
    rows = [request(name, "completions", prompt=["It was"] * 2, max_tokens=8) for name in "ab"]
    found = records(invoke("batch", rows, "--top-logprobs", "1").stdout)
    choices = [choice for each in found for choice in each["response"]["body"]["choices"]]
    assert len({each["text"] for each in choices}) == 4
    assert all(len(each["logprobs"]["top_logprobs"]) == 8 for each in choices)


def test_a_row_with_a_prompt_is_data_whatever_else_it_has_and_may_ask_for_samples(engine):
    (record,) = records(
        invoke("batch", [{"prompt": "She", "url": "a", "body": "b", "n": 2}], "-n", "4").stdout
    )
    expected = engine.generate("She", 4, n=2)
    assert [each["text"] for each in record["samples"]] == [each.text for each in expected]
    assert (record["body"], record["prompt_tokens"]) == ("b", expected[0].prompt_tokens)


def test_embeddings_go_to_records_or_to_an_array_that_keeps_each_rows_place(engine):
    rows = [{"text": "It was", "id": 7}, {"tokens": [10**6]}, {"text": "She was", "pooling": "mean"}]
    expected = np.concatenate([engine.embed("It was"), engine.embed("She was", "mean")])
    found = records(invoke("embed", rows).stdout)
    assert_same(np.float32([each["embedding"] for each in found[::2]]), expected)
    assert (found[0]["id"], "error" in found[1]) == (7, True)

    result = invoke("embed", rows, "-o", "out.npy")
    assert (result.exit_code, "row 2" in result.stderr) == (1, True)
    for arguments, cause in [((rows,), "--overwrite"), ((rows[1:2], "--overwrite"), "not written")]:
        assert cause in invoke("embed", *arguments, "-o", "out.npy").stderr
    assert_same((array := np.load("out.npy"))[::2], expected)
    assert np.isnan(array[1]).all()
