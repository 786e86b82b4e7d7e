"""The selective scan of both Mamba generations. T tokens, H heads, P head width, N state size, G groups."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jssm.kernels.dispatch import run
from jssm.kernels.gpu import on_hopper
from jssm.kernels.kernel import Implementation, Kernel, lazy
from jssm.kernels.partitioning import WHOLE
from jssm.kernels.pieces import Pieces, each_piece
from jssm.kernels.segments import Segments, only_finite, quarantine, release
from jssm.kernels.shapes import (
    along_last,
    einsum,
    in_chunks,
    require_axes,
    require_shape,
    where_tokens,
    zero_padding,
)
from jssm.pytree import pytree, static

CHUNK = 32
"""Tokens that the matrix form takes at once."""

STEPWISE = 8
"""Up to this many tokens, the CPU's kernel gives exactly what single steps give."""

State = Float[Array, "H P N"]
Result = tuple[State, Float[Array, "T H P"]]
Streams = tuple[Array, Array, Array, Array]
Gated = tuple[Array, Array, Array, Array, Array]  # x, dt, b, c and the gate


@pytree
class Weights:
    a: Float[Array, " H"] | Float[Array, "H N"]
    dt_bias: Float[Array, " H"]
    skip: Float[Array, " H"]
    compute_dtype: str | None = static(default=None)  # that the matrix form may round its factors to


class Inputs(NamedTuple):
    x: Float[Array, "T H P"]
    dt: Float[Array, "T H"]
    b: Float[Array, "T G N"]
    c: Float[Array, "T G N"]
    gate: Float[Array, "T H P"] | None
    decay: Float[Array, "T H"] | Float[Array, "T H N"] | None
    segments: Segments


class Steps(NamedTuple):
    """What the recurrence itself takes. Each field leads with the tokens, unless there is just one."""

    x: Array
    delta: Array
    b: Array
    c: Array
    decay: Array | None
    starts: Bool[Array, "*T"] | None


Recurrence = Callable[[Weights, State, Steps], Result]


def scan_step(a: Array, state: State, inputs: Streams) -> tuple[State, Float[Array, "H P"]]:
    """Run `scan` on one token: x (H, P), dt (H,), b and c (G, N)."""
    x, dt, b, c = (jnp.asarray(each)[None] for each in inputs)
    state, y = scan(a, state, (x, dt, b, c))
    return state, y[0]


def scan(
    a: Float[Array, " H"] | Float[Array, "H N"],
    state: State,
    inputs: Streams,
    length: ArrayLike | None = None,
    *,
    dt_bias: Float[Array, " H"] | None = None,
    skip: Float[Array, " H"] | None = None,
    gate: Float[Array, "T H P"] | None = None,
    decay: Float[Array, "T H"] | Float[Array, "T H N"] | None = None,
    operands: str | None = None,
    starts: ArrayLike | None = None,
) -> Result:
    """Run the recurrence over inputs x (T, H, P), dt (T, H), b and c (T, G, N). With g = h // (H / G):

        delta[h]   = softplus(dt[h] + dt_bias[h])
        S[h, p, n] = exp(delta[h] a[h, n]) S[h, p, n] + delta[h] x[h, p] b[g, n]
        y[h, p]    = (sum_n S[h, p, n] c[g, n] + skip[h] x[h, p]) silu(gate[h, p])

    If `decay` is given, it stands for exp(delta a), and dt is delta itself. `operands="bfloat16"` lets an
    implementation round x, b, c and what it multiplies them by, but never the state or the decay.

    Arithmetic is float32, or float64 for a float64 state. Tokens from `length` on leave the state alone
    and give zeros. Where the booleans `starts` (T,) are true, the token meets a state of zeros.
    """
    dtype = jnp.promote_types(jnp.result_type(state), jnp.float32)
    zeros = jnp.zeros(jnp.shape(state)[:1], dtype)
    arrays = (a, zeros if dt_bias is None else dt_bias, zeros if skip is None else skip)
    (a, dt_bias, skip), state, (x, dt, b, c, gate, decay) = jax.tree.map(
        lambda x: jnp.asarray(x, dtype), (arrays, state, (*inputs, gate, decay))
    )
    segments = Segments.of(len(x), length, starts)
    return run(_SCAN, Weights(a, dt_bias, skip, operands), state, Inputs(x, dt, b, c, gate, decay, segments))


