"""From what a user calls a model to a file on this machine."""

import os
from pathlib import Path

from jssm.errors import ModelError

Source = str | os.PathLike[str]

DEMO = Path(__file__).parents[1] / "demo" / "austen.gguf"
HUB_PREFIX = "hf://"


def locate(source: Source) -> Path:
    """A path as it is, or `hf://owner/repo/file.gguf` in the Hugging Face cache, downloaded if need be."""
    name = os.fspath(source)
    if not name.startswith(HUB_PREFIX):
        return Path(name).expanduser()
    parts = name.removeprefix(HUB_PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{name} does not name a file: write {HUB_PREFIX}owner/repo/file.gguf")

    import huggingface_hub  # slow to import, and most runs do without

    try:
        return Path(huggingface_hub.hf_hub_download("/".join(parts[:2]), parts[2]))
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise ModelError(f"cannot download {name}: {error}") from error
