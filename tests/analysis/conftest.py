import jax
import numpy as np
import pytest

import jssm

TOKENS = np.random.default_rng(0).integers(301, size=20)


@pytest.fixture
def model(tiny, shape):
    return jssm.load(tiny(shape, "Q8_0"))


@pytest.fixture
def tokens():
    return TOKENS


@pytest.fixture
def warm(model):
    """A state that is not zero."""
    return jax.jit(jssm.prefill)(model, jssm.init_state(model, capacity=64), TOKENS[::-1])[0]
