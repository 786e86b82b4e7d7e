"""Reading a GGUF file's header: its keys, and where its tensors lie."""

import dataclasses
import functools
import hashlib
import math
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jssm.errors import ModelError
from jssm.formats.sources import Source, locate

Value = gguf.GGUFValueType


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Metadata:
    """A file's keys. Compared by digest, since a pytree's static field must be quick to compare."""

    values: dict[str, Any]
    types: dict[str, tuple[Value, ...]] = dataclasses.field(default_factory=dict)  # where they are known

    @functools.cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(repr(sorted(self.values.items())).encode()).digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Metadata) and self._digest == other._digest

    def __repr__(self) -> str:
        return f"Metadata({self.values.get('general.name')!r})"

    def updated(self, values: dict[str, Any]) -> "Metadata":
        """None removes a key."""
        return Metadata(
            {key: value for key, value in (self.values | values).items() if value is not None},
            {key: kind for key, kind in self.types.items() if key not in values},
        )

    def get(self, key: str, kind: type, default: Any = ..., *, of: type | None = None) -> Any:
        """A key's value, which must be a `kind` (for a list, `of` items), and present unless defaulted."""
        needed = f"a list of {of.__name__}" if of else f"one {kind.__name__}"
        if key not in self.values:
            if default is ...:
                raise ModelError(f"key {key} is missing: {needed} is needed")
            return default
        value = self.values[key]
        if not _is(value, kind) or (of and not all(_is(item, of) for item in value[:1])):
            raise ModelError(f"key {key} is {value!r:.60}, but {needed} is needed")
        return value


def _is(value: Any, kind: type) -> bool:
    return type(value) is kind or (kind is float and type(value) is int)


@dataclasses.dataclass(frozen=True)
class Tensor:
    type: str
    shape: tuple[int, ...]  # in NumPy's order
    offset: int = 0
    path: Path = Path()

    @property
    def nbytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return math.prod(self.shape) // weights * size


@dataclasses.dataclass(frozen=True)
class Header:
    path: Path
    metadata: Metadata
    tensors: dict[str, Tensor]


class _Reader(gguf.GGUFReader):
    """Takes each array whole. The library slices out every item, which takes seconds for a vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        end = offset + np.dtype(dtype).itemsize * int(count)
        if end > len(self.data):
            raise ModelError(
                f"the file is cut short: it has {len(self.data):,} bytes, and needs at least {end:,}"
            )
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != Value.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).data)
        start = end = orig_offs + 12
        if item == Value.STRING:
            data = self.data.data
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
            items = self._get(start, np.uint8, end - start)
        else:
            items = self._get(start, self.gguf_scalar_to_np[Value(item)], count)
        return 12 + items.nbytes, [items], [0], [Value.ARRAY, Value(item)]


def _contents(field: gguf.ReaderField) -> Any:
    if field.types != [Value.ARRAY, Value.STRING]:
        return field.contents()
    data, strings, end = field.parts[-1].tobytes(), [], 0
    while end < len(data):
        start = end + 8
        end = start + int.from_bytes(data[end:start], "little")
        strings.append(data[start:end].decode(errors="surrogateescape"))
    return strings


def read_header(source: Source) -> Header:
    path = locate(source)
    try:
        with path.open("rb") as file:
            start = file.read(8)
        if not start.startswith(b"GGUF"):
            raise ModelError(f"not a GGUF file: it starts with {start!r}" if start else "the file is empty")
        if start[4:6] == b"\0\0":
            raise ModelError("the file is big-endian, and only little-endian GGUF is supported")
        reader = _Reader(path)
        fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
        values = {name: _contents(field) for name, field in fields.items()}
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        raise ModelError(f"{path} is damaged, cut short or of a newer kind: {error}") from error
    metadata = Metadata(values, {name: tuple(field.types) for name, field in fields.items()})
    tensors = {
        tensor.name: Tensor(
            tensor.tensor_type.name, tuple(tensor.shape[::-1].tolist()), tensor.data_offset, path
        )
        for tensor in reader.tensors
    }
    return Header(path, metadata, tensors)
