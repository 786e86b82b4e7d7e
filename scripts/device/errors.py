"""Errors of an accelerator's results, against a float64 loop on the host or against the references."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jssm
from jssm import kernels
from tests import files, gpu_cases, oracle

TOKENS = np.random.default_rng(0).integers(301, size=140)
BFLOAT16_TOLERANCE = 5e-2


class Check(NamedTuple):
    name: str
    tolerance: float
    error: Callable[[], float]


def scan_error(per_head: bool, operands: str | None = None) -> float:
    (heads, width, size), normal = (8, 64, 128) if per_head else (600, 1, 16), gpu_cases.normal
    a, state = -np.abs(normal(heads) if per_head else normal(heads, size)), normal(heads, width, size)
    inputs = normal(300, heads, width), normal(300, heads) - 3, *normal(2, 300, 1, size)
    results = jax.jit(functools.partial(kernels.scan, operands=operands))(a, state, inputs)
    return max(map(oracle.error, results, oracle.scan(a, state, inputs)))


def file_error(path: Path, **options: Any) -> float:
    """Run a prompt, and then one step."""
    model = jssm.load(path, **options)
    state, logits = jax.jit(jssm.forward)(model, jssm.init_state(model, capacity=len(TOKENS)), TOKENS[:-1])
    last = jssm.step(model, state, TOKENS[-1])[1]
    exact = oracle.Model(path).logits(TOKENS)
    return max(oracle.error(logits, exact[:-1]), oracle.error(last, exact[-1]))


def random_model_error(path: Path, shape: str, matrix_type: str, **options: Any) -> float:
    files.write_random(path, files.SHAPES[shape], matrix_type)
    return file_error(path, **options)


def kernel_error(case: gpu_cases.Case) -> float:
    results = jax.jit(case.function)(*case.arguments)
    return max(jax.tree.leaves(jax.tree.map(oracle.error, results, gpu_cases.expected(case))))


def of_any_form(folder: Path, mesh: str | None) -> Iterator[Check]:
    yield Check("scan, a decay for each head", 1e-4, functools.partial(scan_error, True))
    yield Check("the same in three passes", 1e-4, functools.partial(scan_error, True, "bfloat16x3"))
    yield Check("the same in one pass", BFLOAT16_TOLERANCE, functools.partial(scan_error, True, "bfloat16"))
    yield Check("scan, a decay for each element", 1e-4, functools.partial(scan_error, False))
    subnormal = files.write_with_subnormal_scales(folder / "subnormal.gguf")
    yield Check(
        "mamba2, Q6_K with subnormal scales", 2e-3, functools.partial(file_error, subnormal, mesh=mesh)
    )


def of_xla(folder: Path, mesh: str | None) -> Iterator[Check]:
    yield from of_any_form(folder, mesh)
    error = functools.partial(functools.partial, random_model_error, folder / "model.gguf", mesh=mesh)
    for shape in (*files.MAIN_SHAPES, *files.HYBRIDS):
        yield Check(f"{shape}, Q4_0", 2e-3, error(shape, "Q4_0"))
    yield Check("mamba2, Q8_0 as float32", 1e-4, error("mamba2", "Q8_0", dense="float32"))
    options = {"dense": "bfloat16", "precision": "bfloat16"}
    yield Check("falcon-h1, in bfloat16", BFLOAT16_TOLERANCE, error("falcon-h1", "F32", **options))


def of_pallas(folder: Path, mesh: str | None) -> Iterator[Check]:
    if jax.default_backend() == "gpu":
        for name, make in (gpu_cases.CASES | gpu_cases.FURTHER_CASES).items():
            yield Check(name, (case := make()).tolerance, functools.partial(kernel_error, case))
    yield from of_any_form(folder, mesh)
