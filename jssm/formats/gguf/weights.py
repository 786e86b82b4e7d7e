"""Reading tensors into the placeholders of a model."""

import concurrent.futures
import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Sharding

from jssm.errors import ModelError
from jssm.formats.gguf import packing
from jssm.formats.gguf.checkpoint import Placeholder
from jssm.formats.gguf.reader import Tensor
from jssm.kernels import Matrix
from jssm.kernels.layouts import PANEL
from jssm.kernels.matrix import data_shape
from jssm.machine import allocate, thread_count, to_device
from jssm.pytree import map_nodes

SLAB = 1 << 21
"""Weights repacked at once: enough to hide the cost of NumPy's calls, and few enough to stay in cache."""

LEAST_GAP = 1 << 13
"""The fewest bytes of each row that are worth skipping, since disks read whole pages and each read costs."""


class Computed(Tensor):
    """A tensor that no file holds as it is."""

    def rows(self, first: int, end: int, tensor_type: str) -> np.ndarray:
        """Give the bytes of some rows in this type."""
        raise NotImplementedError


def reading_threads() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(min(thread_count(), 8))


def is_matrix(node: object) -> bool:
    return isinstance(node, Matrix)


def placeholder_of(leaf: Placeholder | Matrix) -> Placeholder:
    return leaf.data if isinstance(leaf, Matrix) else leaf  # type: ignore[return-value]


def abstract_weights[T](placeholders: T, sharding: Sharding | None = None) -> T:
    """Replace every placeholder with the shape and dtype that it will have, with matrices in panels."""

    def fill(leaf: Placeholder | Matrix) -> object:
        if not isinstance(leaf, Matrix):
            return jax.ShapeDtypeStruct(leaf.shape, np.float32, sharding=sharding)
        shape, dtype = (
            data_shape(leaf.shape, leaf.layout),
            packing.PANEL_FLOATS.get(placeholder_of(leaf).read_as, np.uint8),
        )
        return jax.tree.map(lambda _: jax.ShapeDtypeStruct(shape, dtype, sharding=sharding), leaf)

    return jax.tree.map(fill, placeholders, is_leaf=is_matrix)


def read_weights[T](placeholders: T, sharding: Sharding | None = None) -> T:
    """Replace every placeholder with its weights. The file is not mapped, or its pages would count twice."""
    array_types, tree = jax.tree.flatten(abstract_weights(placeholders))
    arrays = allocate(array_types)
    with reading_threads() as threads:
        list(threads.map(_read, jax.tree.leaves(placeholders, is_matrix), arrays))
    if sharding is not None:
        return jax.tree.unflatten(
            tree, [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in arrays]
        )
    # Until glibc has seen a large block freed, it gives each old state's pages back, to be faulted in again.
    np.empty(31 << 20, np.uint8)
    return jax.tree.unflatten(tree, to_device(arrays))


def as_dense[T](placeholders: T, dtype: str) -> T:
    """Mark every matrix to be read as floats of this dtype."""
    (float_type,) = (name for name, each in packing.FLOATS.items() if each == dtype)

    def change(matrix: Matrix) -> Matrix:
        if placeholder_of(matrix).keeps_float32:
            return matrix
        converted = jax.tree.map(lambda each: dataclasses.replace(each, converted=float_type), matrix.data)
        return Matrix(converted, matrix.shape)

    return map_nodes(change, placeholders, Matrix)


def unwidened[T](placeholders: T) -> T:
    """Mark the matrices of a narrow float type to be read as they are stored, which panels can hold."""

    def change(each: Placeholder) -> Placeholder:
        is_narrow = each.tensor.type in packing.HELD_AS and not each.converted
        return dataclasses.replace(each, converted=each.tensor.type) if is_narrow else each

    return map_nodes(lambda matrix: jax.tree.map(change, matrix), placeholders, Matrix)


def read_array(placeholder: Placeholder) -> np.ndarray:
    array = packing.dequantize(placeholder.tensor.type, read_bytes(placeholder.name, placeholder.tensor))
    array = array.reshape(placeholder.shape)
    if not placeholder.blends:
        return array
    own_share = 1 - sum(scale for _, scale in placeholder.blends)
    return sum((scale * read_array(other) for other, scale in placeholder.blends), own_share * array)


def read_bytes(name: str, tensor: Tensor) -> np.ndarray:
    if isinstance(tensor, Computed):
        return tensor.rows(0, math.prod(tensor.shape[:-1]), tensor.type)
    return read_spans(name, tensor, [0], tensor.nbytes)


def read_rows(placeholder: Placeholder, first: int, end: int, columns: range | None = None) -> np.ndarray:
    """Read the bytes of some rows of a matrix, or of a stack of them, in the type that it is read as.

    `columns` must be whole blocks.
    """
    name, tensor, columns = placeholder.name, placeholder.tensor, columns or range(placeholder.shape[-1])
    if isinstance(tensor, Computed):
        start, stop = (packing.row_bytes(placeholder.read_as, each) for each in (columns.start, columns.stop))
        return np.ascontiguousarray(tensor.rows(first, end, placeholder.read_as)[:, start:stop])
    start, stop, size = (
        packing.row_bytes(tensor.type, each) for each in (columns.start, columns.stop, placeholder.shape[-1])
    )
    if size - (stop - start) >= LEAST_GAP:
        rows = read_spans(name, tensor, range(first * size + start, end * size, size), stop - start)
    else:
        whole = read_spans(name, tensor, [first * size], (end - first) * size).reshape(-1, size)
        rows = np.ascontiguousarray(whole[:, start:stop])
    if placeholder.read_as == placeholder.tensor.type:
        return rows
    return packing.converted(placeholder.tensor.type, rows, placeholder.read_as)


def read_spans(name: str, tensor: Tensor, starts: Sequence[int], size: int) -> np.ndarray:
    """Read so many bytes from each of these places in a tensor."""
    data = np.empty((len(starts), size), np.uint8)
    with tensor.path.open("rb", buffering=0) as file:
        for start, unread in zip(starts, data, strict=True):
            file.seek(tensor.offset + start)
            while unread.size:
                if not (count := file.readinto(unread.data)):
                    raise ModelError(f"{tensor.path} ends within tensor {name}")
                unread = unread[count:]
    return data


def _read(leaf: Placeholder | Matrix, array: np.ndarray) -> None:
    if not isinstance(leaf, Matrix):
        array[...] = read_array(leaf)
        return
    placeholder = placeholder_of(leaf)
    for panels, rows in slabs_of_panels(array, leaf.shape):
        packing.pack(placeholder.read_as, read_rows(placeholder, rows.start, rows.stop), panels)


def slabs_of_panels(panels: np.ndarray, shape: tuple[int, ...]) -> Iterator[tuple[np.ndarray, range]]:
    """Give views of a few panels at a time, each with the rows of the tensor that it holds."""
    *stack, rows, columns = shape
    step = max(SLAB // (PANEL * columns), 1)
    for index, matrix in enumerate(np.split(panels, math.prod(stack))):
        own_rows = range(index * rows, (index + 1) * rows)
        for first in range(0, len(matrix), step):
            yield matrix[first : first + step], own_rows[first * PANEL : (first + step) * PANEL]
