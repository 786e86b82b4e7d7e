"""Attention for pieces over their pages, with the very arithmetic of attention over one cache."""

import jax.numpy as jnp

from jssm.kernels.cpu.coverage import covers_attention
from jssm.kernels.cpu.ops.attention import KEYS, ROWS, absorber, begin, finisher, from_tiles, in_tiles
from jssm.kernels.cpu.runtime.ffi import Launch, Task, launch
from jssm.kernels.cpu.runtime.memory import address, poke
from jssm.kernels.cpu.simd.host import LANES
from jssm.kernels.cpu.simd.macros import Ref
from jssm.kernels.cpu.simd.vectors import load, part, scratch, shape, store
from jssm.kernels.paged_attention import PAGE, Inputs, Pages, Result
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.shapes import where_tokens

FEW = 64
"""Up to this many tokens are likely to be of different pieces, which gain nothing from wide tiles."""

FIRST, LENGTH, POSITION, OLDEST, ORDINAL = range(5)  # a line of the table. The last two are of its first page


def paged_attention(
    weights: None, pages: Pages, inputs: Inputs, *, window: int, compute_dtype: str | None, in_place: bool
) -> Result:
    (q, k, v, pieces), (_, groups, _, width) = inputs, pages.keys.shape
    if not covers_attention(width):
        raise UncoveredError
    oldest, following, lanes = pieces.pages.oldest, pieces.pages.following, LANES * (1 + (len(q) > FEW))
    fields = pieces.firsts, pieces.lengths, pieces.positions, oldest, pieces.pages.ordinals[oldest]
    table, (piece_of, _, is_real) = jnp.stack(fields, axis=1), pieces.locate(len(q))

    how = Launch(groups, 2 * k.size, [pages.keys, pages.values], {0: 0, 1: 1})
    keys, values = launch(_write_pages, how, pages.keys, pages.values, k, v, table, following)
    queries, query_steps = in_tiles(q, groups, lanes)
    how = Launch(groups * len(query_steps), 2 * q.size * PAGE, [queries])
    operands = queries, query_steps, keys, values, table, following, piece_of, jnp.array([window], jnp.int32)
    (y,) = launch(_attend_pages, how, *operands, width=width, lanes=lanes)
    return Pages(keys, values), where_tokens(is_real, from_tiles(y, q.shape))


def _write_pages() -> Task:
    def task(group: int, buffers: tuple[Ref, ...]) -> None:
        _, _, new_keys, new_values, table, following, keys, values = buffers
        for piece in range(shape(table)[0]):
            page, ordinal = load(table, (piece, OLDEST)), load(table, (piece, ORDINAL))
            for offset in range(load(table, (piece, LENGTH))):
                step, position = load(table, (piece, FIRST)) + offset, load(table, (piece, POSITION)) + offset
                while ordinal < position // PAGE:
                    page, ordinal = load(following, page), ordinal + 1
                for d in range(0, shape(keys)[3], ROWS):
                    at = page, group, position % PAGE, d
                    store(keys, at, load(new_keys, (step, group, d), 1, ROWS))
                    store(values, at, load(new_values, (step, group, d), 1, ROWS))

    return task


def _attend_pages(width: int, lanes: int) -> Task:
    absorb, finish, softmax_rows = absorber(width, lanes), finisher(width, lanes), width + 2

    def task(index: int, buffers: tuple[Ref, ...]) -> None:
        queries, query_steps, cached_keys, cached_values, table, following, piece_of, windows, y = buffers
        tiles, window = shape(queries)[1], load(windows, 0)
        group, tile = index // tiles, index % tiles
        asking = part(queries, (group, tile, 0, 0), width, lanes)
        steps, earliest = load(query_steps, (tile, 0), 1, lanes), load(query_steps, (tile, 0))
        latest = shape(piece_of)[0] - 1 if tile == tiles - 1 else load(query_steps, (tile, lanes - 1))
        softmax = scratch(softmax_rows, lanes)
        keys, values = address(scratch(KEYS, 2), (0, 0)), address(scratch(KEYS, 2), (0, 0))

        for piece in range(load(piece_of, earliest), load(piece_of, latest) + 1):
            start = load(table, (piece, FIRST))
            low, high = max(start, earliest), min(start + load(table, (piece, LENGTH)), latest + 1)
            if low >= high:
                continue
            position = load(table, (piece, POSITION)) - start  # of step 0, were it in this piece
            oldest, end = max(position + low - window, 0), position + high
            page, ordinal = load(table, (piece, OLDEST)), load(table, (piece, ORDINAL))
            begin(softmax)
            for boundary in range(oldest // KEYS * KEYS, end, KEYS):
                first = max(boundary, oldest)
                block = min(boundary + KEYS, end) - first
                while ordinal < first // PAGE:
                    page, ordinal = load(following, page), ordinal + 1
                for key in range(-(-block // ROWS) * ROWS):
                    at = page, group, first % PAGE + min(key, block - 1), 0
                    poke(keys, key, address(cached_keys, at))
                    poke(values, key, address(cached_values, at))
                absorb(softmax, asking, keys, values, block, steps - (first - position), window)
            finish(part(y, (group, tile, 0, 0), width, lanes), softmax, (steps >= low) & (steps < high))

    return task
