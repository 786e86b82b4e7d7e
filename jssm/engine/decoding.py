"""The decode loop over a batch of sequences, as one program or as steps that the host queues."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jssm.calls import prefill
from jssm.engine.adjustments import Adjustments
from jssm.engine.requests import MOST_TOP_LOGPROBS, Job, Settings
from jssm.kernels.sampling import ALL_STAGES, NO_TOKEN, Sampling, Stages, noise_for, sample_rows
from jssm.kernels.softmax import log_probability
from jssm.machine import to_host
from jssm.model import Model, State
from jssm.pytree import pytree, static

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
    adjustments: Adjustments | None = None
    ranked: int = static(default=0)  # how many of the likeliest tokens each draw reports

    @classmethod
    def after(cls, job: Job, vocabulary_size: int, end_ids: Collection[int] = ()) -> "DecodeState":
        tokens, settings, seen = job.history, job.settings, np.zeros(vocabulary_size, bool)
        seen[tokens] = True
        weights = np.cumprod(np.full(len(tokens), _MIXER), dtype=np.uint32)[::-1]
        history = (weights * (tokens + 1).astype(np.uint32)).sum(dtype=np.uint32)
        sampling = jax.tree.map(
            lambda x: (np.int32 if isinstance(x, int) else np.float32)(x), settings.sampling
        )
        one = np.int32(0), np.uint32(job.seed), history, seen, sampling
        return dataclasses.replace(
            cls(*jax.tree.map(lambda x: np.asarray(x)[None], one)),
            adjustments=Adjustments.of(settings, vocabulary_size, end_ids)
            if settings.adjusts_logits
            else None,
            ranked=min(MOST_TOP_LOGPROBS, vocabulary_size) if settings.top_logprobs else 0,
        )

    def able_to_join(self, other: "DecodeState") -> "DecodeState":
        """Take on whichever optional parts `other` has, in a way that changes no draw."""
        (rows, size), adjustments = self.seen.shape, self.adjustments
        if other.adjustments and not adjustments:
            adjustments = Adjustments.of(Settings(), size, (), rows)
        return dataclasses.replace(self, adjustments=adjustments, ranked=max(self.ranked, other.ranked))

    def followed_by(self, token: Int[Array, " B"]) -> "DecodeState":
        """Give where each sequence stands once it has drawn a token."""
        history = (self.history + (token + 1).astype(jnp.uint32)) * _MIXER
        seen = self.seen.at[jnp.arange(len(token)), token].set(True)
        adjustments = self.adjustments.followed_by(token) if self.adjustments else None
        return dataclasses.replace(self, token=token, history=history, seen=seen, adjustments=adjustments)


class Draw(NamedTuple):
    """Log-probabilities are the model's own, before any setting."""

    token: Int[Array, "*B"]
    logprob: Float[Array, "*B"]
    top: tuple[Int[Array, "*B ranked"], Float[Array, "*B ranked"]] | None  # the likeliest tokens, and theirs


class SampledTokens(NamedTuple):
    draws: Draw  # each of (steps, B)
    steps: Int[Array, ""]  # that were taken

    @classmethod
    def none(cls, steps: int, decode_state: DecodeState) -> "SampledTokens":
        def zeros(*shape: int) -> tuple[Array, Array]:
            shape = steps, len(decode_state.token), *shape
            return jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)

        return cls(Draw(*zeros(), zeros(decode_state.ranked) if decode_state.ranked else None), jnp.int32(0))


def next_tokens(decode_state: DecodeState, logits: Float[Array, "B V"], stages: Stages) -> Draw:
    """Draw each row's next token."""
    keys = jax.random.wrap_key_data(
        jnp.stack([decode_state.seed, decode_state.history], axis=1), impl="threefry2x32"
    )
    noise = jax.vmap(noise_for)(keys, logits)
    adjusted = decode_state.adjustments.apply(logits) if decode_state.adjustments else logits
    token = sample_rows(decode_state.sampling, noise, adjusted, decode_state.seen, stages)

    def logprob_of(token: Array) -> Array:
        return log_probability(logits, token)[0]

    if not decode_state.ranked:
        return Draw(token, logprob_of(token), None)
    _, likeliest = lax.top_k(logits, decode_state.ranked)
    return Draw(token, logprob_of(token), (likeliest, jax.vmap(logprob_of, 1, 1)(likeliest)))


def choose(
    decode_state: DecodeState,
    sampled: SampledTokens,
    logits: Float[Array, "B V"],
    stages: Stages = ALL_STAGES,
) -> tuple[DecodeState, SampledTokens]:
    """Draw each row's next token, and append it to `sampled`."""
    draw = next_tokens(decode_state, logits, stages)
    draws = jax.tree.map(lambda each, new: each.at[sampled.steps].set(new), sampled.draws, draw)
    return decode_state.followed_by(draw.token), SampledTokens(draws, sampled.steps + 1)


@functools.partial(jax.jit, static_argnames="stages")
def choose_first(
    decode_state: DecodeState, logits: Float[Array, " V"], stages: Stages
) -> tuple[DecodeState, SampledTokens]:
    return choose(decode_state, SampledTokens.none(1, decode_state), logits[None], stages)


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

    return lax.while_loop(goes_on, advance, (state, decode_state, SampledTokens.none(BURST, decode_state)))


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
    made: list[Draw] = []
    queued: Any = None
    for _ in range(min(steps, BURST)):
        earlier = queued
        state, logits = feed_step(model, state, decode_state.token, live, ends)
        decode_state, queued = choose_step(decode_state, logits, ends, stages)
        if earlier is not None:
            draw, ended = to_host(earlier)
            made.append(draw)
            if (live & ended).any():
                break
    made.append(to_host(queued[0]))
    count: Any = len(made)
    return state, decode_state, SampledTokens(jax.tree.map(lambda *each: np.stack(each), *made), count)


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
) -> tuple[DecodeState, tuple[Draw, Bool[Array, " B"]]]:
    """Draw each row's next token, and say whether it ends the row."""
    draw = next_tokens(decode_state, logits, stages)
    return decode_state.followed_by(draw.token), (draw, is_end(draw.token, ends))
