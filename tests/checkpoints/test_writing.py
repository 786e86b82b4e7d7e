import dataclasses
import json
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

import jssm
from jssm.architectures.conversion import convert
from jssm.cli import main
from jssm.formats.gguf.fingerprint import fingerprint
from jssm.formats.huggingface.families import SOURCE_CONFIG
from tests.folders import CONFIGS, edit_json, edited, floats_of, shard, stored_tensors
from tests.oracle import assert_close, assert_same, error


def scaled(model, factor):
    return jax.tree.map(lambda x: np.asarray(x) * np.float32(factor), model)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", CONFIGS)
def test_saving_gives_a_bfloat16_checkpoint_back(folder_of, tmp_path, family):
    jssm.save_pretrained(tmp_path, jssm.load(source := folder_of(family, jnp.bfloat16)))
    assert_close(*(jax.tree.map(np.float32, stored_tensors(each)) for each in (tmp_path, source)), 1e-6)
    written, given = (json.loads((each / "config.json").read_text()) for each in (tmp_path, source))
    assert written.items() >= given.items()


@pytest.mark.parametrize("family", CONFIGS)
def test_changed_weights_are_saved_even_without_the_old_config(folder_of, tmp_path, family):
    model = scaled(jssm.load(folder_of(family)), 1.5)
    metadata = model.origin.metadata.updated({SOURCE_CONFIG: None})  # as in a file from llama.cpp
    for each in (
        model,
        dataclasses.replace(model, origin=dataclasses.replace(model.origin, metadata=metadata)),
    ):
        jssm.save_pretrained(tmp_path, each)
        chex.assert_trees_all_equal_structs(saved := jssm.load(tmp_path), model)
        assert_close(floats_of(saved), floats_of(model), 1e-6)


def test_a_quantized_model_is_saved_as_floats(tiny, tmp_path):
    model = jssm.load(tiny("granite-moe", "Q8_0"), mesh="1x2")
    jssm.save_pretrained(tmp_path, model)
    assert_close(floats_of(jssm.load(tmp_path)), floats_of(model), 1e-6)
    jssm.save_pretrained(tmp_path, jssm.load(tiny("granite-moe")), matrix_type="BF16")
    assert stored_tensors(tmp_path)["model.embed_tokens.weight"].dtype == jnp.bfloat16


def test_a_window_that_was_overridden_is_saved(folder_of, tmp_path):
    jssm.save_pretrained(tmp_path, jssm.load(folder_of("plamo2"), sliding_window=9))
    assert json.loads((tmp_path / "config.json").read_text())["attention_window_size"] == 9


def test_only_a_checkpoint_is_replaced_and_only_by_a_whole_one(folder_of, tiny, tmp_path):
    folder, model = shard(edited(folder_of("mamba2"), tmp_path / "old")), jssm.load(folder_of("mamba"))
    (folder / "notes.txt").write_text("mine")
    (folder / "chat_template.jinja").write_text("{{ another_models }}")
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "eos_token_id": 7}')
    before = contents(folder)
    for bad, message in [
        (scaled(model, np.nan), "not finite"),
        (scaled(model, -1), "A_log has weights that are not finite"),
        (dataclasses.replace(model, blocks=model.blocks[:1]), "only weights may change"),
        (jssm.load(tiny("mamba-weighted-norms")), "no config.json describes this model"),
        (jssm.load(tiny("plamo2")), "load it with sliding_window"),
    ]:
        with pytest.raises(ValueError, match=message):
            jssm.save_pretrained(folder, bad)
    assert contents(folder) == before
    for other in (tmp_path, folder / "notes.txt"):
        with pytest.raises(FileExistsError):
            jssm.save_pretrained(other, model)

    jssm.save_pretrained(tmp_path / "runs" / "first", model)
    assert "model.safetensors" in contents(tmp_path / "runs" / "first")
    jssm.save_pretrained(folder, model)
    assert [name for name in contents(folder) if name.startswith("model")] == ["model.safetensors"]
    assert ((folder / "notes.txt").read_text(), jssm.load_tokenizer(folder).chat_template) == ("mine", None)
    generation = json.loads((folder / "generation_config.json").read_text())
    assert (generation["temperature"], generation["eos_token_id"]) == (0.5, 0)


