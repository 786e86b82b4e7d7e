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

    try:
        return _download("/".join(parts[:2]), parts[2])
    except Exception as error:  # the client passes on those of its own libraries
        raise ModelError(f"cannot download {name}: {_cause(error)}") from error


def _download(repository: str, file: str) -> Path:
    import huggingface_hub as hub  # slow to import, and most runs do without

    if not isinstance(hub.try_to_load_from_cache(repository, file), str):
        # With no network, this fails at once, where a download would retry for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, file))
    return Path(hub.hf_hub_download(repository, file))


def _cause(error: Exception) -> str:
    from huggingface_hub import errors

    match error:
        case errors.RepositoryNotFoundError():
            return "the repository does not exist, or needs `hf auth login` and access"
        case errors.RemoteEntryNotFoundError():
            return "the repository has no such file. Check its name"
        case errors.HfHubHTTPError() | ValueError() | OSError(errno=int()):
            return str(error)
    return f"it is not in the cache, and the hub is out of reach ({error!s:.100}). Check the network"
