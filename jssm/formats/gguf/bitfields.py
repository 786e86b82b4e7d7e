"""Reading and writing the integers of quantized blocks in NumPy, for any layout in `kernels.layouts`.

NumPy is fast only along long rows, and a block is short. So neighbouring bytes are moved as one wide item for
each block, and the arithmetic is done on contiguous copies.
"""

import collections
import functools
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from jssm.kernels.layouts import Integers, Plane

Blocks = UInt8[np.ndarray, "blocks bytes"]
Values = UInt8[np.ndarray, "blocks integers"]


class _Field(NamedTuple):
    """Where a plane lies in a block."""

    bytes: slice
    runs: dict[int, list[tuple[slice, slice]]]  # by bit: neighbouring integers, and their bytes in the field
    is_bit_string: bool  # it is its bytes' bits in order, so that its runs are too short to be worth moving


def read_integers(spec: Integers, blocks: Blocks) -> Values:
    """Give each block's integers, in two's complement."""
    values, filled = _read_plane(spec.planes[0], blocks), spec.planes[0].bits
    for plane in spec.planes[1:]:
        values |= _shifted_left(_read_plane(plane, blocks), filled)
        filled += plane.bits
    if spec.table:
        values = _looked_up(np.resize(spec.table, 256), values)
    values -= _bias(spec)
    return values


def write_integers(spec: Integers, values: Values, blocks: Blocks) -> None:
    """Put the integers into blocks whose bits for them are zero. Bits that do not fit are dropped."""
    values = values + _bias(spec)
    if spec.table:
        values = _looked_up(np.searchsorted(spec.table, np.arange(256)), values)
    _write_plane(spec.planes[0], values, blocks)
    for lower, plane in itertools.pairwise(spec.planes):
        values >>= lower.bits
        _write_plane(plane, values, blocks)


def contiguous(columns: np.ndarray) -> np.ndarray:
    """Copy a few neighbouring columns of an array."""
    return _as_items(columns).copy().view(columns.dtype)


def assign(columns: np.ndarray, values: np.ndarray) -> None:
    """Set a few neighbouring columns of an array to the same bytes as `values`."""
    _as_items(columns)[...] = _as_items(values)


def _as_items(rows: np.ndarray) -> np.ndarray:
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")


def _read_plane(plane: Plane, blocks: Blocks) -> Values:
    field = _field_of(plane)
    data = contiguous(blocks[:, field.bytes])
    if field.is_bit_string:
        return np.unpackbits(data, bitorder="little").reshape(len(blocks), -1)
    values = np.empty((len(blocks), len(plane.positions)), np.uint8)
    for bit, runs in field.runs.items():
        part = data >> bit if bit else data
        for integers, own_bytes in runs:
            assign(values[:, integers], part[:, own_bytes])
    values &= 2**plane.bits - 1
    return values


def _write_plane(plane: Plane, values: Values, blocks: Blocks) -> None:
    field = _field_of(plane)
    data = contiguous(blocks[:, field.bytes])  # planes may share bytes
    if field.is_bit_string:
        data |= np.packbits(values & 1, bitorder="little").reshape(data.shape)
    else:
        for bit, runs in field.runs.items():
            part = np.zeros_like(data)
            for integers, own_bytes in runs:
                assign(part[:, own_bytes], values[:, integers])
            part &= 2**plane.bits - 1
            data |= _shifted_left(part, bit)
    assign(blocks[:, field.bytes], data)


@functools.cache
def _field_of(plane: Plane) -> _Field:
    positions, runs = plane.positions, collections.defaultdict(list)
    first, end = min(positions) // 8, max(positions) // 8 + 1
    starts = [i for i in range(len(positions)) if not i or positions[i] != positions[i - 1] + 8]
    for start, stop in itertools.pairwise([*starts, len(positions)]):
        byte, bit = divmod(positions[start] - 8 * first, 8)
        runs[bit].append((slice(start, stop), slice(byte, byte + stop - start)))
    return _Field(slice(first, end), runs, positions == tuple(range(8 * first, 8 * end)))


def _bias(spec: Integers) -> np.uint8:
    """Give what is stored for 0. Modulo 256, flipping the top bit is adding 128."""
    return np.uint8((spec.zero + 128 * spec.twos_complement) % 256)


def _shifted_left(values: Values, bits: int) -> Values:
    """Shift in place, by a product, which NumPy does ten times as fast for bytes."""
    values *= np.uint8(2**bits)
    return values


def _looked_up(table: np.ndarray, values: Values) -> Values:
    """Give `table[values]`, without widening the values to indices."""
    found = bytearray(values).translate(table.astype(np.uint8).tobytes())
    return np.frombuffer(found, np.uint8).reshape(values.shape)
