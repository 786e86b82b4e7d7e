import json

import numpy as np
import pytest
import safetensors.numpy

import jssm
from jssm.lora import adapters_of
from tests.folders import edited, floats_of, stored_tensors, write_adapter
from tests.oracle import assert_close


def updates(model):
    """What the adapters add to each matrix."""

    def array(matrix):
        panels = np.asarray(matrix.panels).swapaxes(1, 2)
        return panels.reshape(*matrix.shape[:-2], -1, matrix.shape[-1])[..., : matrix.shape[-2], :]

    def product(name, adapter):
        a, b = array(adapter.a), array(adapter.b)
        return adapter.scale * (a @ b.T if name == "token_embd.weight" else b @ a)

    return {name: sum(product(name, each) for each in some) for name, some in adapters_of(model).items()}


def merged(base, adapter, scale_of):
    """The adapted tensors, in the checkpoint's own terms."""
    pairs, tensors = stored_tensors(adapter, "adapter_model"), {}
    for name, weight in stored_tensors(base).items():
        module = "base_model.model." + name.removesuffix(".weight")
        if halves := [pairs[key] for key in sorted(pairs) if key.startswith(f"{module}.lora")]:
            update = scale_of(name) * halves[1] @ halves[0]
            tensors[name] = weight + (update.T if "embed" in name else update)
    return tensors


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("mamba", ["embeddings", "in_proj", "x_proj", "dt_proj", "out_proj"]),
        ("jamba", ["gate_proj", "router", "lm_head"]),
        ("granitemoehybrid", ["q_proj", "k_proj", "shared_mlp.input_linear"]),
        ("falcon_h1", ["embed_tokens", "in_proj", "k_proj", "down_proj"]),
    ],
)
def test_an_adapter_adds_what_merging_it_would(folder_of, tmp_path, family, modules):
    base, settings = folder_of(family), {"use_rslora": True, "alpha_pattern": {r"layers\.1\..*": 1}}
    adapter = write_adapter(tmp_path / "adapter", base, modules, **settings)
    tensors = merged(base, adapter, lambda name: 0.5 * (1 if ".1." in name[:19] else 6) / 2**0.5)
    before, after = (
        floats_of(jssm.load(base)),
        floats_of(jssm.load(edited(base, tmp_path / "merged", tensors))),
    )
    expected = {name: after[name] - before[name] for name in before if (after[name] != before[name]).any()}
    assert_close(updates(jssm.load(base, lora=[(adapter, 0.5)])), expected)


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("granitemoehybrid", ["q_proj", "out_proj", "shared_mlp.input_linear"]),
        ("falcon_h1", ["embed_tokens", "in_proj", "k_proj"]),
        ("nemotron_h", ["k_proj", "lm_head"]),
    ],
)
def test_adapters_are_written_as_one(folder_of, tmp_path, family, modules):
    first, second = (write_adapter(tmp_path / str(i), folder_of(family), modules[i:]) for i in range(2))
    model = jssm.load(folder_of(family), lora=[(first, -0.5), (second, 2)])
    jssm.save_peft_adapter(first, model)
    assert_close(updates(jssm.load(folder_of(family), lora=first)), updates(model))


def test_a_peft_adapter_fits_the_gguf_file_of_its_model(conformance, tmp_path):
    for name, modules in [
        ("granite-hybrid", ["q_proj", "input_linear"]),
        ("nemotron-h", ["k_proj", "in_proj"]),
    ]:
        adapter = write_adapter(tmp_path / name, folder := conformance / "checkpoints" / name, modules)
        converted = jssm.load(conformance / "models" / f"{name}.gguf", lora=adapter)
        assert_close(updates(converted), updates(jssm.load(folder, lora=adapter)))
    with pytest.raises(jssm.ModelError, match="multipliers that this GGUF file has lost"):
        jssm.load(conformance / "models" / "falcon-h1.gguf", lora=adapter)


def test_a_norm_that_was_trained_whole(folder_of, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", folder_of("plamo2"), ["qkv_proj"], modules_to_save=["norm"])
    tensors = stored_tensors(adapter, "adapter_model") | {
        "base_model.model.model.norm.weight": np.ones(32, "f")
    }
    safetensors.numpy.save_file(tensors, adapter / "adapter_model.safetensors")
    assert jssm.load(folder_of("plamo2"), lora=adapter).norm.weight.tolist() == [2] * 32  # PLaMo adds 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "adapter_config.json: key use_dora = True is unexpected.*merge_and_unload"),
        ({"peft_type": "IA3"}, "key peft_type is IA3"),
        ({"init_lora_weights": "pissa"}, "key init_lora_weights is pissa"),
        ({"r": 4}, r"adapter_model.safetensors: tensor .*lora_A.weight has shape \(2, 32\)"),
        ({"rank_pattern": {"(a{999}){999}": 2}}, "repeats too often"),
    ],
)
def test_an_adapter_that_cannot_be_applied(folder_of, tmp_path, settings, message):
    adapter = write_adapter(tmp_path / "adapter", folder_of("mamba"), ["in_proj"], **settings)
    with pytest.raises(jssm.ModelError, match=message):
        jssm.load(folder_of("mamba"), lora=adapter)


def test_adapters_in_the_wrong_place(folder_of, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", folder_of("mamba"), ["out_proj"])
    with pytest.raises(jssm.ModelError, match="is an adapter: give it as lora"):
        jssm.load(adapter)
    with pytest.raises(jssm.ModelError, match=r"cannot apply tensor layers\.0\.mixer\.out_proj\.lora_A"):
        jssm.load(folder_of("jamba"), lora=adapter)
    with pytest.raises(jssm.ModelError, match=r"has no adapter_config\.json: it is a model"):
        jssm.load(folder_of("mamba"), lora=folder_of("mamba"))
    with pytest.raises(ValueError, match="PEFT cannot apply an adapter to ssm_out in a mamba"):
        jssm.save_peft_adapter(adapter, model := jssm.load(folder_of("mamba"), lora=adapter))
    several = write_adapter(tmp_path / "several", folder_of("mamba"), ["in_proj", "dt_proj", "out_proj"])
    with pytest.raises(ValueError, match=r"to ssm_dt or ssm_out in a mamba: .* such as \['ssm_in'\]"):
        jssm.save_peft_adapter(adapter, jssm.load(folder_of("mamba"), lora=several))
    with pytest.raises(ValueError, match="cannot hold adapters"):
        jssm.save_pretrained(tmp_path / "model", model)
    assert json.loads((adapter / "adapter_config.json").read_text())["target_modules"] == ["out_proj"]
