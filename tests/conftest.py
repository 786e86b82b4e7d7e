import gc
import os

import jax
import pytest
from hypothesis import settings

import jssm
from jssm.cache import keep_compiled_programs
from tests import files

settings.register_profile("jssm", derandomize=True, deadline=None, max_examples=12, database=None)
settings.load_profile("jssm")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 8)

# Most of the tests' time goes to compiling. CI runs some again with LLVM's optimizations on.
_UNOPTIMIZED = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
jax.config.update("jax_disable_most_optimizations", _UNOPTIMIZED)
if _UNOPTIMIZED:
    os.environ.setdefault("NUMBA_OPT", "1")  # Numba is first imported when a kernel is lowered
gc.set_threshold(100_000)  # tracing makes many objects and little garbage
keep_compiled_programs()  # workers, and the commands that tests start, share what any of them compiles

# Some mirrors set a timeout of years, which overflows epoll in the hub's client.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 10), 600))


@pytest.fixture(params=["tuned", "plain"])
def form(request):
    with jssm.kernels.forms(request.param):
        yield request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The path of a small random file of one of `files.SHAPES`."""
    folder = tmp_path_factory.mktemp("models")

    def path_of(shape, matrix_type="F32", seed=0):
        path = folder / f"{shape}-{matrix_type}-{seed}.gguf"
        if not path.exists():
            files.write_random(path, files.SHAPES[shape], matrix_type, seed=seed)
        return path

    return path_of


@pytest.fixture(scope="session")
def conformance():
    if not files.CONFORMANCE.exists():
        pytest.skip("the conformance files are not beside this checkout")
    return files.CONFORMANCE
