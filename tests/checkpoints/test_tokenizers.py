import json

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

import jssm
from jssm.architectures.conversion import convert
from jssm.text.huggingface.writing import write_tokenizer
from tests.checkpoints.test_reading import CASES
from tests.folders import PIECES, edit_json, edited, sentencepiece_model

TEXTS = ["the  the 12345!! (x)", " cafe\u0301 ²é\n\n  ", "日本語 <|endoftext|>the", ""]


def cases(conformance):
    return [case["text"] for case in json.loads((conformance / "tokenizers" / "mpt.json").read_text("utf-8"))]


def ids(tokenizer, texts=TEXTS):
    return [tokenizer.encode(text, parse_special=True) for text in texts]


def library_ids(folder, texts=TEXTS):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [tokenizer.encode(text).ids for text in texts]


@pytest.fixture
def folder(folder_of, tmp_path):
    return edited(folder_of("mamba"), tmp_path / "copy")


@pytest.mark.parametrize("name", CASES)
def test_ids_are_those_of_the_gguf_file_and_survive_saving(conformance, tmp_path, name):
    expected, texts = jssm.load_tokenizer(conformance / "models" / f"{name}.gguf"), cases(conformance)
    write_tokenizer(tmp_path, expected)
    for ours in map(jssm.load_tokenizer, (conformance / "checkpoints" / name, tmp_path)):
        assert ids(ours, texts) == ids(expected, texts)
        assert (ours.bos_id, ours.end_ids) == (expected.bos_id, expected.end_ids)
    if name != "plamo2":
        plain = [text for text in texts if not text.startswith("<s>")]  # the library would add a second BOS
        assert library_ids(tmp_path, plain) == ids(expected, plain)


@pytest.mark.parametrize(
    "steps",
    [
        [pre_tokenizers.ByteLevel(add_prefix_space=False)],
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)],
        [
            pre_tokenizers.Punctuation("contiguous"),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            pre_tokenizers.Digits(),
            pre_tokenizers.Split(tokenizers.Regex("([0-9])[0-9][0-9]"), "isolated"),
        ],
    ],
    ids=["neox", "smollm", "falcon"],
)
def test_the_checkpoints_own_rule_is_followed(folder, tmp_path, steps):
    theirs = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    theirs.normalizer, theirs.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence(steps)
    theirs.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    theirs.save(path)
    convert(folder, tmp_path / "model.gguf")
    jssm.save_pretrained(tmp_path / "back", jssm.load(tmp_path / "model.gguf"))
    assert ids(jssm.load_tokenizer(folder)) == library_ids(folder) == library_ids(tmp_path / "back")


def test_sentencepiece_in_either_file(folder, tmp_path):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(PIECES))
    tokenizer = jssm.load_tokenizer(folder)
    spelled = [tokenizer.vocabulary.tokens[i] for i in tokenizer.encode("the th?")]
    assert spelled == ["<s>", "▁the", "▁", "th", "<0x3F>"]
    jssm.save_pretrained(tmp_path / "back", jssm.load(folder))
    assert ids(jssm.load_tokenizer(tmp_path / "back")) == library_ids(tmp_path / "back") == ids(tokenizer)


def test_special_tokens_and_templates(folder):
    added = {"300": {"content": "<|done|>", "special": True}, "320": {"content": "[PAD]", "special": True}}
    templates = [{"name": "tools", "template": "{{ 1 }}"}, {"name": "default", "template": "{{ 2 }}"}]
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, chat_template=templates)
    edit_json(folder / "config.json", bos_token_id=5, eos_token_id=5)  # stale: it is an ordinary token
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 300]}')
    tokenizer = jssm.load_tokenizer(folder)
    assert (len(tokenizer), tokenizer.bos_id, tokenizer.end_ids) == (320, 0, {0, 300})
    assert (tokenizer.encode("<|done|>", parse_special=True), tokenizer.chat_template) == ([300], "{{ 2 }}")
    (folder / "chat_template.jinja").write_text("{{ 3 }}")
    assert jssm.load_tokenizer(folder).chat_template == "{{ 3 }}"


def test_a_model_without_a_usable_tokenizer_takes_ids(folder):
    for change, message in [
        (
            lambda: edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
            "normalizer.*Lowercase",
        ),
        (lambda: edit_json(folder / "tokenizer.json", model={"type": "WordPiece"}), "not plain BPE"),
        ((folder / "tokenizer.json").unlink, "has none of tokenizer.json"),
        (lambda: (folder / "tokenizer.model").write_bytes(sentencepiece_model(PIECES, 1)), "not BPE"),
    ]:
        change()
        assert jssm.load(folder).vocabulary_size == 320
        with pytest.raises(jssm.ModelError, match=f"{message}.*give it token ids"):
            jssm.load_tokenizer(folder)


def test_a_pattern_that_backtracks_for_ever_is_stopped(folder, monkeypatch):
    theirs = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    slow = pre_tokenizers.Split(tokenizers.Regex(r"(a|aa)+(a+)+\2b$"), "isolated")
    theirs.pre_tokenizer = pre_tokenizers.Sequence([slow, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    theirs.save(path)
    monkeypatch.setattr("jssm.formats.patterns.SECONDS", 0.01)
    with pytest.raises(jssm.ModelError, match="takes too long"):
        jssm.load_tokenizer(folder).encode("a" * 80 + "cb")
