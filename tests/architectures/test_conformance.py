"""Against llama.cpp's answers on files from its converter."""

import json

import jax
import numpy as np
import pytest

import jssm
from jssm.formats.gguf.reader import read_header
from jssm.text import Tokenizer
from tests import oracle
from tests.oracle import assert_close, error

QUANTIZED = ["mamba-q5_k_m", "mamba2-q4_k_m", "plamo2-q8_0"]
CASES = [
    *("mamba", "falcon-mamba", "mamba2", "mamba2-groups", "plamo2", "plamo2-head-array", *QUANTIZED),
    *("jamba", "granite-hybrid", "granite-hybrid-moe", "falcon-h1", "falcon-h1-no-norm"),
    *("nemotron-h", "nemotron-h-moe", "lora/mamba-lora", "lora/mamba2-lora"),
]
VARIANTS = [  # whose operations are all among those of another case
    *("falcon-mamba", "mamba2", "plamo2-head-array", "granite-hybrid", "falcon-h1-no-norm", "nemotron-h"),
    "lora/mamba-lora",
]


@pytest.fixture
def case(conformance, name):
    """A model's path, its adapters and its answers."""
    path, expected = (conformance / "models" / f"{name}.{suffix}" for suffix in ("gguf", "npz"))
    if name.startswith("lora/"):
        return path.parents[1] / path.name.replace("-lora", ""), [(path, 1)], np.load(expected)
    return path, [], np.load(expected)


def assert_agrees_however_fed(model, expected, tolerance, sizes=(1, 2, 3, 63, 81)):
    tokens, start = expected["tokens"], jssm.init_state(model, capacity=160)
    lengths = np.array([1, 150, 37])
    _, ragged = jax.jit(jax.vmap(jssm.forward, (None, None, None, 0)))(model, start, tokens, lengths)
    for logits, length in zip(np.asarray(ragged), lengths, strict=True):
        assert_close(logits[:length], expected["logits"][:length], tolerance)
        assert_close(logits[length - 1], expected["logits"][length - 1], tolerance)

    state, fed = start, 0
    for size in sizes:
        state, logits = jssm.prefill(model, state, tokens[fed : fed + size])
        fed += size
        assert_close(logits, expected["logits"][fed - 1], tolerance)

    state, rows = start, []
    for token in tokens:
        state, logits = jssm.step(model, state, token)
        rows.append(logits)
    assert_close(np.stack(rows), expected["logits"], tolerance)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        *(("tuned", name) for name in CASES),
        *(("accelerator", name) for name in CASES if name not in VARIANTS),
    ],
    indirect=["form"],
)
def test_in_one_call_in_pieces_token_by_token_and_ragged(form, case, name):
    path, lora, expected = case
    sizes = (1, 2, 3, 63, 81) if form == "tuned" else (1, 31, 63, 55)  # each bucket compiles
    assert_agrees_however_fed(jssm.load(path, lora), expected, 2e-3 if name in QUANTIZED else 1e-4, sizes)


@pytest.mark.parametrize("part", [1, 2, 3])
def test_the_split_copy(conformance, part):
    model = jssm.load(conformance / "models" / "split" / f"mamba2-groups-{part:05}-of-00003.gguf")
    assert_agrees_however_fed(model, np.load(conformance / "models" / "mamba2-groups.npz"), 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_greedy_continuation(case):
    path, lora, expected = case
    (completion,) = jssm.Engine(path, lora=lora, batch_size=1).generate(
        [expected["tokens"]], 24, temperature=0
    )
    assert completion.tokens == expected["greedy"].tolist()


@pytest.mark.parametrize("name", QUANTIZED)
def test_8_bit_activations_are_no_worse_than_llama_cpp(case):
    path, _, expected = case
    model = jssm.load(path, activation_bits=8)
    _, logits = jssm.forward(model, jssm.init_state(model), expected["tokens"])
    assert error(logits, expected["logits"]) <= error(expected["llama_logits"], expected["logits"])


@pytest.mark.parametrize("name", CASES)
def test_the_oracle_agrees_too(case):
    path, lora, expected = case
    assert_close(oracle.Model(path, lora=lora).logits(expected["tokens"]), expected["logits"], 1e-4)


@pytest.mark.parametrize("name", ["falcon", "gpt-neox", "llama-spm", "mpt", "plamo2", "refact"])
def test_tokenizers(conformance, name, monkeypatch):
    metadata = read_header(conformance / "tokenizers" / f"{name}.gguf").metadata
    if name == "gpt-neox":  # llama.cpp cuts it by the default pattern, as jssm does if it cannot recognise it
        monkeypatch.setattr("jssm.text.byte_pairs.LANDMARKS", {})
    tokenizer = Tokenizer(metadata)
    cases = json.loads((conformance / "tokenizers" / f"{name}.json").read_text("utf-8"))
    ours = [
        tokenizer.encode(case["text"], add_bos=False, parse_special=case["parse_special"]) for case in cases
    ]
    assert ours == [case["ids"] for case in cases]
    text = "  Two spaces,\n\ttabs; 日本語 and 🦆."
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_gpt_neox_without_its_pre_is_cut_as_it_was_trained(conformance):
    tokenizer = jssm.load_tokenizer(conformance / "tokenizers" / "gpt-neox.gguf")
    for case in json.loads(
        (conformance / "tokenizers" / "mpt.json").read_text("utf-8")
    ):  # the same vocabulary
        assert tokenizer.encode(case["text"], parse_special=case["parse_special"]) == case["ids"]
