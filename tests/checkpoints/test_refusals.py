import json
import os

import numpy as np
import pytest

import jssm
from tests.checkpoints import fuzz
from tests.folders import edit_json, edited, shard

A_LOG = "backbone.layers.1.mixer.A_log"


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mamba", {"model_type": "llama"}, "model_type 'llama' is not supported"),
        ("mamba", {"model_type": None, "d_model": 32}, "config of the mamba_ssm package"),
        ("mamba", {"logit_cap": 30}, "key logit_cap = 30 is unexpected, and may change the arithmetic"),
        ("mamba", {"a": 1, "b": 2, "c": 3}, "key a = 1 is unexpected.*The same goes for b, c$"),
        ("mamba", {"pruned_heads": {"0": [1]}}, "key pruned_heads"),
        ("mamba", {"ssm_cfg": {"layer": "Mamba2"}}, "key ssm_cfg"),
        ("jamba", {"mamba_inner_layernorms": False}, "key mamba_inner_layernorms is False"),
        ("plamo2", {"scale_embedding": True}, "key scale_embedding is True"),
        ("plamo2", {"n_expert": 8}, "key n_expert = 8 is unexpected"),
        ("mamba", {"quantization_config": {"bits": 4}}, "load the unquantized weights"),
        ("mamba", {"hidden_act": "gelu"}, "key hidden_act is gelu, but must be silu"),
        ("mamba", {"use_bias": True}, "key use_bias is True"),
        ("mamba", {"rms_norm": False}, "key rms_norm is False"),
        ("mamba", {"hidden_size": "32"}, "key hidden_size is '32', but one int is needed"),
        ("mamba", {"num_hidden_layers": 10**6}, "key num_hidden_layers is 1000000, but must be at most 4096"),
        ("mamba", {"layer_norm_epsilon": 10**400}, "key layer_norm_epsilon"),
        ("mamba2", {"head_dim": 8}, "key head_dim is 8"),
        ("mamba2", {"n_groups": 3}, "group_count is 3, but must be a divisor of the 4 heads"),
        ("mamba2", {"time_step_limit": [2, 1]}, "key time_step_limit"),
        ("jamba", {"attention_chunk_size": 64}, "key attention_chunk_size = 64 is unexpected"),
        ("jamba", {"sliding_window": 64}, "key sliding_window = 64 is unexpected"),
        ("granitemoehybrid", {"rope_scaling": {"rope_type": "yarn"}}, "key rope_type is yarn"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "key layer_types"),
        ("granitemoehybrid", {"residual_multiplier": 0}, "key residual_multiplier is 0"),
        ("falcon_h1", {"mamba_norm_before_gate": True}, "key mamba_norm_before_gate is True"),
        ("falcon_h1", {"ssm_multipliers": [1, 2]}, "5 positive numbers"),
        ("nemotron_h", {"hybrid_override_pattern": "M?"}, "key hybrid_override_pattern"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "key mlp_hidden_act"),
    ],
    ids=lambda value: "" if isinstance(value, str) else next(iter(value)),
)
def test_a_setting_that_cannot_be_honoured(folder_of, tmp_path, family, settings, message):
    with pytest.raises(jssm.ModelError, match=rf"copy/config\.json: .*{message}"):
        jssm.load(edited(folder_of(family), tmp_path / "copy", **settings))


# What transformers 4 writes for any model, when asked for the whole config.
GENERAL = json.loads("""{
    "use_bfloat16": false, "tf_legacy_loss": false, "pruned_heads": {}, "add_cross_attention": false,
    "tie_encoder_decoder": false, "early_stopping": false, "num_beam_groups": 1, "typical_p": 1.0,
    "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "num_return_sequences": 1,
    "output_scores": false, "return_dict_in_generate": false, "remove_invalid_values": false
}""")
PUBLISHED = json.loads("""{
    "plamo2": {"capacity_factor": 1.0, "eval_offload_moe": false, "expert_dropout": 0.0, "group_size": 1024,
        "n_expert": null, "linear_type": "fp8", "sliding_window": 2048, "model_max_length": 2048},
    "jamba": {"mamba_inner_layernorms": true, "n_ctx": 262144, "calc_logits_for_entire_prompt": false},
    "mamba2": {"ssm_cfg": {"layer": "Mamba2"}, "attn_cfg": {}, "attn_layer_idx": [], "tie_embeddings": true}
}""")


