"""What an architecture asks of a file: checked keys, and placeholders that its tensors will fill."""

import dataclasses
import math
from collections.abc import Mapping
from types import EllipsisType
from typing import Any

from jssm.errors import ModelError
from jssm.formats.gguf.keys import LARGEST_SIZE, MOST_LAYERS, Keys
from jssm.formats.gguf.packing import HELD_AS, READABLE, fitting_type, layout_of
from jssm.formats.gguf.reader import Metadata, Tensor
from jssm.kernels import Matrix
from jssm.layers.linear import FusedLinear, Linear


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Stands in a model for a tensor that has not been read."""

    name: str  # to save it under
    tensor: Tensor = dataclasses.field(compare=False)
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]  # in the model
    converted: str | None = None  # a type to read it as
    blends: tuple[tuple["Placeholder", float], ...] = ()  # adapters' versions of it, each with its scale

    @property
    def read_as(self) -> str:
        return self.converted or HELD_AS.get(self.tensor.type, self.tensor.type)

    @property
    def keeps_float32(self) -> bool:
        """Adapters are trained, and a router's rounding would change its choices."""
        return self.name.endswith((".lora_a", ".lora_b", "ffn_gate_inp.weight"))


def require_readable(name: str, tensor: Tensor) -> None:
    if tensor.type not in READABLE:
        raise ModelError(
            f"tensor {name} has type {tensor.type}, which jssm cannot read: use another quantization"
        )


class Checkpoint(Keys):
    """Key names here lack the architecture's prefix. Whatever is never asked for is refused by `finish`."""

    def __init__(
        self,
        metadata: Metadata,
        tensors: Mapping[str, Tensor],
        activation_bits: int = 16,
    ) -> None:
        self.architecture: str = metadata.get("general.architecture", str)
        super().__init__(metadata, f"{self.architecture}.")
        self.tensors, self.activation_bits = tensors, activation_bits
        self.matrix_type: str | None = None  # to round matrices to as they are read
        self.compute_dtype: str | None = None  # for every matmul but the routers' and the adapters'
        self.notes: dict[str, str] = {}  # choices that the file leaves open, for `inspect`
        self.epsilon_keys: tuple[str, ...] = ("attention.layer_norm_rms_epsilon",)  # the first found counts
        self.left_out: set[str] = set()  # tensors that the file may hold and the model does without

    def per_layer(self, key: str, default: int | EllipsisType = ...) -> list[int]:
        """Read a key that is one count for all layers, or a list of them."""
        layers, name = self.layer_count, self._ask(key)
        if not isinstance(self.metadata.values.get(name), list):
            return [self.size(key, default, least=0)] * layers
        values = self.metadata.get(name, list, of=int)
        self.require(
            key,
            len(values) == layers and min(values) >= 0 and max(values) <= LARGEST_SIZE,
            f"one count, or {layers} of them",
        )
        return values

    def rewrite(self, keys: Mapping[str, object]) -> None:
        """Change keys, for what is asked next and for `save`."""
        self.metadata = self.metadata.updated(
            {f"{self.architecture}.{key}": value for key, value in keys.items()}
        )

    @property
    def layer_count(self) -> int:
        count = self.size("block_count")
        self.require("block_count", count <= MOST_LAYERS, f"at most {MOST_LAYERS}")
        return count

    def keep_layers(self, count: int) -> None:
        """Leave out the later layers, with their tensors and their items in per-layer keys."""
        self.leave_out(*(f"blk.{i}." for i in range(count, self.layer_count)))
        lists = {key: value[:count] for key, value in self.keys.items() if isinstance(value, list)}
        self.rewrite(lists | {"block_count": count})

    def leave_out(self, *prefixes: str) -> None:
        self.left_out.update(name for name in self.tensors if name.startswith(prefixes))

    def rename(self, old: str, new: str) -> None:
        """Give a tensor the name that llama.cpp has for it, unless another has that."""
        if new not in self.tensors:
            self.tensors = {new if name == old else name: tensor for name, tensor in self.tensors.items()}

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
        require_readable(name, tensor)
        return tensor

    def array(self, name: str, *shape: int, stored: tuple[int, ...] | None = None) -> Any:
        """Ask for a float32 array, whose `stored` shape may have further axes of size 1."""
        return Placeholder(name, self._tensor(name, stored or shape), stored or shape, shape)

    def optional_array(self, name: str, *shape: int) -> Any:
        return self.array(name, *shape) if self.has(name) else None

    def matrix(self, name: str, *shape: int, sensitive: bool = False) -> Matrix:
        """Ask for a matrix, or a stack of them, in its stored type or in `matrix_type`.

        A `sensitive` one never takes 8-bit inputs.
        """
        tensor = self._tensor(name, shape)
        if layout_of(tensor.type) and tensor.shape[-1] != shape[-1]:
            raise ModelError(f"tensor {name} has shape {tensor.shape}, but the metadata needs {shape}")
        converted = fitting_type(name, self.matrix_type, shape[-1]) if self.matrix_type else None
        placeholder: Any = Placeholder(name, tensor, shape, shape, converted)
        bits, dtype = (
            16 if sensitive else self.activation_bits,
            None if placeholder.keeps_float32 else self.compute_dtype,
        )
        return Matrix(placeholder, shape, layout_of(placeholder.read_as), bits, dtype)

    def linear(self, stem: str, *shape: int, bias: bool = False, sensitive: bool = False) -> Linear:
        """Ask for `stem.weight` with any scale that the file has, and any bias if one is allowed."""
        # These describe quantized activations and caches, where ours are exact.
        self.left_out.update(self.tensors.keys() & {f"{stem}.{kind}_scale" for kind in ("input", "k", "v")})
        return Linear(
            self.matrix(f"{stem}.weight", *shape, sensitive=sensitive),
            self.optional_array(f"{stem}.scale", math.prod(shape[:-2])),
            self.optional_array(f"{stem}.bias", shape[-2]) if bias else None,
        )

    def fused(
        self, stem: str, sizes: tuple[int, ...], columns: int, *, bias: bool = False, sensitive: bool = False
    ) -> FusedLinear:
        """Give a projection whose rows are parts of these sizes."""
        whole = self.linear(stem, sum(sizes), columns, bias=bias, sensitive=sensitive)
        return FusedLinear(whole.weight, whole.scale, whole.bias, sizes=sizes)

    def finish(self) -> None:
        for name, tensor in self.tensors.items():
            if name not in self._asked and name not in self.left_out:
                raise ModelError(
                    f"tensor {name} of shape {tensor.shape} is unexpected: {self.architecture} has none"
                )
        self.refuse_other_keys()
