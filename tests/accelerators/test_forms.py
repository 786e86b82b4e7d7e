"""What can be known of the accelerator forms without an accelerator."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu
from jax.extend.core import jaxprs_in_params

import jssm
from jssm import analysis, kernels
from jssm.architectures.synthetic import abstract_model
from jssm.benchmark.ours import operations_per_token
from jssm.engine.budget import Shape
from jssm.engine.steps import feed
from jssm.formats.configs import configs
from jssm.formats.gguf import packing, planes
from jssm.formats.gguf.fingerprint import fingerprint
from jssm.kernels.planes import Planes
from jssm.kernels.segments import Segments
from jssm.kernels.selective_scan import Inputs, Weights
from jssm.kernels.tpu import selective_scan as pallas_scan
from jssm.layers.experts import Router
from jssm.pytree import nodes_of
from jssm.states import bytes_of
from tests import files, oracle
from tests.oracle import assert_close, assert_same

TOKENS = np.random.default_rng(0).integers(301, size=150)


@pytest.fixture(autouse=True)
def accelerator_forms():
    with kernels.forms("accelerator"):
        yield


def scan_problem(heads, width, steps):
    random = np.random.default_rng(0)
    draw = lambda *shape: random.standard_normal(shape, np.float32)  # noqa: E731
    a = -np.exp(2 * (draw(heads) if width > 1 else draw(heads, 16)))
    return (
        a,
        draw(heads, width, 16),
        (draw(steps, heads, width), draw(steps, heads) - 3, *draw(2, steps, 1, 16)),
    )


@pytest.mark.parametrize("tensor_type", sorted(packing.READABLE - packing.HELD_AS.keys()))
def test_planes_hold_every_type_without_loss(tensor_type):
    rows = files.random_rows(tensor_type, 5, 512)
    unpacked = planes.to_planes(tensor_type, rows)
    assert_same(jax.jit(Planes.to_array)(unpacked), packing.dequantize(tensor_type, rows))
    if tensor_type not in packing.TRANSCODINGS:
        assert planes.from_planes(unpacked, packing.layout_of(tensor_type)).tobytes() == rows.tobytes()
    assert not tensor_type.startswith("Q4") or bytes_of(unpacked) < 1.03 * rows.nbytes


@pytest.mark.parametrize("width", [1, 8])
def test_scans_hand_over_between_chunks_and_keep_documents_apart(width):
    a, state, (x, dt, b, c) = scan_problem(6, width, steps := 17 * 128 + 1)
    a, dt[5], x[5] = a / 30, 1e6, 0  # a state lasts for several chunks, and small rates follow a huge one
    scan = functools.partial(jax.jit(kernels.scan), starts=np.arange(steps) == 300)
    end, y = scan(a, state, (x, dt, b, c))
    assert_close(y[:300], oracle.scan(a, state, [each[:300] for each in (x, dt, b, c)])[1])
    assert_close((end, y[300:]), oracle.scan(a, 0 * state, [each[300:] for each in (x, dt, b, c)]))
    dt[:300] += 0.37
    assert_same(scan(a, state, (x, dt, b, c))[1][300:], y[300:])


@pytest.mark.parametrize("first", [0, 70])
def test_the_pallas_scan_in_the_interpreter(first):
    a, state, inputs = scan_problem(520, 1, 130)
    operands = Inputs(*inputs, None, None, Segments.of(130, None, np.arange(130) == first if first else None))
    with tpu.force_tpu_interpret_mode():
        end, y = pallas_scan.selective_scan(Weights(a, *jnp.zeros((2, 520))), state, operands, in_place=False)
    assert_close((end, y[first:]), oracle.scan(a, state * (not first), [x[first:] for x in inputs]))


@pytest.mark.parametrize("forms", ["tuned", "pallas"])
def test_the_pallas_scan_lowers_for_a_tpu_only_by_name(forms):
    with kernels.forms(forms):
        exported = jax.export.export(jax.jit(kernels.scan), platforms=["tpu"])(*scan_problem(520, 1, 130))
    assert ("tpu_custom_call" in exported.mlir_module()) == (forms == "pallas")


@pytest.mark.parametrize("shape", [*files.MAIN_SHAPES, *files.HYBRIDS])
def test_exports_have_no_cpu_kernel_or_callback(tiny, shape):
    model = jssm.load(tiny(shape, "Q4_0"))
    state = jax.eval_shape(functools.partial(jssm.init_state, model, None, 512))
    *batch, packed = files.pool_and_step(model, Shape(17, 1, 1, 16), rows=1, pages=2)

    def gradient(model, state):
        floats, rest = jssm.partition((model, state))
        return jax.grad(lambda floats: jssm.prefill(*jssm.combine(floats, rest), TOKENS)[1][0])(floats)

    def everything(model, state, batch):
        loop = feed(model, *batch, packed.step)
        return jssm.step(model, state, 1), jssm.prefill(model, state, TOKENS), loop, gradient(model, state)

    with kernels.forms("tuned"):  # as on a machine that has the accelerator
        text = jax.export.export(jax.jit(everything), platforms=["tpu", "cuda"])(
            model, state, batch
        ).mlir_module()
    assert not [
        name for name in re.findall(r"custom_call @(\w+)", text) if "jssm" in name or "callback" in name
    ]
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    exact = [line for line in products if "num_primitive_operations = 3" not in line]
    assert len(exact) < len(products)
    assert all("[HIGHEST, HIGHEST]" in line for line in exact)
    assert bool(exact) == bool(nodes_of(model, Router))


@pytest.mark.parametrize("forms", ["tuned", "accelerator"])
def test_dense_and_bfloat16_by_choice(tiny, forms):
    path = tiny("mamba2", "Q8_0")
    for options, tolerance in [
        ({"dense": "float32"}, 1e-5),
        ({"dense": "bfloat16", "precision": "bfloat16"}, 3e-2),
    ]:
        with kernels.forms(forms):
            model = jssm.load(path, **options)
            state, logits = jax.jit(jssm.forward)(model, jssm.init_state(model), TOKENS)
        assert_close(logits, oracle.Model(path).logits(TOKENS), tolerance)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"float32", options["dense"]}
        assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32"}


def test_files_states_and_analysis_do_not_depend_on_the_layout(tiny, tmp_path):
    path = tiny("falcon-h1", "Q4_0")
    in_planes = jssm.load(path)
    with kernels.forms("tuned"):
        usual = jssm.load(path)
        expected = analysis.run(usual, None, TOKENS[:9], record="dt")
    jssm.save(tmp_path / "model", in_planes)
    jssm.save(tmp_path / "usual", usual)
    assert (tmp_path / "model").read_bytes() == (tmp_path / "usual").read_bytes()
    assert fingerprint(in_planes) == fingerprint(usual)

    result = analysis.run(in_planes, None, TOKENS[:9], record="dt")
    assert_close((result.logits, result.traces), (expected.logits, expected.traces), 2e-3)
    jssm.save_state(tmp_path / "state", in_planes, result.state)
    assert_same(jssm.load_state(tmp_path / "state", in_planes), result.state)
    assert_close(jssm.load_state(tmp_path / "state", usual), expected.state, 2e-3)


@pytest.mark.parametrize("shape", [*files.MAIN_SHAPES, *files.HYBRIDS])
def test_only_the_packing_of_matrices_depends_on_the_device(tiny, shape):
    def outline(**options):
        model = jssm.load(tiny(shape, "Q4_0"), abstract=True, **options)
        trees = model, jax.eval_shape(jssm.init_state, model)
        leaves, structure = jax.tree.flatten(trees, lambda node: isinstance(node, kernels.Matrix))
        return structure, [leaf.shape for leaf in leaves]

    on_accelerators = outline(), outline(mesh="2x4")
    with kernels.forms("tuned"):
        assert on_accelerators == (outline(),) * 2


def test_like_blocks_are_lowered_once():
    counts = []
    for repeats in (2, 20):
        config = files.SHAPES["granite-moe"]
        keys = {"block_count": 2 * repeats, "attention.head_count_kv": [0, 2] * repeats}
        model = abstract_model(dataclasses.replace(config, keys=config.keys | keys), "Q8_0")
        text = jax.jit(jssm.step).lower(model, jax.eval_shape(jssm.init_state, model), 1).as_text()
        counts.append(text.count("dot_general"))
    assert counts[0] == counts[1]


def operations(jaxpr):
    """Two for each multiply-add of a product, and one for each result of any other arithmetic."""
    total = 0
    for equation in jaxpr.eqns:
        name, params, shapes = (
            equation.primitive.name,
            equation.params,
            [each.aval for each in equation.invars],
        )
        if name == "jssm_kernel":
            call = params["call"]
            form = (
                functools.partial(call.kernel.xla.forward, in_place=True)
                if call.kernel.xla
                else call.kernel.reference
            )
            total += operations(jax.make_jaxpr(functools.partial(call.apply, form))(*shapes))
        elif name == "dot_general":
            summed = math.prod(shapes[0].shape[axis] for axis in params["dimension_numbers"][0][0])
            total += 2 * summed * equation.outvars[0].aval.size
        elif inner := list(jaxprs_in_params(params)):
            assert name != "while"
            total += params.get("length", 1) * (max if name == "cond" else sum)(map(operations, inner))
        elif name not in ("broadcast_in_dim", "reshape", "transpose", "squeeze", "dynamic_update_slice"):
            total += max(each.aval.size for each in equation.outvars)
    return total


@pytest.mark.parametrize("name", ["mamba2-2.7b", "mamba-codestral-7b"])
def test_a_large_prefill_wastes_few_operations_and_needs_no_more_memory_for_a_longer_prompt(name):
    config = configs()[name]
    model = abstract_model(dataclasses.replace(config, keys=config.keys | {"block_count": 2}), "Q4_0")
    state = jax.eval_shape(jssm.init_state, model)
    short, long = (
        jax.jit(jssm.prefill).trace(model, state, np.zeros(count, np.int32)) for count in (2048, 32768)
    )
    scan = 4 * sum(each.scan.size for each in state)
    own = operations_per_token(model, with_head=False) + scan
    assert 1 < operations(short.jaxpr) / (2048 * own) < 1.2
    small, large = (each.lower().compile().memory_analysis().temp_size_in_bytes for each in (short, long))
    assert large < 1.01 * small
