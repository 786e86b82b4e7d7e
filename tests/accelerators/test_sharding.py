"""Models on eight simulated devices."""

import contextlib
import dataclasses
import functools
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
    # A mesh may cut a matrix's planes into runs. The few that are floats are float16 here.
    return logits, [leaf for leaf in jax.tree.leaves(gradients) if leaf.dtype == np.float32]


@pytest.mark.parametrize(
    ("shape", "meshes"),
    [("falcon-h1", "8x1 2x4"), ("jamba", "2x4"), ("plamo2", "1x8"), ("nemotron-moe", "2x4")],
)
def test_a_mesh_gives_one_devices_logits_and_gradients(path, meshes):
    with jssm.kernels.forms("accelerator"):
        models = [jssm.load(path, mesh=mesh) for mesh in (None, *meshes.split())]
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
        len(model.blocks),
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
    with jax.set_mesh(mesh):
        completions = jssm.Engine(model).generate(prompts, 4, temperature=0)
    exact = oracle.Model(path, lora=[(tmp_path / "lora", 1)])
    for prompt, completion in zip(prompts, completions, strict=True):
        assert completion.tokens == exact.logits(prompt + completion.tokens[:-1])[-4:].argmax(axis=1).tolist()


@pytest.mark.parametrize("shape", ["falcon-h1"])
@pytest.mark.parametrize(
    ("mesh", "on_cpu"),
    [("8x1", {"matmul", "rms_norm", "conv", "scan", "attention"}), ("4x2", {"scan", "attention"})],
)
def test_the_cpu_kernels_run_on_each_shard(path, mesh, on_cpu):
    model, step = jssm.load(path, mesh=mesh), jax.jit(jax.vmap(jssm.step, (None, 0, 0)))
    arguments = model, jssm.init_state(model, 8, 16), TOKENS[:, 0]
    chosen = jssm.kernels.implementations(step, *arguments)
    assert {each.operation for each in chosen if each.implementation == "cpu"} == on_cpu
    assert_close(
        step(*arguments)[1], np.concatenate([oracle.Model(path).logits(row[:1]) for row in TOKENS]), 2e-3
    )


@pytest.mark.parametrize("shape", ["falcon-h1"])
@pytest.mark.parametrize("ambient", [True, False])
def test_the_usual_mesh_idiom(path, tmp_path, ambient):
    mesh, exact = jax.make_mesh((2, 4), ("data", "model")), oracle.Model(path).logits(TOKENS[0])
    model = jssm.load(path, mesh=mesh)
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        step, states = (
            jax.jit(jax.vmap(jssm.step, (None, 0, 0)), donate_argnums=1),
            jssm.init_state(model, 8, 16),
        )
        assert not re.search(
            r"f32\[\d+,8,32,16\]", step.lower(model, states, TOKENS[:, 0]).compile().as_text()
        )
        assert_close(step(model, states, jax.numpy.asarray(TOKENS[:, 0]))[1][0], exact[0], 1e-4)
        state, logits = jssm.forward(model, jssm.init_state(model, capacity=16), TOKENS[0, :8])
        assert_close(logits, exact[:8], 1e-4)
        jssm.save_state(tmp_path / "state", model, state)
        result = jssm.analysis.run(
            model, jssm.load_state(tmp_path / "state", model), TOKENS[0, 8:], record="dt"
        )
        assert_close(result.logits, exact[8], 1e-4)


@pytest.mark.parametrize("shape", ["granite-moe"])
def test_prefill_and_its_gradient_under_shard_map(path):
    model, tokens = dataclasses.replace(jssm.load(path), chunk=8), TOKENS[:2]

    def gradient(model, tokens):
        floats, rest = jssm.partition(jssm.init_state(model, capacity=16))
        floats = jax.tree.map(lambda x: x + 0 * tokens[0], floats)  # so that each shard has its own
        return jax.grad(lambda floats: jssm.prefill(model, jssm.combine(floats, rest), tokens)[1][5])(floats)

    each, mesh = jax.vmap(gradient, (None, 0)), jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    mapped = jax.jit(
        jax.shard_map(each, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))
    )
    assert ("scan_backward", "cpu") in {
        each[::2] for each in jssm.kernels.implementations(mapped, model, tokens)
    }
    assert_close(mapped(model, tokens), jax.jit(each)(model, tokens))


@pytest.mark.parametrize("shape", ["mamba2"])
def test_a_state_is_sharded_however_it_is_made(path, tmp_path):
    model = jssm.load(path, mesh="2x4")
    jssm.save_state(tmp_path / "state", model, state := jssm.init_state(model))
    for each in (state, jax.jit(jssm.init_state)(model), jssm.load_state(tmp_path / "state", model)):
        assert each[0].scan.addressable_shards[0].data.shape == (2, 32, 16)


@pytest.mark.parametrize("shape", ["falcon-h1"])
def test_a_loop_takes_a_state_from_inside_or_outside_set_mesh(path):
    mesh = jax.make_mesh((2, 4), ("data", "model"))
    model = jssm.load(path, mesh=mesh)
    read = jax.jit(
        lambda model, state: jax.lax.scan(functools.partial(jssm.step, model), state, TOKENS[0])[1]
    )
    outside = jssm.init_state(model, capacity=16)
    with jax.set_mesh(mesh):
        logits, inside = np.asarray(read(model, outside)), jssm.init_state(model, capacity=16)
    assert_close((logits, read(model, inside)), (oracle.Model(path).logits(TOKENS[0]),) * 2, 1e-4)


@pytest.mark.parametrize("shape", ["mamba2"])
def test_a_matrix_is_unpacked_on_an_explicit_mesh(path):
    mesh, exact = jax.make_mesh((2, 4), ("data", "model")), oracle.Model(path).weights["blk.0.ssm_in"]
    matrix = jssm.load(path, mesh=mesh).blocks[0].mixer.in_proj.weight
    with jax.set_mesh(mesh):
        assert_close((matrix.to_array(), matrix.take(TOKENS[0])), (exact, exact[TOKENS[0]]), 0)
