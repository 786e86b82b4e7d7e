"""What an architecture asks of a file: checked keys, and slots that its tensors will fill."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jssm.errors import ModelError
from jssm.formats.packing import READABLE, layout_of
from jssm.formats.reader import Metadata, Tensor
from jssm.kernels import Matrix


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands in a model for a tensor that has not been read."""

    name: str
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]  # in the model
    saved_as: str | None = None  # if not `name`


class Checkpoint:
    """Key names here lack the architecture's prefix. Whatever is never asked for is refused by `finish`."""

    def __init__(self, metadata: Metadata, tensors: Mapping[str, Tensor], activation_bits: int = 16) -> None:
        self.metadata, self.tensors, self.activation_bits = metadata, tensors, activation_bits
        self.architecture: str = metadata.get("general.architecture", str)
        self.notes: dict[str, str] = {}  # choices that the file leaves open, for `inspect`
        self._asked: set[str] = set()

    def _ask(self, key: str) -> str:
        self._asked.add(name := f"{self.architecture}.{key}")
        return name

    def key(self, key: str, kind: type, default: Any = ...) -> Any:
        return self.metadata.get(self._ask(key), kind, default)

    def require(self, key: str, holds: Any, needed: str) -> None:
        if not holds:
            name = self._ask(key)
            raise ModelError(
                f"key {name} is {self.metadata.values.get(name, 'missing')}, but must be {needed}"
            )

    def size(self, key: str, default: Any = ..., least: int = 1) -> int:
        value = self.key(key, int, default)
        self.require(key, value >= least, f"at least {least}")
        return value

    def positive(self, key: str, default: Any = ...) -> float:
        value = self.key(key, float, default)
        self.require(key, 0 < value < math.inf, "a positive number")
        return value

    def per_layer(self, key: str, default: Any = ...) -> list[int]:
        """A key that is one count for all layers, or a list of them."""
        layers, name = self.layer_count, self._ask(key)
        if not isinstance(self.metadata.values.get(name), list):
            return [self.size(key, default, least=0)] * layers
        values = self.metadata.get(name, list, of=int)
        self.require(key, len(values) == layers and min(values) >= 0, f"one count, or {layers} of them")
        return values

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._ask(key)

    @property
    def layer_count(self) -> int:
        count = self.size("block_count")
        self.require("block_count", count <= 4096, "at most 4096")
        return count

    def has(self, name: str) -> bool:
        return name in self.tensors

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.tensors:
            raise ModelError(f"tensor {name} is missing: one of shape {shape} is needed")
        self._asked.add(name)
        tensor = self.tensors[name]
        # Writers differ in whether they keep axes of size 1.
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise ModelError(f"tensor {name} has shape {tensor.shape}, but the metadata needs {shape}")
        if tensor.type not in READABLE:
            raise ModelError(
                f"tensor {name} has type {tensor.type}, which is not a supported type for weights"
            )
        return tensor

    def array(self, name: str, *shape: int, stored: tuple[int, ...] | None = None) -> Any:
        """A float32 array, whose `stored` shape may have further axes of size 1."""
        self._tensor(name, stored or shape)
        return Slot(name, stored or shape, shape)

    def matrix(self, name: str, rows: int, columns: int, *, sensitive: bool = False) -> Matrix:
        """A matrix in its stored type. A `sensitive` one never takes 8-bit activations."""
        tensor = self._tensor(name, shape := (rows, columns))
        if layout_of(tensor.type) and tensor.shape[-1] != columns:
            raise ModelError(f"tensor {name} has shape {tensor.shape}, but the metadata needs {shape}")
        slot: Any = Slot(name, shape, shape)
        return Matrix(slot, shape, layout_of(tensor.type), 16 if sensitive else self.activation_bits)

    def finish(self) -> None:
        for name, tensor in self.tensors.items():
            if name not in self._asked:
                raise ModelError(
                    f"tensor {name} of shape {tensor.shape} is unexpected: {self.architecture} has none"
                )
        for name, value in self.metadata.values.items():
            if name.startswith(f"{self.architecture}.") and name not in self._asked:
                raise ModelError(f"key {name} = {value!r:.60} is unexpected, and may change the arithmetic")
