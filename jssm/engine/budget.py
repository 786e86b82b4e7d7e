"""What an engine has room for, and the few shapes that its steps take."""

import numbers
from collections.abc import Hashable
from typing import NamedTuple

from jssm.kernels.paged_attention import PAGE
from jssm.kernels.partitioning import DATA
from jssm.layers.attention import Attention
from jssm.machine import agreed, beside, default_device, free_memory
from jssm.model import Model
from jssm.pytree import nodes_of
from jssm.states import abstract_state, bytes_of, caches_of

MOST_ROWS_ON_CPU, MOST_ROWS = 32, 256
"""A larger batch is no faster."""

IN_PLACE_TOKENS = 1, 4, 16, 64
"""The budgets of a CPU, below the model's chunk. Its matmuls skip padding, so few are enough."""

LANES = (16, 1, 16), (128, 2, 128), (512, 32, 32), (512, 8, 128), (1024, 8, 256), (1024, 1, 1024)
"""Elsewhere, for prompts: the tokens, the most pieces and the longest piece of each shape, cheapest first."""


class Shape(NamedTuple):
    """The size of one replica's step. See `Pieces`."""

    tokens: int
    singles: int
    lanes: int
    width: int


class Budget:
    """Rows and pages are counted for each replica, which is a place along the mesh's `data` axis."""

    def __init__(self, model: Model, batch_size: int | None, prefix_memory: int | None) -> None:
        for name, value, least in (("batch_size", batch_size, 1), ("prefix_memory", prefix_memory, 0)):
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= least):
                raise ValueError(f"{name} must be at least {least}, not {value!r:.40}")
        self.replicas = model.mesh.shape.get(DATA, 1) if model.mesh else 1
        with beside(model.norm):
            free, self.platform = free_memory(), default_device().platform
        memory = agreed(free) // 3  # a pool is held twice while it changes size
        self.prefix_memory = memory // 3 if prefix_memory is None else prefix_memory
        self.keeps_everything = prefix_memory is not None
        self.batch_size = batch_size or (MOST_ROWS_ON_CPU if self.platform == "cpu" else MOST_ROWS)

        state, windows = abstract_state(model, None, 1), [each.window for each in nodes_of(model, Attention)]
        token_bytes = bytes_of([(cache.keys, cache.values) for cache in caches_of(state)])
        self._row_bytes, self._page_bytes = bytes_of(state) - token_bytes, PAGE * token_bytes
        self.window = max(each or 0 for each in windows) if windows and all(windows) else None
        self._chunk = model.chunk_size

        row_bytes = self._row_bytes + 8 * model.vocabulary_size  # with what its penalties need
        fitting = max(memory // max(row_bytes + self._page_bytes, row_bytes * (1 + bool(token_bytes))), 1)
        wanted = -(-self.batch_size // self.replicas)
        self.most_rows = wanted if fitting >= wanted else power_of_two(fitting + 1) // 2
        self.most_pages = (
            max((memory - self.most_rows * row_bytes) // self._page_bytes, 1) if token_bytes else 1
        )
        self._memory, self._sampling_seen = memory, set[Hashable]()

    def pages(self, tokens: int) -> int:
        """Count the most pages that a sequence holds on its way to so many tokens."""
        if not self._page_bytes:
            return 0
        return -(-min(tokens, self.window + self._chunk + PAGE if self.window else tokens) // PAGE)

    def holds(self, rows: int, pages: int) -> bool:
        return rows <= self.most_rows and pages <= self.most_pages

    def state_bytes(self, tokens: int) -> int:
        return self._row_bytes + self.pages(tokens) * self._page_bytes

    def require_room(self, tokens: int) -> None:
        if self.pages(tokens) > self.most_pages or self.state_bytes(tokens) > 1.4 * self._memory:
            raise ValueError(self.no_room_for(tokens))

    def no_room_for(self, tokens: int) -> str:
        size = self.state_bytes(tokens)
        return f"{tokens:,} tokens need a state of {size:,} bytes, which memory has no room for"

    def specializes_for(self, sampling: Hashable) -> bool:
        """Say whether a CPU's step should hold only this sampling: so long as a lone row has had no other."""
        self._sampling_seen.add(sampling)
        return self.batch_size == len(self._sampling_seen) == 1

    def shapes_in_place(self, rows: int) -> list[Shape]:
        """List the shapes for kernels that take any pieces as they lie, smallest first."""
        widest = max(self._chunk, rows)
        sizes = [*(size for size in IN_PLACE_TOKENS if size < widest), widest]
        return [Shape(size, 0, min(size, rows), min(size, self._chunk)) for size in sizes]

    def shapes_in_lanes(self, rows: int, decodes: bool) -> list[Shape]:
        """List the shapes with a token for every row if any `decodes`, and lanes for the other pieces."""
        singles, shapes = rows * decodes, [Shape(rows, rows, 0, 1)] * decodes
        for tokens, lanes, width in LANES:
            if tokens < min(2 * singles, LANES[-1][0]):  # it would save too little to be worth compiling
                continue
            lanes, width = min(lanes, rows), min(width, self._chunk)
            shapes.append(Shape(singles + min(tokens, lanes * width, self._chunk), singles, lanes, width))
        return shapes


def power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()
