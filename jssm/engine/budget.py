"""How many sequences, with how much attention cache, an engine has room for."""

import functools

from jssm.kernels.partitioning import DATA
from jssm.machine import agreed, beside, default_device, free_memory
from jssm.model import Model
from jssm.states import abstract_state, bytes_of, caches_of

LEAST_CAPACITY = 256

MOST_ROWS_ON_CPU, MOST_ROWS = 32, 256
"""A larger batch is no faster."""


class Budget:
    """Capacities and batch sizes are powers of two or limits, so that few shapes are ever compiled."""

    def __init__(self, model: Model, batch_size: int | None, prefix_memory: int | None) -> None:
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        if prefix_memory is not None and prefix_memory < 0:
            raise ValueError(f"prefix_memory must be 0 or more, not {prefix_memory}")
        shape = functools.partial(abstract_state, model, None)
        self.row_bytes = functools.cache(lambda capacity: bytes_of(shape(capacity)))
        replicas = model.mesh.shape.get(DATA, 1) if model.mesh else 1
        with beside(model.norm):
            free, self.platform = free_memory(), default_device().platform
        self._memory = agreed(free) * replicas // 3  # a batch is held twice while it changes size
        self.prefix_memory = self._memory // 3 if prefix_memory is None else prefix_memory
        self.most_rows = batch_size or (MOST_ROWS_ON_CPU if self.platform == "cpu" else MOST_ROWS)
        self._most_slots = max((cache.keys.shape[-2] for cache in caches_of(shape(2**30))), default=1)

    def capacity(self, tokens: int) -> int:
        return min(max(power_of_two(tokens), LEAST_CAPACITY), self._most_slots)

    def rows(self, capacity: int) -> int:
        fitting = max(self._memory // self.row_bytes(capacity), 1)
        return self.most_rows if fitting >= self.most_rows else power_of_two(fitting + 1) // 2

    def require_room(self, tokens: int) -> None:
        if (needed := self.row_bytes(self.capacity(tokens))) > 1.4 * self._memory:
            raise ValueError(
                f"{tokens:,} tokens need a state of {needed:,} bytes, which memory has no room for"
            )


def power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()
