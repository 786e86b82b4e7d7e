"""The chunked scan's backward pass, from the last chunk to the first. `x_bar` is the cotangent of x."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jaxtyping import Array

from jssm.kernels.gpu import chunks, hopper
from jssm.kernels.gpu.chunks import CHUNK, Operands, lag
from jssm.kernels.gpu.hopper import TILE, Ref, Stream, Terms, floats, product, staged, transposed


def backward(
    terms: int, residuals: tuple[Operands, list[Array]], cotangents: tuple[Array, Array]
) -> tuple[Operands]:
    """Take the operands, and the terms of the state before each chunk."""
    (operands, states), (end_bar, y_bar) = residuals, cotangents
    (heads, _, size), steps, count = operands.state.shape, len(y_bar), len(y_bar) // CHUNK

    def kernel(end_bar: Ref, inputs: Any, states: Terms, bars: Any, *scratch: Terms) -> None:
        head, part = map(lax.axis_index, ("heads", "parts"))
        channels, elements = pallas.ds(head * TILE, TILE), pallas.ds(part * TILE, TILE)
        state_bar = bars.state.at[head, :, elements]  # it waits in memory, or registers would spill
        state_bar[...] = hopper.read(end_bar.at[head, :, elements])

        def retreat(step: Array, blocks: Any, _: tuple[()]) -> tuple[()]:
            tokens = pallas.ds((count - 1 - step) * CHUNK, CHUNK)
            log_bars, u_bar = bars.rates.at[part, :, head, tokens], bars.u.at[part, tokens, channels]
            b_bar, c_bar = (each.at[head, tokens, elements] for each in (bars.b, bars.c))
            _pull_back_chunk(blocks, Operands(state_bar, log_bars, u_bar, b_bar, c_bar), scratch)
            return ()

        block = None, None, TILE, TILE
        kept = [Stream(x, block, lambda i: (head, count - 1 - i, 0, part), is_swizzled=True) for x in states]
        streams = chunks.streams(operands, inputs, TILE, lambda i: count - 1 - i)
        hopper.stream(retreat, [*streams, kept], steps=count, stages=2)

    parts, by_head = size // TILE, floats(heads, steps, size)
    by_part = floats(parts, 4, heads, steps), floats(parts, *y_bar.shape)
    (bars,) = hopper.launch(
        kernel,
        (end_bar, (*chunks.kernel_inputs(terms, operands), hopper.terms(y_bar, terms)), states),
        (Operands(floats(*end_bar.shape), *by_part, by_head, by_head),),
        scratch=[hopper.staging(terms, TILE)] * 3,
        name="chunked_scan_backward",
        grid={"heads": heads, "parts": parts},
    )
    by_group = (
        each.reshape(operands.b.shape[1] // size, -1, steps, size).sum(axis=1) for each in (bars.b, bars.c)
    )
    b_bar, c_bar = (each.swapaxes(0, 1).reshape(steps, -1) for each in by_group)
    return (Operands(bars.state, _rates_bar(bars.rates.sum(axis=0)), bars.u.sum(axis=0), b_bar, c_bar),)


def _pull_back_chunk(blocks: Any, bars: Any, scratch: Sequence[Terms]) -> None:
    """Write the cotangents of a chunk's tokens, and turn that of the state after it into that before it.

    Each of the four decays has a row of `bars.rates`, for the cotangent of its logarithm.
    """
    decay, u, b, c, y_bar, before = blocks
    between = decay.between()
    scores_bar = staged(scratch[0], between * product((y_bar, transposed(u))))
    scores = product((c, transposed(b)))
    mixing = staged(scratch[1], between * scores)
    paths = staged(scratch[2], scores * hopper.summed(scores_bar))
    # Token t's rate is on the path from j to i if j < t <= i. Summed so, nothing has to cancel.
    from_t_on = [jnp.where(lag() <= 0, 1.0, 0.0).astype(jnp.bfloat16)]
    bars.rates[0] = jnp.where(lag() > 0, product((from_t_on, paths)), 0.0).sum(axis=1)

    state_bar = hopper.read(bars.state)
    bars.rates[3] = decay.whole() * (state_bar * hopper.summed(before)).sum(axis=1)
    after_bar = staged(scratch[2], state_bar)
    lasting_bar = decay.until_end() * product((b, transposed(after_bar)))
    bars.rates[2] = (lasting_bar * hopper.summed(u)).sum(axis=1)
    bars.u[...] = product((transposed(mixing), y_bar), plus=lasting_bar)
    lasting = hopper.terms(decay.until_end() * hopper.summed(u), len(u))
    bars.b[...] = product((transposed(scores_bar), c), (lasting, after_bar))

    faded = decay.since_start() * hopper.summed(y_bar)
    bars.rates[1] = (faded * product((c, transposed(before)))).sum(axis=1)
    read_bar = staged(scratch[2], faded)
    bars.c[...] = product((scores_bar, b), (read_bar, before))
    bars.state[...] = product((transposed(read_bar), c), plus=decay.whole() * hopper.read(bars.state))


def _rates_bar(log_bars: Array) -> Array:
    """A token's rate is a term of since_start from that token on, of until_end before it, and of whole."""
    between, since_start, until_end, whole = log_bars.reshape(*log_bars.shape[:2], -1, CHUNK)
    later = lax.cumsum(since_start, 2, reverse=True)
    earlier = jnp.tril(jnp.repeat(until_end[:, :, None], CHUNK, axis=2), -1).sum(axis=3)
    return lax.collapse(between + later + earlier + whole.sum(axis=2, keepdims=True), 1)
