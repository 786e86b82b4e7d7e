"""Reading a GGUF file's header: its keys, and where its tensors lie."""

import contextlib
import dataclasses
import math
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np

from jssm.errors import ModelError
from jssm.formats.gguf.diagnosis import AGAIN, CONVERT, require_gguf
from jssm.formats.gguf.tensor_types import TENSOR_TYPES, type_name
from jssm.formats.sources import Source

Value = gguf.GGUFValueType

LIMITS = {
    "bytes of header": 1 << 28,
    "keys": 1 << 12,
    "tensors": 1 << 16,
    "bytes in a string": 1 << 25,
    "items in lists": 1 << 23,
    "axes in a tensor": 4,
}


@dataclasses.dataclass(frozen=True, repr=False)
class Metadata:
    """A file's keys."""

    values: dict[str, Any]
    types: dict[str, tuple[Value, ...]] = dataclasses.field(default_factory=dict)  # where they are known

    def __repr__(self) -> str:
        return f"Metadata({self.values.get('general.name')!r})"

    def updated(self, values: dict[str, Any]) -> "Metadata":
        """Set some keys, and remove those that are set to None."""
        return Metadata(
            {key: value for key, value in (self.values | values).items() if value is not None},
            {key: kind for key, kind in self.types.items() if key not in values},
        )

    def get(self, key: str, kind: type, default: object = ..., *, of: type | None = None) -> Any:
        """Give a key's value, which must be a `kind` (for a list, `of` items).

        Without a default, it must exist.
        """
        needed = f"a list of {of.__name__}" if of else f"one {kind.__name__}"
        if key not in self.values:
            if default is ...:
                raise ModelError(f"key {key} is missing: {needed} is needed")
            return default
        value = self.values[key]
        if not _is(value, kind) or (of and not all(_is(item, of) for item in value[:1])):
            raise ModelError(f"key {key} is {value!r:.60}, but {needed} is needed")
        return value


def _is(value: object, kind: type) -> bool:
    return type(value) is kind or (kind is float and type(value) is int)


@dataclasses.dataclass(frozen=True)
class Tensor:
    type: str
    shape: tuple[int, ...]  # in NumPy's order
    offset: int = 0
    path: Path = Path()

    @property
    def nbytes(self) -> int:
        """Give the size in the file, or 0 if the type is unknown."""
        kind = TENSOR_TYPES.get(self.type)
        return math.prod(self.shape) // kind.block_weights * kind.block_bytes if kind else 0


@dataclasses.dataclass(frozen=True)
class Header:
    path: Path
    metadata: Metadata
    tensors: dict[str, Tensor]


