"""Against llama.cpp's answers on files from its converter."""

import json

import numpy as np
import pytest

import jssm
from tests import oracle
from tests.oracle import assert_close, error

QUANTIZED = ["mamba-q5_k_m", "mamba2-q4_k_m", "plamo2-q8_0"]
CASES = ["mamba", "falcon-mamba", "mamba2", "mamba2-groups", "plamo2", "plamo2-head-array", *QUANTIZED]


@pytest.fixture
def case(conformance, name):
    return conformance / "models" / f"{name}.gguf", np.load(conformance / "models" / f"{name}.npz")


@pytest.mark.parametrize("name", CASES)
def test_in_one_call_in_pieces_and_token_by_token(form, case, name):
    path, expected = case
    model, tokens, tolerance = jssm.load(path), expected["tokens"], 2e-3 if name in QUANTIZED else 1e-4
    assert_close(jssm.forward(model, jssm.init_state(model), tokens)[1], expected["logits"], tolerance)

    state, fed = jssm.init_state(model), 0
    for size in (1, 2, 3, 63, 81):
        state, logits = jssm.prefill(model, state, tokens[fed : fed + size])
        fed += size
        assert_close(logits, expected["logits"][fed - 1], tolerance)

    state, rows = jssm.init_state(model), []
    for token in tokens:
        state, logits = jssm.step(model, state, token)
        rows.append(logits)
    assert_close(np.stack(rows), expected["logits"], tolerance)


@pytest.mark.parametrize("name", CASES)
def test_greedy_continuation(case):
    path, expected = case
    (completion,) = jssm.Engine(path).generate([expected["tokens"]], max_new_tokens=24, temperature=0)
    assert completion.tokens == expected["greedy"].tolist()


@pytest.mark.parametrize("name", QUANTIZED)
def test_8_bit_activations_are_no_worse_than_llama_cpp(case):
    path, expected = case
    model = jssm.load(path, activation_bits=8)
    _, logits = jssm.forward(model, jssm.init_state(model), expected["tokens"])
    assert error(logits, expected["logits"]) <= error(expected["llama_logits"], expected["logits"])


@pytest.mark.parametrize("name", CASES)
def test_the_oracle_agrees_too(case):
    path, expected = case
    assert_close(oracle.Model(path).logits(expected["tokens"]), expected["logits"], 1e-4)


@pytest.mark.parametrize("name", ["falcon", "gpt-neox", "llama-spm", "mpt", "plamo2", "refact"])
def test_tokenizers(conformance, name):
    tokenizer = jssm.load_tokenizer(conformance / "tokenizers" / f"{name}.gguf")
    cases = json.loads((conformance / "tokenizers" / f"{name}.json").read_text("utf-8"))
    ours = [
        tokenizer.encode(case["text"], add_bos=False, parse_special=case["parse_special"]) for case in cases
    ]
    assert ours == [case["ids"] for case in cases]
    text = "  Two spaces,\n\ttabs; 日本語 and 🦆."
    assert tokenizer.decode(tokenizer.encode(text)) == text
