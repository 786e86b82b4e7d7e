import dataclasses
import os

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy._core._multiarray_umath import __cpu_features__

from jssm.formats.gguf import packing
from jssm.formats.gguf.writer import stored_bytes
from jssm.kernels import Matrix
from jssm.kernels.matrix import data_shape
from tests.files import random_matrix
from tests.oracle import assert_close, assert_same, error

TYPES = sorted(packing.READABLE - packing.HELD_AS.keys())
ONE = np.float16(1).tobytes()


def inputs(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def test_every_type_that_gguf_can_dequantize_is_readable():
    assert {"F32", "F16", *(kind.name for kind in gguf.quants._type_traits)} == set(TYPES)


@pytest.mark.parametrize("tensor_type", TYPES)
def test_weights_are_kept_without_loss(tensor_type):
    matrix, exact = random_matrix(tensor_type, 45, 512)
    # Only a type with offsets rounds, once, and a fused multiply-add may round differently.
    assert_close(
        matrix.to_array(), exact, 1e-7 if tensor_type in ("Q2_K", "Q4_K", "Q5_K", "Q4_1", "Q5_1") else 0
    )


@pytest.mark.parametrize("tensor_type", ["F32", "Q8_0"])
def test_only_tokens_of_all_zeros_are_skipped(tensor_type):
    (matrix, exact), x = random_matrix(tensor_type, 45, 512), np.zeros((60, 512), np.float32)
    x[9, 511], x[27, 0], x[43, 300] = 1, -1, np.nan
    y = np.array(matrix @ x)
    assert np.isnan(y[43]).all()
    assert_close(np.delete(y, 43, 0), np.delete(x @ exact.T, 43, 0), 5e-5)


@pytest.mark.parametrize("tensor_type", TYPES)
@pytest.mark.parametrize("tokens", [1, 21])
def test_product(form, tensor_type, tokens):
    (matrix, exact), x = random_matrix(tensor_type, 45, 512), inputs(tokens, 512)
    assert_close(matrix @ x, x @ exact.T, 1e-6 if form == "plain" or matrix.layout is None else 5e-5)


@pytest.mark.parametrize("tensor_type", ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q6_K"])
def test_product_with_8_bit_activations(tensor_type):
    (matrix, exact), x = random_matrix(tensor_type, 45, 512), inputs(21, 512)
    assert_close(dataclasses.replace(matrix, activation_bits=8) @ x, x @ exact.T, 8e-3)


def test_8_bit_activations_take_effect_on_a_processor_with_a_dot_product_of_bytes():
    has_one = __cpu_features__.get("ASIMDDP") or __cpu_features__.get("AVX2")
    if not has_one or "NUMBA_CPU_NAME" in os.environ:
        pytest.skip("the kernels are not compiled for such a processor")
    (matrix, _), x = random_matrix("Q4_K", 45, 512), inputs(21, 512)
    assert not np.array_equal(dataclasses.replace(matrix, activation_bits=8) @ x, matrix @ x)


@pytest.mark.parametrize("tensor_type", ["Q8_0", "F16"])
@given(st.integers(0, 300), st.integers(1, 100), st.integers(1, 20))
def test_any_shape(tensor_type, tokens, rows, width):
    columns = width * (32 if tensor_type == "Q8_0" else 3)
    (matrix, exact), x = random_matrix(tensor_type, rows, columns), inputs(tokens, columns)
    assert_close(matrix @ x, x @ exact.T, 1e-4)


@pytest.mark.parametrize("tensor_type", ["Q8_0", "Q4_K", "Q6_K", "F16"])
def test_a_token_s_result_does_not_depend_on_its_neighbours(tensor_type):
    (matrix, _), x = random_matrix(tensor_type, 45, 512), inputs(21, 512)
    for count in (1, 2, 3, 5, 7):
        assert_same(matrix @ x[-count:], (matrix @ x)[-count:])


@pytest.mark.parametrize("tensor_type", ["Q8_0", "F16"])
@pytest.mark.parametrize("ends", [(32, 64), (5, 9), (40, 40), (0, 70)])
def test_a_split_product_is_the_product_cut(tensor_type, ends):
    (matrix, _), x = random_matrix(tensor_type, 70, 64), inputs(21, 64)
    assert_same(matrix.split(x, ends), np.split(matrix @ x, ends, axis=1))


def test_one_huge_input_does_not_drown_distant_ones():
    (matrix, exact), x = random_matrix("Q8_0", 32, 1024), inputs(1024)
    spike = np.float32(np.arange(1024) == 0) * 1e4
    assert (
        error(matrix @ np.concatenate([spike[:256], x[256:]]) - matrix @ spike, x[256:] @ exact[:, 256:].T)
        < 1e-3
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_stays_so(form, value):
    (matrix, _), x = random_matrix("Q8_0", 32, 64), inputs(2, 64)
    x[1, 7] = value
    assert np.isfinite(matrix @ x).sum(axis=1).tolist() == [32, 0]


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize(
    ("tensor_type", "block"),
    [
        ("Q8_0", ONE + b"\x7f" * 32),
        ("Q4_K", ONE + bytes(2) + b"\xff" * 140),
        ("Q5_K", ONE + bytes(2) + b"\xff" * 172),
        ("IQ4_XS", ONE + bytes(134)),
        ("Q6_K", bytes(192) + b"\x80" * 16 + ONE),
    ],
    ids=lambda each: each if isinstance(each, str) else "largest",
)
def test_extreme_codes_do_not_overflow(tensor_type, block, tokens):
    stored, data = (
        np.tile(np.frombuffer(block, np.uint8), (32, 8)),
        np.empty((1, 8, 32 * len(block)), np.uint8),
    )
    packing.pack(tensor_type, stored, data)
    exact = packing.dequantize(tensor_type, stored)
    x = np.ones((tokens, exact.shape[1]), np.float32)
    assert_close(Matrix(data, exact.shape, tensor_type) @ x, x @ exact.T, 2e-4)


def test_every_float16_is_read_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(
        Matrix.from_array(halves[:, None]) @ np.ones(1, np.float32), halves.astype(np.float32)
    )


def test_shapes_are_checked(form):
    matrix, _ = random_matrix("Q8_0", 45, 64)
    with pytest.raises(ValueError, match=r"x has shape \(32,\), but needs \(64,\)"):
        matrix @ inputs(32)
    with pytest.raises(ValueError, match="the matrix's data has shape"):
        dataclasses.replace(matrix, data=matrix.data[:1]) @ inputs(64)
    with pytest.raises(TypeError, match="is float32, not uint8"):
        dataclasses.replace(matrix, data=matrix.data.astype(np.float32)) @ inputs(64)


@pytest.mark.parametrize(
    ("tensor_type", "most"),
    [("MXFP4", 1.15), ("NVFP4", 1.15), *((each, 2.2) for each in TYPES if each.startswith(("IQ2", "IQ3")))],
)
def test_a_transcoded_type_stays_small(tensor_type, most):
    matrix, _ = random_matrix(tensor_type, 32, 256)
    assert matrix.panels.nbytes <= most * 32 * packing.row_bytes(tensor_type, 256)


def test_a_scale_of_zero_gives_the_fingerprint_no_negative_zero():
    rows = np.tile(np.uint8([0] * 4 + [0x9A] * 32), (32, 1))
    panels = np.empty(data_shape((32, 64), "NVFP4"), np.uint8)
    packing.pack("NVFP4", rows, panels)
    assert not stored_bytes(Matrix(panels, (32, 64), "NVFP4"), "F32").view(np.uint8).any()


def test_every_float8_is_widened_exactly_and_keeps_its_sign():
    weights = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).reshape(256, 1)
    matrix = Matrix.from_array(weights)
    np.testing.assert_array_equal(np.asarray(matrix), weights.astype(np.float32), strict=True)
    np.testing.assert_array_equal(matrix @ np.ones(1, np.float32), weights.astype(np.float32)[:, 0])
    np.testing.assert_array_equal(matrix.take(np.arange(256)), weights.astype(np.float32))