class _Parser:
    """Checks every count and size before it is used, since the file may be hostile.

    The gguf package's reader does not, and takes seconds for a vocabulary.
    """

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._offset, self._items = path, data, 0, 0

    def header(self) -> Header:
        _, _, tensor_count, key_count = self._unpack("<4sIQQ")
        values: dict[str, Any] = {}
        types = {}
        for _ in range(within_limit(key_count, "keys")):
            if (key := self._string().decode()) in values:
                raise ModelError(f"key {key:.100} is listed twice: {AGAIN}")
            types[key], values[key] = self._value()
        listed = [self._tensor() for _ in range(within_limit(tensor_count, "tensors"))]

        alignment = values.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ModelError(f"key general.alignment is {alignment!r:.60}, but must be a power of two")
        start, tensors = self._offset + -self._offset % alignment, {}
        for name, tensor in listed:
            block = TENSOR_TYPES[tensor.type].block_weights if tensor.type in TENSOR_TYPES else 1
            if name in tensors or (tensor.shape or (1,))[-1] % block:
                raise ModelError(f"tensor {name} is listed twice, or its rows are not whole blocks: {AGAIN}")
            tensors[name] = dataclasses.replace(tensor, offset=start + tensor.offset)
        self._require_bytes(max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0))
        self._require_bytes(sum(tensor.nbytes for tensor in tensors.values()))  # or some overlap
        return Header(self._path, Metadata(values, types), tensors)

    def _value(self) -> tuple[tuple[Value, ...], object]:
        kind = Value(*self._unpack("<I"))
        if kind == Value.STRING:  # a name may have been typed in any encoding
            return (kind,), self._string().decode(errors="replace")
        if kind != Value.ARRAY:
            return (kind,), self._numbers(kind, 1)[0]
        item, count = self._unpack("<IQ")
        self._items = within_limit(self._items + count, "items in lists")
        if item == Value.ARRAY:
            raise ModelError("a key holds a list of lists, which no model has")
        return (kind, Value(item)), self._strings(count) if item == Value.STRING else self._numbers(
            Value(item), count
        )

    def _tensor(self) -> tuple[str, Tensor]:
        name, (rank,) = self._string().decode(), self._unpack("<I")
        *sizes, kind, offset = self._unpack(f"<{within_limit(rank, 'axes in a tensor')}QIQ")
        return name, Tensor(type_name(kind), tuple(reversed(sizes)), offset, self._path)

    def _numbers(self, kind: Value, count: int) -> list[object]:
        dtype = np.dtype(kind.name.lower())
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _string(self) -> bytes:
        (size,) = self._unpack("<Q")
        self._require_bytes(self._offset + size)
        return self._take(within_limit(size, "bytes in a string"))

    def _strings(self, count: int) -> list[str]:
        """Read many strings in a loop with no calls of ours, since a vocabulary has half a million."""
        data, end, strings = self._data, self._offset, []
        most = min(len(data), LIMITS["bytes of header"])
        for _ in range(count):
            start = end + 8
            if (end := start + int.from_bytes(data[end:start], "little")) > most:
                break
            strings.append(data[start:end].decode(errors="surrogateescape"))
        self._move_to(end)
        return strings

    def _unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack(fields, self._take(struct.calcsize(fields)))

    def _take(self, size: int) -> bytes:
        self._move_to(self._offset + size)
        return self._data[self._offset - size : self._offset]

    def _move_to(self, offset: int) -> None:
        self._require_bytes(offset)
        self._offset = within_limit(offset, "bytes of header")

    def _require_bytes(self, end: int) -> None:
        if end > (size := len(self._data)):
            raise ModelError(
                f"the file is cut short or damaged, with {size:,} of {end:,} bytes or more: {AGAIN}"
            )


def within_limit(count: int, what: str) -> int:
    if count > LIMITS[what]:
        raise ModelError(
            f"the file has {count:,} {what}, over the limit of {LIMITS[what]:,}: it is probably damaged"
        )
    return count


@contextlib.contextmanager
def blaming(path: Source) -> Iterator[None]:
    """Turn what goes wrong in reading a file into a `ModelError` that names it."""
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is damaged ({error!s:.100}): {AGAIN}") from error


def open_file(path: Path) -> BinaryIO:
    if path.exists() and not path.is_file() and not path.is_dir():
        raise ModelError("this is a pipe or a device: save the model as a file")
    if path.is_symlink() and not path.exists():
        raise ModelError(
            f"this is a link to {path.readlink()}, which is missing: copy the file itself, or {AGAIN}"
        )
    return path.open("rb")


def _within(folder: Path) -> str:
    """Say what a user who named this folder may have meant."""
    if file := min(folder.glob("*.gguf"), default=None):
        return f"name a file in it, such as {file.name}"
    configs = [*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")]
    return f"name a checkpoint in it, such as {min(configs).parent}" if configs else CONVERT


def read_header(source: Source) -> Header:
    """Read the header of a file on this machine."""
    with blaming(path := Path(source)):
        if path.is_dir():
            raise ModelError(f"this is a folder: {_within(path)}")
        with open_file(path) as file:
            require_gguf(file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
