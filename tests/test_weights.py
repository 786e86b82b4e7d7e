"""Weights by name, and adapters merged into them."""

import jax
import numpy as np
import pytest

import jssm
from tests import oracle
from tests.oracle import assert_close, assert_same

TOKENS, KEY = np.arange(5, 14), jax.random.key(0)


def with_random_adapter(model, targets, seed=0):
    model, random = jssm.add_adapter(model, KEY, 3, 2.0, targets), np.random.default_rng(seed)
    drawn = {
        name: 0.2 * random.standard_normal(x.shape, np.float32)
        for name, x in jssm.parameters(model, jssm.Adapter).items()
    }
    return jssm.with_parameters(model, drawn)


def test_parameters_are_the_files_arrays(tiny):
    path = tiny("mamba2", "Q8_0")
    model, tensors = jssm.load(path), oracle.read(path)[1]
    parameters = jssm.parameters(model)
    assert len(parameters) == len(tensors)
    assert_close(parameters["blocks.1.mixer.in_proj.weight"], tensors["blk.1.ssm_in"])
    assert_close(parameters["blocks.1.mixer.ssm.a_log"], np.log(-tensors["blk.1.ssm_a"].ravel()))
    assert_close(parameters["blocks.1.mixer.norm.weight"], tensors["blk.1.ssm_norm"].ravel())
    some = jssm.with_parameters(model, {"blocks.0.mixer.out_proj.weight": np.ones((32, 96), np.float32)})
    assert [block.mixer.out_proj.weight.layout for block in some.blocks] == [None, "Q8_0"]


@pytest.mark.parametrize("mesh", [None, "1x2"])
def test_parameters_go_back_as_they_lay(tiny, mesh):
    model = jssm.load(tiny("mamba2"), mesh=mesh)
    again = jssm.with_parameters(model, jssm.parameters(model))
    assert_close(again, model)
    assert [x.sharding for x in jax.tree.leaves(again)] == [x.sharding for x in jax.tree.leaves(model)]


def test_the_inverse_is_differentiable(tiny):
    model = jssm.load(tiny("mamba2"))
    parameters = jssm.parameters(model)

    def squares(parameters):
        mixer = jssm.with_parameters(model, parameters).blocks[0].mixer
        return (mixer.in_proj.weight.data**2).sum() / 2 + mixer.ssm.a.sum()

    gradient, name = jax.jit(jax.grad(squares))(parameters), "blocks.0.mixer.in_proj.weight"
    assert_same(gradient[name], parameters[name])
    assert_close(gradient["blocks.0.mixer.ssm.a_log"], model.blocks[0].mixer.ssm.a)


def test_wrong_names_and_shapes_are_refused(tiny):
    model = jssm.load(tiny("mamba2"))
    with pytest.raises(ValueError, match=r"the nearest are blocks\.0\.mixer\.ssm\.a_log"):
        jssm.with_parameters(model, {"blocks.0.mixer.ssm.A_log": np.zeros(6)})
    with pytest.raises(ValueError, match=r"has shape \(96, 32\), but needs \(32, 96\)"):
        jssm.with_parameters(model, {"blocks.0.mixer.out_proj.weight": np.zeros((96, 32))})
    with pytest.raises(
        ValueError, match=r"choose from embedding \(token_embd\), in_proj \(ssm_in\), out_proj"
    ):
        jssm.add_adapter(model, KEY, targets=["q_proj"])
    with pytest.raises(ValueError, match="at least one projection"):
        jssm.add_adapter(model, KEY, targets=[])


@pytest.mark.parametrize(
    "targets",
    [["blk.1.ssm_out"], "blocks.1.mixer.out_proj", ["blocks.1.mixer.out_proj.weight", "blk.1.ssm_out"]],
)
def test_targets_take_either_name(tiny, targets):
    adapter = jssm.parameters(jssm.add_adapter(jssm.load(tiny("mamba2")), KEY, targets=targets), jssm.Adapter)
    prefix = "blocks.1.mixer.out_proj.adapters.0."
    assert {name: x.shape for name, x in adapter.items()} == {prefix + "a": (8, 96), prefix + "b": (32, 8)}


@pytest.mark.parametrize("mesh", [None, "1x2"])
def test_a_merged_model_is_one_file_with_the_adapters_effect(tiny, tmp_path, mesh):
    """These targets are an embedding, a fused projection with a scale, and experts with a scale each."""
    base, targets = tiny("nemotron-moe", "Q8_0"), ["embedding", "in_proj", "ffn_up_exps"]
    model = with_random_adapter(with_random_adapter(jssm.load(base, mesh=mesh), targets), ["in_proj"], 1)
    jssm.save_adapter(tmp_path / "adapter", model)
    jssm.save(tmp_path / "merged", jssm.merge_adapters(model))
    expected = oracle.Model(base, lora=[(tmp_path / "adapter", 1.0)]).logits(TOKENS)
    assert oracle.error(oracle.Model(base).logits(TOKENS), expected) > 0.05
    assert_close(oracle.Model(tmp_path / "merged").logits(TOKENS), expected)


def test_an_adapter_on_a_tied_embedding_is_not_merged(tiny):
    model = jssm.add_adapter(jssm.load(tiny("mamba2")), KEY, targets="embedding")
    with pytest.raises(ValueError, match="one matrix cannot hold both"):
        jssm.merge_adapters(model)
