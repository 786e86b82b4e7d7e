"""The GPU's kernels with no GPU: run in Pallas's interpreter, and compiled for an H100."""

import contextlib
import functools
import os
import re
import types

import jax
import numpy as np
import pytest

from jssm import kernels
from jssm.kernels import dispatch, gpu
from jssm.kernels.partitioning import UncoveredError
from scripts.h100 import device, traffic
from tests import gpu_cases
from tests.oracle import assert_close

CASES = gpu_cases.CASES | (gpu_cases.FURTHER_CASES if os.environ.get("JSSM_ALL_CASES") else {})


@pytest.fixture
def interpreted(monkeypatch):
    """Call each GPU implementation while tracing: the interpreter's callbacks cannot be added by lowering."""
    if jax.__version_info__ < (0, 12, 2):
        pytest.skip("this JAX's interpreter cannot multiply from registers")
    from jax.experimental.pallas import mosaic_gpu

    def bind(*operands, call):
        if call.kernel.gpu:
            with contextlib.suppress(UncoveredError):
                return jax.tree.leaves(
                    call.apply(functools.partial(call.kernel.gpu.forward, in_place=call.in_place), *operands)
                )
        return call.reference(*operands)

    def run(case):
        race_detection = mosaic_gpu.InterpretGPUParams(detect_races=True)
        with (
            monkeypatch.context() as patch,
            kernels.forms("pallas"),
            mosaic_gpu.force_gpu_interpret_mode(race_detection),
        ):
            patch.setattr(dispatch, "_kernel_p", types.SimpleNamespace(bind=bind))
            patch.setattr(gpu, "HOPPER", re.compile("cpu"))
            traced = jax.jit(lambda *arguments: case.function(*arguments)).trace(*case.arguments)
            assert all(name in str(traced.jaxpr) for name in case.kernels)
            return jax.block_until_ready(traced.lower().compile()(*case.arguments))

    return run


@pytest.fixture
def h100():
    pytest.importorskip("jax_cuda13_plugin", reason="it needs the h100 extra")
    cached = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    with kernels.forms("pallas"):
        yield
    jax.config.update("jax_enable_compilation_cache", cached)


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_agrees_with_its_reference_and_has_no_race(interpreted, name):
    case = CASES[name]()
    assert_close(interpreted(case), gpu_cases.expected(case), case.tolerance)


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_compiles_for_an_h100_with_no_spills(h100, name):
    case = CASES[name]()
    assert set(device.spilled_bytes(case.function, *case.arguments)) == {(each, 0) for each in case.kernels}


def test_a_step_on_an_h100_is_eight_launches_that_move_the_state_once(h100):
    case = gpu_cases.step(in_place=True)
    text = device.compiled_text(case.function, *case.arguments, donated=(1,))
    launches = traffic.launches(text)
    assert len(launches) <= 8
    assert sum("f32[2,256,64]" in each.instruction.shape for each in launches) == 1
    assert not any(each.instruction.opcode == "copy" for each in launches)


def test_three_passes_compile_for_an_h100_at_a_shape_that_xla_would_fuse_past_tiling(h100):
    def attend(cache, inputs):
        return kernels.attend(cache, inputs, scale=0.1, operands="bfloat16x3")

    cache = kernels.Cache(*np.zeros((2, 2, 4, 32, 64), np.float32), np.zeros(2, np.int32), sliding=False)
    inputs = tuple(np.zeros((2, 1, heads, 64), np.float32) for heads in (12, 4, 4))
    assert "bf16_f32_x3" in device.compiled_text(jax.vmap(attend), cache, inputs)


def test_within_a_checked_shard_map_on_an_h100_a_kernel_gives_way(h100):
    case, mesh = gpu_cases.attention(64, "bfloat16"), device.mesh()
    for is_checked, chosen in ((True, "xla"), (False, "gpu")):
        mapped = jax.shard_map(
            case.function, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"), check_vma=is_checked
        )
        assert [
            each.implementation for each in kernels.implementations(mapped, *device.placed(case.arguments))
        ] == [chosen]


@pytest.mark.parametrize(
    ("forms", "chip", "columns", "chosen"),
    [
        ("pallas", "NVIDIA H200", 64, "gpu"),
        ("tuned", "NVIDIA H200", 64, "reference"),
        ("pallas", "NVIDIA A100-SXM4-80GB", 64, "reference"),
        ("pallas", "NVIDIA H200", 32, "reference"),
    ],
)
def test_a_kernel_runs_only_by_name_and_where_it_is_covered(forms, chip, columns, chosen):
    matrix, x = gpu_cases.in_planes("Q4_0", (64, columns), "bfloat16"), np.ones((2, columns), np.float32)
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(chip, 132, "cuda"))
    with kernels.forms(forms), jax.sharding.use_abstract_mesh(mesh):
        (choice,) = kernels.implementations(lambda matrix, x: matrix @ x, matrix, x, platform="cuda")
    assert choice.implementation == chosen
