"""An output file that a later run carries on, keeping every record that still answers a row.

New records are only ever appended, so an interruption loses nothing. If that leaves them out of order, or
among records that answer no row, the file is rewritten at the end.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from jssm.cli.batches.columns import Fields
from jssm.cli.batches.records import VERSION, Key, RecordWriter, decode, encode, has_failed, is_debris
from jssm.cli.locks import opened_alone
from jssm.formats.replacing import copy_permissions, replacing, require_replaceable


class RecordFile(RecordWriter):
    """Call `resume` or `empty`, then `write`, and then `finish`."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        super().__init__(file)
        self._path, self.replaced_path = path, path.with_name(path.name + ".replaced")
        self._places: list[tuple[int, int]] | None = None  # each row's line and offset, if they need sorting
        self._kept_jobs: set[str] = set()
        self._old_end = self.kept_failures = 0

    def empty(self) -> None:
        for _ in self._stored():  # it refuses any other kind of file
            pass
        self._file.truncate(0)

    def resume(self, keys: Iterable[Key]) -> list[bool]:
        """Say whether each row has its record already. The file changes only if some of it is this job's."""
        offsets: dict[tuple[str, int | None], int] = {}  # by job, and for version 1 also by job and line
        failures: set[int] = set()
        stored_order, kept_order, has_gaps = xxhash.xxh3_64(), xxhash.xxh3_64(), False
        for offset, end, record in self._stored():
            if record["version"] > VERSION:
                raise ValueError(f"{self._path} has records of version {record['version']}: update jssm")
            has_gaps, self._old_end = has_gaps or offset != self._old_end, end
            stored_order.update(f"{record['line']} {record['job']}".encode())
            if has_failed(record):
                failures.add(offset)
            if record["version"] == 1:  # even if it failed: today its line might ask for something else
                offsets[record["job"], None] = offsets[record["job"], record["line"]] = offset
            elif not has_failed(record):
                offsets[record["job"], None] = offset

        kept, places = [], []
        for key in keys if offsets else ():
            known_as = [(key.job, None), (key.first_version_job or "", key.line)]
            known_as += [] if key.is_repeat else [(key.first_version_job or "", None)]
            if found := next((name for name in known_as if name in offsets), None):
                places.append((key.line, offsets[found]))
                self._kept_jobs.add(found[0])
                kept_order.update(f"{key.line} {found[0]}".encode())
            kept.append(bool(found))
        self.kept_failures = sum(offset in failures for _, offset in places)
        if not places and not failures.issuperset(offsets.values()):
            raise ValueError(
                f"{self._path} holds other output: none of its records is from this input, model, tokenizer "
                "and settings. Choose another file, or pass --overwrite"
            )
        if has_gaps or stored_order.digest() != kept_order.digest() or not all(kept[: len(places)]):
            require_replaceable(self.replaced_path, "a file of records", _starts_with_a_record)
            self._places = places
        self._file.truncate(self._old_end)
        return kept

    def write(self, key: Key, fields: Fields) -> None:
        if self._places is not None:
            self._places.append((key.line, self._file.seek(0, os.SEEK_END)))
        super().write(key, fields)

    def finish(self) -> int:
        """Gives the count of finished records that answer no row now, which go to `replaced_path`."""
        os.fsync(self._file.fileno())
        if self._places is None:
            return 0
        count = self._set_aside()
        with replacing(self._path) as temporary, temporary.open("wb") as new:
            for line, offset in sorted(self._places):
                self._file.seek(offset)
                new.write(encode((decode(self._file.readline()) or {}) | {"line": line}))
            if os.name == "nt":  # which cannot replace an open file
                self._file.close()
        return count

    def _set_aside(self) -> int:
        unwanted = [
            encode(record)
            for offset, _, record in self._stored()
            if offset < self._old_end and not has_failed(record) and record["job"] not in self._kept_jobs
        ]
        if unwanted:
            with self.replaced_path.open("ab") as file:
                copy_permissions(self._path, self.replaced_path)
                file.writelines(unwanted)
                file.flush()
                os.fsync(file.fileno())
        return len(unwanted)

    def _stored(self) -> Iterator[tuple[int, int, Fields]]:
        """Give each whole record, after where it starts and ends."""
        end, seen_one, zeroed = self._file.seek(0), False, 0
        for number, line in enumerate(self._file, 1):
            offset, end = end, end + len(line)
            if record := decode(line):
                seen_one = True
                if line.endswith(b"\n"):
                    yield offset, end, record
            elif not is_debris(line):
                if b"\0" not in line:
                    raise self._foreign(number)
                zeroed = zeroed or number  # as a crash leaves a block, if there are records besides
        if zeroed and not seen_one:
            raise self._foreign(zeroed)

    def _foreign(self, line: int) -> FileExistsError:
        return FileExistsError(
            f"{self._path} holds other output: its line {line} is not a record, so jssm leaves it alone. "
            "Choose another file, or remove this one"
        )


def _starts_with_a_record(path: Path) -> bool:
    with path.open("rb") as file:
        return decode(file.readline()) is not None


@contextlib.contextmanager
def opened(path: Path) -> Iterator[RecordFile]:
    with opened_alone(path) as file:
        yield RecordFile(path, file)
