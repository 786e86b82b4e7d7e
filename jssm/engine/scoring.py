"""Log-probabilities of given tokens, a bucket at a time."""

import collections
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jssm.engine.budget import Budget
from jssm.engine.prompts import read_each
from jssm.engine.requests import Job, Score
from jssm.kernels.softmax import log_probability
from jssm.machine import to_host
from jssm.model import Model
from jssm.text.decoding import Detokenizer

ROWS = 64
"""Of logits at once. The allocator reuses a buffer this small, and would fault a larger one in anew."""


def score_each(
    model: Model,
    tokenizer: Detokenizer,
    budget: Budget,
    jobs: Iterable[Job],
    counts: collections.Counter[str],
) -> Iterator[Score]:
    """Score the jobs in order.

    A job's first scored token is the one that follows its context and one token more.
    """
    for job, buckets in read_each(model, budget, jobs, counts, drop=1):
        logprobs, greedy = [np.zeros(0, np.float32)], True
        for (first, length, hidden, _), scored in buckets:
            targets = np.resize(job.tokens[first + 1 : first + 1 + length], len(hidden))
            values, likeliest = to_host(_score(model, hidden, targets))
            logprobs.append(values[scored])
            greedy &= bool(likeliest[scored].all())
        tokens = job.tokens.tolist()
        yield Score(tokenizer.decode(tokens), tokens, np.concatenate(logprobs), greedy)


@jax.jit
def _score(
    model: Model, hidden: Float[Array, "T d"], targets: Int[Array, " T"]
) -> tuple[Float[Array, " T"], Bool[Array, " T"]]:
    def one(token: tuple[Array, Array]) -> tuple[Array, Array]:
        logprob, summary = log_probability(model.logits(token[0]), token[1])
        return logprob, summary.likeliest == token[1]

    return jax.lax.map(one, (hidden, targets), batch_size=ROWS)
