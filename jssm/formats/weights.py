"""Reading tensors into the slots of a model."""

import concurrent.futures
import math
import mmap
import os
from typing import Any

import jax
import numpy as np

from jssm.errors import ModelError
from jssm.formats import packing
from jssm.formats.checkpoint import Slot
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


def abstract_weights(skeleton: Any) -> Any:
    """Fill every slot with the shape and dtype that it will have."""

    def fill(leaf: Slot | Matrix) -> Any:
        if not isinstance(leaf, Matrix):
            return jax.ShapeDtypeStruct(leaf.shape, np.float32)
        dtype = packing.FLOATS.get(slot_of(leaf).read_as, np.uint8)
        return jax.tree.map(lambda _: jax.ShapeDtypeStruct(data_shape(leaf.shape, leaf.layout), dtype), leaf)

    return jax.tree.map(fill, skeleton, is_leaf=is_tensor)


def read_weights(skeleton: Any) -> Any:
    """Fill every slot. The file is read, not mapped, so that its pages do not count twice."""
    array_types, tree = jax.tree.flatten(abstract_weights(skeleton))
    arrays = allocate(array_types)
    # Until glibc has seen a large block freed, it gives each old state's pages back, to be faulted in again.
    np.empty(31 << 20, np.uint8)
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        list(threads.map(_read, jax.tree.leaves(skeleton, is_tensor), arrays))
    return jax.tree.unflatten(tree, jax.device_put(arrays, may_alias=True))


def allocate(types: list[jax.ShapeDtypeStruct]) -> list[np.ndarray]:
    """Arrays in one allocation, which is large enough for NumPy to ask for huge pages."""
    sizes = [each.size * each.dtype.itemsize for each in types]
    starts = np.cumsum([0] + [size + -size % ALIGNMENT for size in sizes])
    memory = np.empty(starts[-1] + mmap.PAGESIZE, np.uint8)
    memory = memory[-memory.ctypes.data % mmap.PAGESIZE :]
    return [
        np.ndarray(each.shape, each.dtype, memory, start) for each, start in zip(types, starts, strict=False)
    ]


def _read(leaf: Slot | Matrix, array: np.ndarray) -> None:
    slot = slot_of(leaf)
    tensor = slot.tensor
    with tensor.path.open("rb") as file:
        file.seek(tensor.offset)

        def take(rows: int, size: int) -> np.ndarray:
            data = np.empty((rows, size), np.uint8)
            if file.readinto(data.data) != data.nbytes:
                raise ModelError(f"{tensor.path} ends within tensor {slot.name}")
            return data

        if not isinstance(leaf, Matrix):
            array[...] = packing.dequantize(tensor.type, take(1, tensor.nbytes)).reshape(array.shape)
            return
        rows, columns = leaf.shape[-2:]
        panels, row_bytes = max(SLAB // (PANEL * columns), 1), tensor.nbytes // math.prod(leaf.shape[:-1])
        for matrix in np.split(array, math.prod(leaf.shape[:-2])):
            for first in range(0, len(matrix), panels):
                slab = take(min(panels * PANEL, rows - first * PANEL), row_bytes)
                if slot.read_as != tensor.type:
                    slab = packing.dequantize(tensor.type, slab).view(np.uint8)
                packing.pack(slot.read_as, slab, matrix[first : first + panels])
