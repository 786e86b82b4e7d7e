"""The bounds on error, with an accelerator's arithmetic imitated on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jssm
from jssm import kernels
from jssm.kernels import float16
from tests import files, oracle
from tests.oracle import assert_close

TOKENS = np.random.default_rng(0).integers(301, size=40)


def test_every_float16_is_widened_exactly_from_its_bits():
    bits = np.arange(1 << 16).astype(np.uint16)
    np.testing.assert_array_equal(jax.jit(float16.from_bits)(bits), bits.view(np.float16).astype(np.float32))


@pytest.mark.parametrize("forms", ["accelerator", "plain"])
def test_a_tpu_converts_no_float16(tmp_path, tiny, forms):
    for path in (files.write_with_subnormal_scales(tmp_path / "model"), tiny("mamba2", "F16")):
        with kernels.forms(forms):
            model = jssm.load(path, abstract=True)
            traced = jax.jit(jssm.prefill).trace(model, jssm.init_state(model), TOKENS)
        for platform, converts in (("tpu", False), ("cuda", True)):
            lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
            assert any("stablehlo.convert" in line and "xf16>" in line for line in lines) == converts


def test_three_passes_and_subnormal_scales_keep_the_bound(tmp_path, monkeypatch):
    einsum, passes = jnp.einsum, []

    def on_a_tpu(subscripts, x, y, precision):
        assert precision == lax.DotAlgorithmPreset.BF16_BF16_F32_X3
        passes.append(subscripts)
        x_high, y_high = (lax.reduce_precision(each, 8, 7) for each in (x, y))
        x_low, y_low = (lax.reduce_precision(each, 8, 7) for each in (x - x_high, y - y_high))
        return sum(einsum(subscripts, *pair) for pair in [(x_high, y_high), (x_high, y_low), (x_low, y_high)])

    monkeypatch.setattr(jnp, "einsum", on_a_tpu)
    monkeypatch.setattr(lax, "platform_dependent", lambda *x, default, tpu=None, **_: (tpu or default)(*x))
    path = files.write_with_subnormal_scales(tmp_path / "model")
    with kernels.forms("accelerator"):
        model = jssm.load(path)
        _, logits = jax.jit(jssm.forward)(model, jssm.init_state(model), TOKENS[:-1])
    assert len(set(passes)) == 5  # the projections, and the scan's four
    assert_close(logits, oracle.Model(path).logits(TOKENS[:-1]), 1e-4)


@pytest.mark.parametrize(
    ("matrix_type", "options", "expected"),
    [
        ("F32", {}, None),
        ("Q8_0", {"dense": "float32"}, None),
        ("Q8_0", {}, "bfloat16x3"),
        ("BF16", {}, "bfloat16x3"),
        ("F32", {"precision": "bfloat16"}, "bfloat16"),
    ],
)
def test_one_precision_reaches_every_layer(tiny, matrix_type, options, expected):
    with kernels.forms("accelerator"):
        model = jssm.load(tiny("falcon-h1", matrix_type), abstract=True, **options)
    mixers = vars(model.blocks[0].mixer).values()
    layers = [model.embedding.weight, *(getattr(each, "ssm", each) for each in mixers)]
    assert [each.compute_dtype for each in layers] == [expected] * 3