def scan_pieces(weights: Weights, pool: Array, streams: Gated, pieces: Pieces) -> Result:
    """Run `scan` on each piece, from its own row of a pool of states.

    The CPU's kernel gives exactly what single steps give, so no bit depends on where a text is cut.
    """
    weights = jax.tree.map(lambda x: jnp.asarray(x, pool.dtype), weights)
    return run(_SCAN_PIECES, weights, pool, (streams, pieces))


def selective_scan_pieces(weights: Weights, pool: Array, inputs: tuple[Gated, Pieces]) -> Result:
    def advance(state: State, streams: Gated, segments: Segments) -> Result:
        return run(_SCAN, weights, state, Inputs(*streams, None, segments))

    return each_piece(advance, pool, *inputs)


def discretize(a: Array, dt_bias: Float[Array, " H"] | None, dt: Float[Array, "T H"]) -> tuple[Array, Array]:
    """Give the delta and the decay that `scan` would use. Without a bias, dt is delta itself."""
    return run(_DISCRETIZE, jax.tree.map(lambda x: x.astype(dt.dtype), (a, dt_bias)), None, dt)[1]


def discretization(
    weights: tuple[Array, Array | None], state: None, dt: Array
) -> tuple[None, tuple[Array, Array]]:
    a, dt_bias = weights
    delta = dt if dt_bias is None else delta_of(dt_bias, dt)
    return state, (delta, jnp.exp(log_decay(a, delta)))


def delta_of(dt_bias: Array, dt: Array) -> Array:
    raw = dt + along_last(dt_bias, dt)
    return jnp.where(raw > 20, raw, jax.nn.softplus(raw))


def log_decay(a: Array, delta: Float[Array, "*T H"]) -> Array:
    return (delta[..., None] if a.ndim == 2 else delta) * jnp.broadcast_to(a, delta.shape[:-1] + a.shape)


def selective_scan(
    weights: Weights, state: State, inputs: Inputs, recur: Recurrence | None = None, recur_skips: bool = False
) -> Result:
    """An implementation may bring its own `recur`, which adds the skip connection itself if `recur_skips`."""
    (x, dt, b, c, gate, decay, segments), a = inputs, weights.a
    heads, width, size = require_axes("the state", state, "HPN")
    steps, groups, _ = require_axes("b", b, "TGN")
    if groups == 0 or heads % groups:
        raise ValueError(f"{groups} groups do not divide {heads} heads")
    require_shape("a", a, (heads,), (heads, size))
    require_shape("dt_bias", weights.dt_bias, (heads,))
    require_shape("skip", weights.skip, (heads,))
    require_shape("x", x, (steps, heads, width))
    require_shape("dt", dt, (steps, heads))
    require_shape("b", b, (steps, groups, size))
    require_shape("c", c, (steps, groups, size))

    # A padding token has delta = 0: it neither decays the state nor adds to it.
    x, dt, b, c = (zero_padding(each, segments.length) for each in (x, dt, b, c))
    delta = zero_padding(delta_of(weights.dt_bias, dt) if decay is None else dt, segments.length)
    if decay is not None:
        require_shape("decay", decay, (steps, *a.shape))
        decay = where_tokens(jnp.arange(steps, dtype=jnp.int32) < segments.length, decay, 1)
    run_steps = functools.partial(recur or recurrence, weights)
    if segments.starts is None or not steps:
        state, y = run_steps(state, Steps(x, delta, b, c, decay, None))
    else:
        tokens, reached = quarantine(segments, (x, delta, b, c, decay), ~jnp.isfinite(state).all())
        state, y = run_steps(only_finite(state), Steps(*tokens, segments.starts))
        state, y = release(state[None], reached[-1:])[0], zero_padding(release(y, reached), segments.length)

    if not recur_skips:
        y += weights.skip[None, :, None] * x
    if gate is not None:
        require_shape("gate", gate, x.shape)
        y *= jax.nn.silu(zero_padding(gate, segments.length))
    return state, y


def recurrence(weights: Weights, state: State, tokens: Steps) -> Result:
    """Give the last state, and S C for each token."""
    if len(tokens.x) == 1:
        state, y = advance(weights.a, state, jax.tree.map(lambda each: each[0], tokens))
        return state, y[None]
    if weights.a.ndim == 1 and tokens.decay is None and len(tokens.x):
        return by_chunks(functools.partial(advance_chunk, weights), state, tokens, CHUNK)
    return lax.scan(jax.checkpoint(functools.partial(advance, weights.a)), state, tokens)