@pytest.mark.parametrize("matrix_type", [None, "Q4_1"])
@pytest.mark.parametrize("family", CONFIGS)
def test_a_converted_file_is_the_same_model(folder_of, tmp_path, family, matrix_type):
    convert(source := folder_of(family, jnp.bfloat16), path := tmp_path / "model.gguf", matrix_type)
    converted, model = jssm.load(path), jssm.load(source, matrix_type=matrix_type)
    chex.assert_trees_all_equal_structs(converted, model)
    assert fingerprint(converted) == fingerprint(model)


def test_a_converted_file_keeps_its_multipliers_for_the_way_back(folder_of, tmp_path):
    convert(source := folder_of("falcon_h1"), tmp_path / "model.gguf")
    jssm.save_pretrained(tmp_path / "back", jssm.load(tmp_path / "model.gguf"))
    assert_close(stored_tensors(tmp_path / "back"), stored_tensors(source), 1e-6)


def test_llama_cpp_runs_converted_files(conformance, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    folders = sorted((conformance / "checkpoints").iterdir())
    assert len(folders) == 12
    for folder in folders:
        convert(folder, path := tmp_path / f"{folder.name}.gguf")
        expected, text = np.load(conformance / "models" / f"{folder.name}.npz"), "Two  words, 1234."
        peer = llama_cpp.Llama(
            str(path), logits_all=True, verbose=False, type_k=0, type_v=0, n_threads_batch=1
        )
        peer.eval(expected["tokens"].tolist())
        assert error(peer.scores[:150], expected["logits"]) < 1e-4
        assert peer.tokenize(text.encode()) == jssm.load_tokenizer(folder).encode(text)


@pytest.mark.parametrize("family", CONFIGS)
def test_convert_says_when_llama_cpp_will_not_load_its_file(folder_of, tmp_path, family):
    llama_cpp, path = pytest.importorskip("llama_cpp"), str(tmp_path / "model.gguf")
    result = CliRunner().invoke(
        main, ["convert", "-m", str(folder_of(family)), "-o", path, "--matrix-type", "Q8_0"]
    )
    assert result.exit_code == 0
    if re.search(r"llama\.cpp (runs|does not run)", result.stderr):
        with pytest.raises(ValueError, match="Failed to load"):
            llama_cpp.Llama(path, verbose=False)
    else:
        (peer := llama_cpp.Llama(path, logits_all=True, verbose=False, n_threads_batch=1)).eval([1, 2, 3])
        assert peer.scores[:3].std() > 0


def test_saving_over_its_own_folder_leaves_the_tokenizer_files(folder_of, tmp_path):
    folder = edited(folder_of("mamba"), tmp_path / "copy")
    edit_json(folder / "tokenizer_config.json", model_max_length=7)
    jssm.save_pretrained(folder, model := scaled(jssm.load(folder), 2))
    assert json.loads((folder / "tokenizer_config.json").read_text())["model_max_length"] == 7
    assert_close(floats_of(jssm.load(folder)), floats_of(model), 1e-6)


def test_a_tokenizer_that_would_spoil_the_folder(folder_of, tmp_path):
    source, target = edited(folder_of("mamba"), tmp_path / "source"), tmp_path / "target"
    (source / "tokenizer.json").unlink()
    jssm.save_pretrained(target, jssm.load(jssm.DEMO))
    with pytest.raises(ValueError, match=r"has no tokenizer, and the one in .*target does not fit"):
        jssm.save_pretrained(target, model := jssm.load(source))
    assert jssm.load(target, abstract=True).vocabulary_size == 2048
    jssm.save_pretrained(source, model)


def test_the_commands(folder_of, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)))

    folder, path = folder_of("mamba2"), tmp_path / "model.gguf"
    converted = run("convert", "-m", folder, "-o", path, "--matrix-type", "q8_0")
    assert "llama.cpp does not, so they may differ: mamba2.ssm.time_step_min" in converted.stderr
    assert "the demo model would replace" in run("convert", "-o", path).stderr
    assert_same(jssm.load(path), jssm.load(folder, matrix_type="Q8_0"))
    assert "is the model to convert" in run("convert", "-m", path, "-o", path).stderr
    assert "2 LimitedMamba2" in run("inspect", "-m", folder).stdout
    assert (
        "promises another format" in run("convert", "-m", folder, "-o", folder / "model.safetensors").stderr
    )
    jssm.save_pretrained(tmp_path / "demo", jssm.load(jssm.DEMO))
    generate = "generate", "It was", "-n", 8, "-t", 0
    texts = [
        run(*generate, *more).stdout for more in [(), ("-m", tmp_path / "demo", "--matrix-type", "Q8_0")]
    ]
    assert texts[0] == texts[1] > "It was"
