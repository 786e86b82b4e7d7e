"""Causal depthwise convolution. T tokens, C channels, K taps."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jssm.kernels.dispatch import run
from jssm.kernels.kernel import Implementation, Kernel, lazy
from jssm.kernels.partitioning import replicated
from jssm.kernels.pieces import Pieces, each_piece
from jssm.kernels.segments import Segments
from jssm.kernels.shapes import require_axes, require_shape, where_tokens, zero_padding

History = Float[Array, "history C"]  # K-1 inputs

Arrays = tuple[Array, ...]  # one for each of several streams of channels, which one call convolves
Weights = tuple[Float[Array, "C K"], Float[Array, " C"] | None]  # the taps and the bias of all, in order
Inputs = tuple[Arrays, Segments]


def conv_step(taps: Float[Array, "C K"], state: History, x: Float[Array, " C"]) -> tuple[History, Array]:
    """Run `conv` on one token."""
    state, y = conv(taps, state, jnp.asarray(x)[None])
    return state, y[0]


def conv(
    taps: Float[Array, "C K"],
    state: History,
    xs: Float[Array, "T C"],
    length: ArrayLike | None = None,
    *,
    bias: Float[Array, " C"] | None = None,
    silu: bool = False,
    starts: ArrayLike | None = None,
) -> tuple[History, Float[Array, "T C"]]:
    """y[t, c] = sum_j taps[c, j] x[t - (K-1) + j, c], plus `bias`, through SiLU if asked.

    The state is the last K-1 inputs, oldest first. Tokens from `length` on leave it alone and give zeros.
    Where the booleans `starts` (T,) are true, all earlier inputs count as zeros.
    """
    segments = Segments.of(np.shape(xs)[0], length, starts)
    (state,), (y,) = conv_streams((taps, bias), (state,), ((xs,), segments), silu=silu)
    return state, y


def conv_streams(
    weights: Weights, states: Arrays, inputs: tuple[Arrays, Segments | Pieces], *, silu: bool
) -> tuple[Arrays, Arrays]:
    """Run `conv` on several streams in one call, which costs a decode step less than one call for each."""
    dtype = jnp.promote_types(jnp.result_type(*states), jnp.float32)
    weights, states, streams = jax.tree.map(lambda x: jnp.asarray(x, dtype), (weights, states, inputs[0]))
    kernel = _CONV_PIECES if isinstance(inputs[1], Pieces) else _CONV
    return run(kernel, weights, states, (streams, inputs[1]), silu=silu)


def convolve_pieces(
    weights: Weights, pools: Arrays, inputs: tuple[Arrays, Pieces], *, silu: bool
) -> tuple[Arrays, Arrays]:
    def advance(states: Arrays, streams: Arrays, segments: Segments) -> tuple[Arrays, Arrays]:
        return conv_streams(weights, states, (streams, segments), silu=silu)

    return each_piece(advance, pools, *inputs)


def convolve(weights: Weights, states: Arrays, inputs: Inputs, *, silu: bool) -> tuple[Arrays, Arrays]:
    streams, segments = inputs
    each = zip(by_stream(weights, streams), states, streams, strict=True)
    results = (_convolve_one(*own, state, xs, segments, silu) for own, state, xs in each)
    states, ys = zip(*results, strict=True)
    return states, ys


def by_stream(weights: Weights, streams: Arrays) -> list[tuple[Array, Array | None]]:
    """Cut the weights into those of each stream. The last takes all the rest, for its shape to be checked."""
    edges = [0, *itertools.accumulate(xs.shape[-1] for xs in streams[:-1]), None]
    rows = (operator.itemgetter(slice(*edge)) for edge in itertools.pairwise(edges))
    return replicated([jax.tree.map(own, weights) for own in rows])


def _convolve_one(
    taps: Float[Array, "C K"], bias: Array | None, state: History, xs: Array, segments: Segments, silu: bool
) -> tuple[History, Float[Array, "T C"]]:
    channels, width = require_axes("taps", taps, "CK")
    require_shape("the state", state, (width - 1, channels))
    require_shape("x", xs, (len(xs), channels))

    window = jnp.concatenate([state, zero_padding(xs, segments.length)])
    steps = jnp.arange(1 - width, len(xs), dtype=jnp.int32)  # of the window's rows
    shifted = [window[j : j + len(xs)] for j in range(width)]
    state, kept_steps = (lax.dynamic_slice_in_dim(x, segments.length, width - 1) for x in (window, steps))
    if segments.starts is not None:
        firsts = segments.firsts()
        shifted = [where_tokens(steps[j : j + len(xs)] >= firsts, x) for j, x in enumerate(shifted)]
        state = where_tokens(kept_steps >= segments.last_first(), state)

    y = sum((x * taps[None, :, j] for j, x in enumerate(shifted)), jnp.zeros_like(xs))
    if bias is not None:
        require_shape("bias", bias, (channels,))
        y += bias[None]
    return state, zero_padding(jax.nn.silu(y) if silu else y, segments.length)


_CONV = Kernel(
    "conv",
    convolve,
    cpu=Implementation(
        lazy("cpu.ops.convolution:convolve"),
        lazy("cpu.ops.backward.convolution:convolve"),
        weight_gradients=True,
    ),
)
_CONV_PIECES = Kernel(
    "conv_pieces", convolve_pieces, cpu=Implementation(lazy("cpu.ops.convolution:convolve_pieces"))
)
