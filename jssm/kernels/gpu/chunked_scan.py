"""The scan for one decay for each head, as matmuls over chunks of tokens, and its backward pass.

A warpgroup takes 64 channels of one head through all chunks, with a part of their state S in registers.
Within a chunk, where u = delta x and `between` is the decay from token j to token i:

    y = (between * c b') u + since_start * c S'
    S = whole * S + (until_end * u)' b
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from jssm.kernels import decays
from jssm.kernels.gpu import hopper
from jssm.kernels.gpu.hopper import (
    PER_COLUMN,
    PER_ROW,
    TILE,
    Ref,
    Stream,
    Terms,
    floats,
    product,
    staged,
    transposed,
)
from jssm.kernels.selective_scan import Result, State, Steps, Weights, document_rates
from jssm.kernels.shapes import pad_to_multiple

CHUNK = TILE
SQUARE = CHUNK, CHUNK


class Operands(NamedTuple):
    """Every head is 64 channels wide here, and T is whole chunks. The cotangents have the same shapes."""

    state: Float[Array, "H 64 N"]
    rates: Float[Array, "H T"]  # the logarithm of each decay
    u: Float[Array, "T H*64"]
    b: Float[Array, "T G*N"]
    c: Float[Array, "T G*N"]


def recurrence(weights: Weights, state: State, tokens: Steps) -> Result:
    (steps, heads, width), size = tokens.x.shape, state.shape[2]
    # Padding has a rate and an input of zero, which leave the state alone.
    state = pad_to_multiple(pad_to_multiple(state, 1, TILE), 2, TILE)
    streams = tokens.delta[:, :, None] * tokens.x, tokens.b, tokens.c
    u, b, c = (pad_to_multiple(pad_to_multiple(x, 2, TILE).reshape(steps, -1), 0, CHUNK) for x in streams)
    rates = jnp.repeat(document_rates(weights.a, tokens).T, state.shape[1] // TILE, axis=0)
    operands = Operands(state.reshape(-1, TILE, state.shape[2]), pad_to_multiple(rates, 1, CHUNK), u, b, c)
    end, y = _scan(hopper.term_count(weights.compute_dtype), operands)
    return end.reshape(state.shape)[:, :width, :size], y.reshape(len(y), heads, -1)[:steps, :, :width]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(terms: int, operands: Operands) -> tuple[Array, Array]:
    end, y, _ = _forward(terms, operands, keep_states=False)
    return end, y


def _scan_keeping_states(terms: int, operands: Operands) -> tuple[tuple[Array, Array], object]:
    end, y, states = _forward(terms, operands, keep_states=True)
    return (end, y), (operands, states)


class _Decays(NamedTuple):
    """The decays of one chunk. They are computed on demand, so that each takes registers only briefly."""

    # Two copies of the (2, CHUNK) running sums, since the compiler gives all loads of one block one layout.
    for_rows: Ref
    for_columns: Ref

    def _of_rows(self) -> tuple[Array, ...]:
        return tuple(hopper.read(self.for_rows.at[part], PER_ROW) for part in range(2))

    def _of_last(self) -> tuple[Array, ...]:
        return tuple(self.for_rows[part, CHUNK - 1] for part in range(2))

    def between(self) -> Array:
        rows = [hopper.along_rows(each, SQUARE) for each in self._of_rows()]
        columns = [
            hopper.along_columns(hopper.read(self.for_columns.at[part], PER_COLUMN), SQUARE)
            for part in range(2)
        ]
        return jnp.where(_lag() >= 0, decays.decay(rows, columns), 0.0)

    def since_start(self) -> Array:
        return hopper.along_rows(jnp.exp(jnp.add(*self._of_rows())), SQUARE)

    def until_end(self) -> Array:
        return hopper.along_rows(decays.decay(self._of_last(), self._of_rows()), SQUARE)

    def whole(self) -> Array:
        return jnp.exp(jnp.add(*self._of_last()))


def _lag() -> Array:
    """Give row - column, for each element of a square tile."""
    row, column = (
        gpu.broadcasted_iota(jnp.int32, SQUARE, axis, layout=hopper.TENSOR_CORE) for axis in (0, 1)
    )
    return row - column + hopper.opaque_zero()


def _kernel_inputs(terms: int, operands: Operands) -> tuple[Any, ...]:
    sums = decays.running_sums(operands.rates.reshape(len(operands.rates), -1, CHUNK))
    return sums, *(hopper.terms(each, terms) for each in (operands.u, operands.b, operands.c))


def _streams(
    operands: Operands, inputs: Sequence[Any], size: int, chunk_at: Callable[[Array], Array]
) -> list[Any]:
    """Say where this warpgroup finds its blocks of `_kernel_inputs`, and of any more shaped like u."""
    (heads, _, whole_size), head = operands.state.shape, lax.axis_index("heads")
    group = lax.div(head, jnp.int32(heads * whole_size // operands.b.shape[1]))
    part = group * (whole_size // size) + lax.axis_index("parts")

    def tiles(terms: Terms, width: int, column: Array) -> list[Stream]:
        return [
            Stream(each, (CHUNK, width), lambda i: (chunk_at(i), column), is_swizzled=True) for each in terms
        ]

    sums, u, b, c, *others = inputs
    return [
        _Decays(*[Stream(sums, (None, None, 2, CHUNK), lambda i: (head, chunk_at(i), 0, 0))] * 2),
        *(tiles(u, TILE, head), tiles(b, size, part), tiles(c, size, part)),
        *(tiles(each, TILE, head) for each in others),
    ]


def _forward(terms: int, operands: Operands, *, keep_states: bool) -> tuple[Array, Array, list[Array]]:
    """Give the last state, y and, if asked, the terms of the state before each chunk."""
    (heads, _, whole_size), chunks = operands.state.shape, len(operands.u) // CHUNK
    size = math.gcd(whole_size, 2 * TILE)  # more would not fit in registers

    def kernel(start: Ref, inputs: Any, end: Ref, y: Ref, states: list[Ref], *scratch: Terms) -> None:
        head, part = map(lax.axis_index, ("heads", "parts"))
        channels, elements = pallas.ds(head * TILE, TILE), pallas.ds(part * size, size)

        def advance(chunk: Array, blocks: Any, state: Array) -> Array:
            (decay, u, b, c), before = blocks, staged(scratch[0], state)
            for kept, term in zip(states, before, strict=False):
                gpu.copy_smem_to_gmem(term, kept.at[head, chunk, :, elements])
            mixing = hopper.terms(decay.between() * product((c, transposed(b))), terms)
            carried = decay.since_start() * product((c, transposed(before)))
            y[part, pallas.ds(chunk * CHUNK, CHUNK), channels] = product((mixing, u), plus=carried)
            lasting = staged(scratch[1], decay.until_end() * hopper.summed(u))
            if keep_states:
                gpu.wait_smem_to_gmem(0)
            return product((transposed(lasting), b), plus=decay.whole() * state)

        streams, first = (
            _streams(operands, inputs, size, lambda i: i),
            hopper.read(start.at[head, :, elements]),
        )
        end[head, :, elements] = hopper.stream(advance, streams, steps=chunks, stages=2, carry=first)

    kept = [jax.ShapeDtypeStruct((heads, chunks, TILE, whole_size), jnp.bfloat16)] * (terms * keep_states)
    end, y, states = hopper.launch(
        kernel,
        (operands.state, _kernel_inputs(terms, operands)),
        (floats(*operands.state.shape), floats(whole_size // size, *operands.u.shape), kept),
        scratch=[hopper.staging(terms, columns) for columns in (size, TILE)],
        name="chunked_scan",
        grid={"heads": heads, "parts": whole_size // size},
    )
    return end, y.sum(axis=0), states


def _backward(
    terms: int, residuals: tuple[Operands, list[Array]], cotangents: tuple[Array, Array]
) -> tuple[Operands]:
    (operands, states), (end_bar, y_bar) = residuals, cotangents
    (heads, _, size), steps, chunks = operands.state.shape, len(y_bar), len(y_bar) // CHUNK

    def kernel(end_bar: Ref, inputs: Any, states: Terms, bars: Operands, *scratch: Terms) -> None:
        head, part = map(lax.axis_index, ("heads", "parts"))
        channels, elements = pallas.ds(head * TILE, TILE), pallas.ds(part * TILE, TILE)

        def retreat(step: Array, blocks: Any, state_bar: Array) -> Array:
            tokens = pallas.ds((chunks - 1 - step) * CHUNK, CHUNK)
            b_bar, c_bar = (each.at[head, tokens, elements] for each in (bars.b, bars.c))
            own = bars.rates.at[part, :, head, tokens], bars.u.at[part, tokens, channels], b_bar, c_bar
            return _pull_back_chunk(blocks, state_bar, own, scratch)

        def kept_state(term: Ref) -> Stream:
            return Stream(
                term, (None, None, TILE, TILE), lambda i: (head, chunks - 1 - i, 0, part), is_swizzled=True
            )

        streams = [*_streams(operands, inputs, TILE, lambda i: chunks - 1 - i), list(map(kept_state, states))]
        last = hopper.read(end_bar.at[head, :, elements])
        bars.state[head, :, elements] = hopper.stream(retreat, streams, steps=chunks, stages=2, carry=last)

    parts, by_head = size // TILE, floats(heads, steps, size)
    (bars,) = hopper.launch(
        kernel,
        (end_bar, (*_kernel_inputs(terms, operands), hopper.terms(y_bar, terms)), states),
        (
            Operands(
                floats(*end_bar.shape),
                floats(parts, 4, heads, steps),
                floats(parts, *y_bar.shape),
                by_head,
                by_head,
            ),
        ),
        scratch=[hopper.staging(terms, TILE)] * 3,
        name="chunked_scan_backward",
        grid={"heads": heads, "parts": parts},
    )

    def by_group(each: Array) -> Array:
        groups = operands.b.shape[1] // size
        return each.reshape(groups, -1, steps, size).sum(axis=1).swapaxes(0, 1).reshape(operands.b.shape)

    # A token's rate is a term of since_start from that token on, and of until_end before it.
    between, since_start, until_end, whole = bars.rates.sum(axis=0).reshape(4, heads, chunks, CHUNK)
    earlier = jnp.tril(jnp.repeat(until_end[:, :, None], CHUNK, axis=2), -1).sum(axis=3)
    rates_bar = (
        between + lax.cumsum(since_start, 2, reverse=True) + earlier + whole.sum(axis=2, keepdims=True)
    )
    return (
        Operands(
            bars.state, rates_bar.reshape(heads, -1), bars.u.sum(axis=0), by_group(bars.b), by_group(bars.c)
        ),
    )


def _pull_back_chunk(blocks: Any, state_bar: Array, bars: Sequence[Ref], scratch: Sequence[Terms]) -> Array:
    """Write the cotangents of a chunk's tokens, and give that of the state before it.

    Each kind of decay has its own row of `log_bars`, for the cotangent of its logarithm.
    """
    (decay, u, b, c, y_bar, before), (log_bars, u_bar, b_bar, c_bar) = blocks, bars
    log_bars[3] = decay.whole() * (state_bar * hopper.summed(before)).sum(axis=1)

    between, mixing_bar = decay.between(), product((y_bar, transposed(u)))
    scores_bar = staged(scratch[0], between * mixing_bar)
    mixed = between * product((c, transposed(b)))
    mixing, paths = staged(scratch[1], mixed), staged(scratch[2], mixed * mixing_bar)
    # Token t's rate is on the path from j to i if j < t <= i. Summed so, nothing has to cancel.
    from_t_on = [jnp.where(_lag() <= 0, 1.0, 0.0).astype(jnp.bfloat16)]
    log_bars[0] = jnp.where(_lag() > 0, product((from_t_on, paths)), 0.0).sum(axis=1)

    after_bar = staged(scratch[2], state_bar)
    lasting_bar = decay.until_end() * product((b, transposed(after_bar)))
    log_bars[2] = (lasting_bar * hopper.summed(u)).sum(axis=1)
    u_bar[...] = product((transposed(mixing), y_bar), plus=lasting_bar)
    lasting = hopper.terms(decay.until_end() * hopper.summed(u), len(u))
    b_bar[...] = product((transposed(scores_bar), c), (lasting, after_bar))

    faded = decay.since_start() * hopper.summed(y_bar)
    log_bars[1] = (faded * product((c, transposed(before)))).sum(axis=1)
    read_bar = staged(scratch[2], faded)
    c_bar[...] = product((scores_bar, b), (read_bar, before))
    return product((transposed(read_bar), c), plus=decay.whole() * state_bar)


_scan.defvjp(_scan_keeping_states, _backward)
