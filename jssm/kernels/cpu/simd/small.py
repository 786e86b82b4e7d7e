"""Operations on matrices small enough for the nearest cache, whose sizes are whole vectors."""

import functools
from collections.abc import Callable

from jssm.kernels.cpu.simd.compiler import inlined
from jssm.kernels.cpu.simd.host import ACCUMULATORS, LANES
from jssm.kernels.cpu.simd.macros import Ref
from jssm.kernels.cpu.simd.vectors import fma, full, load, load_column, shape, store, transpose

ROWS = min(ACCUMULATORS // 2, LANES)


@inlined
def clear(out: Ref) -> None:
    for i in range(shape(out)[0]):
        for lane in range(0, shape(out)[1], LANES):
            store(out, (i, lane), full(0, 1, LANES))


@inlined
def copy_rows(out: Ref, source: Ref, first: int, column: int, count: int) -> None:
    """Copy `count` rows from `first` on, then zeros."""
    for i in range(shape(out)[0]):
        for lane in range(0, shape(out)[1], LANES):
            store(
                out,
                (i, lane),
                load(source, (first + i, column + lane), 1, LANES) if i < count else full(0, 1, LANES),
            )


@inlined
def copy_transposed(out: Ref, source: Ref) -> None:
    for i in range(0, shape(source)[0], LANES):
        for j in range(0, shape(source)[1], LANES):
            store(out, (j, i), transpose(load(source, (i, j), LANES, LANES)))


@inlined
def scale_rows(out: Ref, source: Ref, factors: Ref) -> None:
    for i in range(shape(out)[0]):
        for lane in range(0, shape(out)[1], LANES):
            store(out, (i, lane), load(source, (i, lane), 1, LANES) * load(factors, i))


@functools.cache
def multiplier(lanes: int, transposed: bool = False) -> Callable[..., None]:
    """Make a matmul for results whose width is a multiple of `lanes`."""

    @inlined
    def multiply(out: Ref, kept: float, start: Ref, left: Ref, right: Ref) -> None:
        """out = kept start + left right, or the same with the transpose of `left`."""
        for i in range(0, shape(out)[0], ROWS):
            for lane in range(0, shape(out)[1], lanes):
                sums = load(start, (i, lane), ROWS, lanes) * kept
                for k in range(shape(right)[0]):
                    column = load_column(left, (k, i), ROWS) if transposed else load(left, (i, k), ROWS, 1)
                    sums = fma(column, load(right, (k, lane), 1, lanes), sums)
                store(out, (i, lane), sums)

    return multiply
