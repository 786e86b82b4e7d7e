"""Mamba-1's scan, a token at a time, and its backward pass.

A warpgroup takes 64 channels through all tokens, with their (64, N) state in registers. The backward pass
starts each chunk from a kept state, and holds the states of the chunk's tokens in registers too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jaxtyping import Array, Float

from jssm.kernels.gpu import hopper
from jssm.kernels.gpu.hopper import PER_COLUMN, PER_ROW, TILE, Ref, Stream, floats
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.selective_scan import Result, State, Steps, Weights
from jssm.kernels.shapes import pad_to_multiple, where_tokens

CHUNK, STAGES = 8, 8
STATE_SIZE = 16  # as in every published model


class Operands(NamedTuple):
    """The channels I are whole tiles, and T is whole chunks. The cotangents have the same shapes."""

    a: Float[Array, "I N"]
    skip: Float[Array, " I"]
    state: Float[Array, "I N"]
    x: Float[Array, "T I"]
    delta: Float[Array, "T I"]
    shared: Float[Array, "T 3 N"]  # b, c, and ones where a document starts


def recurrence(weights: Weights, state: State, tokens: Steps) -> Result:
    """Give the last state, and S c + skip x for each token."""
    (channels, width, size), (x, delta, b, c, _, starts) = state.shape, tokens
    if width > 1 or b.shape[1] > 1 or size != STATE_SIZE:
        raise UncoveredError
    if weights.compute_dtype == "bfloat16":
        x = x.astype(jnp.bfloat16)  # as the projection of x reads it, so XLA writes it once
    resets = jnp.zeros_like(b) if starts is None else where_tokens(starts, jnp.ones_like(b))
    # Padding has delta = 0, which leaves the state alone.
    a, skip, start = (pad_to_multiple(each, 0, TILE) for each in (weights.a, weights.skip, state[:, 0]))
    xs, deltas = (pad_to_multiple(pad_to_multiple(each, 0, CHUNK), 1, TILE) for each in (x[:, :, 0], delta))
    shared = pad_to_multiple(jnp.concatenate([b, c, resets], axis=1), 0, CHUNK)
    end, y = _scan(Operands(a, skip, start, xs, deltas, shared))
    return end[:channels, None], y[: len(x), :channels, None]


@jax.custom_vjp
def _scan(operands: Operands) -> tuple[Array, Array]:
    end, y, _ = _forward(operands, keep_states=False)
    return end, y


def _scan_keeping_states(operands: Operands) -> tuple[tuple[Array, Array], object]:
    end, y, (states,) = _forward(operands, keep_states=True)
    return (end, y), (operands, states)


class _Token(NamedTuple):
    x: Float[Array, " 64"]
    delta: Float[Array, " 64"]
    b: Float[Array, "64 N"]
    c: Float[Array, "64 N"]
    decay: Float[Array, "64 N"]

    @classmethod
    def at(cls, t: int, a: Array, blocks: Sequence[Ref]) -> "_Token":
        x, delta = (hopper.read(each.at[t], PER_ROW).astype(jnp.float32) for each in blocks[:2])
        b, c = (hopper.along_columns(hopper.read(blocks[2].at[t, i], PER_COLUMN), a.shape) for i in range(2))
        return cls(x, delta, b, c, jnp.exp(hopper.along_rows(delta, a.shape) * a) * (1 - blocks[2][t, 2, 0]))

    def advance(self, state: Array) -> Array:
        return self.decay * state + hopper.along_rows(self.delta * self.x, state.shape) * self.b


def _streams(refs: Operands, chunk_at: Any, *like_x: Ref) -> list[Stream]:
    tile = lax.axis_index("tiles")
    x, delta, *others = (
        Stream(each, (CHUNK, TILE), lambda i: (chunk_at(i), tile)) for each in (refs.x, refs.delta, *like_x)
    )
    return [
        x,
        delta,
        Stream(refs.shared, (CHUNK, *refs.shared.shape[1:]), lambda i: (chunk_at(i), 0, 0)),
        *others,
    ]


def _forward(operands: Operands, *, keep_states: bool) -> tuple[Array, Array, list[Array]]:
    """Give the last state, y and, if asked, the state before each chunk."""
    chunks = len(operands.x) // CHUNK

    def kernel(refs: Operands, end: Ref, y: Ref, states: list[Ref]) -> None:
        own = pallas.ds(lax.axis_index("tiles") * TILE, TILE)
        a, start = hopper.read(refs.a.at[own]), hopper.read(refs.state.at[own])
        skip = hopper.read(refs.skip.at[own], PER_ROW)

        def advance(chunk: Array, blocks: Sequence[Ref], state: Array) -> Array:
            for kept in states:
                kept[chunk, own] = state
            ys = []
            for t in range(CHUNK):
                token = _Token.at(t, a, blocks)
                state = token.advance(state)
                ys.append((state * token.c).sum(axis=1) + skip * token.x)
            # Each store is a barrier, which would keep the tokens from overlapping.
            for t, each in enumerate(ys):
                y[chunk * CHUNK + t, own] = each
            return state

        end[own] = hopper.stream(
            advance, _streams(refs, lambda i: i), steps=chunks, stages=STAGES, carry=start
        )

    kept = [floats(chunks, *operands.state.shape)] * keep_states
    results = floats(*operands.state.shape), floats(*operands.x.shape), kept
    return hopper.launch(
        kernel, (operands,), results, name="stepwise_scan", grid={"tiles": len(operands.a) // TILE}
    )


def _backward(residuals: tuple[Operands, Array], cotangents: tuple[Array, Array]) -> tuple[Operands]:
    (operands, states), (end_bar, y_bar) = residuals, cotangents
    chunks, tiles, size = len(states), len(operands.a) // TILE, operands.a.shape[1]

    def kernel(refs: Operands, states: Ref, end_bar: Ref, y_bar: Ref, bars: Operands) -> None:
        tile = lax.axis_index("tiles")
        own = pallas.ds(tile * TILE, TILE)
        a = hopper.read(refs.a.at[own])

        def retreat(step: Array, blocks: Sequence[Ref], carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (a_bar, state_bar), chunk = carry, chunks - 1 - step
            before = [hopper.read(states.at[chunk, own])]
            for t in range(CHUNK):
                before.append(_Token.at(t, a, blocks).advance(before[-1]))
            for t in reversed(range(CHUNK)):
                token, place = _Token.at(t, a, blocks), chunk * CHUNK + t
                y_bar = hopper.along_rows(hopper.read(blocks[3].at[t], PER_ROW), a.shape)
                state_bar += y_bar * token.c
                u, u_bar = (
                    hopper.along_rows(token.delta * token.x, a.shape),
                    (state_bar * token.b).sum(axis=1),
                )
                b_and_c_bar = jnp.concatenate([state_bar * u, before[t + 1] * y_bar], axis=1)
                bars.shared[tile, place] = b_and_c_bar.sum(axis=0)
                state_bar *= token.decay
                rate_bar = state_bar * before[t]
                bars.x[place, own] = u_bar * token.delta
                bars.delta[place, own] = u_bar * token.x + (rate_bar * a).sum(axis=1)
                a_bar += rate_bar * hopper.along_rows(token.delta, a.shape)
            return a_bar, state_bar

        streams, last = _streams(refs, lambda i: chunks - 1 - i, y_bar), hopper.read(end_bar.at[own])
        zeros = hopper.zeros(a.shape)
        bars.a[own], bars.state[own] = hopper.stream(
            retreat, streams, steps=chunks, stages=STAGES, carry=(zeros, last)
        )

    by_tile = floats(tiles, len(operands.x), 2 * size)
    results = (jax.tree.map(lambda x: floats(*x.shape), operands)._replace(skip=None, shared=by_tile),)
    (bars,) = hopper.launch(
        kernel,
        (operands, states, end_bar, y_bar),
        results,
        name="stepwise_scan_backward",
        grid={"tiles": tiles},
    )
    shared_bar = jnp.pad(bars.shared.sum(axis=0).reshape(-1, 2, size), ((0, 0), (0, 1), (0, 0)))
    skip_bar, x_bar = (y_bar * operands.x).sum(axis=0), bars.x + y_bar * operands.skip[None]
    return (bars._replace(skip=skip_bar, x=x_bar.astype(operands.x.dtype), shared=shared_bar),)


_scan.defvjp(_scan_keeping_states, _backward)
