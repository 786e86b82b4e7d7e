"""The selective scan of both Mamba generations. T tokens, H heads, P head width, N state size, G groups."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jssm.kernels.dispatch import Kernel
from jssm.kernels.shapes import (
    along_last,
    einsum,
    in_chunks,
    require_axes,
    require_shape,
    valid_count,
    zero_padding,
)

CHUNK = 32
"""Tokens that the matrix form takes at once."""

STEPWISE = 8
"""Up to this many tokens, the tuned form gives exactly what single steps give."""

State = Float[Array, "H P N"]
Inputs = tuple[Array, Array, Array, Array]


def scan_step(a: Array, state: State, inputs: Inputs) -> tuple[State, Float[Array, "H P"]]:
    """One token of `scan`: x (H, P), dt (H,), b and c (G, N)."""
    x, dt, b, c = (jnp.asarray(each)[None] for each in inputs)
    state, y = scan(a, state, (x, dt, b, c))
    return state, y[0]


def scan(
    a: Float[Array, " H"] | Float[Array, "H N"],
    state: State,
    inputs: Inputs,
    length: ArrayLike | None = None,
    *,
    dt_bias: Float[Array, " H"] | None = None,
    skip: Float[Array, " H"] | None = None,
    gate: Float[Array, "T H P"] | None = None,
    decay: Float[Array, "T H"] | Float[Array, "T H N"] | None = None,
    operands: str | None = None,
) -> tuple[State, Float[Array, "T H P"]]:
    """Run the recurrence over inputs x (T, H, P), dt (T, H), b and c (T, G, N). With g = h // (H / G):

        delta[h]   = softplus(dt[h] + dt_bias[h])
        S[h, p, n] = exp(delta[h] a[h, n]) S[h, p, n] + delta[h] x[h, p] b[g, n]
        y[h, p]    = (sum_n S[h, p, n] c[g, n] + skip[h] x[h, p]) silu(gate[h, p])

    If `decay` is given, it stands for exp(delta a), and dt is delta itself. `operands="bfloat16"` lets the
    matrix form round its factors, but never the state or the decay.

    Arithmetic is float32, or float64 for a float64 state. Tokens from `length` on leave the state alone
    and give zeros.
    """
    dtype = jnp.promote_types(jnp.result_type(state), jnp.float32)
    zeros = jnp.zeros(jnp.shape(state)[:1], dtype)
    weights = (a, zeros if dt_bias is None else dt_bias, zeros if skip is None else skip)
    weights, state, streams = jax.tree.map(
        lambda x: jnp.asarray(x, dtype), (weights, state, (*inputs, gate, decay))
    )
    return _kernel(weights, state, (*streams, valid_count(length, len(streams[0]))), operands=operands)


def discretize(a: Array, dt_bias: Float[Array, " H"] | None, dt: Float[Array, "T H"]) -> tuple[Array, Array]:
    """The delta and the decay that `scan` would use. Without a bias, dt is delta itself."""
    return _steps_kernel(jax.tree.map(lambda x: x.astype(dt.dtype), (a, dt_bias)), None, dt)[1]


def steps_of(weights: tuple[Array, Array | None], state: None, dt: Array) -> tuple[None, tuple[Array, Array]]:
    a, dt_bias = weights
    delta = dt if dt_bias is None else _delta(dt_bias, dt)
    return state, (delta, jnp.exp(log_decay(a, delta)))


def _delta(dt_bias: Array, dt: Array) -> Array:
    raw = dt + along_last(dt_bias, dt)
    return jnp.where(raw > 20, raw, jax.nn.softplus(raw))


def log_decay(a: Array, delta: Float[Array, "*T H"]) -> Array:
    return (delta[..., None] if a.ndim == 2 else delta) * jnp.broadcast_to(a, delta.shape[:-1] + a.shape)


def selective_scan(
    weights: tuple[Array, Array, Array],
    state: State,
    inputs: tuple[Array, Array, Array, Array, Array | None, Array | None, Int[Array, ""]],
    *,
    operands: str | None = None,
    recur: Callable[..., tuple[State, Array]] | None = None,
) -> tuple[State, Float[Array, "T H P"]]:
    (a, dt_bias, skip), (x, dt, b, c, gate, decay, length) = weights, inputs
    heads, width, size = require_axes("the state", state, "HPN")
    steps, groups, _ = require_axes("b", b, "TGN")
    if groups == 0 or heads % groups:
        raise ValueError(f"{groups} groups do not divide {heads} heads")
    require_shape("a", a, (heads,), (heads, size))
    require_shape("dt_bias", dt_bias, (heads,))
    require_shape("skip", skip, (heads,))
    require_shape("x", x, (steps, heads, width))
    require_shape("dt", dt, (steps, heads))
    require_shape("b", b, (steps, groups, size))
    require_shape("c", c, (steps, groups, size))

    # A padding token has delta = 0: it neither decays the state nor adds to it.
    x, dt, b, c = (zero_padding(each, length) for each in (x, dt, b, c))
    delta = zero_padding(_delta(dt_bias, dt) if decay is None else dt, length)
    if decay is not None:
        require_shape("decay", decay, (steps, *a.shape))
        decay = jnp.where(zero_padding(jnp.ones(decay.shape, bool), length), decay, 1)
    state, y = (recur or recurrence)(a, state, (x, delta, b, c, decay), operands)

    y += skip[None, :, None] * x
    if gate is not None:
        require_shape("gate", gate, x.shape)
        y *= jax.nn.silu(zero_padding(gate, length))
    return state, y


def recurrence(
    a: Array, state: State, tokens: Any, operands: str | None, chunk: int = CHUNK
) -> tuple[State, Array]:
    """S C for each token, from x, delta, b, c and any given decay."""
    *streams, decay = tokens
    if len(streams[0]) == 1:
        state, y = _advance(a, state, jax.tree.map(lambda each: each[0], tokens))
        return state, y[None]
    if a.ndim == 1 and decay is None and len(streams[0]):
        return by_chunks(functools.partial(_advance_chunk, a, operands), state, streams, chunk)
    return lax.scan(jax.checkpoint(functools.partial(_advance, a)), state, tokens)


def by_chunks(
    advance: Callable[..., Any], state: State, streams: Sequence[Array], size: int
) -> tuple[State, Array]:
    steps = len(streams[0])
    state, y = lax.scan(advance, state, tuple(in_chunks(each, min(steps, size)) for each in streams))
    return state, lax.collapse(y, 0, 2)[:steps]


def _advance(a: Array, state: State, token: tuple[Array, ...]) -> tuple[State, Float[Array, "H P"]]:
    """The recurrence as written."""
    x, delta, b, c, decay = token
    b, c = (jnp.repeat(each, len(x) // len(each), axis=0)[:, None] for each in (b, c))
    decay = jnp.exp(log_decay(a, delta)) if decay is None else decay
    state = decay.reshape(len(x), 1, -1) * state + (delta[:, None] * x)[:, :, None] * b
    return state, jnp.sum(state * c, axis=-1)


def _advance_chunk(
    a: Array, operands: str | None, state: State, chunk: tuple[Array, ...]
) -> tuple[State, Float[Array, "T H P"]]:
    """The same recurrence as matrix products, which one decay for each head allows."""
    x, delta, b, c = chunk
    steps, heads, width = x.shape
    by_group = (b.shape[1], heads // b.shape[1])
    rates = (delta * a[None]).T.reshape(*by_group, steps)
    drive = (delta[:, :, None] * x).reshape(steps, *by_group, width)
    start = state.reshape(*by_group, width, -1)

    # Each span j+1..i is summed on its own: a difference of running sums would lose the small terms.
    spans = jnp.cumsum(jnp.tril(jnp.repeat(rates[..., None], steps, axis=-1), -1), axis=-2)
    between = jnp.tril(jnp.exp(spans))
    since_start = jnp.exp(jnp.cumsum(rates, axis=-1))

    multiply = functools.partial(einsum, operands=operands)
    left, since = (each.transpose(2, 0, 1)[..., None] for each in (between[..., -1, :], since_start))
    mixing = between * multiply("ign,jgn->gij", c, b)[:, None]
    y = multiply("ghij,jghp->ighp", mixing, drive) + since * multiply("ghpn,ign->ighp", start, c)
    end = since_start[..., -1, None, None] * start + multiply("jghp,jgn->ghpn", left * drive, b)
    return end.reshape(state.shape), y.reshape(x.shape)


_kernel = Kernel(
    selective_scan,
    cpu="jssm.kernels.cpu.selective_scan:selective_scan",
    accelerator="jssm.kernels.accelerator.selective_scan:selective_scan",
    pallas="jssm.kernels.accelerator.pallas_scan:selective_scan",
    cpu_pullback="jssm.kernels.cpu.pullbacks.selective_scan:selective_scan",
)
_steps_kernel = Kernel(steps_of, cpu="jssm.kernels.cpu.steps:steps_of")
