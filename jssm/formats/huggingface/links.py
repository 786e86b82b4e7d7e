"""How each of GGUF's tensors is made from a checkpoint's, as llama.cpp's converter makes it, and back."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jssm.formats.gguf import packing
from jssm.formats.gguf.reader import Tensor
from jssm.formats.gguf.weights import Computed
from jssm.formats.huggingface.tensors import read_floats

LOOKUPS = 1 << 16  # at once, so that their indices stay in cache


@dataclasses.dataclass(frozen=True)
class Link:
    """GGUF's tensor is `multipliers * theirs[order] + offset`. A vector's items count as its rows."""

    name: str  # in the checkpoint. With `{}` for its number, each expert has a tensor of its own
    half: int | None = None  # 0 or 1, if the checkpoint holds a gate above its up projection
    zipped: int = 0  # the width of heads whose two halves GGUF interleaves
    multipliers: tuple[float, ...] = (1.0,)  # one for all rows, or one for each of `parts`
    parts: tuple[int, ...] = ()
    offset: float = 0.0
    is_log: bool = False  # the checkpoint holds log(-A)
    reshape: tuple[int, ...] = ()  # to the checkpoint's shape, in which 0 stands for the rows

    @property
    def is_exact(self) -> bool:
        """Say whether weights only move."""
        return set(self.multipliers) == {1.0} and not self.offset and not self.is_log

    def names(self, shape: tuple[int, ...]) -> Iterator[str]:
        """List the checkpoint's tensors that make one of this shape."""
        return map(self.name.format, range(shape[0] if "{}" in self.name else 1))

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Give the shape of each of those."""
        if self.reshape:
            return np.broadcast_to(0, shape).reshape([each or shape[0] for each in self.reshape]).shape
        if self.half is not None:
            shape = *shape[:-2], 2 * shape[-2], shape[-1]
        return shape[1:] if "{}" in self.name else shape

    def order(self, rows: int) -> np.ndarray:
        """Say which row of the checkpoint's matrix each row of GGUF's is."""
        order = np.arange(rows) + rows * (self.half or 0)
        return order.reshape(-1, 2, self.zipped // 2).swapaxes(1, 2).ravel() if self.zipped else order

    def factors(self, rows: int) -> np.ndarray:
        """Give a column with the multiplier of each row."""
        return np.repeat(np.array(self.multipliers, np.float32), self.parts or rows)[:, None]

    def forward(self, theirs: np.ndarray, factors: np.ndarray) -> np.ndarray:
        floats = theirs.astype(np.float32)
        with np.errstate(all="ignore"):
            return -np.exp(floats) if self.is_log else floats * factors + np.float32(self.offset)

    def backward(self, ours: np.ndarray) -> np.ndarray:
        """Undo the arithmetic on a stack of (rows, columns), whose rows stay in GGUF's order."""
        if self.is_exact:
            return ours
        ours = np.asarray(ours, np.float32)
        return (
            np.log(-ours) if self.is_log else (ours - np.float32(self.offset)) / self.factors(ours.shape[1])
        )


def as_stack(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Give the experts, rows and columns of any tensor."""
    return (1, shape[0], 1) if len(shape) == 1 else (math.prod(shape[:-2]), shape[-2], shape[-1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Linked(Computed):
    """One of GGUF's tensors, which is made from a checkpoint's as it is read."""

    link: Link
    sources: tuple[Tensor, ...]

    def rows(self, first: int, end: int, tensor_type: str) -> np.ndarray:
        _, height, _ = as_stack(self.shape)
        if len(self.shape) == 1:
            return self._of_expert(0, slice(None), tensor_type).reshape(1, -1)
        experts = range(first // height, -(-end // height))
        runs = [
            self._of_expert(i, slice(max(first - i * height, 0), end - i * height), tensor_type)
            for i in experts
        ]
        return runs[0] if len(runs) == 1 else np.concatenate(runs)

    def _of_expert(self, expert: int, rows: slice, tensor_type: str) -> np.ndarray:
        link, (count, height, width) = self.link, as_stack(self.shape)
        source, order = self.sources[expert % len(self.sources)], link.order(height)[rows]
        skipped = expert * math.prod(source.shape) // count if len(self.sources) == 1 else 0
        start, stop = (skipped + int(row) * width for row in (order.min(), order.max() + 1))
        floats = read_floats(link.name, source, start, stop).reshape(-1, width)
        if link.zipped:
            floats = floats[order - order.min()]
        if link.is_exact:
            return packing.quantize(tensor_type, floats)
        factors = link.factors(height)[rows]
        if floats.itemsize == 2 and tensor_type == "F16":  # so it is a matrix, which has only multipliers
            return _multiplied(floats, factors).view(np.uint8)
        return packing.quantize(tensor_type, link.forward(floats, factors))


def _multiplied(floats: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Multiply rows of 16-bit floats into F16, by tables. NumPy's casts take several times as long."""
    result, step = np.empty(floats.shape, np.float16), max(LOOKUPS // floats.shape[1], 1)
    edges = {*range(0, len(floats), step), *np.flatnonzero(np.diff(factors[:, 0])) + 1, len(floats)}
    for first, end in itertools.pairwise(sorted(edges)):
        products = _products(floats.dtype, factors.item(first))
        products.take(floats[first:end].view(np.uint16), out=result[first:end], mode="wrap")
    return result


@functools.lru_cache(maxsize=32)
def _products(dtype: np.dtype, factor: float) -> np.ndarray:
    every_weight = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        return (every_weight.astype(np.float32) * np.float32(factor)).astype(np.float16)


def linked(link: Link, sources: tuple[Tensor, ...], shape: tuple[int, ...], is_matrix: bool) -> Tensor:
    """Give GGUF's tensor, in the narrowest type that suits it.

    A matrix of 16 bits that has a multiplier becomes F16, which rounds products 8 times as finely as BF16.
    """
    types = {source.type for source in sources}
    own = types.pop() if len(types) == 1 and is_matrix else "F32"
    if link.is_exact and link.half is None and not link.zipped and [own] == [each.type for each in sources]:
        return dataclasses.replace(sources[0], shape=shape)
    kind = own if link.is_exact or own == "F32" else "F16"
    return Linked(kind, shape, path=sources[0].path, link=link, sources=sources)
