import dataclasses
import json
import pickle

import chex
import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jssm
from jssm.formats.gguf import weights
from jssm.formats.gguf.fingerprint import fingerprint
from jssm.kernels.segments import Segments
from jssm.layers.attention import Attention
from jssm.layers.mamba2 import Mamba2
from jssm.pytree import nodes_of
from tests.folders import CONFIGS, edited, floats_of, shard, stored_tensors
from tests.oracle import assert_close, assert_same

CASES = [
    *("mamba", "falcon-mamba", "mamba2", "mamba2-groups", "plamo2", "jamba", "granite-hybrid"),
    *("granite-hybrid-moe", "falcon-h1", "falcon-h1-no-norm", "nemotron-h", "nemotron-h-moe"),
]
LOST_IN_GGUF = {"plamo2": 1.0, "falcon-mamba": 1.0, "falcon-h1-no-norm": 2.125}
"""The cases whose GGUF file is another model, with the ratio of its logits to the checkpoint's."""


@pytest.mark.parametrize("name", CASES)
def test_a_folder_is_what_llama_cpp_converts_it_to(conformance, name):
    ours, theirs = (
        jssm.load(conformance / "checkpoints" / name),
        jssm.load(conformance / "models" / f"{name}.gguf"),
    )
    assert_close(floats_of(ours), floats_of(theirs), 2e-7)
    if name in LOST_IN_GGUF:
        expected = np.load(conformance / "models" / f"{name}.npz")
        _, logits = jssm.forward(ours, jssm.init_state(ours, capacity=160), expected["tokens"])
        assert_close(logits, expected["logits"] / LOST_IN_GGUF[name], 1e-4)
    else:
        chex.assert_trees_all_equal_structs(ours, theirs)


def test_settings_that_gguf_loses_are_kept(folder_of):
    assert [norm.eps for norm in jssm.load(folder_of("falcon_mamba")).blocks[0].mixer.norms] == [
        np.float32(0.1)
    ] * 3
    assert jssm.load(folder_of("falcon_h1")).logit_divisor == 1.7 / 0.8
    layers = nodes_of(jssm.load(folder_of("plamo2")), Attention)
    assert [(x.window, x.rotary.base) for x in layers] == [(5, 20), (None, 50)]
    assert {x.eps for layer in layers for x in (layer.q_norm, layer.k_norm)} == {np.float32(1e-6).item()}


def test_windowed_and_global_layers_in_the_engine_and_in_a_saved_state(folder_of, tmp_path):
    model, tokens = jssm.load(folder_of("plamo2")), list(range(1, 25))
    with jssm.kernels.forms("plain"):
        state, logits = jssm.forward(model, jssm.init_state(model, capacity=32), tokens)
        (score,) = jssm.Engine(model).score([tokens])
    expected = jax.nn.log_softmax(logits)[np.arange(23), np.array(tokens[1:])]
    assert score.logprob == pytest.approx(float(expected.sum()), rel=1e-5)
    with pytest.raises(ValueError, match="48 tokens exceed the capacity of 32"):
        jssm.forward(model, state, tokens)
    jssm.save_state(tmp_path / "state", model, state)
    assert_same(jssm.load_state(tmp_path / "state", model), state)


@pytest.mark.parametrize(("shift", "delta"), [(-50, 0.4), (50, 0.9)])
def test_time_steps_are_held_to_their_limits(folder_of, shift, delta):
    mixer = jssm.load(folder_of("mamba2")).blocks[0].mixer
    limited = dataclasses.replace(
        mixer, ssm=dataclasses.replace(mixer.ssm, dt_bias=mixer.ssm.dt_bias + shift)
    )
    in_proj = np.array(mixer.in_proj.weight.to_array())
    in_proj[-4:] = 0  # so that dt is its bias alone
    constant = Mamba2(
        dataclasses.replace(mixer.in_proj, weight=jssm.kernels.Matrix.from_array(in_proj)),
        mixer.conv,
        dataclasses.replace(mixer.ssm, dt_bias=jnp.full(4, np.log(np.expm1(delta)), jnp.float32)),
        mixer.norm,
        mixer.out_proj,
    )
    state, u = mixer.init_state(None, jnp.float32), np.random.default_rng(0).normal(size=(3, 32)).astype("f")
    with jssm.kernels.forms("plain"):
        call = jax.jit(lambda mixer: mixer(state, u, Segments(jnp.int32(3), None)))
        assert_close(call(limited), call(constant))


@pytest.mark.parametrize("limit", ["[0, Infinity]", '[0.0, {"__float__": "Infinity"}]', "null"])
def test_no_limit_in_any_spelling(folder_of, tmp_path, limit):
    folder = edited(folder_of("mamba2"), tmp_path / "copy", time_step_limit=json.loads(limit))
    assert type(jssm.load(folder).blocks[0].mixer) is Mamba2


