"""Feeding a model while recording and editing its sites."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from jssm.analysis.probe import probe_block, ssm_in
from jssm.analysis.sites import SCAN_SITES, Editing, Record, Recording, for_layer
from jssm.checks import Tokens, checked_input, checked_tokens
from jssm.kernels.pieces import Pieces, each_piece
from jssm.kernels.segments import Segments
from jssm.kernels.shapes import require_shape, zero_padding
from jssm.layers.base import Stream
from jssm.machine import require_memory
from jssm.model import Model, State
from jssm.passes import over_chunks
from jssm.pytree import is_traced, pytree
from jssm.sharding import with_auto_axes
from jssm.states import bytes_of, check_state, dtype_of, init_state, with_room

Records = tuple[Recording, ...]
Edits = tuple[Editing, ...]
Traces = dict[str, dict[int, Array]]


@pytree
class Run:
    """The last valid token's `logits`, every token's `hidden` vector, and `traces[name][layer]`."""

    state: State
    logits: Float[Array, " V"]
    hidden: Float[Array, "T d"]  # `model.logits` of it gives every token's
    traces: Traces  # each leads with the tokens, or the positions asked for


def recurrent_layers(model: Model) -> list[int]:
    """List the blocks that have a scan."""
    return [i for i, block in enumerate(model.blocks) if ssm_in(block)]


@jax.jit
@with_auto_axes
def rates(model: Model) -> dict[int, Array]:
    """Give each recurrent layer's A."""
    return {i: ssm.a for i, block in enumerate(model.blocks) if (ssm := ssm_in(block))}


def embed(model: Model, tokens: Tokens, dtype: DTypeLike = jnp.float32) -> Float[Array, "T d"]:
    """Give what the first block gets for these tokens, which `run` takes in their place."""
    return _embed(model, checked_tokens(model, tokens, ndim=1), np.int32(len(tokens)), dtype)


_embed = jax.jit(with_auto_axes(Model.embed), static_argnums=3)


def run(
    model: Model,
    state: State | None,
    inputs: Tokens,
    length: ArrayLike | None = None,
    *,
    segment_ids: Tokens | None = None,
    record: str | Recording | Iterable[str | Recording] = (),
    edit: Editing | Iterable[Editing] = (),
) -> Run:
    """`jssm.prefill` of token ids or of embeddings (T, d), from `state` or, if that is None, from the start.

    `record` takes sites' names or `Record`s, and `edit` takes `Edit`s. A record sees the edited value.
    Positions count from the first of `inputs`, also where `segment_ids` packs documents.
    Records hold zeros for padding.
    """
    if isinstance(model, Edited):
        raise TypeError("give run the model itself, and the edits as edit=")
    if not len(inputs):
        raise ValueError("there must be at least one token")
    fresh = state is None
    state = init_state(model, capacity=len(inputs)) if state is None else state
    if (
        isinstance(inputs, jax.Array | np.ndarray)
        and inputs.ndim == 2
        and jnp.issubdtype(inputs.dtype, jnp.floating)
    ):
        require_shape("the embeddings", jnp.asarray(inputs), (len(inputs), model.embedding.shape[1]))
        state, _, segments = checked_input(model, state, np.zeros(len(inputs), np.int32), length, segment_ids)
    else:
        state, inputs, segments = checked_input(model, state, inputs, length, segment_ids)
    check_state(model, state)
    wanted = [record] if isinstance(record, str | Recording) else record
    length = len(inputs) if length is None else length
    records = tuple(_within(Record(each) if isinstance(each, str) else each, length) for each in wanted)
    if len({each.name for each in records}) < len(records):
        raise ValueError("two records have one name: give each its own with name=")
    edits = (edit,) if isinstance(edit, Editing) else tuple(edit)
    _check_layers(model, records + edits)
    arguments = model, records, edits, state, inputs, segments
    size = bytes_of(_run.eval_shape(*arguments).traces)
    require_memory(size, "these records", "choose layers, or positions with at=, or pass reduce=")
    result = _run(*arguments)
    return dataclasses.replace(result, state=with_room(model, result.state)) if fresh else result


