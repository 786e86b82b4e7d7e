"""Recording over many texts, which lie end to end in chunks of one size."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Int
from tqdm.auto import tqdm

from jssm.analysis.running import (
    AnyEdits,
    AnyRecords,
    Edits,
    Records,
    Traces,
    checked_requests,
    probe_blocks,
    require_room_for,
)
from jssm.analysis.sites import Recording
from jssm.calls import in_bucket
from jssm.checks import Tokens, checked_tokens
from jssm.kernels.segments import Segments
from jssm.machine import to_host
from jssm.model import Model, State
from jssm.sharding import with_auto_axes
from jssm.states import dtype_of, init_state, overflow

HostTraces = dict[str, dict[int, np.ndarray]]


class _Stream(NamedTuple):
    """All texts end to end. A place is an index into `tokens`."""

    tokens: Int[np.ndarray, " total"]
    edges: Int[np.ndarray, " texts+1"]  # the place where each text starts, and the last one's end


def run_texts(
    model: Model,
    texts: Iterable[Tokens],
    record: AnyRecords,
    *,
    edit: AnyEdits = (),
    progress: bool = True,
) -> Iterator[HostTraces]:
    """Give each text's `traces[name][layer]` in turn, in NumPy, as `run` would from the empty state.

    `texts` are lists of token ids, which are packed with no padding. Positions count within each text, so
    `at=-1` is its last token. The records of only one text and two chunks are held at a time.
    A pattern's `reduce` also sees columns of zeros, up to the power of two that holds the longest text.
    `progress` shows a bar on a terminal or in a notebook.
    """
    records, edits = checked_requests(model, record, edit)
    if not records:
        raise ValueError("there must be at least one record")
    if not len((stream := _joined(model, texts)).tokens):
        return iter(())
    lengths, size = np.diff(stream.edges), model.chunk_size
    longest = int(lengths.max())
    if longest > (model.max_length or longest):
        raise ValueError(f"text {lengths.argmax()}'s {overflow(model, longest, None)}")
    state = init_state(model, capacity=1 << (longest - 1).bit_length())  # a power of two, to compile seldom
    selections = {each.name: _Selection(each, stream, size) for each in records}

    def operands(first: int) -> tuple[Records, Edits, np.ndarray, Segments, np.ndarray]:
        places = first + np.arange(size)
        positions = places - stream.edges[np.searchsorted(stream.edges, places, side="right") - 1]
        own = stream.tokens[first : first + size]
        tokens, segments = in_bucket(own, positions == 0, slice(0, len(own)), size)  # type: ignore[arg-type]
        chosen = tuple(each.for_chunk(first) for each in selections.values())
        return chosen, edits, tokens, segments, positions.astype(np.int32)

    for name, shapes in _run_chunk.eval_shape(model, state, *operands(0))[1].items():
        # Two chunks, and a text both in pieces and joined.
        require_room_for(shapes, copies=2 + 2 * selections[name].chunks_for(longest))

    def chunks(state: State) -> Iterator[HostTraces]:
        """The device works on the next chunk while the caller has this one."""
        state, ready = _run_chunk(model, state, *operands(0))
        for first in range(size, len(stream.tokens), size):
            state, following = _run_chunk(model, state, *operands(first))
            yield to_host(ready)
            ready = following
        yield to_host(ready)

    return _by_text(chunks(state), stream, selections, size, progress)


def _joined(model: Model, texts: Iterable[Tokens]) -> _Stream:
    checked = []
    for number, text in enumerate(texts):
        if isinstance(text, int | np.integer):
            raise TypeError("texts must be lists of token ids, so one text is [[1, 2]]")
        try:
            checked.append(checked_tokens(model, text, ndim=1))
        except (TypeError, ValueError) as error:
            raise type(error)(f"text {number} must be a list of the model's token ids: {error}") from None
        if not len(text):
            raise ValueError(f"text {number} is empty, and needs at least one token")
    return _Stream(np.concatenate([np.zeros(0, np.int32), *checked]), np.cumsum([0, *map(len, checked)]))


class _Selection:
    """The places that one record keeps. A chunk's result has a row for each of its own, in order."""

    def __init__(self, record: Recording, stream: _Stream, size: int) -> None:
        self.record, self.size, self.lengths = record, size, np.diff(stream.edges)
        if record.at is None:
            return
        at, lengths = np.asarray(record.at)[None], self.lengths[:, None]
        if len(short := np.flatnonzero(((at < -lengths) | (at >= lengths)).any(axis=1))):
            count = lengths[short[0], 0]
            raise ValueError(f"positions {record.at} are not all among the {count} tokens of text {short[0]}")
        self.by_text = stream.edges[:-1, None] + at % lengths
        self.places = np.unique(self.by_text)
        self.most_rows = int(np.bincount(self.places // size, minlength=1).max())

    def chunks_for(self, tokens: int) -> float:
        """Say how many chunks' worth of rows a text can have."""
        return (
            tokens / self.size if self.record.at is None else self.by_text.shape[1] / max(self.most_rows, 1)
        )

    def rows(self, first: int, start: int, end: int) -> slice:
        """Give the rows, in the chunk at `first`, for the places from `start` to `end`."""
        if self.record.at is not None:
            first, start, end = np.searchsorted(self.places, [first, start, end])
        return slice(start - first, end - first)

    def for_chunk(self, first: int) -> Recording:
        if self.record.at is None:
            return self.record
        own = self.places[self.rows(0, first, first + self.size)] - first
        at = np.pad(own, (0, self.most_rows - len(own)), constant_values=-1)  # which no token has
        return dataclasses.replace(self.record, at=at.astype(np.int32))  # type: ignore[arg-type]

    def of_text(self, text: int, *pieces: np.ndarray) -> np.ndarray:
        """Join a text's rows, in the order that the record lists its positions."""
        is_pattern = self.record.site == "pattern" and self.record.reduce is None
        columns = self.lengths[text] if is_pattern else None  # the others are for longer texts
        rows = np.concatenate([piece[..., :columns] for piece in pieces])
        return rows if self.record.at is None else rows[np.unique_inverse(self.by_text[text]).inverse_indices]


def _by_text(
    chunks: Iterator[HostTraces],
    stream: _Stream,
    selections: dict[str, _Selection],
    size: int,
    progress: bool,
) -> Iterator[HostTraces]:
    total, text = len(stream.tokens), 0
    pieces: dict[str, list[dict[int, np.ndarray]]] = {name: [] for name in selections}
    with tqdm(total=total, unit="token", unit_scale=True, disable=None if progress else True) as bar:
        for first, traces in zip(range(0, total, size), chunks, strict=True):
            start, last = first, min(first + size, total)
            bar.update(last - first)
            while start < last:
                end = min(stream.edges[text + 1], last)
                for name, selection in selections.items():
                    rows = selection.rows(first, start, end)
                    pieces[name].append({layer: values[rows] for layer, values in traces[name].items()})
                if end == stream.edges[text + 1]:
                    yield {
                        name: jax.tree.map(functools.partial(selection.of_text, text), *pieces[name])
                        for name, selection in selections.items()
                    }
                    text, pieces = text + 1, {name: [] for name in selections}
                start = end


@functools.partial(jax.jit, donate_argnames="state")
@with_auto_axes
def _run_chunk(
    model: Model,
    state: State,
    records: Records,
    edits: Edits,
    tokens: Int[Array, " T"],
    segments: Segments,
    positions: Int[Array, " T"],
) -> tuple[State, Traces]:
    """Records go by the index in the chunk, and edits by the `positions` in the texts."""
    edits = tuple(
        dataclasses.replace(each, function=Partial(_edit_in_text, each.function, positions)) for each in edits
    )
    h, indices = (
        model.embed(tokens, segments.length, dtype_of(state)),
        jnp.arange(len(tokens), dtype=jnp.int32),
    )
    state, _, traces = probe_blocks(model, records, edits, state, h, segments, indices)
    return state, traces


def _edit_in_text(function: Partial, positions: Array, value: Array, index: Array) -> Array:
    return function(value, positions[index])
