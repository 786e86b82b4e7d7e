import base64
import html
import json
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from click.testing import CliRunner

import jssm
from jssm import DEMO
from jssm.analysis.report import figures
from jssm.analysis.report.measurements import is_archive
from jssm.analysis.report.page import is_report
from jssm.cli import main
from tests.files import ROOT, rewrite, run_python


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_generate_with_the_demo():
    result = run_python("-m", "jssm", "generate", "It was", "-n", 20, "--top-k", 5, "--seed", 3)
    assert result.stdout == f"It was{jssm.Engine(DEMO).generate(['It was'], 20, top_k=5, seed=3)[0].text}\n"
    assert "toy" in result.stderr
    assert "--model" in result.stderr


def test_generate_from_standard_input_as_an_editor_saves_it():
    result = run_python("-m", "jssm", "generate", "-", "-m", DEMO, "-n", 5, stdin="\ufeffDear Sir,\r\nIt was")
    assert (
        result.stdout
        == f"Dear Sir,\nIt was{jssm.Engine(DEMO).generate(['Dear Sir,' + chr(10) + 'It was'], 5)[0].text}\n"
    )
    assert result.stderr == ""


def test_inspect(tiny):
    lines = [
        " ".join(line.split())
        for line in invoke("inspect", "-m", tiny("plamo2", "Q8_0"), "--sliding-window", 9).stdout.splitlines()
    ]
    assert "architecture plamo2" in lines
    assert "ssm.inner_size 64" in lines
    assert any(line.startswith("Q8_0 11 tensors") for line in lines)
    assert f"recurrent {4 * (3 * 64 + 64 * 16):,} bytes" in lines
    assert "attention 2,304 bytes at its window of 9 tokens (256 each)" in lines
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(jssm.load(tiny("plamo2", "Q8_0"))))
    assert {f"weights {weights:,} bytes", "runs here yes"} <= set(lines)
    assert any(line.startswith("attention window 9 earlier tokens and the current one") for line in lines)


def test_bench(tiny):
    result = invoke("bench", "-m", tiny("mamba2", "Q8_0"), "--no-peer", "--rounds", 1, "--json")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [row["workload"] for row in rows] == ["prefill 512", "decode", "decode x16"]
    assert [row["bandwidth"] is None for row in rows] == [True, False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "-m", "absent.gguf"], "cannot read absent.gguf"),
        (["bench", "--shape", "x"], "there is no shape 'x'"),
    ],
)
def test_an_error_is_one_line(arguments, message):
    result = invoke(*arguments)
    assert result.exit_code == 1
    assert result.stderr.startswith(f"Error: {message}")


def test_help_does_not_import_jax():
    assert " jax\n" not in run_python("-X", "importtime", "-m", "jssm", "--help").stderr


def test_chat_with_a_scaled_adapter(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}She said"
    path, lora = rewrite(DEMO, tmp_path / "chat", {"tokenizer.chat_template": template}), tmp_path / "a:b"
    zero, rest = jssm.partition(jssm.add_adapter(jssm.load(DEMO), jax.random.key(0)), jssm.Adapter)
    jssm.save_adapter(lora, jssm.combine(jax.tree.map(lambda x: x + 0.02, zero), rest))
    arguments = "Hello", "--chat", "--system", "Be kind", "-m", path, "--lora", f"{lora}:0.5", "-n", 12
    (expected,) = jssm.Engine(DEMO, lora=[(lora, 0.5)]).generate("system: Be kind\nuser: Hello\nShe said", 12)
    assert run_python("-m", "jssm", "generate", *arguments).stdout == expected.text + "\n"


def test_analyze(tmp_path):
    text, page = "She said <script>$x$</script> 日本語 to Mr.", tmp_path / "report.html"
    run_python("-m", "jssm", "analyze", text, "-o", page)
    markup, arrays = page.read_text("utf-8"), np.load(tmp_path / "report.npz")
    assert html.unescape("".join(re.findall(r"<span title=[^>]*>([^<]*)</span>", markup))) == text
    assert not re.search(r'<script|(src|href)="(?!data:)', markup)
    assert any("語" in base64.b64decode(svg).decode() for svg in re.findall(r'base64,([^"]*)', markup))
    assert arrays["state_norm"].shape == arrays["dt"].shape == (6, len(arrays["tokens"]), 8)
    assert arrays["attribution"].sum() == pytest.approx(
        arrays["logprob"] - arrays["baseline_logprob"], rel=0.05
    )
    logprobs = jax.nn.log_softmax(
        jssm.forward(model := jssm.load(DEMO), jssm.init_state(model), arrays["tokens"])[1]
    )
    logprobs, targets = np.asarray(logprobs), arrays["tokens"][1:]
    assert arrays["loss"] == pytest.approx(-logprobs[np.arange(len(targets)), targets], abs=2e-3)
    assert arrays["lens_tokens"][-1].tolist() == logprobs[-12:].argmax(axis=1).tolist()
    assert "pass --overwrite" in invoke("analyze", text, "-o", page).stderr
    assert is_report(page)
    assert is_archive(tmp_path / "report.npz")
    table = (ROOT / "docs" / "command.md").read_text("utf-8").partition("| Arrays |")[2].partition("\n\n")[0]
    names = [line.split("|")[1] for line in table.splitlines()[2:]]
    assert sorted(re.findall(r"`(\w+)`", "".join(names))) == sorted(arrays)


def test_a_narrow_colour_bar_has_ticks_on_both_sides_of_one():
    dt = np.array([0.8, 1, 1.25])[None, :, None]
    bar = figures._step_sizes({"layers": np.arange(1), "dt": dt}, "abc").axes[1]
    ticks = [tick for tick in bar.get_yticks() if 0.8 <= tick <= 1.25]
    assert min(ticks) < 1 < max(ticks)


@pytest.mark.parametrize("name", ["mine.html", "mine.npz"])
def test_analyze_replaces_only_a_report(tmp_path, name):
    (tmp_path / name).write_text("<!doctype html>Mine")
    assert (
        "is not part of a report"
        in invoke("analyze", "It was", "-o", tmp_path / "mine.html", "--overwrite").stderr
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["<!doctype html>Mine"]


def test_inspect_checks_the_tokenizer(tiny, tmp_path):
    result = invoke(
        "inspect", "-m", rewrite(tiny("mamba"), tmp_path / "file", {"tokenizer.ggml.pre": "qwen2"})
    )
    assert (result.exit_code, "'qwen2'" in result.stderr, "architecture" in result.stdout) == (1, True, True)


@pytest.mark.parametrize(("name", "value"), [("JSSM_FORMS", "tunde"), ("JSSM_THREADS", "0")])
def test_a_misspelt_variable_is_an_error(name, value):
    assert name in run_python("-m", "jssm", "generate", "It", "-m", DEMO, status=1, **{name: value}).stderr


def test_ctrl_c_and_a_closed_pipe_end_a_command_quietly():
    as_in_a_terminal = (
        "import signal as s, jssm.cli; s.signal(s.SIGINT, s.default_int_handler); jssm.cli.main()"
    )
    command = [sys.executable, "-c", as_in_a_terminal, "generate", "It", "-m", DEMO, "-n", "10000000"]
    for interrupt, status in [
        (lambda each: each.send_signal(signal.SIGINT), -2),
        (lambda each: each.stdout.close(), 1),
    ]:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            process.stdout.read(20)
            interrupt(process)
            assert (process.stderr.read(), process.wait()) == (b"", status)
