import numpy as np
import pytest

from tests.folders import CONFIGS, write_folder


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The path of a small random checkpoint of one of `folders.CONFIGS`."""
    root = tmp_path_factory.mktemp("checkpoints")

    def path_of(family, dtype=np.float32):
        path = root / f"{family}-{np.dtype(dtype).name}"
        return path if path.exists() else write_folder(path, CONFIGS[family], dtype)

    return path_of
