"""Files as people publish them, and the facts that their conversion loses."""

import dataclasses
import json
import runpy

import jax
import numpy as np
import pytest
from click.testing import CliRunner

import jssm
from jssm.architectures import published, with_placeholders
from jssm.architectures.synthetic import RandomCheckpoint
from jssm.cli import main
from jssm.formats.configs import configs
from jssm.formats.gguf.fingerprint import fingerprint
from jssm.states import bytes_of
from tests import oracle
from tests.files import SHAPES, SHARED, retyped, rewrite

LOOK_ALIKES = SHARED / "published"
CASES = json.loads((LOOK_ALIKES / "cases.json").read_text()) if LOOK_ALIKES.exists() else {}
REFUSALS = {
    "falcon-h1-34b-may-2025": "convert the model again",
    "ollama-nemotron3-omni": "language model alone",
}


@pytest.fixture(scope="module")
def make():
    return runpy.run_path(str(LOOK_ALIKES / "make.py"))["make"]


def inspect(path):
    return CliRunner().invoke(main, ["inspect", "-m", str(path)])


@pytest.mark.parametrize("name", CASES)
def test_a_look_alike_opens_or_is_refused_with_its_cause(make, tmp_path, name):
    result = inspect(path := make(tmp_path, name))
    if name in REFUSALS:
        assert REFUSALS[name] in result.stderr
    else:
        assert (result.exit_code, "fails" in result.stdout) == (0, False)
        assert jssm.Engine(path).prepare("Hello, 2 worlds").tokens.size


def outlined(shape, vocabulary_size=301, **changes):
    keys = shape.keys | {key.replace("__", "."): value for key, value in changes.items()}
    return with_placeholders(
        RandomCheckpoint(dataclasses.replace(shape, keys=keys, vocabulary_size=vocabulary_size), "Q8_0")
    )


def test_plamo_2_1b_has_its_window_whatever_its_vocabulary():
    model = outlined(configs()["plamo-2-1b"], vocabulary_size=1000)
    assert (model.blocks[2].mixer.window, model.max_length) == (2048, None)


def test_an_unknown_plamo_2_asks_for_its_window_past_the_smallest(tiny, monkeypatch):
    assert jssm.load(tiny("plamo2")).max_length == 2049
    monkeypatch.setattr(published, "SMALLEST_WINDOW", 19)
    engine, tokens = jssm.Engine(tiny("plamo2")), list(range(21))
    state, logits = jssm.forward(engine.model, jssm.init_state(engine.model, capacity=100), tokens[:20])
    oracle.assert_close(logits, oracle.Model(tiny("plamo2"), window=19).logits(tokens[:20]), 1e-4)
    assert len(engine.generate([tokens[:10]], 11, temperature=0)[0].tokens) == 11
    for too_long in (
        lambda: jssm.step(engine.model, state, 5),
        lambda: engine.generate([tokens]),
        lambda: engine.generate([tokens[:10]], 12, temperature=0),
        lambda: engine.score([[*tokens, 5]]),
    ):
        with pytest.raises((ValueError, jssm.ModelError), match="give sliding_window"):
            too_long()
    assert [jssm.load(tiny("plamo2"), sliding_window=window).max_length for window in (0, 7)] == [None, None]


def test_a_tied_falcon_h1_tiny_has_its_logits_divided(tiny, tmp_path):
    sizes = {"block_count": 24, "embedding_length": 512, "ssm__inner_size": 768, "ssm__state_size": 64}
    untied, sizes = SHAPES["falcon-h1"], sizes | {"ssm__time_step_rank": 24}
    assert outlined(dataclasses.replace(untied, has=[]), **sizes).logit_divisor == pytest.approx(1.41875)
    assert outlined(untied, **sizes).logit_divisor == 1
    unknown = rewrite(tiny("falcon-h1"), tmp_path / "file", tensors={"output.weight": None})
    assert "may be scaled" in inspect(unknown).stdout
    assert jssm.load(unknown, logit_scale=2.125).logit_divisor == 2.125


def test_falcon_mamba_has_its_own_epsilon():
    sizes = {"block_count": 64, "embedding_length": 4096, "ssm__inner_size": 8192, "ssm__time_step_rank": 256}
    block = outlined(SHAPES["mamba-weightless-norms"], **sizes).blocks[0]
    assert (block.norm.eps, block.mixer.norms[0].eps) == (1e-5, 1e-6)


@pytest.mark.parametrize(("mesh", "forms"), [(None, "tuned"), ("1x1", "tuned"), (None, "accelerator")])
def test_f8_weights_load_exactly(tiny, tmp_path, mesh, forms):
    codes = np.resize(np.setdiff1d(np.arange(256), [127, 255]), (128, 32)).astype(np.uint8)
    path = rewrite(tiny("mamba"), tmp_path / "file", tensors={"blk.0.ssm_in.weight": codes.view(np.int8)})
    with jssm.kernels.forms(forms):
        model = jssm.load(retyped(path, "blk.0.ssm_in.weight", 43), mesh=mesh)
    jssm.save(tmp_path / "saved", model)
    assert bytes_of(model.blocks[0].mixer.in_proj.weight) == codes.size * (1 if forms == "tuned" else 2)
    assert fingerprint(model) == fingerprint(jssm.load(tmp_path / "saved"))
    assert all(leaf.itemsize > 1 for leaf in jax.tree.leaves(jssm.partition(model)[0]))
    exponent, mantissa = (codes >> 3 & 15).astype(int), codes & 7
    magnitudes = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    assert np.array_equal(
        oracle.read(tmp_path / "saved")[1]["blk.0.ssm_in"], np.where(codes >> 7, -1, 1) * magnitudes
    )


def test_an_unknown_type_stops_only_loading(tiny, tmp_path):
    path = retyped(rewrite(tiny("mamba"), tmp_path / "file"), "blk.0.ssm_in.weight", 99)
    result = inspect(path)
    assert (result.exit_code, "cannot read type 99" in result.stdout) == (0, True)
    assert len(jssm.load_tokenizer(path)) == 301
    with pytest.raises(jssm.ModelError, match=r"blk\.0\.ssm_in\.weight has type 99 \(unknown\)"):
        jssm.load(path)


def test_a_name_that_is_not_utf_8_stops_nothing(tiny, tmp_path):
    (path := tmp_path / "file").write_bytes(tiny("mamba").read_bytes().replace(b"tiny", b"caf\xe9", 1))
    assert inspect(path).exit_code == 0
    jssm.save(path, jssm.load(path))
    oracle.assert_same(jssm.load(path), jssm.load(tiny("mamba")))


def test_ollamas_names_for_latent_experts_and_draft_layers(tiny, tmp_path):
    base, tensors = tiny("nemotron-moe"), {"mtp.layers.0.enorm.weight": np.ones(32, np.float32)}
    for usual, theirs in (("down", "in"), ("up", "out")):
        weight = np.float32(oracle.read(base)[1][f"blk.1.ffn_latent_{usual}"])
        tensors |= {f"blk.1.ffn_latent_{usual}.weight": None, f"blk.1.ffn_latent_{theirs}.weight": weight}
    keys = {"nemotron_h_moe.moe_latent_size": None, "tokenizer.ggml.eos_token_ids": [2, 11]}
    path = rewrite(base, tmp_path / "file", keys, tensors)
    oracle.assert_same(jssm.load(path), jssm.load(base))
    assert jssm.load_tokenizer(path).end_ids == {0, 2, 11}
