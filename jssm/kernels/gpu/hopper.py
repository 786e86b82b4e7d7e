"""What the GPU kernels share: tiles in shared memory, the tensor cores' matmul, and launching.

A kernel's thread is a warpgroup. It keeps a (64, n) tile in registers, in the tensor cores' layout.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu as gpu
from jax.typing import DTypeLike

from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.shapes import THREE_PASSES

Ref = Any
"""A reference to global or shared memory, or a view of one."""

TILE = 64  # the rows of a tensor-core instruction
MULTIPROCESSORS = 132

TENSOR_CORE = gpu.Layout.WGMMA
PER_ROW, PER_COLUMN = TENSOR_CORE.reduce(1), TENSOR_CORE.reduce(0)

Terms = Sequence[Any]
"""One or two tiles of bfloat16, in registers or in shared memory, whose sum stands for a tile of float32."""


def term_count(compute_dtype: str | None) -> int:
    """Count the terms that this precision needs. Exact float32 is left to XLA."""
    if compute_dtype not in ("bfloat16", THREE_PASSES):
        raise UncoveredError
    return 2 if compute_dtype == THREE_PASSES else 1


def terms(x: jax.Array, count: int) -> list[jax.Array]:
    if count == 1:
        return [x.astype(jnp.bfloat16)]
    # Rounded as an integer: XLA would drop a conversion that is undone at once.
    bits = (lax.bitcast_convert_type(x, jnp.int32) + jnp.int32(1 << 15)) & jnp.int32(-1 << 16)
    high = lax.bitcast_convert_type(bits, jnp.float32)
    return [high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)]


def summed(tiles: Terms) -> jax.Array:
    """Load the float32 tile that terms in shared memory stand for."""
    return functools.reduce(
        jnp.add, (gpu.load(each, layout=TENSOR_CORE).astype(jnp.float32) for each in tiles)
    )


def opaque_zero() -> jax.Array:
    """Give a zero that keeps a computation in its loop. Hoisted out, addresses and masks spill registers."""
    return lax.optimization_barrier(jnp.int32(0))


def staging(count: int, columns: int, like: int | None = None) -> list[Any]:
    """Ask for the shared memory that `staged` needs.

    Both operands of a product must be swizzled alike, so a tile can be laid out `like` a narrower one.
    """
    transforms = swizzled(like or columns, jnp.bfloat16)
    return [gpu.SMEM((1, TILE, columns), jnp.bfloat16, transforms=transforms)] * count


def staged(tiles: Terms, x: jax.Array) -> Terms:
    """Put a tile in shared memory, from where the tensor cores read it as either operand, or transposed."""
    tiles = [each.at[opaque_zero()] for each in tiles]
    for tile, term in zip(tiles, terms(x, len(tiles)), strict=True):
        tile[...] = term
    gpu.commit_smem()
    return tiles


def transposed(tiles: Terms) -> Terms:
    return [each.transpose((1, 0)) for each in tiles]


def product(*pairs: tuple[Terms, Terms], plus: jax.Array | None = None) -> jax.Array:
    """Give the sum of left @ right over the pairs, `plus` a tile."""

    def multiply(total: Ref) -> None:
        for left, right in pairs:
            accumulate(total, left, right)

    left, right = pairs[0]
    start = zeros((left[0].shape[0], right[0].shape[1])) if plus is None else plus
    return pallas.run_state(multiply)(gpu.ACC.init(start))


def accumulate(total: Ref, left: Terms, right: Terms) -> None:
    """Add left @ right to `total`, without the product of the two low terms."""
    for (i, a), (j, b) in itertools.product(enumerate(left), enumerate(right)):
        if i + j < 2:
            gpu.wgmma(total, a, b)
    gpu.wgmma_wait(0)


def swizzled(columns: int, dtype: DTypeLike) -> tuple[Any, ...]:
    """Give the layout in shared memory that tensor cores read, and that has no bank conflicts."""
    bits = jax.dtypes.itemsize_bits(dtype)
    swizzle = gpu.find_swizzle(columns * bits)
    return gpu.TilingTransform((8, 8 * swizzle // bits)), gpu.SwizzleTransform(swizzle)


def along_rows(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Give the tile in which row i holds vector[i]."""
    return gpu.layout_cast(lax.broadcast_in_dim(vector, shape, (0,)), TENSOR_CORE)


