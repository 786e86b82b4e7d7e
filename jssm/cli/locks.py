"""Keeping two commands from writing one file, where the filesystem has locks."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock


@contextlib.contextmanager
def opened_alone(path: Path) -> Iterator[BinaryIO]:
    """Open a file for one process at a time."""
    with path.open("ab+") as file:
        try:
            is_ours = filelock.lock_descriptor(file.fileno(), blocking=False)
        except OSError:
            is_ours = True
        if not is_ours or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise ValueError(f"another process is writing {path}")
        yield file


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold an empty file beside `path`, which may itself be replaced meanwhile."""
    with opened_alone(lock := path.with_name(f"{path.name}.lock")):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows cannot remove an open file
                lock.unlink()
