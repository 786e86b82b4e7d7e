"""From what a user calls a model to a file or a folder on this machine."""

import dataclasses
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

Source = str | os.PathLike[str]

DEMO = Path(__file__).parents[1] / "demo" / "austen.gguf"

_ADDRESS = re.compile(r"(hf|https?)://")
_SHORT_NAME = re.compile(r"(hf|huggingface)\.co/.+|\w[\w.-]*/\w[\w.-]*([:@].+|/)?")


@dataclasses.dataclass(frozen=True)
class Folder:
    """A Hugging Face checkpoint, here or on the hub."""

    name: str
    files: Collection[str]
    fetch: Callable[[str], Path]  # downloads one of `files`, if need be

    @property
    def is_checkpoint(self) -> bool:
        """A repository of GGUF files may have a config.json too."""
        suffixes = {Path(file.lower()).suffix for file in self.files}
        has_marks = any(re.match(r"(adapter_)?config\.json|tokenizer\.|pytorch_model", x) for x in self.files)
        return ".safetensors" in suffixes or (has_marks and ".gguf" not in suffixes)


class Locator:
    """Finds the files of one load. Those of one repository on the hub all come from one commit."""

    def __init__(self) -> None:
        self._commits: dict[tuple[str, str], str] = {}

    def locate(self, source: Source) -> Path:
        """Give a path as it is, or a hub file in the Hugging Face cache, downloaded if need be."""
        return self.locate_with_name(source)[0]

    def locate_with_name(self, source: Source) -> tuple[Path, str]:
        """Locate a file, and also give a name that ends in its own, from which its neighbours' follow."""
        if not _is_on_hub(source):
            return Path(source).expanduser(), os.fspath(source)
        from jssm.formats.huggingface import hub  # slow to import, and most runs do without

        found = hub.download(os.fspath(source), self._commits)
        return found.path, found.name

    def folder(self, source: Source) -> Folder | None:
        """Give the Hugging Face checkpoint that `source` names, or None if it does not name one."""
        if _is_on_hub(source):
            from jssm.formats.huggingface import hub

            found = hub.folder(os.fspath(source), self._commits)
        else:
            found = local_folder(source)
        return found if found and found.is_checkpoint else None


def local_folder(source: Source) -> Folder | None:
    path = Path(source).expanduser()
    is_readable = os.path.isdir(path) and os.access(path, os.R_OK)
    return Folder(str(path), os.listdir(path), path.joinpath) if is_readable else None


def _is_on_hub(source: Source) -> bool:
    """`owner/repo` is, unless it could be a mistyped path, which must not be sent anywhere."""
    if not isinstance(source, str):
        return False
    if _ADDRESS.match(source):
        return True
    could_be_path = Path(source.split("/")[0]).exists() or re.fullmatch(
        r"[^/@]+/[^/@]+\.gguf/?", source, re.I
    )
    return bool(_SHORT_NAME.fullmatch(source)) and not could_be_path
