"""Where the numbers lie in a block of each quantized type. Every reader of quantized weights uses this table.

All types are one formula, in which a group is 16 or 32 neighbouring weights of a row:

    weight = scale * subscale[group] * code + offset * suboffset[group]
"""

import dataclasses
import functools
import itertools
from typing import Any, Literal

import numpy as np

PANEL = 32
"""Rows are kept in panels of this many, interleaved so that one vector load reads a word of each row."""


@dataclasses.dataclass(frozen=True)
class Plane:
    """Some of the bits of each of a list of integers."""

    bits: int
    positions: tuple[int, ...]  # in bits from the start of the block, one for each integer


@dataclasses.dataclass(frozen=True)
class Integers:
    """Each is its bits from all planes, lowest first, less `zero`."""

    planes: tuple[Plane, ...]
    zero: int = 0
    twos_complement: bool = False  # flip the top bit before taking off `zero`
    table: tuple[int, ...] = ()  # or replace the four bits with this byte

    @property
    def bits(self) -> int:
        return max(self.table).bit_length() if self.table else sum(plane.bits for plane in self.planes)

    @property
    def largest(self) -> int:
        """Give the largest magnitude that one can have."""
        return max(self.zero, max(self.table, default=2**self.bits - 1) - self.zero)

    def unsigned(self, blocks: Any, numpy: Any) -> Any:
        """Give the integers before `zero` is taken off. The bytes lie along the middle of three axes."""
        value, filled = np.uint8(128 * self.twos_complement), 0
        for plane in self.planes:
            byte, bit = np.divmod(np.array(plane.positions, np.int32), 8)
            value = (
                blocks[:, byte] >> bit.astype(np.uint8)[None, :, None] & 2**plane.bits - 1
            ) << filled ^ value
            filled += plane.bits
        return numpy.array(self.table, np.uint8)[value] if self.table else value


@dataclasses.dataclass(frozen=True)
class Float:
    byte: int
    dtype: Literal["float16", "bfloat16", "float32"] = "float16"
    negated: bool = False

    @property
    def size(self) -> int:
        return 4 if self.dtype == "float32" else 2