def test_folders_as_they_are_really_saved(folder_of, tmp_path):
    source = folder_of("mamba")
    expected, stored = jssm.load(source), stored_tensors(source)
    embedding = stored["backbone.embeddings.weight"]
    leftovers = {
        "d_model": 32,
        "ssm_cfg": {},
        "rms_norm": True,
        "_name_or_path": "x",
        "auto_map": {"a": "b.C"},
    }
    folders = [
        shard(edited(source, tmp_path / "sharded")),
        edited(source, tmp_path / "leftovers", **leftovers),
        edited(source, tmp_path / "head copied", {"lm_head.weight": embedding}),
        edited(
            source, tmp_path / "head alone", {"lm_head.weight": embedding, "backbone.embeddings.weight": None}
        ),
    ]
    for prefix in ("", "_orig_mod.backbone."):
        folders.append(edited(source, tmp_path / f"prefix {prefix}"))
        renamed = {name.replace("backbone.", prefix): x for name, x in stored.items()}
        safetensors.numpy.save_file(renamed, folders[-1] / "model.safetensors")
    folders.append(edited(source, tmp_path / "notepad"))
    (folders[-1] / "config.json").write_text((source / "config.json").read_text(), "utf-8-sig")
    for folder in folders:
        assert_same(jssm.load(folder), expected)


def test_a_stored_head_that_differs_is_used(folder_of, tmp_path):
    head = np.ones((320, 32), np.float32)
    model = jssm.load(edited(folder_of("mamba"), tmp_path / "copy", {"lm_head.weight": head}))
    assert_same(floats_of(model)["output.weight"], head)


@pytest.mark.parametrize("family", CONFIGS)
def test_bfloat16_takes_no_more_room(folder_of, family, monkeypatch):
    exact = floats_of(jssm.load(folder := folder_of(family, jnp.bfloat16), matrix_type="F32"))
    monkeypatch.setattr(weights, "SLAB", 1)
    model = jssm.load(folder)
    matrices = dict(zip(model.origin.projections, nodes_of(model, jssm.kernels.Matrix), strict=True))
    assert {x.data.itemsize for name, x in matrices.items() if "gate_inp" not in name} == {2}
    assert_close(floats_of(model), exact, 2**-11 if family == "falcon_h1" else 0)


@pytest.mark.parametrize("mesh", [None, "1x2"])
@pytest.mark.parametrize("family", ["granitemoehybrid", "falcon_h1", "nemotron_h"])
def test_quantizing_on_the_way_in(folder_of, family, mesh):
    expected = floats_of(model := jssm.load(folder_of(family)))
    for name in (name for name in model.origin.projections if "gate_inp" not in name):
        kind = gguf.GGMLQuantizationType.Q8_0
        expected[name] = gguf.dequantize(gguf.quantize(expected[name], kind), kind)
    assert_same(floats_of(jssm.load(folder_of(family), mesh=mesh, matrix_type="Q8_0")), expected)


def test_a_gguf_file_is_quantized_on_the_way_in_too(tiny):
    assert fingerprint(jssm.load(tiny("mamba"), matrix_type="Q4_0")) == fingerprint(
        jssm.load(tiny("mamba", "Q4_0"))
    )
    with pytest.raises(ValueError, match="cannot write matrices as Q4_K"):
        jssm.load(tiny("mamba"), matrix_type="Q4_K")
    with pytest.raises(ValueError, match="give only one"):
        jssm.load(tiny("mamba"), matrix_type="Q8_0", dense="float32")


def test_a_model_can_be_pickled(folder_of):
    model = jssm.load(folder_of("falcon_h1"))
    assert fingerprint(pickle.loads(pickle.dumps(model))) == fingerprint(model)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mamba", {"d_inner": 96, "n_layer": 2, "fused_add_norm": True, "time_step_scale": 1.0}),
        (
            "mamba2",
            {"norm_before_gate": True, "rms_norm": True, "intermediate_size": 64, "time_step_rank": 2},
        ),
        ("jamba", {"sliding_window": None, "num_logits_to_keep": 1, "router_aux_loss_coef": 0.001}),
        ("granitemoehybrid", {"init_method": "mup", "normalization_function": "rmsnorm"}),
        ("falcon_h1", {"attn_layer_indices": None, "mamba_use_mlp": True, "mlp_expansion_factor": 8}),
        (
            "nemotron_h",
            {"mamba_num_groups": 2, "mamba_state_dim": 8, "rms_norm_eps": 0.01, "rope_theta": 1e4},
        ),
        (
            "plamo2",
            {"linear_type": "fp8", "image_proj_type": "linear", "n_expert": None, "mamba_enabled": True},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_leftovers_of_published_configs_change_nothing(folder_of, tmp_path, family, settings):
    assert_same(
        jssm.load(edited(folder_of(family), tmp_path / "copy", **settings)), jssm.load(folder_of(family))
    )
