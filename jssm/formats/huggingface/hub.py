"""Files on the Hugging Face hub, by the names that people type. Retries are left to the hub's client."""

import contextlib
import dataclasses
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils

from jssm.errors import ModelError
from jssm.formats.gguf.diagnosis import CONVERT
from jssm.formats.sources import Folder

_SUFFIXES = re.compile(r"(.+?)(?::([A-Za-z][\w.-]*))?(?:@((?!.*\.gguf$)[^/:@]+|refs/pr/\d+))?")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


@dataclasses.dataclass(frozen=True)
class HubFile:
    repository: str
    commit: str
    file: str
    path: Path  # in the cache

    @property
    def name(self) -> str:
        return f"hf://{self.repository}@{self.commit}/{self.file}"


def download(name: str, commits: dict[tuple[str, str], str]) -> HubFile:
    """`commits` keeps what each repository's revision stood for, so that later files come from there too."""
    with _downloading(name):
        repository, revision, file, tag = _parse(name)
        if tag or not file.lower().endswith(".gguf"):
            pinned = commits.get((repository, revision), revision)
            file = _choose(name, _list_files(repository, pinned), file, tag)
        return _fetch(repository, revision, file, commits)


def folder(name: str, commits: dict[tuple[str, str], str]) -> Folder | None:
    """List a repository, or a folder in one, and download nothing. A GGUF file's name gives None."""
    with _downloading(name):
        repository, revision, path, tag = _parse(name)
        if tag or path.lower().endswith(".gguf"):
            return None
        listed = _list_files(repository, commits.get((repository, revision), revision))
    prefix = f"{path}/".lstrip("/")
    under = [file.removeprefix(prefix) for file in listed if file.startswith(prefix)]

    def fetch(file: str) -> Path:
        with _downloading(f"{file} of {name}"):
            return _fetch(repository, revision, prefix + file, commits).path

    # GGUF files count wherever they lie, so that `is_checkpoint` sees them.
    return Folder(name, [file for file in under if "/" not in file or file.endswith(".gguf")], fetch)


def _fetch(repository: str, revision: str, file: str, commits: dict[tuple[str, str], str]) -> HubFile:
    path = Path(hub.hf_hub_download(repository, file, revision=commits.get((repository, revision), revision)))
    commits[repository, revision] = commit = path.parents[file.count("/")].name  # the snapshot's folder
    return HubFile(repository, commit, file, path)


@contextlib.contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the client passes on those of its own libraries
        raise ModelError(f"cannot download {name}: {_cause(error)}") from error


def _parse(name: str) -> tuple[str, str, str, str | None]:
    """Give the repository, the revision, the path within it, and the quantization after a colon."""
    suffixes = _SUFFIXES.fullmatch(name)
    assert suffixes
    rest, tag, revision = suffixes.groups()
    is_url = re.match(r"\w+://|(hf|huggingface)\.co/", rest)
    uri = hub.parse_hf_uri(rest if is_url else f"hf://{rest}", endpoint=constants.ENDPOINT)
    if uri.type != "model":
        raise ValueError(f"it names a {uri.type}, not a model's repository")
    return uri.id, revision or uri.revision or "main", uri.path_in_repo, tag


def _list_files(repository: str, revision: str) -> list[str]:
    """List the files on the hub or, if it is out of reach, those in the cache."""
    url = f"{constants.ENDPOINT}/api/models/{repository}/revision/{urllib.parse.quote(revision, safe='')}"
    try:
        # The client's own calls for this do not wait out a 429.
        response = utils.http_backoff("GET", url, headers=utils.build_hf_headers(), retry_on_exceptions=())
        utils.hf_raise_for_status(response)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception as error:
        try:
            folder = Path(
                hub.snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=[])
            )
        except errors.LocalEntryNotFoundError:
            raise error from None
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return [entry["rfilename"] for entry in response.json()["siblings"]]


def _choose(name: str, files: list[str], path: str, tag: str | None) -> str:
    """Give the one model whose name ends in the quantization `tag`, among those under `path`."""
    if path.endswith(".safetensors"):
        raise ModelError(f"{name} is a safetensors file: name the repository or the folder that holds it")
    if path in files:
        return path
    under = [
        file for file in files if file.startswith(f"{path}/".lstrip("/")) and file.lower().endswith(".gguf")
    ]
    models = sorted(file for file in under if "mmproj" not in file.lower() and not _LATER_PART.search(file))
    if not models:
        raise ModelError(f"{name} has no GGUF file: {CONVERT}")
    ending = re.compile(rf"(?i)(^|[-_./]){re.escape(tag or '')}(-\d{{5}}-of-\d{{5}})?\.gguf$")
    if len(tagged := list(filter(ending.search, models)) if tag else []) == 1:
        return tagged[0]
    problem = "does not name a file" if not tag else "fits several files" if tagged else "fits no file"
    raise ModelError(
        f"{name} {problem}. Write hf://owner/repo/FILE, or owner/repo:QUANTIZATION, with one of these:\n  "
        + "\n  ".join(tagged or models)
    )


def _cause(error: BaseException) -> str:
    match error:
        case errors.LocalEntryNotFoundError(__cause__=BaseException() as cause):
            return _cause(cause)
        case errors.RepositoryNotFoundError():
            return "the repository does not exist, or needs `hf auth login` and access"
        case errors.RevisionNotFoundError():
            return "the repository has no such revision"
        case errors.RemoteEntryNotFoundError():
            return "the repository has no such file. Leave the file's name out to see the choices"
        case errors.HfHubHTTPError() | ValueError() | OSError(errno=int()):
            return str(error)
    return f"it is not in the cache, and the hub is out of reach ({error!s:.100}). Check the network"
