"""The CPU's kernels under any number of threads."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jssm.kernels.cpu.runtime.ffi import Launch, launch
from tests.files import random_matrix, run_python
from tests.oracle import assert_same

PRODUCT = """
import hashlib, numpy as np
from tests.files import random_matrix
matrix, exact = random_matrix("Q8_0", 2000, 256)
x = np.random.default_rng(0).standard_normal((200, 256), "f4")
results = {np.asarray(matrix @ x).tobytes() for _ in range(50)}
assert np.allclose(matrix @ x, x @ exact.T, atol=0.01)
print(len(results), hashlib.sha256(results.pop()).hexdigest())
"""


def test_results_do_not_depend_on_the_thread_count():
    outputs = {
        run_python("-c", PRODUCT, PJRT_NPROC=str(threads), JSSM_THREADS=str(threads)).stdout
        for threads in (1, 3, 16)
    }
    assert len(outputs) == 1
    assert outputs.pop().startswith("1 ")


def test_python_threads_share_the_kernels():
    (matrix, _), product = (
        random_matrix("Q8_0", 2000, 256),
        jax.jit(lambda matrix, x: (matrix @ x, matrix @ -x)),
    )
    inputs = list(np.random.default_rng(0).standard_normal((200, 8, 256), np.float32))
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        together = list(threads.map(lambda x: jax.block_until_ready(product(matrix, x)), inputs))
    assert_same(together, [product(matrix, x) for x in inputs])


def test_a_kernel_that_does_not_compile_fails_its_call_and_says_why(capfd):
    def broken():
        raise LookupError("no such tile")

    x = jnp.ones(4)
    with pytest.raises(jax.errors.JaxRuntimeError, match="has not compiled"):
        jax.block_until_ready(launch(broken, Launch(1, 1, [x]), x))
    assert "no such tile" in capfd.readouterr().err


AFTER_MAIN = """
import threading, jssm, numpy as np
from jssm.kernels import rms_norm
jssm.load(jssm.DEMO)
def work():
    threading.main_thread().join()
    x = np.full(16, 2, "f4")
    print(rms_norm(x, x, 1e-30 * np.random.rand())[0])  # a kernel that no cache has
threading.Thread(target=work).start()
"""


def test_a_thread_compiles_a_kernel_after_the_main_one_has_ended():
    assert run_python("-c", AFTER_MAIN).stdout == "2.0\n"
