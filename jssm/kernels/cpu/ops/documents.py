"""`Segments` as a kernel reads them: one array of the length and then, if it is packed, `firsts`.

Tokens past the end of `firsts` belong to the last document that it names.
"""

import jax
import jax.numpy as jnp

from jssm.kernels.cpu.simd.compiler import inlined
from jssm.kernels.cpu.simd.macros import Ref
from jssm.kernels.cpu.simd.vectors import load, shape
from jssm.kernels.segments import CONTINUED, Segments


def as_bounds(segments: Segments) -> jax.Array:
    length = segments.length[None]
    return length if segments.starts is None else jnp.concatenate([length, segments.firsts()])


@inlined
def length_of(bounds: Ref) -> int:
    return load(bounds, 0)


@inlined
def first_of(bounds: Ref, step: int) -> int:
    """Give the first token of a token's document, or `CONTINUED`."""
    named = shape(bounds)[0] - 1
    return load(bounds, min(step + 1, named)) if step >= 0 and named > 0 else CONTINUED


@inlined
def starts_document(bounds: Ref, step: int) -> bool:
    return first_of(bounds, step) == step


@inlined
def chunk_length(bounds: Ref, first: int, most: int) -> int:
    """Count the valid tokens of one document from `first` on, up to `most`."""
    count = min(most, length_of(bounds) - first)
    while first_of(bounds, first + count - 1) > first:
        count = first_of(bounds, first + count - 1) - first
    return count