@pytree
class Edited(Model):
    """Its state has one more entry, last: the position of the next token."""

    edits: tuple[Editing, ...] = ()

    def empty_state(self, capacity: int | None, dtype: DTypeLike) -> State:
        return *super().empty_state(capacity, dtype), jnp.int32(0)

    def mix(self, state: State, h: Stream, segments: Segments) -> tuple[State, Stream]:
        if isinstance(segments, Pieces):
            end, positions = each_piece(_count, state[-1], h, segments)
        else:
            end, positions = _count(state[-1], h, segments)
        new_state, h, _ = _mix(self, (), self.edits, state[:-1], h, segments, positions)
        return (*new_state, end), h


def _count(start: Int[Array, ""], h: Stream, segments: Segments) -> tuple[Int[Array, ""], Int[Array, " T"]]:
    """Give the position after some tokens, and that of each."""
    return start + segments.length, start + jnp.arange(len(h), dtype=jnp.int32)


def edited(model: Model, *edits: Editing) -> Model:
    """Give a model that makes these edits in `step`, `prefill`, `forward` and `Engine`.

    Its state ends with the next token's position, so a plain one becomes `(*state, jnp.int32(position))`.
    """
    _check_layers(model, edits)
    fields: dict[str, Any] = vars(model) | {"edits": (*getattr(model, "edits", ()), *edits)}
    return Edited(**fields)


def _check_layers(model: Model, requests: Iterable[Recording | Editing]) -> None:
    for request in (each for each in requests if each.layers):
        layers = recurrent_layers(model) if request.site in SCAN_SITES else list(range(len(model.blocks)))
        if missing := [layer for layer in request.layers or () if layer not in layers]:
            raise ValueError(f"layer {missing[0]} has no site {request.site}: choose from {layers}")


def _within(record: Recording, length: ArrayLike) -> Recording:
    """Count negative positions from the last valid token."""
    if record.at is None:
        return record
    if not is_traced((record.at, length)) and np.any(
        (np.asarray(record.at) < -np.asarray(length)) | (np.asarray(record.at) >= length)
    ):
        raise ValueError(f"positions {record.at} are not all among the {length} tokens")
    return dataclasses.replace(record, at=jnp.where(record.at < 0, record.at + length, record.at))


def _mix(
    model: Model,
    records: Records,
    edits: Edits,
    state: State,
    h: Stream,
    segments: Segments,
    positions: Int[Array, " T"],
) -> tuple[State, Stream, Traces]:
    new_state = []
    traces: Traces = {record.name: {} for record in records}
    for layer, (block, block_state) in enumerate(zip(model.blocks, state, strict=True)):
        has_scan = ssm_in(block) is not None
        requests = for_layer(records, layer, has_scan), for_layer(edits, layer, has_scan)
        block_state, h, kept = probe_block(block, *requests, block_state, h, segments, positions)
        new_state.append(block_state)
        for name, values in kept.items():
            traces[name][layer] = values
    return tuple(new_state), h, traces


@jax.jit
@with_auto_axes
def _run(
    model: Model, records: Records, edits: Edits, state: State, inputs: Array, segments: Segments
) -> Run:
    dtype, chosen = dtype_of(state), [record.name for record in records if record.at is not None]
    Carry = tuple[State, Array, Traces]

    def feed(state: State, inputs: Array, segments: Segments, start: Array) -> tuple[State, Stream, Traces]:
        length = segments.length
        h = (
            model.embed(inputs, length, dtype)
            if inputs.ndim == 1
            else zero_padding(inputs.astype(dtype), length)
        )
        return _mix(model, records, edits, state, h, segments, _count(start, h, segments)[1])

    def advance(carry: Carry, inputs: Array, segments: Segments) -> tuple[Carry, tuple[Stream, Traces]]:
        state, start, totals = carry
        state, h, traces = feed(state, inputs, segments, start)
        totals = jax.tree.map(jnp.add, totals, {name: traces.pop(name) for name in chosen})
        return (state, start + len(h), totals), (h, traces)

    shapes = (
        jax.eval_shape(feed, state, inputs[:1], Segments(segments.length), jnp.int32(0))[2] if chosen else {}
    )
    zeros = {name: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes[name]) for name in chosen}
    (state, _, totals), (hidden, traces) = over_chunks(
        model, advance, (state, jnp.int32(0), zeros), inputs, segments
    )
    hidden = zero_padding(hidden, segments.length)
    return Run(state, model.logits(hidden[segments.length - 1]), hidden, traces | totals)