@dataclasses.dataclass(frozen=True)
class Layout:
    group: int
    codes: Integers
    scale: Float
    subscales: Integers | None = None
    offset: Float | None = None
    suboffsets: Integers | None = None

    @property
    def weights(self) -> int:
        """Weights in a block."""
        return len(self.codes.planes[0].positions)

    @property
    def factors(self) -> list[list[Float | Integers]]:
        """List the factors of a code's scale, and those of the offset."""
        pairs = (self.scale, self.subscales), (self.offset, self.suboffsets)
        return [[factor for factor in pair if factor] for pair in pairs]

    @property
    def _planes(self) -> list[Plane]:
        return [
            plane for each in (self.codes, self.subscales, self.suboffsets) if each for plane in each.planes
        ]

    @functools.cached_property
    def size(self) -> int:
        """Count the bytes in a block."""
        bits = sum(plane.bits * len(plane.positions) for plane in self._planes)
        return bits // 8 + sum(number.size for number in (self.scale, self.offset) if number)

    @functools.cached_property
    def words(self) -> tuple[range, ...]:
        """Cut a block's bytes into the units that a panel interleaves: a float, or up to four of a plane."""
        floats = [number.byte for number in (self.scale, self.offset) if number]
        edges = sorted({*floats, *(min(plane.positions) // 8 for plane in self._planes), self.size})
        fields = itertools.pairwise(edges)
        return tuple(
            range(start, min(start + 4, end)) for first, end in fields for start in range(first, end, 4)
        )


def _runs(byte: int, bits: int, run: int, count: int, first: int = 0) -> Plane:
    """GGUF's usual packing: fill the lowest bits of `run` bytes, then their next bits, then the next run."""
    per_run = run * 8 // bits
    return Plane(
        bits,
        tuple(
            8 * (byte + i // per_run * run + i % run) + i % per_run // run * bits
            for i in range(first, first + count)
        ),
    )


def _int8(byte: int, count: int) -> Integers:
    return Integers((_runs(byte, 8, count, count),), zero=128, twos_complement=True)


def _six_bits(low: list[tuple[int, int]], high: list[tuple[int, int]]) -> Integers:
    """Eight numbers, from the (byte, bit) at which each plane of each half of them starts."""

    def plane(bits: int, halves: list[tuple[int, int]]) -> Plane:
        return Plane(bits, tuple(8 * (byte + i) + bit for byte, bit in halves for i in range(4)))

    return Integers((plane(4, low), plane(2, high)))


def _q4_k_family(*planes: Plane) -> Layout:
    return Layout(
        32,
        Integers(planes),
        scale=Float(0),
        subscales=_six_bits(low=[(4, 0), (12, 0)], high=[(4, 4), (4, 6)]),
        offset=Float(2, negated=True),
        suboffsets=_six_bits(low=[(8, 0), (12, 4)], high=[(8, 4), (8, 6)]),
    )


def _iq4(byte: int, count: int) -> Integers:
    values = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    return Integers((_runs(byte, 4, 16, count),), zero=128, table=tuple(value + 128 for value in values))


def _signed(plane: Plane, *magnitudes: int) -> Integers:
    """Three bits choose a magnitude, and the fourth negates it."""
    zero, padded = max(magnitudes), (*magnitudes, *[0] * (8 - len(magnitudes)))
    return Integers((plane,), zero, table=tuple(zero + sign * each for sign in (1, -1) for each in padded))


def _iq2(group: int) -> Layout:
    count = 256 // group
    subscales = Integers((_runs(132, 4, count // 2, count), _runs(132 + count // 2, 1, 1, count)))
    return Layout(group, _signed(_runs(4, 4, 4, 256), 8, 25, 43), Float(0, "float32"), subscales)


def _iq3(*magnitudes: int) -> Layout:
    """With subscales its integers would be so large that the matmul had to round its input more coarsely."""
    return Layout(32, _signed(_runs(4, 4, 4, 32), *magnitudes), Float(0, "float32"))


_E2M1 = 0, 1, 2, 3, 4, 6, 8, 12  # twice the floats of four bits

WIDENED = "widened"
"""The layout that takes, without loss, the types that no other describes."""

LAYOUTS: dict[str, Layout] = {
    "Q8_0": Layout(32, _int8(2, 32), Float(0)),
    "Q4_0": Layout(32, Integers((_runs(2, 4, 16, 32),), zero=8), Float(0)),
    "Q4_1": Layout(32, Integers((_runs(4, 4, 16, 32),)), Float(0), offset=Float(2)),
    "Q5_0": Layout(32, Integers((_runs(6, 4, 16, 32), _runs(2, 1, 1, 32)), zero=16), Float(0)),
    "Q5_1": Layout(32, Integers((_runs(8, 4, 16, 32), _runs(4, 1, 1, 32))), Float(0), offset=Float(2)),
    "Q2_K": Layout(
        16,
        Integers((_runs(16, 2, 32, 256),)),
        scale=Float(80),
        subscales=Integers((_runs(0, 4, 16, 16),)),
        offset=Float(82, negated=True),
        suboffsets=Integers((_runs(0, 4, 16, 16, first=16),)),
    ),
    "Q3_K": Layout(
        16,
        Integers((_runs(32, 2, 32, 256), _runs(0, 1, 32, 256)), zero=4),
        scale=Float(108),
        subscales=Integers((_runs(96, 4, 8, 16), _runs(104, 2, 4, 16)), zero=32),
    ),
    "Q4_K": _q4_k_family(_runs(16, 4, 32, 256)),
    "Q5_K": _q4_k_family(_runs(48, 4, 32, 256), _runs(16, 1, 32, 256)),
    "Q6_K": Layout(
        16,
        Integers((_runs(0, 4, 64, 256), _runs(128, 2, 32, 256)), zero=32),
        scale=Float(208),
        subscales=_int8(192, 16),
    ),
    "IQ4_NL": Layout(32, _iq4(2, 32), Float(0)),
    "IQ4_XS": Layout(32, _iq4(8, 256), Float(0), Integers((_runs(4, 4, 1, 8), _runs(2, 2, 1, 8)), zero=32)),
    "TQ2_0": Layout(32, Integers((_runs(0, 2, 32, 256),), zero=1), Float(64)),
    # The rest are not as a file stores them: see `formats.gguf.transcoding`.
    "MXFP4": Layout(32, _signed(_runs(2, 4, 16, 32), *_E2M1), Float(0, "bfloat16")),
    "NVFP4": Layout(16, _signed(_runs(2, 4, 8, 16), *_E2M1), Float(0)),
    "IQ2_XXS": _iq2(32),
    "IQ2_XS": _iq2(16),
    "IQ2_S": _iq2(16),
    "IQ3_XXS": _iq3(4, 12, 20, 28, 36, 44, 52, 62),
    "IQ3_S": _iq3(1, 3, 5, 7, 9, 11, 13, 15),
    WIDENED: Layout(16, _int8(4, 16), Float(0, "float32")),
}
