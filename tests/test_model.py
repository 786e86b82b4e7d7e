"""A model as a value: its structure, its summary, and what it knows of its file."""

import dataclasses
import inspect
import sys

import chex
import jax
import jaxtyping
import numpy as np
import pytest
from beartype import beartype

import jssm
from jssm.architectures.synthetic import abstract_model
from jssm.formats.configs import configs
from jssm.formats.gguf.reader import read_header
from jssm.kernels.kernel import Kernel
from tests import files
from tests.oracle import assert_close


def renamed(tiny, tmp_path, keys):
    return jssm.load(files.rewrite(tiny("mamba2", seed=1), tmp_path / "other.gguf", keys))


def test_checkpoints_of_one_shape_share_a_structure_and_a_program(tiny, tmp_path):
    keys = {"general.name": "other", "tokenizer.chat_template": "{{ messages }}"}
    first, second = jssm.load(tiny("mamba2")), renamed(tiny, tmp_path, keys)
    chex.assert_trees_all_equal_structs(first, second)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(jssm.step, 1))
    logits = [step(model, jssm.init_state(model), 1)[1] for model in (first, second)]
    assert not np.allclose(*logits)

    jssm.save(tmp_path / "mean.gguf", jax.tree.map(lambda x, y: (x + y) / 2, second, first))
    assert read_header(tmp_path / "mean.gguf").metadata.values.items() >= keys.items()


def test_a_compiled_function_never_passes_one_files_keys_off_as_anothers(tiny, tmp_path):
    halve, path = jax.jit(lambda model: jax.tree.map(lambda x: x / 2, model)), tmp_path / "saved.gguf"
    jssm.save(path, halve(jssm.load(tiny("mamba2"))))
    assert read_header(path).metadata.values["general.name"]

    jssm.save(path, halve(renamed(tiny, tmp_path, {"general.name": "other"})))
    assert "general.name" not in read_header(path).metadata.values

    other = renamed(tiny, tmp_path, {"tokenizer.ggml.eos_token_id": 5})
    with pytest.raises(ValueError, match=r"differ in tokenizer\.ggml\.eos_token_id"):
        jssm.save(path, halve(other))
    with pytest.raises(ValueError, match="give Engine a tokenizer"):
        jssm.Engine(halve(other)).generate("a", 1)
    tokenizer = jssm.load_tokenizer(tmp_path / "other.gguf")
    assert jssm.Engine(halve(other), tokenizer=tokenizer).prepare("a").tokens.tolist() == tokenizer.encode(
        "a"
    )
    floats, rest = jssm.partition(other)
    for model in (dataclasses.replace(halve(other), origin=other.origin), jssm.combine(halve(floats), rest)):
        jssm.save(path, model)
        assert jssm.load_tokenizer(path).eos_id == 5


@pytest.mark.parametrize("name", ["granite-4.0-h-tiny", "mamba2-2.7b", "jamba-reasoning-3b"])
def test_summaries_are_short(name):
    model = abstract_model(configs()[name], "Q8_0")
    text = repr(model)
    assert (text.count("\n") < 100, len(text) < 6000, "state_size=" in text) == (True,) * 3
    assert repr(jax.eval_shape(jssm.init_state, model)).startswith("(RecurrentState(conv=(float32[3, ")


@pytest.mark.parametrize("shape", ["nemotron-moe"])
def test_an_exported_step_is_serialized(tiny, shape):
    model = jssm.load(tiny(shape))
    arguments = model, jssm.init_state(model, capacity=8), np.int32(1)
    exported = jax.export.deserialize(jax.export.export(jax.jit(jssm.step))(*arguments).serialize())
    assert_close(exported.call(*arguments), jssm.step(*arguments))


@pytest.mark.parametrize("mesh", [None, "8x1", "2x4"])
def test_an_abstract_model_has_the_real_ones_shardings_and_reads_nothing(tiny, monkeypatch, mesh):
    real = jssm.load(tiny("granite-moe", "Q8_0"), mesh=mesh)
    monkeypatch.setattr("jssm.formats.gguf.weights.read_spans", lambda *_: pytest.fail("read"))
    abstract = jssm.load(tiny("granite-moe", "Q8_0"), mesh=mesh, abstract=True)
    chex.assert_trees_all_equal_shapes_and_dtypes(abstract, real)
    assert [x.sharding for x in jax.tree.leaves(abstract)] == [x.sharding for x in jax.tree.leaves(real)]
    state = jssm.init_state(abstract, capacity=8)
    assert jax.jit(jssm.step).lower(abstract, state, 1).out_info[1].shape == (301,)
    with pytest.raises(ValueError, match="only shapes"):
        jssm.step(abstract, state, 1)


@pytest.fixture
def checked_shapes(monkeypatch):
    """Every function and method of the layers and of the kernels' references checks its annotations."""
    check = jaxtyping.jaxtyped(typechecker=beartype)
    names = [name for name in sys.modules if name.rpartition(".")[0] in ("jssm.layers", "jssm.kernels")]
    for module in map(sys.modules.get, [*names, "jssm.model"]):
        classes = [each for each in vars(module).values() if inspect.isclass(each)]
        for owner in (module, *(each for each in classes if each.__module__ == module.__name__)):
            for name, value in list(vars(owner).items()):
                if isinstance(value, Kernel):
                    monkeypatch.setitem(vars(value), "reference", check(value.reference))
                elif (
                    inspect.isfunction(value)
                    and name != "__init__"
                    and "jaxtyping" in str(value.__annotations__)
                ):
                    monkeypatch.setattr(owner, name, check(value))


@pytest.mark.parametrize("shape", [*files.MAIN_SHAPES, *files.HYBRIDS, "granite-rotary"])
def test_the_annotated_shapes_hold(checked_shapes, shape):
    model, ids = (
        abstract_model(files.SHAPES[shape], "Q8_0"),
        np.arange(11) // 4,
    )  # a length that is not cached
    state = jax.eval_shape(lambda model: jssm.init_state(model, capacity=13), model)
    assert jax.eval_shape(jssm.forward, model, state, ids, segment_ids=ids)[1].shape == (11, 301)
    with pytest.raises(jaxtyping.TypeCheckError):
        jax.eval_shape(lambda model: model.embedding.take(jax.numpy.zeros(3), np.float32), model)
