import json
import signal
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

import jssm
from jssm.cli import main, options
from jssm.formats.records import opened
from jssm.formats.sources import DEMO

PROMPTS = ["It was", "彼女 said", "Mr. Darcy"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(options, "keep_compiled_programs", lambda: None)
    (tmp_path / "my prompts.txt").write_text("\n".join(PROMPTS) + "\n", "utf-8")


def invoke(command, *arguments, stdin=None):
    more = ["-n", 6, "--batch-size", 1] if command == "batch" else []
    return CliRunner().invoke(main, list(map(str, [command, "-m", DEMO, *more, *arguments])), input=stdin)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_lines_as_an_editor_saves_them():
    result = invoke("batch", stdin="\ufeffIt was\r\n\r\n彼女 said\r\nMr. Darcy".encode())
    expected = jssm.Engine(DEMO, batch_size=1).generate(PROMPTS, 6)
    found = [(record["line"], record["text"]) for record in records(result.stdout)]
    assert found == [(line, each.text) for line, each in zip([1, 3, 4], expected, strict=True)]
    assert (result.exit_code, "tokens/s" in result.stderr) == (0, True)


def test_bad_lines_get_error_records_and_the_rest_run():
    lines = {
        b'{"id": "a", "prompt": "It", "max_new_tokens": 2, "logprobs": true}': None,
        b'{"prompt": "It"': "not JSON",
        b'{"id": 7, "tokens": [99999]}': "outside the vocabulary",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "It", "temprature": 0}': "no setting 'temprature'",
        b'{"prompt": "It", "state": "file"}': "cannot set 'state'",
        b'{"text": "It"}': "exactly one of",
        b'{"messages": [{"role": "user", "content": "Hi"}]}': "no chat template",
        b'{"tokens": [5, 6], "stop": null}': None,
    }
    result = invoke("batch", stdin=b"\n".join(lines))
    found = records(result.stdout)
    for number, (record, message) in enumerate(zip(found, lines.values(), strict=True), 1):
        assert record["line"] == number
        assert message in record["error"] if message else record["stopped"] == "length"
    assert (found[0]["id"], len(found[0]["logprobs"]), found[2]["id"]) == ("a", 2, 7)
    assert (result.exit_code, "7 of 9 lines failed" in result.stderr) == (1, True)


def test_output_cut_anywhere_is_finished(tmp_path):
    whole = invoke("batch", "my prompts.txt").stdout_bytes
    for size in (0, 5, 70, whole.index(b"\n") + 1, len(whole) - 1, len(whole)):
        (tmp_path / "out").write_bytes(whole[:size])
        assert invoke("batch", "my prompts.txt", "-o", "out").exit_code == 0
        assert (tmp_path / "out").read_bytes() == whole


def test_other_output_is_never_overwritten_unasked(tmp_path):
    for contents in (b"my notes", invoke("batch", "my prompts.txt", "--seed", 1).stdout_bytes):
        (tmp_path / "out").write_bytes(contents)
        assert "holds other output" in invoke("batch", "my prompts.txt", "-o", "out").stderr
        with opened(tmp_path / "out", overwrite=False):
            assert "another process" in invoke("batch", "my prompts.txt", "-o", "out", "--overwrite").stderr
        assert "is the input" in invoke("batch", "out", "-o", "out", "--overwrite").stderr
        assert (tmp_path / "out").read_bytes() == contents
    invoke("batch", "my prompts.txt", "-o", "out", "--overwrite")
    assert (tmp_path / "out").read_bytes() == invoke("batch", "my prompts.txt").stdout_bytes


def test_after_a_full_disk_and_a_kill(tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"Letter {i}\n" for i in range(300)))
    arguments, out = ["batch", "in.txt", "-o", "out", "-n", "6", "--batch-size", "1", "-q"], tmp_path / "out"
    small_disk = "import resource as r, jssm.cli; r.setrlimit(r.RLIMIT_FSIZE, (1000, 1000)); jssm.cli.main()"
    full = subprocess.run(
        [sys.executable, "-B", "-c", small_disk, *arguments], capture_output=True, check=False
    )
    assert (full.returncode, b"Traceback" in full.stderr, out.stat().st_size) == (1, False, 1000)
    with subprocess.Popen([sys.executable, "-m", "jssm", *arguments]) as process:
        while out.stat().st_size < 2000 and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    assert invoke("batch", "in.txt", "-o", "out").exit_code == 0
    assert out.read_bytes() == invoke("batch", "in.txt").stdout_bytes


def test_score():
    engine = jssm.Engine(DEMO)
    (record,) = records(invoke("score", "--logprobs", stdin='{"context": "It was", "text": " a day"}').stdout)
    assert record["logprobs"] == engine.score(" a day", "It was")[0].logprobs.tolist()
    assert engine.tokenizer.decode(record["tokens"]) == " a day"
    (record,) = records(invoke("score", "my prompts.txt", "--whole").stdout)
    assert record["perplexity"] == engine.score("\n".join(PROMPTS) + "\n")[0].perplexity


def test_generate_saves_and_resumes():
    first = invoke("generate", "It was", "-n", 7, "--save-state", "state").stdout
    rest = invoke("generate", "", "-n", 9, "--load-state", "state").stdout
    assert first.removesuffix("\n") + rest == invoke("generate", "It was", "-n", 16).stdout
