"""Between a GGUF tensor's bytes and the arrays of `Planes`, without loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jssm.formats.gguf import packing
from jssm.kernels.layouts import LAYOUTS, Float, Integers
from jssm.kernels.planes import Planes


def to_planes(tensor_type: str, rows: np.ndarray) -> Planes:
    """Unpack the (rows, bytes) of a tensor into NumPy arrays."""
    if tensor_type in packing.FLOATS:
        return Planes(rows.view(packing.FLOATS[tensor_type]))  # type: ignore[arg-type]
    name, rows = packing.in_layout(tensor_type, rows)
    layout = LAYOUTS[name]
    blocks = rows.reshape(len(rows), -1, layout.size)

    def read(spec: Float | Integers) -> Any:
        if isinstance(spec, Float):
            values = np.ascontiguousarray(blocks[..., spec.byte : spec.byte + spec.size]).view(
                f"f{spec.size}"
            )
            return (-values if spec.negated else values).reshape(len(rows), -1)
        values = spec.unsigned(blocks.reshape(-1, layout.size, 1), np).reshape(len(rows), -1)
        return (values - np.uint8(spec.zero)).view(np.int8).astype(_dtype(spec, spec is layout.codes))

    def factor(spec: Float | Integers) -> Any:
        values = read(spec).T
        return values.view(np.uint16) if values.dtype == np.float16 else values

    scales, offsets = (tuple(map(factor, specs)) for specs in layout.factors)
    return Planes(read(layout.codes), scales, offsets)


def from_planes(planes: Planes, layout_name: str | None) -> np.ndarray:
    """Give the bytes that `to_planes` was given."""
    if layout_name is None:
        return np.ascontiguousarray(planes.codes).view(np.uint8)
    layout = LAYOUTS[layout_name]
    blocks = np.zeros((planes.codes.size // layout.weights, layout.size), np.uint8)
    for spec, array in zip(
        [layout.codes, *layout.factors[0], *layout.factors[1]], jax.tree.leaves(planes), strict=True
    ):
        values = np.asarray(array if spec is layout.codes else array.T).reshape(len(blocks), -1)
        if isinstance(spec, Float):
            values = np.ascontiguousarray(values).view(f"f{spec.size}")
            blocks[:, spec.byte : spec.byte + spec.size] = (-values if spec.negated else values).view(
                np.uint8
            )
            continue
        values = values.astype(np.int8).view(np.uint8) + np.uint8(spec.zero)
        values = np.searchsorted(spec.table, values).astype(np.uint8) if spec.table else values
        values ^= np.uint8(128 * spec.twos_complement)
        for plane in spec.planes:
            byte, bit = np.divmod(plane.positions, 8)
            for shift in set(bit.tolist()):
                blocks[:, byte[bit == shift]] |= (values[:, bit == shift] & 2**plane.bits - 1) << shift
            values >>= plane.bits
    return blocks.reshape(*planes.codes.shape[:-1], -1)


def _dtype(spec: Integers, may_be_narrow: bool) -> type:
    if spec.bits > 4 or not may_be_narrow:
        return np.int8
    return jnp.int4 if spec.zero else jnp.uint4
