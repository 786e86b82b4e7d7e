"""Drawing the next tokens of a step, each with its own settings and its own key. L draws, V tokens."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jssm.engine.requests import MOST_TOP_LOGPROBS
from jssm.kernels import sampling
from jssm.kernels.invariant import rounded
from jssm.kernels.pieces import NOBODY
from jssm.kernels.sampling import NO_TOKEN, Sampling, Stages, noise_for, sample_rows
from jssm.kernels.softmax import log_probability
from jssm.pytree import pytree

IN_PROMPT = 0.5
"""What a token of the prompt counts for: it has been seen, and has not been made."""

_MIXER = 0x9E3779B1


@pytree
class Sampler:
    """What the device remembers of each row's draws. Only a row that `adjusts` has counts and a bias."""

    tokens: Int[Array, " rows"]  # the last one drawn
    counts: Float[Array, "rows V"]
    bias: Float[Array, "rows V"]
    ends: Bool[Array, " V"]

    def is_end(self, tokens: Array) -> Array:
        return (tokens == NO_TOKEN) | self.ends[tokens]


class Draw(NamedTuple):
    """One draw to make, as numbers on the host; or, with an array in each field, all those of a step.

    Its key is the seed with a hash of all tokens before it. So it does not depend on how the sequence got
    there, and different prompts do not share their luck.
    """

    row: Any = NOBODY
    seed: Any = 0
    history: Any = 0
    lags: Any = False  # the history lacks the row's last token, which the host has not yet seen
    guess: Any = NO_TOKEN  # what the row's later draws in this step take this one to give
    barred_for: Any = 0  # the draws to come that may not be an end token
    adjusts: Any = False
    ranks: Any = False  # it reports the likeliest tokens
    presence_penalty: Any = 0.0
    frequency_penalty: Any = 0.0
    repetition_penalty: Any = 1.0
    temperature: Any = 0.0
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0


_WORD = np.dtype(
    [
        (name, "u4" if name in ("seed", "history") else "f4" if isinstance(default, float) else "i4")
        for name, default in Draw._field_defaults.items()
    ]
)


def as_words(draws: Sequence[Draw]) -> Int[np.ndarray, "L fields"]:
    """Put draws in one array, since each array costs a transfer."""
    return np.array(draws, _WORD).view(np.int32).reshape(len(draws), -1)


def from_words(words: Int[Array, "L fields"]) -> Draw:
    draws = Draw(*(words[:, i].view(_WORD[i]) for i in range(len(Draw._fields))))
    return draws._replace(lags=draws.lags > 0, adjusts=draws.adjusts > 0, ranks=draws.ranks > 0)


class Drawn(NamedTuple):
    """Log-probabilities are the model's own, before any setting."""

    token: Int[Array, "*L"]
    logprob: Float[Array, "*L"]
    top: tuple[Int[Array, "*L ranked"], Float[Array, "*L ranked"]] | None  # the likeliest tokens, and theirs

    @classmethod
    def none(cls, shape: tuple[int, ...], vocabulary_size: int) -> "Drawn":
        def zeros(*shape: int) -> tuple[Array, Array]:
            return jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)

        return cls(*zeros(*shape), zeros(*shape, min(MOST_TOP_LOGPROBS, vocabulary_size)))


class Needs(NamedTuple):
    """Which work some draw needs. An accelerator is told when it compiles, and a CPU branches on arrays."""

    stages: Stages
    adjusts: Any
    ranks: Any


def history_of(tokens: np.ndarray) -> int:
    weights = np.cumprod(np.full(len(tokens), _MIXER, np.uint32), dtype=np.uint32)[::-1]
    return int((weights * (tokens + 1).astype(np.uint32)).sum(dtype=np.uint32))


def extended(history: Any, token: Any) -> Any:
    """Give the hash of one token more."""
    if isinstance(history, int):
        return (history + token + 1) * _MIXER % 2**32
    return (history + (token + 1).astype(jnp.uint32)) * np.uint32(_MIXER)


