"""Reading tensors into the slots of a model."""

import concurrent.futures
import dataclasses
import math
import mmap
import os
from typing import Any

import jax
import numpy as np

from jssm.errors import ModelError
from jssm.formats import packing
from jssm.formats.checkpoint import Slot
from jssm.formats.reader import Header, Tensor
from jssm.kernels import Matrix
from jssm.kernels.layouts import PANEL
from jssm.kernels.matrix import data_shape

SLAB = 1 << 20
"""Weights read at once: few enough to be repacked within the processor's cache."""

ALIGNMENT = 64  # JAX uses a host array in place if it is aligned to this


def is_tensor(node: Any) -> bool:
    return isinstance(node, Matrix)


def slot_of(leaf: Slot | Matrix) -> Slot:
    return leaf.data if isinstance(leaf, Matrix) else leaf  # type: ignore[return-value]


def read_weights(header: Header, skeleton: Any) -> Any:
    """Fill every slot. The file is read, not mapped, so that its pages do not count twice."""
    leaves, tree = jax.tree.flatten(skeleton, is_tensor)
    tensors = [header.tensors[slot_of(leaf).name] for leaf in leaves]
    arrays = _allocate([_array_type(leaf, tensor) for leaf, tensor in zip(leaves, tensors, strict=True)])
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        list(threads.map(lambda *job: _read(header, *job), leaves, tensors, arrays))
    filled = [
        dataclasses.replace(leaf, data=array) if isinstance(leaf, Matrix) else array
        for leaf, array in zip(leaves, jax.device_put(arrays, may_alias=True), strict=True)
    ]
    return tree.unflatten(filled)


def _array_type(leaf: Slot | Matrix, tensor: Tensor) -> tuple[tuple[int, ...], np.dtype]:
    if isinstance(leaf, Matrix):
        return data_shape(leaf.shape, leaf.layout), packing.FLOATS.get(tensor.type, np.dtype(np.uint8))
    return leaf.shape, np.dtype(np.float32)


def _allocate(types: list[tuple[tuple[int, ...], np.dtype]]) -> list[np.ndarray]:
    """Arrays in one allocation, which is large enough for NumPy to ask for huge pages."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in types]
    starts = np.cumsum([0] + [size + -size % ALIGNMENT for size in sizes])
    memory = np.empty(starts[-1] + mmap.PAGESIZE, np.uint8)
    memory = memory[-memory.ctypes.data % mmap.PAGESIZE :]
    return [np.ndarray(shape, dtype, memory, start) for (shape, dtype), start in zip(types, starts, strict=False)]


def _read(header: Header, leaf: Slot | Matrix, tensor: Tensor, array: np.ndarray) -> None:
    with header.path.open("rb") as file:
        file.seek(tensor.offset)

        def take(rows: int, size: int) -> np.ndarray:
            data = np.empty((rows, size), np.uint8)
            if file.readinto(data.data) != data.nbytes:
                raise ModelError(f"{header.path} ends within tensor {slot_of(leaf).name}")
            return data

        if not isinstance(leaf, Matrix):
            array[...] = packing.dequantize(tensor.type, take(1, tensor.nbytes)).reshape(array.shape)
            return
        rows, columns = leaf.shape
        panels = max(SLAB // (PANEL * columns), 1)
        for first in range(0, len(array), panels):
            slab = take(min(panels * PANEL, rows - first * PANEL), tensor.nbytes // rows)
            packing.pack(tensor.type, slab, array[first : first + panels])
