"""Checking, padding, masking and multiplying, as all kernels do them."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

THREE_PASSES = "bfloat16x3"


def require_shape(name: str, array: Array, *shapes: tuple[int, ...]) -> None:
    if array.shape not in shapes:
        raise ValueError(f"{name} has shape {array.shape}, but needs {' or '.join(map(str, shapes))}")


def require_axes(name: str, array: Array, axes: str) -> tuple[int, ...]:
    """Give the shape of `array`, which must have one axis for each letter of `axes`."""
    if array.ndim != len(axes):
        raise ValueError(f"{name} has shape {array.shape}, but needs ({', '.join(axes)})")
    return array.shape


def along_last(vector: Array, like: Array) -> Array:
    """Give `vector` the rank and dtype of `like`."""
    return jnp.expand_dims(vector.astype(like.dtype), range(like.ndim - 1))


def pad_to_multiple(array: Array, axis: int, multiple: int) -> Array:
    """Append zeros along `axis`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths) if widths[axis][1] else array


def in_chunks(array: Array, size: int) -> Array:
    """Reshape (T, ...) to (chunks, size, ...), padding with zeros."""
    return pad_to_multiple(array, 0, size).reshape(-(-len(array) // size), size, *array.shape[1:])


def valid_count(length: ArrayLike | None, steps: int) -> Int[Array, ""]:
    """Count the tokens, of `steps`, that are not padding."""
    if length is None:
        return jnp.int32(steps)
    length = jnp.asarray(length)
    if length.shape or not jnp.issubdtype(length.dtype, jnp.integer):
        raise TypeError(f"length must be one integer, not {length.dtype}{list(length.shape)}")
    return jnp.clip(length.astype(jnp.int32), 0, steps)


def zero_padding(array: Array, length: Int[Array, ""]) -> Array:
    """Zero everything from step `length` on, whatever it held."""
    return where_tokens(jnp.arange(len(array), dtype=jnp.int32) < length, array)


def where_tokens(kept: Bool[Array, " T"], array: Array, other: ArrayLike = 0) -> Array:
    """Keep some steps of an array of (T, ...), and take `other` at the rest."""
    return jnp.where(jnp.expand_dims(kept, range(1, array.ndim)), array, jnp.asarray(other, array.dtype))


def einsum(
    subscripts: str, *arrays: Array, compute_dtype: str | None = None, stored: int | None = None
) -> Array:
    """Multiply exactly, which accelerators do not by default, or after rounding to `compute_dtype`.

    Exact float32 is six passes of a TPU's matrix unit, and no work for a GPU's. `THREE_PASSES` splits each
    factor into two bfloat16s, for an error of about 1e-5; a CPU multiplies exactly instead.
    `stored` is the index of a factor that lies in memory already, of which no rounded copy is to be written.
    """
    dtype = arrays[-1].dtype
    if compute_dtype is None or dtype == jnp.float64:
        return jnp.einsum(subscripts, *arrays, precision="highest")
    if compute_dtype == THREE_PASSES:
        return _in_three_passes(subscripts, arrays, stored)

    def rounded(*arrays: Array) -> list[Array]:
        return [x.astype(compute_dtype) for x in arrays]

    def on_cpu(*arrays: Array) -> Array:  # where XLA lacks the product of mixed types for some shapes
        return jnp.einsum(subscripts, *(x.astype(dtype) for x in rounded(*arrays)))

    def natively(*arrays: Array) -> Array:
        if stored is not None and compute_dtype == "bfloat16":
            return jnp.einsum(subscripts, *arrays, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)
        return jnp.einsum(subscripts, *rounded(*arrays), preferred_element_type=dtype)

    return lax.platform_dependent(*arrays, cpu=on_cpu, default=natively)


def _in_three_passes(subscripts: str, arrays: Sequence[Array], stored: int | None) -> Array:
    multiply = functools.partial(jnp.einsum, subscripts, precision=lax.DotAlgorithmPreset.BF16_BF16_F32_X3)

    def unfused(*arrays: Array) -> Array:
        """XLA may fuse in reshapes that Triton cannot tile, and its own emitter lacks this product."""
        apart = (x if i == stored else lax.optimization_barrier(x) for i, x in enumerate(arrays))
        return lax.optimization_barrier(multiply(*apart))

    return lax.platform_dependent(*arrays, cuda=unfused, default=multiply)
