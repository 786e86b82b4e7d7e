"""`jssm tune`. All runs have one shape of model and batch, so that they share their programs."""

import dataclasses
import json
import re
import signal

import jax
import numpy as np
import pytest
from click.testing import CliRunner

import jssm
from jssm.cli import main
from jssm.cli.examples import read_documents
from jssm.cli.locks import locked
from jssm.tuning import loop, methods
from jssm.tuning.batches import Batches
from jssm.tuning.examples import Example, from_chat, in_pieces
from jssm.tuning.methods import StartingState
from jssm.tuning.training import total_loss
from tests import files
from tests.oracle import assert_close

LINES = [f"row {i} ab" for i in range(20)]
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
PROMPTING = "{% if add_generation_prompt %}assistant:{% endif %}"
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "pqrs", strict=True)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shape, path = files.SHAPES["mamba2"], tmp_path_factory.mktemp("tune") / "model.gguf"
    files.write_random(path, dataclasses.replace(shape, keys=shape.keys | {"block_count": 1}), "Q8_0")
    return path


@pytest.fixture
def tune(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_bytes(("\ufeff" + "\r\n".join(LINES)).encode())
    usual = "-m", path, "--length", 32, "--batch-size", 2, "--steps", 8, "--learning-rate", 0.02

    def run(*more, source="in.txt"):
        return CliRunner().invoke(main, list(map(str, ("tune", source, *usual, *more))))

    return run


def losses(result, kind="held-out"):
    assert result.exit_code == 0, result.output
    return [float(each) for each in re.findall(rf"{kind} loss ([\d.]+)", result.stdout)]


def loss_alone(model, state, tokens, first=1):
    """Sum -log p over the tokens from `first` on, by `forward`."""
    logits = jax.jit(jssm.forward)(model, state, np.resize(tokens, 24))[1]
    logprobs = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(tokens) - 1), tokens[1:]]
    return -logprobs[first - 1 :].sum()


@pytest.mark.parametrize("kind", ["lora", "state"])
def test_the_result_has_the_held_out_loss_that_was_printed(tune, path, tmp_path, kind):
    (tmp_path / "held.txt").write_text("row 7 ab\nrow 31 ab\n")
    printed = losses(tune("--train", kind, "--held-out", "held.txt"))
    assert len(printed) == 5
    assert printed[-1] < printed[0] - 0.02

    model = jssm.load(path, lora=["adapter.gguf"] * (kind == "lora"))
    state = jssm.init_state(model) if kind == "lora" else jssm.load_state("state.safetensors", model)
    tokenizer = jssm.load_tokenizer(path)
    encode = tokenizer.encode if kind == "lora" else tokenizer.encode_more
    texts = [[*encode(text), tokenizer.eos_id] for text in ("row 7 ab", "row 31 ab")]
    mean = sum(loss_alone(model, state, text) for text in texts) / sum(len(text) - 1 for text in texts)
    assert printed[-1] == pytest.approx(mean, abs=1e-3)


def test_an_interrupted_run_resumes_to_the_same_bytes_and_nothing_is_overwritten(tune, tmp_path, monkeypatch):
    output, checkpoint = tmp_path / "adapter.gguf", tmp_path / "adapter.gguf.checkpoint"
    losses(tune())
    whole, advance = output.read_bytes(), loop.advance
    assert "pass --overwrite" in tune().stderr

    def interrupted(recipe, model, batches, progress):
        if progress.step == 2:
            signal.raise_signal(signal.SIGINT)
        return advance(recipe, model, batches, progress)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "advance", interrupted)
        assert "stopped after step 3" in tune("--overwrite").stderr
    saved = checkpoint.read_bytes()
    assert "differs in --seed, which was 0 and is now 1" in tune("--overwrite", "--seed", 1).stderr
    (tmp_path / "other.txt").write_text("\n".join(LINES[1:]))
    assert "differs in the data" in tune("--overwrite", source="other.txt").stderr
    with locked(checkpoint):
        assert "another process is writing" in tune("--overwrite").stderr
    checkpoint.write_bytes(saved[:-1] + bytes([saved[-1] ^ 1]))
    assert "is damaged" in tune("--overwrite").stderr
    assert output.read_bytes() == whole

    checkpoint.write_bytes(saved)
    output.unlink()
    assert tune().stdout.startswith("step 3 of 8")
    assert output.read_bytes() == whole
    assert sorted(each.name for each in tmp_path.iterdir()) == ["adapter.gguf", "in.txt", "other.txt"]