def by_chunks(over_chunk: Callable[[State, Steps], Result], state: State, tokens: Steps, size: int) -> Result:
    steps = len(tokens.x)
    state, y = lax.scan(
        over_chunk, state, jax.tree.map(lambda each: in_chunks(each, min(steps, size)), tokens)
    )
    return state, lax.collapse(y, 0, 2)[:steps]


def advance(a: Array, state: State, token: Steps) -> tuple[State, Float[Array, "H P"]]:
    """Take one step of the recurrence as it is written. A document's boundary is a decay of zero."""
    x, delta, b, c, decay, starts = token
    b, c = (jnp.repeat(each, len(x) // len(each), axis=0)[:, None] for each in (b, c))
    decay = jnp.exp(log_decay(a, delta)) if decay is None else decay
    decay = decay if starts is None else jnp.where(starts, 0, decay)
    state = decay.reshape(len(x), 1, -1) * state + (delta[:, None] * x)[:, :, None] * b
    return state, jnp.sum(state * c, axis=-1)


def document_rates(a: Float[Array, " H"], tokens: Steps) -> Float[Array, "T H"]:
    """Give the logarithm of each decay. A document's boundary is a decay of zero."""
    rates = log_decay(a, tokens.delta)
    return rates if tokens.starts is None else where_tokens(~tokens.starts, rates, -jnp.inf)


def _decays(rates: Float[Array, "*H T"]) -> tuple[Float[Array, "*H T T"], Float[Array, "*H T"]]:
    """Give the decay from token j to token i, and that from before the first token to each."""
    # Each span j+1..i is summed on its own: a difference of running sums would lose the small terms.
    spans = jnp.cumsum(jnp.tril(jnp.repeat(rates[..., None], rates.shape[-1], axis=-1), -1), axis=-2)
    return jnp.tril(jnp.exp(spans)), jnp.exp(jnp.cumsum(rates, axis=-1))


def advance_chunk(
    weights: Weights, state: State, chunk: Steps, decays: Callable[[Array], tuple[Array, Array]] = _decays
) -> Result:
    """Take the same steps as matmuls, which one decay for each head allows."""
    x, delta, b, c, *_ = chunk
    steps, heads, width = x.shape
    by_group = (b.shape[1], heads // b.shape[1])
    between, since_start = decays(document_rates(weights.a, chunk).T.reshape(*by_group, steps))
    drive = (delta[:, :, None] * x).reshape(steps, *by_group, width)
    start = state.reshape(*by_group, width, -1)

    multiply = functools.partial(einsum, compute_dtype=weights.compute_dtype)
    left, since = (each.transpose(2, 0, 1)[..., None] for each in (between[..., -1, :], since_start))
    mixing = between * multiply("ign,jgn->gij", c, b)[:, None]
    y = multiply("ghij,jghp->ighp", mixing, drive) + since * multiply("ghpn,ign->ighp", start, c)
    end = since_start[..., -1, None, None] * start + multiply("jghp,jgn->ghpn", left * drive, b)
    return end.reshape(state.shape), y.reshape(x.shape)


_SCAN = Kernel(
    "scan",
    selective_scan,
    cpu=Implementation(
        lazy("cpu.ops.selective_scan:selective_scan"),
        lazy("cpu.ops.backward.selective_scan:selective_scan"),
        weight_gradients=True,
    ),
    gpu=Implementation(
        on_hopper("selective_scan:selective_scan"),
        on_hopper("selective_scan:backward"),
        weight_gradients=True,
        only_by_name=True,
    ),
    tpu=Implementation(lazy("tpu.selective_scan:selective_scan"), only_by_name=True),
    xla=Implementation(lazy("xla.selective_scan:selective_scan")),
    head_axes=((0, 0, Inputs._make([1, 1, 1, 1, 1, 1, WHOLE])), (0, 1)),
)
_SCAN_PIECES = Kernel(
    "scan_pieces", selective_scan_pieces, cpu=Implementation(lazy("cpu.ops.selective_scan:scan_pieces"))
)
_DISCRETIZE = Kernel(
    "discretize", discretization, cpu=Implementation(lazy("cpu.ops.discretize:discretization")), rowwise=True
)
