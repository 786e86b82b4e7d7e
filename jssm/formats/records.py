"""Results as JSON Lines, in the order of their requests, in a file that a later run can carry on."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import portalocker
import xxhash

from jssm.formats.lines import Line

VERSION = 1


class Records:
    """Each starts with its line's number and a digest of that line and of `job`, all else that decides it."""

    def __init__(self, file: BinaryIO, job: Any) -> None:
        self._file, self._job = file, json.dumps(job, sort_keys=True)
        self.count = self.errors = 0

    def write(self, line: Line, fields: dict[str, Any]) -> None:
        text = json.dumps(self._heading(line) | fields, ensure_ascii=False, allow_nan=False)
        # Escaped, since some readers end a line at these.
        text = text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
        self._file.write(text.encode(errors="backslashreplace") + b"\n")
        self._file.flush()
        self._tally(fields)

    def resume(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that the file does not yet answer. It changes only if all of it is this job's."""
        while record := self._file.readline():
            line = next(lines, None)
            start = json.dumps(self._heading(line)).encode()[:-1] if line else b""
            if not line or record[: len(start)] != start[: len(record)]:
                raise ValueError(
                    f"{self._file.name} holds other output: its line {self.count + 1} is not from this "
                    "input, model and settings. Choose another file, or pass --overwrite"
                )
            if not record.endswith(b"\n"):  # the last run stopped within it
                self._file.truncate(self._file.tell() - len(record))
                return itertools.chain([line], lines)
            try:
                self._tally(json.loads(record))
            except ValueError:
                raise ValueError(
                    f"line {self.count + 1} of {self._file.name} is damaged: remove it and all after it"
                ) from None
        return lines

    def _tally(self, fields: dict[str, Any]) -> None:
        self.count, self.errors = self.count + 1, self.errors + ("error" in fields)

    def _heading(self, line: Line) -> dict[str, Any]:
        digest = xxhash.xxh3_64_hexdigest(json.dumps([self._job, line.is_json, line.text]).encode())
        return {"version": VERSION, "line": line.number, "job": digest}


@contextlib.contextmanager
def opened(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """For reading from the start and appending, by one process at a time."""
    with path.open("ab+") as file:
        try:
            portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
        except portalocker.AlreadyLocked:
            raise ValueError(f"another process is writing {path}") from None
        file.seek(0)
        if overwrite:
            file.truncate()
        yield file
        os.fsync(file.fileno())