def caught_up(sampler: Sampler, draws: Draw) -> Draw:
    history = jnp.where(draws.lags, extended(draws.history, sampler.tokens[draws.row]), draws.history)
    return draws._replace(history=history, lags=jnp.zeros_like(draws.lags))


def choose(sampler: Sampler, draws: Draw, logits: Float[Array, "L V"], needs: Needs) -> tuple[Sampler, Drawn]:
    """Make draws that have `caught_up`."""
    keys = jax.random.wrap_key_data(jnp.stack([draws.seed, draws.history], axis=1), impl="threefry2x32")
    noise = jax.vmap(noise_for)(keys, logits)
    settings = Sampling(draws.repetition_penalty, draws.temperature, draws.top_k, draws.top_p, draws.min_p)
    # Each branch draws, or the logits would be copied out of it.
    sample = functools.partial(sample_rows, settings, noise, seen=None, stages=needs.stages)
    token = _when(
        needs.adjusts, lambda: sample(_adjusted(sampler, draws, settings, logits)), lambda: sample(logits)
    )

    def logprob_of(token: Array) -> Array:
        return log_probability(logits, token)[0]

    def likeliest() -> tuple[Array, Array]:
        _, tokens = lax.top_k(logits, unranked[0].shape[1])
        return tokens, jax.vmap(logprob_of, 1, 1)(tokens)

    unranked: Any = Drawn.none(token.shape, logits.shape[1]).top
    top = None if needs.ranks is False else _when(needs.ranks, likeliest, lambda: unranked)
    return _recorded(sampler, draws, token, needs), Drawn(token, logprob_of(token), top)


@functools.partial(jax.jit, static_argnames="needs", donate_argnames="sampler")
def draw(
    sampler: Sampler, words: Int[Array, "L fields"], logits: Float[Array, "L V"], needs: Needs
) -> tuple[Sampler, Drawn]:
    """Make the draws in a program of their own, so that other `needs` do not compile the model again."""
    return choose(sampler, caught_up(sampler, from_words(words)), logits, needs)


def _when[T](condition: Any, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    return lax.cond(condition, then, otherwise)


def _supposes(draws: Draw) -> Bool[Array, "L L"]:
    """Say which earlier draws' guesses each draw takes for granted."""
    return jnp.tril(draws.row[:, None] == draws.row[None], -1) & (draws.guess != NO_TOKEN)[None]


def _adjusted(sampler: Sampler, draws: Draw, settings: Sampling, logits: Float[Array, "L V"]) -> Array:
    def one(draw: Draw, settings: Sampling, logits: Array, supposes: Array) -> Array:
        guessed = jnp.where(supposes, draws.guess, len(logits))
        counts = sampler.counts[draw.row].at[guessed].add(1, mode="drop")
        made = jnp.floor(counts)
        penalties = rounded(draw.frequency_penalty * made) + jnp.where(made > 0, draw.presence_penalty, 0)
        offsets = jnp.where(
            sampler.ends & (draw.barred_for > 0), -jnp.inf, sampler.bias[draw.row] - penalties
        )
        # Adding keeps a NaN, which must still be reported.
        penalized = sampling.penalize(sampling.Inputs(settings, logits, logits + offsets, counts > 0))
        return jnp.where(draw.adjusts, penalized, logits)

    return jax.vmap(one)(draws, settings, logits, _supposes(draws))


def _recorded(sampler: Sampler, draws: Draw, token: Int[Array, " L"], needs: Needs) -> Sampler:
    nowhere, counts = len(sampler.tokens), sampler.counts
    if needs.adjusts is not False:
        stands = draws.adjusts & ~(_supposes(draws) & (token != draws.guess)[None]).any(axis=1)
        counts = counts.at[jnp.where(stands, draws.row, nowhere), token].add(1, mode="drop")
    tokens = sampler.tokens.at[jnp.where(draws.row == NOBODY, nowhere, draws.row)].set(token, mode="drop")
    return dataclasses.replace(sampler, tokens=tokens, counts=counts)
