"""The decode loop over a batch of sequences, as one program or as steps that the host queues."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jssm.calls import prefill
from jssm.engine.requests import Job
from jssm.kernels.sampling import ALL_STAGES, NO_TOKEN, Sampling, Stages, noise_for, sample_rows
from jssm.kernels.softmax import log_probability
from jssm.machine import to_host
from jssm.model import Model, State
from jssm.pytree import pytree

BURST = 64
"""The most tokens that one call of `decode` gives a sequence."""

_MIXER = np.uint32(0x9E3779B1)


@pytree
class DecodeState:
    """Where each sequence stands, besides the model's state.

    A draw's key is the seed with a hash of all tokens before it. So it does not depend on how the sequence
    got there, and different prompts do not share their luck.
    """

    token: Int[Array, " B"]  # drawn, but not yet fed
    seed: UInt32[Array, " B"]
    history: UInt32[Array, " B"]
    seen: Bool[Array, "B V"]
    sampling: Sampling

    @classmethod
    def after(cls, job: Job, vocabulary_size: int) -> "DecodeState":
        tokens, seen = job.history, np.zeros(vocabulary_size, bool)
        seen[tokens] = True
        weights = np.cumprod(np.full(len(tokens), _MIXER), dtype=np.uint32)[::-1]
        history = (weights * (tokens + 1).astype(np.uint32)).sum(dtype=np.uint32)
        sampling = jax.tree.map(
            lambda x: (np.int32 if isinstance(x, int) else np.float32)(x), job.settings.sampling
        )
        one = np.int32(0), np.uint32(job.seed), history, seen, sampling
        return cls(*jax.tree.map(lambda x: np.asarray(x)[None], one))

    def followed_by(self, token: Int[Array, " B"]) -> "DecodeState":
        """Give where each sequence stands once it has drawn a token."""
        history = (self.history + (token + 1).astype(jnp.uint32)) * _MIXER
        seen = self.seen.at[jnp.arange(len(token)), token].set(True)
        return dataclasses.replace(self, token=token, history=history, seen=seen)


class SampledTokens(NamedTuple):
    tokens: Int[Array, "steps B"]
    logprobs: Float[Array, "steps B"]
    steps: Int[Array, ""]  # that were taken

    @classmethod
    def none(cls, steps: int, rows: int) -> "SampledTokens":
        return cls(jnp.zeros((steps, rows), jnp.int32), jnp.zeros((steps, rows), jnp.float32), jnp.int32(0))


def next_tokens(
    decode_state: DecodeState, logits: Float[Array, "B V"], stages: Stages
) -> tuple[Int[Array, " B"], Float[Array, " B"]]:
    """Draw each row's next token, and give its log-probability."""
    keys = jax.random.wrap_key_data(
        jnp.stack([decode_state.seed, decode_state.history], axis=1), impl="threefry2x32"
    )
    noise = jax.vmap(noise_for)(keys, logits)
    token = sample_rows(decode_state.sampling, noise, logits, decode_state.seen, stages)
    return token, log_probability(logits, token)[0]


def choose(
    decode_state: DecodeState,
    sampled: SampledTokens,
    logits: Float[Array, "B V"],
    stages: Stages = ALL_STAGES,
) -> tuple[DecodeState, SampledTokens]:
    """Draw each row's next token, and append it to `sampled`."""
    (token, logprob), (tokens, logprobs, count) = next_tokens(decode_state, logits, stages), sampled
    sampled = SampledTokens(tokens.at[count].set(token), logprobs.at[count].set(logprob), count + 1)
    return decode_state.followed_by(token), sampled


@functools.partial(jax.jit, static_argnames="stages")
def choose_first(
    decode_state: DecodeState, logits: Float[Array, " V"], stages: Stages
) -> tuple[DecodeState, SampledTokens]:
    return choose(decode_state, SampledTokens.none(1, 1), logits[None], stages)


def is_end(token: Int[Array, " B"], ends: Bool[Array, " V"]) -> Bool[Array, " B"]:
    return (token == NO_TOKEN) | ends[token]


@functools.partial(jax.jit, donate_argnames=("state", "decode_state"))
def decode(
    model: Model,
    state: State,
    decode_state: DecodeState,
    live: Bool[Array, " B"],
    ends: Bool[Array, " V"],
    steps: Array,
) -> tuple[State, DecodeState, SampledTokens]:
    """Feed and choose for so many `steps`, or until a `live` row ends. The other rows hold nothing of use."""
    Carry = tuple[State, DecodeState, SampledTokens]

    def goes_on(carry: Carry) -> Array:
        _, decode_state, sampled = carry
        return (sampled.steps < jnp.minimum(steps, BURST)) & ~(live & is_end(decode_state.token, ends)).any()

    def advance(carry: Carry) -> Carry:
        state, decode_state, sampled = carry
        state, logits = _feed(model, state, decode_state.token, live)
        return state, *choose(decode_state, sampled, logits)

    return lax.while_loop(goes_on, advance, (state, decode_state, SampledTokens.none(BURST, len(live))))


def decode_queued(
    model: Model,
    state: State,
    decode_state: DecodeState,
    live: Bool[np.ndarray, " B"],
    ends: Bool[Array, " V"],
    steps: int,
    stages: Stages,
) -> tuple[State, DecodeState, SampledTokens]:
    """Do as `decode` does, whose loop would make a GPU wait for the host at every step.

    The host queues a step before it asks whether the one before ended a row, so the device is kept busy.
    One more step may therefore follow an end. The row that ended sits it out, and so keeps its state.
    Sampling is a program of its own, so that other `stages` do not compile the model again.
    """
    made: list[tuple[np.ndarray, np.ndarray]] = []
    queued: Any = None
    for _ in range(min(steps, BURST)):
        earlier = queued
        state, logits = feed_step(model, state, decode_state.token, live, ends)
        decode_state, queued = choose_step(decode_state, logits, ends, stages)
        if earlier is not None:
            token, logprob, ended = to_host(earlier)
            made.append((token, logprob))
            if (live & ended).any():
                break
    made.append(to_host(queued[:2]))
    sampled: Any = (*map(np.stack, zip(*made, strict=True)), len(made))
    return state, decode_state, SampledTokens(*sampled)


def _feed(
    model: Model, state: State, token: Int[Array, " B"], live: Bool[Array, " B"]
) -> tuple[State, Float[Array, "B V"]]:
    return jax.vmap(prefill, (None, 0, 0, 0))(model, state, token[:, None], live.astype(jnp.int32))


@functools.partial(jax.jit, donate_argnames="state")
def feed_step(
    model: Model, state: State, token: Int[Array, " B"], live: Bool[Array, " B"], ends: Bool[Array, " V"]
) -> tuple[State, Float[Array, "B V"]]:
    """Feed each live row its token, unless that ends it."""
    return _feed(model, state, token, live & ~is_end(token, ends))


@functools.partial(jax.jit, static_argnames="stages", donate_argnames="decode_state")
def choose_step(
    decode_state: DecodeState, logits: Float[Array, "B V"], ends: Bool[Array, " V"], stages: Stages
) -> tuple[DecodeState, tuple[Array, Array, Array]]:
    """Draw each row's next token. Give it, its log-probability, and whether it ends the row."""
    token, logprob = next_tokens(decode_state, logits, stages)
    return decode_state.followed_by(token), (token, logprob, is_end(token, ends))
