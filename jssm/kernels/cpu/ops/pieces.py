"""Running a kernel of one sequence on each of some `Pieces`, with every state updated where it lies."""

import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.runtime.memory import address, ask_for_huge_pages
from jssm.kernels.cpu.simd.compiler import inlined
from jssm.kernels.cpu.simd.macros import Ref, Tile, macro
from jssm.kernels.cpu.simd.vectors import load, part, shape
from jssm.kernels.pieces import Pieces
from jssm.kernels.segments import CONTINUED

Kind = Literal["whole", "row", "tokens", "table"]
"""What a piece gets of a buffer: all of it, its row, its tokens, or its line of the table as `bounds`."""

ROW, FIRST, SPAN, BOUNDS = range(4)  # a line of the table. The span is the piece and any padding after it
USED, TASKS = range(2)  # its last line: the pieces up to the last that has tokens, and the tasks of each

LARGE = 1 << 22
"""Bytes from which an array gets huge pages, as in NumPy. Faulting in small ones would cost whole steps."""


def as_table(pieces: Pieces, steps: int, tasks: int) -> jax.Array:
    counts = jnp.arange(1, len(pieces.rows) + 1, dtype=jnp.int32)
    used = jnp.where(pieces.lengths > 0, counts, 1).max()
    spans = jnp.where(counts < used, jnp.roll(pieces.firsts, -1), steps) - pieces.firsts
    document = jnp.where(pieces.is_new, 0, CONTINUED)
    lines = jnp.stack([pieces.rows, pieces.firsts, spans, pieces.lengths, document], axis=1)
    return jnp.concatenate([lines, jnp.array([[used, tasks, 0, 0, 0]])]).astype(jnp.int32)


def for_each_piece(of_one: Task, kinds: Sequence[Kind], tokens: int = 1 << 30) -> Task:
    """Make a task of that for one sequence, which has the table's count of tasks for each run of `tokens`.

    It is launched that many times for each piece that the table has room for.
    """
    inner, table_index = inlined(of_one), kinds.index("table")

    @macro
    def table_in(buffers: tuple[Ref, ...]) -> Ref:
        return buffers[table_index]

    @macro
    def parts_for(piece: Tile, buffers: tuple[Ref, ...]) -> tuple[Ref, ...]:
        row, first, span = (load(buffers[table_index], (piece, field)) for field in (ROW, FIRST, SPAN))

        def own(buffer: Ref, kind: Kind) -> Ref:
            rest = buffer.shape[1:]
            if kind == "row":
                return part(buffer, (row, *[0] * len(rest)), *rest)
            if kind == "tokens":
                return part(buffer, (first, *[0] * len(rest)), span, *rest)
            return part(buffer, (piece, BOUNDS), 2) if kind == "table" else buffer

        return tuple(map(own, buffers, kinds))

    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        table = table_in(buffers)
        room = shape(table)[0] - 1
        used, tasks = load(table, (room, USED)), load(table, (room, TASKS))
        # Spread over all indices, so that each thread's share is an even run of neighbours.
        for item in range(index * used // room, (index + 1) * used // room):
            piece = item // tasks
            for own in range(item % tasks, tasks * -(-load(table, (piece, SPAN)) // tokens), tasks):
                inner(own, parts_for(piece, buffers))

    return task


def untouched(shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Give float32 arrays that nothing has written, so that only the parts that come into use take memory."""

    def one(number: int, shape: tuple[int, ...]) -> jax.Array:
        how = Launch(1, 0, [jax.ShapeDtypeStruct((math.prod(shape),), jnp.float32)])
        # With equal operands, XLA would make one array and copy it.
        return launch(_write_nothing, how, jnp.array([number], jnp.int32))[0].reshape(shape)

    return [one(*each) for each in enumerate(shapes)]


def _write_nothing() -> Task:
    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        _, array = buffers
        if 4 * shape(array)[0] >= LARGE:
            ask_for_huge_pages(address(array, 0), 4 * shape(array)[0])

    return task
