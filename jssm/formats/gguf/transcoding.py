"""Rewriting, without loss, the blocks of types that no layout describes as they are stored.

Each becomes a layout of `kernels.layouts`, whose blocks begin with their scale and go on with their codes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import gguf.quants
import jax.numpy as jnp
import numpy as np

from jssm.formats.gguf.bitfields import Blocks, assign, contiguous, write_integers
from jssm.kernels.layouts import LAYOUTS, WIDENED, Layout

_EVERY_BYTE = np.arange(256, dtype=np.uint8)


def _joined(layout: Layout, scales: np.ndarray, codes: np.ndarray) -> Blocks:
    """Give blocks with these scales and codes, and zeros after them."""
    blocks, first = np.zeros((scales.size, layout.size), np.uint8), 0
    for part in (scales, codes):
        columns = part.view(np.uint8).reshape(len(blocks), -1)
        assign(blocks[:, first : (first := first + columns.shape[1])], columns)
    return blocks


def _mxfp4(layout: Layout, blocks: Blocks) -> Blocks:
    """A scale is a power of two, in one byte."""
    scales = np.exp2(_EVERY_BYTE - 128.0).astype(jnp.bfloat16).view(np.uint16)
    return _joined(layout, scales.take(blocks[:, 0]), contiguous(blocks[:, 1:]))


def _nvfp4(layout: Layout, blocks: Blocks) -> Blocks:
    """A block is four scales of one byte, and then their four groups."""
    scales = gguf.quants.NVFP4.ue4m3_to_fp32(_EVERY_BYTE).astype(np.float16)
    return _joined(layout, scales.take(contiguous(blocks[:, :4])), contiguous(blocks[:, 4:]))


class _Lattice(NamedTuple):
    """IQ2 or IQ3 blocks, in which weight = scale * (2 step + 1) * sign * grid[index] / divisor."""

    indices: np.ndarray  # one for each 8 or 4 weights
    signs: np.ndarray  # a bit for each weight
    steps: np.ndarray  # one for each group
    divisor: int


def _iq2_xxs(blocks: Blocks) -> _Lattice:
    words = contiguous(blocks[:, 2:]).view(np.uint32)
    return _Lattice(words[:, ::2].copy().view(np.uint8), *_signs_and_step(words[:, 1::2]), divisor=8)


def _iq2_xs(blocks: Blocks) -> _Lattice:
    halves = contiguous(blocks[:, 2:66]).view(np.uint16)
    return _Lattice(halves & 511, _with_parity(halves >> 9), _bit_fields(blocks[:, 66:], 4), divisor=8)


def _iq2_s(blocks: Blocks) -> _Lattice:
    indices = blocks[:, 2:34] + 256 * _bit_fields(blocks[:, 66:74], 2).astype(np.uint16)
    return _Lattice(indices, blocks[:, 34:66], _bit_fields(blocks[:, 74:], 4), divisor=8)


def _iq3_xxs(blocks: Blocks) -> _Lattice:
    return _Lattice(blocks[:, 2:66], *_signs_and_step(contiguous(blocks[:, 66:]).view(np.uint32)), divisor=4)


def _iq3_s(blocks: Blocks) -> _Lattice:
    indices = blocks[:, 2:66] + 256 * _bit_fields(blocks[:, 66:74], 1).astype(np.uint16)
    return _Lattice(indices, blocks[:, 74:106], _bit_fields(blocks[:, 106:], 4), divisor=1)


def _bit_fields(data: np.ndarray, bits: int) -> np.ndarray:
    """Cut each byte into numbers of so many bits, lowest first."""
    fields = _EVERY_BYTE[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    return fields.view(f"u{8 // bits}").take(data).view(np.uint8)


def _signs_and_step(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A word has seven signs for each of four runs of weights, and then a step."""
    sevens = np.stack([(words >> shift).astype(np.uint8) & 127 for shift in range(0, 28, 7)], axis=-1)
    return _with_parity(sevens).reshape(len(words), -1), (words >> 28).astype(np.uint8)


def _with_parity(sevens: np.ndarray) -> np.ndarray:
    """Add the eighth sign, which makes the negative weights even in number."""
    sevens = sevens.astype(np.uint8)
    return sevens | np.bitwise_count(sevens) * np.uint8(128)


def _as_words(codes: np.ndarray) -> np.ndarray:
    """Pack rows of 4 or 8 codes: four in the low halves of a word's bytes, and any others above them."""
    words = codes.astype(np.uint8).view(np.uint32)
    return words[:, 0] | words[:, 1] << 4 if words.shape[1] == 2 else words[:, 0]


@functools.cache
def _grid_words(tensor_type: str) -> np.ndarray:
    """Give each point of a type's grid as the ranks of its magnitudes, which is how its layout lists them."""
    quantizer = getattr(gguf.quants, tensor_type)
    quantizer.init_grid()
    return _as_words(np.searchsorted(quantizer.grid_map, quantizer.grid.reshape(quantizer.grid_shape)))


def _from_lattice(
    tensor_type: str, read: Callable[[Blocks], _Lattice], layout: Layout, blocks: Blocks
) -> Blocks:
    indices, signs, steps, divisor = read(blocks)
    codes = _grid_words(tensor_type).take(indices)
    if codes.shape != signs.shape:  # two points make a word
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    codes |= _as_words(8 * _bit_fields(_EVERY_BYTE[:, None], 1)).take(signs)
    scales = contiguous(blocks[:, :2]).view(np.float16).astype(np.float32) / divisor
    if not layout.subscales:
        return _joined(layout, scales * (2 * steps + 1), codes)
    transcoded = _joined(layout, scales, codes)
    write_integers(layout.subscales, 2 * steps + 1, transcoded)
    return transcoded


def _widened(tensor_type: str, layout: Layout, blocks: Blocks) -> Blocks:
    """Take any type of small integers, slowly. A group's scale is their greatest common divisor."""
    groups = gguf.dequantize(blocks, gguf.GGMLQuantizationType[tensor_type]).reshape(-1, layout.group)
    _, exponent = np.frexp(np.abs(groups).max(axis=1, keepdims=True))
    with np.errstate(invalid="ignore"):
        integers = np.ldexp(groups, 30 - exponent).astype(np.int32)
    divisor = np.maximum(np.gcd.reduce(integers, axis=1, keepdims=True), 1)
    scales = np.ldexp(divisor.astype(np.float32), exponent - 30)
    scales[~np.isfinite(groups).all(axis=1)] = np.nan
    return _joined(layout, scales, (integers // divisor).astype(np.int8))


class Transcoding(NamedTuple):
    layout_name: str
    convert: Callable[[Layout, Blocks], Blocks]

    def __call__(self, blocks: Blocks) -> Blocks:
        return self.convert(LAYOUTS[self.layout_name], blocks)


_LATTICES = {"IQ2_XXS": _iq2_xxs, "IQ2_XS": _iq2_xs, "IQ2_S": _iq2_s, "IQ3_XXS": _iq3_xxs, "IQ3_S": _iq3_s}

TRANSCODINGS = {
    "MXFP4": Transcoding("MXFP4", _mxfp4),
    "NVFP4": Transcoding("NVFP4", _nvfp4),
    **{
        name: Transcoding(name, functools.partial(_from_lattice, name, read))
        for name, read in _LATTICES.items()
    },
    **{name: Transcoding(WIDENED, functools.partial(_widened, name)) for name in ("IQ1_S", "IQ1_M", "TQ1_0")},
}