@pytest.mark.parametrize("family", PUBLISHED)
def test_keys_that_change_nothing_are_not_refused(folder_of, tmp_path, family):
    folder = edited(folder_of(family), tmp_path / "copy", **GENERAL, **PUBLISHED[family])
    assert repr(jssm.load(folder, abstract=True)) == repr(jssm.load(folder_of(family), abstract=True))


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({A_LOG: None}, {}, rf"copy lacks tensor {A_LOG}: config.json needs one of shape \(96, 8\)"),
        ({A_LOG: np.zeros((8, 96), "f")}, {}, rf"model.safetensors: tensor {A_LOG} has shape \(8, 96\)"),
        ({A_LOG: np.zeros((96, 8), "b")}, {}, f"model.safetensors: tensor {A_LOG} has type I8"),
        ({"score.weight": np.zeros(1)}, {}, "model.safetensors: tensor score.weight is unexpected"),
        ({}, {"num_hidden_layers": 1}, r"tensor layers\.1\..* is unexpected"),
        ({}, {"tie_word_embeddings": False}, "lacks tensor lm_head.weight"),
    ],
)
def test_tensors_that_do_not_fit_the_config(folder_of, tmp_path, tensors, settings, message):
    with pytest.raises(jssm.ModelError, match=message):
        jssm.load(edited(folder_of("mamba"), tmp_path / "copy", tensors, **settings))


@pytest.mark.parametrize(
    "file", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_damaged_file_is_named(folder_of, tmp_path, file):
    path = edited(folder_of("mamba"), tmp_path / "copy") / file
    for contents, message in [
        (path.read_bytes()[:-9], "damaged"),
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (bytes(100), "unfinished download"),
        (b"[" * 10**6, "damaged|not a safetensors file"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(jssm.ModelError, match=f"copy/{file}.*({message})"):
            jssm.load(path.parent)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(jssm.ModelError, match=f"copy/{file}: this is a pipe"):
        jssm.load(path.parent)


def test_files_past_the_limits(folder_of, tmp_path):
    folder = edited(folder_of("mamba"), tmp_path / "copy")
    (folder / "model.safetensors").write_bytes((2**40).to_bytes(8, "little") + b"{}")
    with pytest.raises(jssm.ModelError, match=r"model\.safetensors: .*over the limit"):
        jssm.load(folder)
    edit_json(folder / "config.json", **{f"_{i}": i for i in range(5000)})
    with pytest.raises(jssm.ModelError, match=r"config\.json: .*keys, over the limit"):
        jssm.load(folder)
    os.truncate(folder / "config.json", 2**30)
    with pytest.raises(jssm.ModelError, match=r"config\.json: .*over the limit"):
        jssm.load(folder)


def test_an_incomplete_folder(folder_of, tmp_path):
    folder = shard(edited(folder_of("mamba"), tmp_path / "copy"))
    index, first, second = (
        folder / f"model{x}"
        for x in (".safetensors.index.json", *(f"-0000{i}-of-00002.safetensors" for i in (1, 2)))
    )
    for change, message in [
        (lambda: second.write_bytes(first.read_bytes()), "00002-of-00002.safetensors: tensor .* is also in"),
        (second.unlink, "index.json: it lists model-00002-of-00002.safetensors, which .*copy lacks"),
        (lambda: index.write_text(json.dumps({"weight_map": {"a": f"../copy/{first.name}"}})), "copy lacks"),
        (index.unlink, "has model-00001-of-00002.safetensors, but neither model.safetensors nor"),
        (
            lambda: first.rename(folder / "pytorch_model.bin"),
            "only in pytorch_model.bin, a pickle.*save_pretrained",
        ),
        ((folder / "pytorch_model.bin").unlink, "has no model.safetensors"),
        ((folder / "config.json").unlink, "has no config.json"),
    ]:
        change()
        with pytest.raises(jssm.ModelError, match=message):
            jssm.load(folder)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_file_in_place_of_its_folder(folder_of, file):
    with pytest.raises(jssm.ModelError, match=r"name (the|its) folder"):
        jssm.load(folder_of("mamba") / file)


def test_slips_get_advice_that_works(folder_of, tmp_path):
    folder = edited(folder_of("mamba"), tmp_path / "snapshots" / "abc")
    for above in (tmp_path, folder.parent):
        with pytest.raises(jssm.ModelError, match=r"name a checkpoint in it, such as .*snapshots/abc$"):
            jssm.load(above)
    (folder / "model.safetensors").rename(folder / "best.safetensors")
    with pytest.raises(jssm.ModelError, match=r"has best\.safetensors.*rename it model\.safetensors"):
        jssm.load(folder)
    (folder / "model.safetensors").symlink_to("../../blobs/123")
    with pytest.raises(jssm.ModelError, match=r"model\.safetensors: this is a link to .*123, which is miss"):
        jssm.load(folder)


def test_a_sample_of_mutations(tmp_path):
    outcomes = fuzz.fuzz(300, tmp_path)
    assert {outcome for _, outcome in outcomes} == {"read", "refused"}
    assert {kind for kind, outcome in outcomes if outcome == "refused"} == set(fuzz.KINDS)
