"""Where compiled code is kept between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("JSSM_CACHE_DIR") or platformdirs.user_cache_dir("jssm")) / kind
