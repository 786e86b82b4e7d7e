"""Feeding a model while recording and editing its sites."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from jssm.analysis.probed import probe_block, sites_of, ssm_in
from jssm.analysis.sites import Editing, Record, Recording, for_layer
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
AnyRecords = str | Recording | Iterable[str | Recording]
AnyEdits = Editing | Iterable[Editing]


@pytree
class Run:
    """The last valid token's `logits`, every token's `hidden` vector, and `traces[name][layer]`."""

    state: State
    logits: Float[Array, " V"]
    hidden: Float[Array, "T d"]  # before the final norm; `model.logits` of it gives every token's
    traces: Traces  # each leads with the tokens, or the positions asked for


def layers_with(model: Model, site: str) -> list[int]:
    """List the blocks that have a site."""
    known = Record(site).site
    return [layer for layer, block in enumerate(model.blocks) if known in sites_of(block)]


def recurrent_layers(model: Model) -> list[int]:
    """List the blocks that have a scan."""
    return layers_with(model, "state")


@jax.jit
@with_auto_axes
def rates(model: Model) -> dict[int, Array]:
    """Give each recurrent layer's A, by its number from either end."""
    count = len(model.blocks)
    return {i: ssm.a for i in range(-count, count) if (ssm := ssm_in(model.blocks[i]))}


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
    record: AnyRecords = (),
    edit: AnyEdits = (),
) -> Run:
    """`jssm.prefill` of token ids or of embeddings (T, d), from `state` or, if that is None, from the start.

    `record` takes sites' names or `Record`s, and `edit` takes `Edit`s. A record sees the edited value.
    Positions count from the first of `inputs`, also where `segment_ids` packs documents.
    Records hold zeros for padding.
    """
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
    records, edits = checked_requests(model, record, edit)
    records = tuple(_within(each, len(inputs) if length is None else length) for each in records)
    arguments = model, records, edits, state, inputs, segments
    require_room_for(_run.eval_shape(*arguments).traces)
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
        new_state, h, _ = probe_blocks(self, (), self.edits, state[:-1], h, segments, positions)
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


def checked_requests(model: Model, record: AnyRecords, edit: AnyEdits) -> tuple[Records, Edits]:
    if isinstance(model, Edited):
        raise TypeError("give the model itself, and the edits as edit=")
    wanted = [record] if isinstance(record, str | Recording) else record
    records = tuple(Record(each) if isinstance(each, str) else each for each in wanted)
    if len({each.name for each in records}) < len(records):
        raise ValueError("two records have one name: give each its own with name=")
    edits = (edit,) if isinstance(edit, Editing) else tuple(edit)
    _check_layers(model, records)
    _check_layers(model, edits)
    return records, edits


def _check_layers(model: Model, requests: Sequence[Recording | Editing]) -> None:
    """A list such as `SITES` may have sites that the model lacks, but a request must not come to nothing."""
    sites = list(map(sites_of, model.blocks)) if requests else []
    if requests and not any(request.site in own for request in requests for own in sites):
        known = dict.fromkeys(site for own in sites for site in own)
        raise ValueError(f"this model has no site {requests[0].site}: choose from {', '.join(known)}")
    for request in requests:
        layers = [layer for layer, own in enumerate(sites) if request.site in own]
        found = [alias for layer in layers for alias in request.aliases(layer, len(sites))]
        if missing := [layer for layer in request.layers or () if layer not in found]:
            raise ValueError(f"layer {missing[0]} has no site {request.site}: choose from {layers}")


def require_room_for(traces: object, copies: float = 1) -> None:
    advice = "choose layers, or positions with at=, or pass reduce="
    require_memory(int(copies * bytes_of(traces)), "these records", advice)


def _within(record: Recording, length: ArrayLike) -> Recording:
    """Count negative positions from the last valid token."""
    if record.at is None:
        return record
    if not is_traced((record.at, length)) and np.any(
        (np.asarray(record.at) < -np.asarray(length)) | (np.asarray(record.at) >= length)
    ):
        raise ValueError(f"positions {record.at} are not all among the {length} tokens")
    return dataclasses.replace(record, at=jnp.where(record.at < 0, record.at + length, record.at))


def probe_blocks(
    model: Model,
    records: Records,
    edits: Edits,
    state: State,
    h: Stream,
    segments: Segments,
    positions: Int[Array, " T"],
) -> tuple[State, Stream, Traces]:
    """Do as `Model.mix` does for the tokens at these positions, and also give what was recorded."""
    new_state, count = [], len(model.blocks)
    traces: Traces = {record.name: {} for record in records}
    for layer, (block, block_state) in enumerate(zip(model.blocks, state, strict=True)):
        sites = sites_of(block)
        requests = for_layer(records, layer, count, sites), for_layer(edits, layer, count, sites)
        block_state, h, kept = probe_block(
            model.recompute, block, *requests, block_state, h, segments, positions
        )
        new_state.append(block_state)
        for record in (each for each in records if each.name in kept):
            traces[record.name] |= dict.fromkeys(record.aliases(layer, count), kept[record.name])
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
        return probe_blocks(model, records, edits, state, h, segments, _count(start, h, segments)[1])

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
