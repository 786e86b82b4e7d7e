"""Between a GGUF tensor's bytes and the arrays of `Planes`, without loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jssm.formats.gguf import packing
from jssm.formats.gguf.bitfields import assign, contiguous, read_integers, write_integers
from jssm.kernels.layouts import LAYOUTS, Float, Integers
from jssm.kernels.planes import Planes


def to_planes(tensor_type: str, rows: np.ndarray) -> Planes:
    """Unpack the (rows, bytes) of a tensor into NumPy arrays."""
    if tensor_type in packing.FLOATS:
        return Planes(rows.view(packing.FLOATS[tensor_type]))  # type: ignore[arg-type]
    name, rows = packing.in_layout(tensor_type, rows)
    layout = LAYOUTS[name]
    blocks = rows.reshape(-1, layout.size)

    def factor(spec: Float | Integers) -> Any:
        if isinstance(spec, Integers):
            return read_integers(spec, blocks).view(np.int8).reshape(len(rows), -1).T
        bits = _with_sign(spec, contiguous(blocks[:, spec.byte : spec.byte + spec.size]))
        return (
            bits.view(np.uint16 if spec.dtype == "float16" else jnp.dtype(spec.dtype))
            .reshape(len(rows), -1)
            .T
        )

    codes: Any = _narrowed(layout.codes, read_integers(layout.codes, blocks)).reshape(len(rows), -1)
    scales, offsets = (tuple(map(factor, specs)) for specs in layout.factors)
    return Planes(codes, scales, offsets)


def from_planes(planes: Planes, layout_name: str | None) -> np.ndarray:
    """Give the bytes that `to_planes` was given."""
    codes, *factors = by_rows(planes)
    if layout_name is None:
        return np.ascontiguousarray(codes).view(np.uint8)
    layout = LAYOUTS[layout_name]
    blocks = np.zeros((codes.size // layout.weights, layout.size), np.uint8)
    specs = layout.codes, *layout.factors[0], *layout.factors[1]
    for spec, array in zip(specs, (codes, *factors), strict=True):
        values = np.ascontiguousarray(array).view(np.uint8).reshape(len(blocks), -1)
        if isinstance(spec, Integers):
            write_integers(spec, values, blocks)
        else:
            assign(blocks[:, spec.byte : spec.byte + spec.size], _with_sign(spec, values))
    return blocks.reshape(len(codes), -1)


def by_rows(planes: Planes) -> list[np.ndarray]:
    """List the arrays of planes on the host, each as a view whose first axis is the matrix's rows."""
    codes, *factors = jax.tree.leaves(planes)
    return [codes, *(factor.T for factor in factors)]


def _with_sign(spec: Float, data: np.ndarray) -> np.ndarray:
    """Negate the bytes of floats, if the layout says so."""
    return data.view(f"u{spec.size}") ^ 1 << 8 * spec.size - 1 if spec.negated else data


def _narrowed(spec: Integers, codes: np.ndarray) -> np.ndarray:
    if spec.bits > 4:
        return codes.view(np.int8)
    codes &= 15  # NumPy keeps an integer of 4 bits in the low half of a byte
    return codes.view(jnp.int4 if spec.zero else jnp.uint4)
