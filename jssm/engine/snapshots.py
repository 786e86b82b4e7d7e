"""Between a state as users hold it, with one cache for each attention layer, and a row with its pages."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from jssm.engine.budget import power_of_two
from jssm.engine.pool import ELSEWHERE, Row, Saved
from jssm.engine.requests import Job
from jssm.forks import require_own_runtime
from jssm.formats.states import Snapshot, load_snapshot
from jssm.kernels import Cache
from jssm.kernels.paged_attention import PAGE, Pages
from jssm.machine import to_host
from jssm.model import Model, State
from jssm.pytree import map_nodes
from jssm.sharding import on_auto_mesh, placed_beside
from jssm.states import abstract_state, caches_of, check_state

ROOM = 64
"""Tokens that a kept state can take from `step` or `prefill`, at least."""


def with_snapshot(model: Model, settings: dict[str, Any]) -> dict[str, Any]:
    """Give settings whose `state`, which may be a file, a state or a snapshot, is a checked snapshot."""
    require_own_runtime()
    if (start := settings.get("state")) is None:
        return dict(settings)
    if isinstance(start, str | os.PathLike):
        start = load_snapshot(start, model)
    start = Snapshot.of(start, model)
    check_state(model, start.state, dtype=np.float32)
    state = on_auto_mesh(start.state)
    # Prompts that share a snapshot must see one object.
    return settings | {"state": start if state is start.state else dataclasses.replace(start, state=state)}


def resuming(start: Snapshot, tokens: np.ndarray) -> Job:
    if not len(tokens) and start.logits is None:
        raise ValueError("the prompt is empty, and this state does not say what comes next: give some text")
    caches = caches_of(start.state)
    before = int(np.max(caches[0].position)) if caches else 0
    if any(before > (cache.capacity or before) for cache in caches):
        raise ValueError("this state has run past its capacity, and holds no result")
    return Job(tokens, start=start, before=before, default_seed=start.default_seed)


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
