"""The scan for one decay for each head, as matmuls over chunks of tokens.

A warpgroup takes 64 channels of one head through all chunks, with a part of their state S in registers.
Within a chunk, where u = delta x and `between` is the decay from token j to token i:

    y = (between * c b') u + since_start * c S'
    S = whole * S + (until_end * u)' b
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array

from jssm.kernels.gpu import chunks, hopper
from jssm.kernels.gpu.chunked_scan_backward import backward
from jssm.kernels.gpu.chunks import CHUNK, Operands
from jssm.kernels.gpu.hopper import TILE, Ref, Terms, product, staged, transposed
from jssm.kernels.selective_scan import Result, State, Steps, Weights, document_rates
from jssm.kernels.shapes import pad_to_multiple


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


_scan.defvjp(_scan_keeping_states, backward)


def _forward(terms: int, operands: Operands, *, keep_states: bool) -> tuple[Array, Array, list[Array]]:
    """Give the last state, y and, if asked, the terms of the state before each chunk."""
    (heads, _, whole_size), count = operands.state.shape, len(operands.u) // CHUNK
    size = math.gcd(whole_size, 2 * TILE // terms)  # more would not fit in registers

    def kernel(inputs: Any, start: Ref, end: Ref, y: Terms, states: Terms, *scratch: Terms) -> None:
        head, part = map(lax.axis_index, ("heads", "parts"))
        channels, elements = pallas.ds(head * TILE, TILE), pallas.ds(part * size, size)

        def advance(chunk: Array, blocks: Any, state: Array) -> Array:
            gpu.wait_smem_to_gmem(0)  # the last chunk's copies read the scratch tiles
            (decay, u, b, c), before = blocks, staged(scratch[0], state)
            for kept, term in zip(states, before, strict=False):
                gpu.copy_smem_to_gmem(term, kept.at[head, chunk, :, elements])
            lasting = staged(scratch[1], decay.until_end() * hopper.summed(u))
            state = product((transposed(lasting), b), plus=decay.whole() * state)

            mixing = hopper.terms(decay.between() * product((c, transposed(b))), terms)
            carried = decay.since_start() * product((c, transposed(before)))
            for result, term in zip(y, staged(scratch[1], product((mixing, u), plus=carried)), strict=True):
                gpu.copy_smem_to_gmem(term, result.at[part, pallas.ds(chunk * CHUNK, CHUNK), channels])
            return state

        streams = chunks.streams(operands, inputs, size, lambda i: i)
        first = hopper.read(start.at[head, :, elements])
        end[head, :, elements] = hopper.stream(advance, streams, steps=count, stages=2, carry=first)
        gpu.wait_smem_to_gmem(0)

    y_type = jax.ShapeDtypeStruct((whole_size // size, *operands.u.shape), jnp.bfloat16)
    states_type = jax.ShapeDtypeStruct((heads, count, TILE, whole_size), jnp.bfloat16)
    end, y, states = hopper.launch(
        kernel,
        (chunks.kernel_inputs(terms, operands),),
        ([y_type] * terms, [states_type] * (terms * keep_states)),
        updated=operands.state,
        in_place=not keep_states,
        scratch=[hopper.staging(terms, columns) for columns in (size, TILE)],
        name="chunked_scan",
        grid={"heads": heads, "parts": whole_size // size},
    )
    return end, functools.reduce(jnp.add, (part.astype(jnp.float32) for term in y for part in term)), states