def along_columns(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Give the tile in which column j holds vector[j]."""
    return gpu.layout_cast(lax.broadcast_in_dim(vector, shape, (1,)), TENSOR_CORE)


def zeros(shape: tuple[int, ...]) -> jax.Array:
    return gpu.layout_cast(jnp.zeros(shape, jnp.float32), TENSOR_CORE)


def read(ref: Ref, layout: Any = TENSOR_CORE) -> jax.Array:
    """Load from global memory, or from shared memory that is not swizzled."""
    return gpu.load(ref, layout=layout, optimized=False)


class Stream(NamedTuple):
    """An array in global memory, of which each step of a loop gets one block in shared memory."""

    source: Ref
    block: tuple[int | None, ...]  # None drops an axis
    place: Callable[[jax.Array], tuple[Any, ...]]  # from the step to the block's index
    is_swizzled: bool = False


def stream(step: Callable[..., Any], streams: Any, *, steps: Any, stages: int, carry: Any = ()) -> Any:
    """Loop `carry = step(number, blocks, carry)`, while the blocks of the next steps are on their way.

    `streams` is a tree of them, and `blocks` has the same structure.
    """
    flat, tree = jax.tree.flatten(streams, lambda node: isinstance(node, Stream))

    def body(index: tuple[jax.Array], *given: Any) -> Any:
        carry = step(index[0], jax.tree.unflatten(tree, given[:-1]), given[-1])
        gpu.commit_smem()  # our reads come before the copies that overwrite these blocks
        return carry

    def spec(each: Stream) -> gpu.BlockSpec:
        transforms = swizzled(each.block[-1] or 1, each.source.dtype) if each.is_swizzled else ()
        return gpu.BlockSpec(each.block, each.place, transforms=transforms)

    loop = gpu.emit_pipeline(
        body, grid=(steps,), in_specs=list(map(spec, flat)), max_concurrent_steps=stages, init_carry=carry
    )
    return loop(*(each.source for each in flat))


def floats(*shape: int) -> Any:
    """Give the type of a kernel's result."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def as_floats[T](tree: T) -> T:
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)


def launch(
    kernel: Callable[..., None],
    inputs: tuple[Any, ...],
    results: tuple[Any, ...],
    *,
    updated: Any = None,
    in_place: bool = False,
    scratch: Sequence[Any] = (),
    name: str,
    grid: dict[str, int],
) -> Any:
    """Call `kernel(*inputs, *results, *scratch)`, with a reference for each array, over a named grid.

    A tree of `updated` arrays is the last input and also the first result, in the same memory if `in_place`.
    """
    if updated is not None and in_place:
        refs, count = jax.tree.map(jax.new_ref, updated), len(inputs) + 1
        twice = lambda *args: kernel(*args[:count], *args[count - 1 :])  # noqa: E731
        others = launch(twice, (*inputs, refs), results, scratch=scratch, name=name, grid=grid)
        return jax.tree.map(jax.freeze, refs), *others
    if updated is not None:
        inputs, results = (*inputs, updated), (jax.tree.map(lambda x: floats(*x.shape), updated), *results)
    flat_inputs, flat_results = jax.tree.leaves(inputs), jax.tree.leaves(results)

    def flat_kernel(*refs: Any) -> None:
        count = len(flat_inputs) + len(flat_results)
        kernel(*jax.tree.unflatten(jax.tree.structure((*inputs, *results)), refs[:count]), *refs[count:])

    call = gpu.kernel(
        flat_kernel,
        out_type=flat_results,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
    )
    return jax.tree.unflatten(jax.tree.structure(results), call(*flat_inputs))
