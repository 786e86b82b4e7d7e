"""Reading a file's keys with checks, and refusing those that nothing reads."""

import fnmatch
import math
from types import EllipsisType
from typing import Any

from jssm.errors import ModelError
from jssm.formats.gguf.reader import Metadata

LARGEST_SIZE = 1 << 24
MOST_LAYERS = 4096


class Keys:
    """The keys that start with `prefix`, by the rest of their names."""

    def __init__(self, metadata: Metadata, prefix: str = "") -> None:
        self.metadata, self._prefix = metadata, prefix
        self._asked: set[str] = set()

    @property
    def keys(self) -> dict[str, Any]:
        prefix, values = self._prefix, self.metadata.values
        return {name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)}

    def _ask(self, key: str) -> str:
        self._asked.add(name := self._prefix + key)
        return name

    def key(self, key: str, kind: type, default: object = ...) -> Any:
        return self.metadata.get(self._ask(key), kind, default)

    def require(self, key: str, holds: object, needed: str) -> None:
        if not holds:
            value = self.metadata.values.get(name := self._ask(key), "missing")
            raise ModelError(f"key {name} is {value!s:.200}, but must be {needed}")

    def size(self, key: str, default: int | EllipsisType = ..., least: int = 1) -> int:
        value = self.key(key, int, default)
        self.require(key, value >= least, f"at least {least}")
        self.require(key, value <= LARGEST_SIZE, f"at most {LARGEST_SIZE:,}")
        return value

    def positive(self, key: str, default: float | EllipsisType = ...) -> float:
        value = self.key(key, float, default)
        self.require(key, 0 < value < math.inf, "a positive number")
        return float(value)

    def factor(self, key: str, default: float = 1.0) -> float:
        """Read a multiplier that is off if absent or 0."""
        return self.positive(key) if self.key(key, float, 0) else default

    def ignore(self, *patterns: str) -> None:
        """Accept keys, which may have wildcards, that do not bear on the result."""
        for pattern in patterns:
            self._asked.update(map(self._ask, fnmatch.filter(self.keys, pattern)))

    def refuse_other_keys(self, prefix: str = "", advice: str = "") -> None:
        """Refuse any key with this prefix that has not been asked for."""
        names = (self._prefix + key for key in self.keys if key.startswith(prefix))
        if unread := [name for name in names if name not in self._asked]:
            name, value = unread[0], self.metadata.values[unread[0]]
            others = f". The same goes for {', '.join(unread[1:]):.300}" if unread[1:] else ""
            raise ModelError(
                f"key {name:.100} = {value!r:.60} is unexpected, and may change the arithmetic"
                f"{advice}{others}"
            )
