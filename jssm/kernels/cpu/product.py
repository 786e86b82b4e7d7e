"""`kernels.matrix.product`, tuned.

A task multiplies one panel by a block of tokens, in register tiles with a row for each token and a lane
for each output. Quantized weights are never expanded in memory: the input is rounded to integers, whose
dot instructions do two or four times the work of float32's.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jssm.kernels.cpu import simd
from jssm.kernels.cpu.ffi import Launch, Task, launch
from jssm.kernels.cpu.host import PREFETCH
from jssm.kernels.cpu.macros import Ref, Tile, macro
from jssm.kernels.cpu.plans import BLOCK, Plan, share, tile_lanes, tile_rows
from jssm.kernels.cpu.quantized_product import quantized_product
from jssm.kernels.cpu.rounding import round_tokens
from jssm.kernels.cpu.simd import ending_in, fma, full, load, prefetch, shape, store
from jssm.kernels.dispatch import UncoveredError
from jssm.kernels.layouts import PANEL
from jssm.kernels.matrix import Matrix


def product(matrix: Matrix, state: None, x: jax.Array, *, in_place: bool) -> Any:
    if x.dtype != jnp.float32 or x.size == 0:
        raise UncoveredError
    tokens, panels = x.reshape(-1, x.shape[-1]), len(matrix.data)
    rows = tile_rows(len(tokens))
    result = jax.ShapeDtypeStruct((-(-len(tokens) // rows) * rows, panels * PANEL), x.dtype)
    how = Launch(-(-len(tokens) // BLOCK) * panels, x.size * panels * PANEL, [result])

    if matrix.layout is None:
        (y,) = launch(_float_product, how, matrix.data, tokens, dtype=matrix.data.dtype.name, rows=rows)
    else:
        plan = Plan.choose(matrix.layout, matrix.activation_bits, len(tokens))
        (y,) = launch(quantized_product, how, matrix.data, *round_tokens(tokens, plan), plan=plan)
    return state, y[: len(tokens), : matrix.shape[0]].reshape(*x.shape[:-1], -1)


def float_rows(data: jax.Array, state: None, rows: jax.Array, *, in_place: bool) -> Any:
    """XLA's own gather would first widen the whole of a bfloat16 matrix."""
    if data.dtype != jnp.bfloat16 or data.shape[2:] != (PANEL,):
        raise UncoveredError
    result = jax.ShapeDtypeStruct((rows.size, data.shape[1]), data.dtype)
    how = Launch(rows.size, result.size, [result])
    (taken,) = launch(_float_rows, how, data, jnp.clip(rows.ravel(), 0, len(data) * PANEL - 1))
    return state, taken.reshape(*rows.shape, -1)


def _float_rows() -> Task:
    def task(index: int, buffers: Any) -> None:
        data, rows, taken = buffers
        row = load(rows, index)
        for k in range(shape(data)[1]):
            store(taken, (index, k), load(data, (row // PANEL, k, row % PANEL)))

    return task


def _float_product(dtype: str, rows: int) -> Task:
    lanes = tile_lanes(rows)
    convert = {"float16": simd.from_float16, "bfloat16": simd.from_bfloat16}.get(dtype, lambda x: x)
    column_bytes = PANEL * jnp.dtype(dtype).itemsize

    @macro
    def add_columns(total: Tile, weights: Ref, x: Ref, at: Any, k: Tile, count: int) -> Tile:
        panel, token, lane = at
        prefetch(weights, (panel, k, 0), PREFETCH, count * column_bytes)
        terms = [
            (
                convert(load(weights, (panel, k + i, lane), 1, lanes)),
                load(x, (token, k + i), rows, 1, x.shape[0]),
            )
            for i in range(count)
        ]
        for weight, inputs in terms:
            total = fma(weight, inputs, total)
        return total

    def task(index: int, buffers: Any) -> None:
        weights, x, y = buffers
        weights, columns = ending_in(weights, PANEL), shape(x)[1]
        panel, first, end = share(index, weights, y)
        for token in range(first, end, rows):
            for lane in range(0, PANEL, lanes):
                total = full(0, rows, lanes)
                for k in range(0, columns - 3, 4):
                    total = add_columns(total, weights, x, (panel, token, lane), k, 4)
                for k in range(columns // 4 * 4, columns):
                    total = add_columns(total, weights, x, (panel, token, lane), k, 1)
                store(y, (token, panel * PANEL + lane), total)

    return task
