"""A vector for each text: the final hidden state after the norm."""

import collections
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from jssm.engine.budget import Budget
from jssm.engine.prompts import read_each
from jssm.engine.requests import Job
from jssm.layers.base import Norm
from jssm.machine import fetch
from jssm.model import Model

POOLINGS = "last", "mean"

_normalize = jax.jit(Norm.__call__)


def embed_each(
    model: Model, budget: Budget, jobs: Iterable[Job], counts: collections.Counter[str]
) -> Iterator[np.ndarray]:
    """Give, for each job in order, the mean over the tokens that follow its context."""
    for job, buckets in read_each(model, budget, jobs, counts):
        total = np.zeros(model.embedding.shape[1], np.float64)
        for bucket, wanted in buckets:
            total += fetch(_normalize(model.norm, bucket.hidden))[wanted].sum(axis=0, dtype=np.float64)
        yield (total / (len(job.tokens) - job.context)).astype(np.float32)
