"""Run by test_meshes.py in a process of its own, since a process cannot change its count of devices."""

import dataclasses
import math
import re

import jax
import numpy as np
import pytest

import jssm
from tests import files, oracle
from tests.oracle import assert_close

TOKENS, LENGTHS = np.random.default_rng(0).integers(301, size=(8, 9)), np.arange(2, 10)
WIDTH, ARCHITECTURES = 160, [*files.MAIN_SHAPES, *files.HYBRIDS]


@pytest.fixture
def path(tmp_path, shape):
    """With heads for eight devices, and with groups that two divide and four do not."""
    config = files.SHAPES[shape]
    keys = {"embedding_length": WIDTH, "ssm.inner_size": 256, "ssm.time_step_rank": 8}
    keys |= {"attention.head_count": 8} if "attention.head_count" in config.keys else {}
    files.write_random(
        tmp_path / "model", dataclasses.replace(config, keys=config.keys | keys, vocabulary_size=304), "Q4_0"
    )
    return tmp_path / "model"


@jax.jit
def logits_and_gradients(model, states):
    floats, rest = jssm.partition((model, states))

    def loss(floats):
        _, logits = jax.vmap(jssm.prefill, (None, 0, 0, 0))(*jssm.combine(floats, rest), TOKENS, LENGTHS)
        return jax.numpy.sin(logits).sum(), logits

    gradients, logits = jax.grad(loss, has_aux=True)(floats)
    return logits, [leaf for leaf in jax.tree.leaves(gradients) if leaf.dtype == np.float32]


@pytest.mark.parametrize(
    ("shape", "meshes"),
    [("falcon-h1", "8x1 2x4 1x8"), ("jamba", "2x4"), ("plamo2", "1x8"), ("nemotron-moe", "2x4")],
)
def test_a_mesh_gives_one_devices_logits_and_gradients(path, meshes):
    models = [jssm.load(path, mesh=mesh) for mesh in ("1x1", *meshes.split())]
    expected, *results = (logits_and_gradients(model, jssm.init_state(model, 8, 16)) for model in models)
    assert_close(expected[0][-1], oracle.Model(path).logits(TOKENS[-1])[-1], 1e-4)
    for result in results:
        assert_close(result, expected, 1e-4)


@pytest.mark.parametrize("shape", ARCHITECTURES)
@pytest.mark.parametrize("mesh", ["2x4", "1x8"])
def test_a_decode_step_sends_only_activations_and_sums_once_a_block(path, mesh):
    model = jssm.load(path, mesh=mesh)
    states = jssm.init_state(model, 8, 16)
    step = (
        jax.jit(jax.vmap(jssm.step, (None, 0, 0)), donate_argnums=1)
        .lower(model, states, TOKENS[:, 0])
        .compile()
    )
    found = re.findall(r"= (.*?) (all-\w[\w-]*|collective-\w+|reduce-scatter)\(", step.as_text())
    rows, blocks = (
        8 // model.mesh.shape["data"],
        sum(len(getattr(each, "pattern", [0])) for each in model.blocks),
    )
    for result, name in found:  # a token's keys, or its router's scores
        sizes = [tuple(map(int, each.split(","))) for each in re.findall(r"\[([\d,]+)\]", result)]
        assert name == "all-reduce" or (
            name == "all-gather" and all(1 in size[1:3] and size[0] in (rows, 8) for size in sizes)
        )
        assert all(math.prod(size) <= rows * WIDTH for size in sizes)
    assert sum(f"f32[{rows},1,{WIDTH}]" in result for result, _ in found) <= blocks
    assert all(
        map(
            lambda x, y: x.sharding.is_equivalent_to(y, x.ndim),
            jax.tree.leaves(states),
            jax.tree.leaves(step.output_shardings[0]),
        )
    )

    leaves = jax.tree.leaves(model)
    held = sum(leaf.addressable_shards[0].data.size for leaf in leaves) / sum(leaf.size for leaf in leaves)
    assert held < 1 / model.mesh.shape["model"] + 0.2


@pytest.mark.parametrize("shape", ["granite-moe"])
def test_the_engine_with_an_adapter_on_a_users_mesh(path, tmp_path):
    zero, rest = jssm.partition(jssm.add_adapter(jssm.load(path), jax.random.key(0)), jssm.Adapter)
    jssm.save_adapter(tmp_path / "lora", jssm.combine(jax.tree.map(lambda x: x + 0.01, zero), rest))
    mesh, prompts = jax.make_mesh((2, 4), ("data", "model")), [[5, 6], [7]]
    model = jssm.load(path, tmp_path / "lora", mesh)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="Auto axes"):
        jssm.init_state(model)
    with jax.set_mesh(model.mesh):
        completions = jssm.Engine(model).generate(prompts, 4, temperature=0)
    exact = oracle.Model(path, lora=[(tmp_path / "lora", 1)])
    for prompt, completion in zip(prompts, completions, strict=True):
        assert completion.tokens == exact.logits(prompt + completion.tokens[:-1])[-4:].argmax(axis=1).tolist()
