import numpy as np
import pytest

from jssm import kernels
from tests import oracle


@pytest.mark.parametrize("shape", [(1, 1, 16), (20, 3, 48), (5, 2, 7)])
def test_each_group_is_normalised_alone(form, shape):
    random = np.random.default_rng(0)
    weight = random.standard_normal(shape[1:], np.float32)
    x = np.float32(random.standard_normal(shape) * 100.0 ** np.arange(-1, shape[1] - 1)[:, None])
    oracle.assert_close(kernels.rms_norm(weight, x, 1e-5), oracle.rms(x, 1e-5) * weight, 1e-6)
