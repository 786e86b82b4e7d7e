"""Reading a checkpoint's small files, and the keys of those that are JSON."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from types import EllipsisType
from typing import Any

import numpy as np

from jssm.errors import ModelError
from jssm.formats.gguf.diagnosis import failed_download
from jssm.formats.gguf.keys import Keys
from jssm.formats.gguf.reader import LIMITS, Metadata, blaming, open_file, within_limit
from jssm.formats.sources import Folder

LARGEST_FILE = 2 * LIMITS["bytes in a string"]

Table = Mapping[str, tuple[str, int | float]]
"""For some of GGUF's keys, the setting that holds the same number, and its default."""


def read_limited(path: Path) -> bytes:
    with open_file(path) as file:
        contents = file.read(LARGEST_FILE + 1)
    if len(contents) > LARGEST_FILE:
        raise ModelError(f"the file is over the limit of {LARGEST_FILE:,} bytes")
    return contents


def read_small_file(path: Path) -> bytes:
    """Read a file that is neither empty nor markup, unless its download failed."""
    if problem := failed_download((contents := read_limited(path))[:64]):
        raise ModelError(problem)
    return contents


def read_json(folder: Folder, file: str, optional: bool = False) -> dict[str, Any]:
    if file not in folder.files:
        if optional:
            return {}
        raise ModelError(f"{folder.name} has no {file}: the checkpoint is incomplete")
    with blaming(path := folder.fetch(file)):
        if not isinstance(values := json.loads(read_small_file(path)), dict):
            raise ModelError(f"the file holds {values!r:.60}, but a JSON object is needed")
        return values


def as_float32(value: float) -> float:
    """Round as a GGUF file does, so that a folder and its conversion are the same model."""
    return np.float32(value).item()


class Settings(Keys):
    """The keys of a JSON object. One that is null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        within_limit(len(values), "keys")
        super().__init__(Metadata({}).updated(dict(values)))
        self.nulls = {key for key, value in values.items() if value is None}

    def positive(self, key: str, default: float | EllipsisType = ...) -> float:
        return as_float32(self.multiplier(key, default))

    def multiplier(self, key: str, default: float | EllipsisType = 1.0) -> float:
        value = self.key(key, float, default)
        self.require(key, _fits_float32(value), "a positive number that float32 holds")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.key(key, bool, default)

    def only(self, key: str, *supported: Any) -> Any:
        """Read a setting of which jssm runs only some values. The first is its default."""
        value = self.metadata.values.get(self._ask(key), supported[0])
        self.require(key, value in supported, f"{' or '.join(map(str, supported))} for jssm to run it")
        return value

    def items(self, key: str, kind: type, default: Any = ()) -> list[Any]:
        values = self.key(key, list, default)
        self.require(key, all(type(each) is kind for each in values), f"a list of {kind.__name__}")
        return list(values)

    def multipliers(self, key: str, count: int) -> list[float]:
        values = self.key(key, list, [1.0] * count)
        self.require(
            key, len(values) == count and all(map(_fits_float32, values)), f"{count} positive numbers"
        )
        return list(map(float, values))

    def limits(self, key: str) -> tuple[float, float]:
        """Read a range of numbers. JSON has no infinity, and each writer spells it in its own way."""
        infinities = math.inf, {"__float__": "Infinity"}, "Infinity", "inf", None
        values = self.key(key, list, [0.0, math.inf])
        self.require(key, len(values) == 2, "two numbers")
        low, high = values[0], math.inf if values[1] in infinities else values[1]
        sound = (low == 0 or _fits_float32(low)) and (high == math.inf or _fits_float32(high))
        self.require(key, sound and low <= high, "a range of positive numbers")
        return as_float32(low), as_float32(high)

    def translated(self, table: Table) -> dict[str, Any]:
        """Give GGUF's keys for the settings in a table."""
        return {
            key: self.size(name, default) if isinstance(default, int) else self.positive(name, default)
            for key, (name, default) in table.items()
        }


def _fits_float32(value: Any) -> bool:
    return type(value) in (int, float) and 1e-37 < value < 1e38