def test_a_mesh_gives_the_same_losses(tune):
    assert losses(tune("--mesh", "2x2", "-o", "mesh.gguf")) == pytest.approx(losses(tune()), abs=5e-3)


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [
        ([{"text": "ab"}], ["-o", "in.jsonl"], "promises another format"),
        ([{"text": "ab"}], ["-o", "in.txt", "--train", "state", "--overwrite"], "is not a saved state"),
        ([{"text": "ab"}], ["--train", "state", "--rank", 4], "are for --train lora"),
        ([{"text": "ab"}], ["--target", "q_proj"], "choose from embedding"),
        ([{"text": "ab"}], ["--learning-rate", "nan"], "not a positive number"),
        ([{"text": "ab"}], ["--length", 2**20, "--batch-size", 2**16], "lower --length or --batch-size"),
        ([{"text": "ab"}], ["--mesh", "4x1"], "a multiple of the mesh's 4 replicas"),
        ([{"text": "ab"}, {"tokens": [1, 999]}], [], "row 2 of in.jsonl: token id 999"),
        ([{"context": [5] * 40, "text": "b"}], [], "raise --length from 32"),
        ([{"messages": CHAT}], [], "has no chat template"),
        ([{"tokens": [1]}], [], "nothing to learn"),
        ([{"content": "ab", "id": 1}], [], "this one has 'content', 'id': --column"),
        ([CHAT, CHAT], [], 'such as {"messages": [...]}'),
        ([{"text": "ab"}], ["--context-column", "q"], "the row has no 'q'"),
        ([{"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}], [], "must be 0 or 1"),
        ([{"conversations": [{"from": "bot", "value": "a"}]}], [], '"from" must be one of'),
        ([{"text": "ab"}], ["--peft", "--target", "out_proj"], "PEFT cannot apply an adapter to ssm_out"),
        ([{"text": "ab"}], ["--peft", "-o", "in.txt", "--overwrite"], "has no adapter_model.safetensors"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(tune, tmp_path, rows, more, message):
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert message in tune(*more, source="in.jsonl").stderr
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.jsonl", "in.txt"]


@pytest.mark.parametrize(
    ("template", "learned"),
    [
        (TEMPLATE + PROMPTING, ["q;s;"]),
        (TEMPLATE + PROMPTING.replace(":", ":hm"), ["q;s;"]),
        (
            TEMPLATE.replace("m.content", "m.content if loop.last or m.role == 'user'") + PROMPTING,
            ["q;", "s;"],
        ),
    ],
    ids=["plain", "another prompt", "drops old replies"],
)
def test_only_a_chats_replies_count(path, template, learned):
    tokenizer = jssm.load_tokenizer(path, chat_template=template)
    examples = from_chat(tokenizer, CHAT)
    assert [tokenizer.decode(each.tokens[each.counted].tolist()) for each in examples] == learned
    with pytest.raises(ValueError, match="no reply to learn"):
        from_chat(tokenizer, CHAT[:1])


def documents(engine, path, text, **options):
    path.write_text(text)
    usual = {"form": None, "column": None, "context_column": None, "after_state": False}
    with path.open("rb") as file:
        return read_documents(engine, file, encoding="utf-8", framing={}, length=64, **usual | options)


SHAREGPT = [{"from": "human", "value": "p"}, {"from": "gpt", "value": "q"}]


@pytest.mark.parametrize(
    ("row", "options", "given", "learned"),
    [
        ({"prompt": "p:", "completion": "q"}, {}, "p:", "q"),
        ("Prompt,Completion\np:,q", {}, "p:", "q"),
        ("Question,Answer\np:,q", {"column": "answer", "context_column": "question"}, "p:", "q"),
        ({"prompt": "p", "prompt_id": 1, "messages": CHAT[:2]}, {}, "user:p;assistant:", "q;"),
        ({"conversations": SHAREGPT}, {}, "user:p;assistant:", "q;"),
        (f'messages\n"{CHAT[:2]}"', {}, "user:p;assistant:", "q;"),
        (f'chat\n"{CHAT[:2]}"', {"column": "chat"}, "user:p;assistant:", "q;"),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, {}, "user:p;assistant:q;user:r;assistant:", "s;"),
        ({"messages": [*CHAT[:3], CHAT[3] | {"weight": 0}]}, {}, "user:p;assistant:", "q;"),
    ],
)
def test_rows_as_other_programs_save_them(path, tmp_path, row, options, given, learned):
    engine = jssm.Engine(path, chat_template=TEMPLATE + PROMPTING)
    name, text = ("in.csv", row) if isinstance(row, str) else ("in.jsonl", json.dumps(row))
    (((tokens, counted),),) = documents(engine, tmp_path / name, text, **options)
    words, decode = tokens != engine.tokenizer.eos_id, engine.tokenizer.decode
    assert [decode(tokens[words & mask].tolist()) for mask in (~counted, counted)] == [given, learned]


def test_a_state_is_tuned_on_the_tokens_that_will_follow_it(path, tmp_path):
    engine = jssm.Engine(path)
    engine.tokenizer.space_prefix = engine.tokenizer.add_bos = True
    ((example,),) = documents(engine, tmp_path / "in.txt", "ab cd", after_state=True)
    prompt = engine.prepare("ab cd", state=jssm.init_state(engine.model))
    assert example.tokens[:-1].tolist() == prompt.tokens.tolist()


def test_a_peft_folder_leaves_out_what_peft_refuses(tune, path, tmp_path):
    printed = losses(tune("--peft"))
    settings = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert settings["target_modules"] == ["backbone.layers.0.mixer.in_proj"]
    assert printed[-1] < printed[0]
    assert all(np.any(x) for x in jssm.parameters(jssm.load(path, lora="adapter"), jssm.Adapter).values())
    assert "pass --overwrite" in tune("--peft").stderr


def test_peft_leaves_out_experts(tiny):
    model = jssm.load(tiny("nemotron-moe"), abstract=True)
    kinds = {name.split(".")[-2] for name in methods._peft_targets(model)}
    assert "ssm_in" in kinds
    assert not kinds & {"ssm_out", "ffn_up_exps", "ffn_down_exps", "ffn_gate_inp"}


def test_packing_keeps_each_target_once_in_each_epoch():
    ends = np.cumsum(np.random.default_rng(0).integers(2, 50, size=200))
    texts = np.split(np.arange(ends[-1]), ends[:-1])
    batches = Batches([piece for text in texts for piece in in_pieces(Example.of(text), 32)], 32, 3)
    drawn = [batches.drawn(0, len(batches) + i) for i in range(len(batches))]
    targets = np.concatenate([each.targets[each.counted] for each in drawn])
    assert sorted(targets) == [token for text in texts for token in text[1:]]
    assert np.array_equal(np.concatenate([each.tokens[each.counted] for each in drawn]), targets - 1)
    assert len(targets) > 0.95 * 32 * len(batches.rows)
    assert not np.array_equal(drawn[0].tokens, batches.drawn(0, 0).tokens)


def test_every_packed_document_starts_from_the_tuned_state(tiny):
    whole, random = jssm.load(tiny("mamba")), np.random.default_rng(0)
    model = dataclasses.replace(whole, blocks=whole.blocks[:1], chunk=8)
    method, texts = StartingState(), [random.integers(301, size=size) for size in (12, 11, 3, 3)]
    trained = {"0": random.standard_normal(method.start(model, 0)[1]["0"].shape, np.float32)}
    (batch,) = Batches([Example.of(text, 2) for text in texts], 32, 1)
    state = method.apply(model, trained, 32)[1]
    expected = sum(loss_alone(model, state, text, 2) for text in texts)
    assert_close(total_loss(method, model, trained, batch), np.float32(expected))
