"""Every check that can be made on a call's inputs, as far as they are not traced."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jssm.forks import require_own_runtime
from jssm.kernels.segments import Segments
from jssm.model import Model, State
from jssm.pytree import is_traced
from jssm.states import as_state, caches_of, overflow

Tokens = jax.Array | np.ndarray | Sequence[int]

Integers = Any
"""A NumPy array of int32, or a tracer of one."""


def checked_input(
    model: Model,
    state: State,
    tokens: Tokens | ArrayLike,
    length: ArrayLike | None = None,
    segment_ids: Tokens | None = None,
    ndim: int = 1,
) -> tuple[State, Integers, Segments]:
    """Give the inputs as the bodies take them."""
    ids, state = checked_tokens(model, tokens, ndim, length), as_state(state)
    starts = None if segment_ids is None else _starts(segment_ids, ids.size)
    if is_traced((length, starts)):
        return (
            state,
            ids,
            Segments.of(ids.size, length if is_traced(length) else _count(length, ids.size), starts),
        )
    count = _count(length, ids.size)
    starts = None if starts is None else starts & (np.arange(ids.size) < count)
    _require_room(model, state, count, starts)
    return state, ids, Segments(np.int32(count), starts)  # type: ignore[arg-type]


def checked_tokens(model: Model, tokens: object, ndim: int, length: ArrayLike | None = None) -> Integers:
    require_own_runtime()
    if not isinstance(model, Model):
        raise TypeError(f"the first argument must be a model, not a {type(model).__name__}")
    model.require_weights()
    ids = _as_array(tokens)
    if ids.size and not np.issubdtype(ids.dtype, np.integer):
        found = "text: encode it with the tokenizer" if ids.dtype.kind in "US" else ids.dtype
        raise TypeError(f"token ids must be integers, not {found}")
    if ids.ndim != ndim:
        raise ValueError(
            f"expected {('one token', 'one sequence')[ndim]}, not shape {ids.shape}: batch with jax.vmap"
        )
    if not is_traced((ids, length)):
        fed = ids.ravel()[: _count(length, ids.size)]
        if (unknown := fed[(fed < 0) | (fed >= model.vocabulary_size)]).size:
            raise ValueError(f"token id {unknown[0]} is outside the vocabulary of {model.vocabulary_size}")
    return ids.astype(np.int32)


def _as_array(values: object) -> Integers:
    return jnp.asarray(values) if is_traced(values) else np.asarray(values)


def _starts(segment_ids: Tokens, steps: int) -> Integers:
    """Say which tokens start a document."""
    ids = _as_array(segment_ids)
    if ids.size and not np.issubdtype(ids.dtype, np.integer):
        raise TypeError(f"segment_ids must be integers, not {ids.dtype}")
    if ids.shape != (steps,):
        raise ValueError(
            f"segment_ids has shape {ids.shape}, but needs one id for each of the {steps} tokens"
        )
    return ids != (jnp if is_traced(ids) else np).concatenate([ids[:1], ids[:-1]])


def _count(length: ArrayLike | None, steps: int) -> int:
    if length is None:
        return steps
    count = np.asarray(length)
    if count.ndim or not np.issubdtype(count.dtype, np.integer) or not 0 <= count <= steps:
        raise ValueError(f"length must be an integer from 0 to {steps}, not {length}")
    return int(count)


def _require_room(model: Model, state: State, count: int, starts: np.ndarray | None) -> None:
    """Refuse a document that its cache cannot take."""
    cache = next((cache for each in state for cache in caches_of(each) if cache.capacity), None)
    if cache and cache.capacity and not is_traced(cache.position):
        firsts = [-np.max(np.asarray(cache.position)), *([] if starts is None else np.flatnonzero(starts))]
        if (longest := int(np.diff([*firsts, count]).max())) > cache.capacity:
            raise ValueError(overflow(model, longest, cache.capacity))
