"""Between a state as users hold it, with one cache for each attention layer, and a row with its pages."""

from typing import Any

import jax
import numpy as np

from jssm.engine.budget import power_of_two
from jssm.engine.pool import ELSEWHERE, Row, Saved
from jssm.kernels import Cache
from jssm.kernels.paged_attention import PAGE, Pages
from jssm.machine import to_host
from jssm.model import Model, State
from jssm.pytree import map_nodes
from jssm.sharding import placed_beside
from jssm.states import abstract_state, caches_of

ROOM = 64
"""Tokens that a kept state can take from `step` or `prefill`, at least."""


def in_pages(model: Model, state: State) -> Saved:
    """Cut a state's caches into pages, on the host."""
    last: Any = np.zeros(model.embedding.shape[1], np.float32)
    row, caches = Row(map_nodes(lambda _: ELSEWHERE, state, Cache), last), to_host(caches_of(state))
    if not caches:
        return Saved(row, [], 0)
    end = int(caches[0].position)
    skipped = max(end - max(cache.keys.shape[1] for cache in caches), 0) // PAGE

    def page(ordinal: int, cache: Cache) -> Pages:
        # A slot that is not yet filled, or has been written over, is never seen.
        slots = np.arange(ordinal * PAGE, (ordinal + 1) * PAGE) % cache.keys.shape[1]
        return _as_pages(cache.keys[:, slots], cache.values[:, slots])

    ordinals = range(skipped, -(-end // PAGE))
    return Saved(row, [[page(ordinal, cache) for cache in caches] for ordinal in ordinals], skipped)


def as_state(model: Model, saved: Saved, end: int) -> State:
    """Join the pages of a sequence that has had `end` tokens."""
    likes = caches_of(abstract_state(model, None, max(power_of_two(end + ROOM), PAGE)))
    pages = to_host(saved.pages)

    def joined(parts: list[Any], like: Any) -> np.ndarray:
        whole = np.zeros(like.shape, like.dtype)
        positions = np.arange(max(end - like.shape[1], 0), end)
        if parts:
            held = np.concatenate(parts, axis=1)
            whole[:, positions % like.shape[1]] = held[:, positions - saved.skipped * PAGE]
        return whole

    def cache(layer: int, like: Cache) -> Cache:
        keys: Any = joined([page[layer].keys for page in pages], like.keys)
        values: Any = joined([page[layer].values for page in pages], like.values)
        position: Any = np.int32(end)
        return Cache(keys, values, position, like.sliding)

    caches = (cache(*each) for each in enumerate(likes))
    return _placed(model.norm, map_nodes(lambda _: next(caches), saved.row.state, Pages))


_as_pages = jax.jit(Pages.of)
_placed = jax.jit(placed_beside)
