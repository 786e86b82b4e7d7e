"""Vectors as one .npy array, with a row for each row of the input."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import click
import numpy as np

from jssm.cli.batches.columns import Fields
from jssm.cli.batches.records import Key, RecordWriter
from jssm.formats.replacing import replacing, require_replaceable


class ArrayWriter(RecordWriter):
    """A row that failed is NaN, so that the others keep their places. Its cause goes to standard error."""

    def __init__(self, file: BinaryIO, width: int) -> None:
        super().__init__(file)
        self._width, self.count, self.failures = width, 0, 0
        self.write_header()

    def write(self, key: Key, fields: Fields) -> None:
        if "error" in fields:
            click.echo(f"row {key.line}: {fields['error']!r}", err=True)
        self._file.write(np.full(self._width, fields.get("embedding", np.nan), "<f4").data)
        self.count, self.failures = self.count + 1, self.failures + ("error" in fields)

    def write_header(self) -> None:
        """NumPy leaves room in a header for the first axis to grow, so it can be written again in place."""
        self._file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (self.count, self._width)}
        np.lib.format.write_array_header_1_0(self._file, header)


@contextlib.contextmanager
def array_writer(path: Path, width: int, overwrite: bool) -> Iterator[ArrayWriter]:
    """The file changes only once every row is done, and some row has a vector."""
    require_replaceable(path, "a NumPy array", _is_array)
    if not overwrite and path.exists() and path.stat().st_size:
        raise FileExistsError(
            f"{path} exists, and an array cannot be resumed: choose another file, or pass --overwrite"
        )
    with replacing(path) as temporary, temporary.open("wb") as file:
        yield (writer := ArrayWriter(file, width))
        if writer.failures == writer.count:
            raise ValueError(f"no row of the input gave a vector, so {path} is not written")
        writer.write_header()


def _is_array(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
