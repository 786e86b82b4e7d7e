"""Prompts waiting their turn, and feeding each through the model from the longest prefix already known."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jssm import passes
from jssm.calls import buckets, in_bucket
from jssm.engine.budget import Budget
from jssm.engine.prefixes import GRAIN, Prefixes, block_hashes_of
from jssm.engine.requests import Job
from jssm.model import Model, State
from jssm.sharding import constrain
from jssm.states import abstract_state, init_state, resized

WINDOW_JOBS, WINDOW_TOKENS = 1024, 1 << 22
"""How far the queue looks ahead, for shared prefixes and for the sizes that it will need."""

BUCKETS = (256, 128, 64, 32, GRAIN)


class Bucket(NamedTuple):
    first: int  # its place in the job's tokens
    length: int
    hidden: Float[Array, "T d"]
    last: Float[Array, " d"]


class Queue:
    """One prompt is read at a time, into `state`, which is updated in place and reused for the next."""

    def __init__(self, model: Model, budget: Budget, jobs: Iterable[Job]) -> None:
        self._model, self._budget, self._jobs = model, budget, iter(jobs)
        self._prefixes = Prefixes(budget.prefix_memory)
        self._window: collections.deque[tuple[Job, list[int]]] = collections.deque()
        self._tokens = self._capacity = 0
        self.samples = 0  # that the waiting jobs ask for
        self.state: State = ()
        self._look_ahead()

    def __len__(self) -> int:
        return len(self._window)

    def __iter__(self) -> Iterator[Job]:
        return (job for job, _ in self._window)

    def read_next(self, capacity: int, drop: int = 0) -> Iterator[Bucket]:
        """Feed the first job's tokens, but for the last `drop`. A kept prefix gives no buckets."""
        job, block_hashes = self._window.popleft()
        self._tokens, self.samples = self._tokens - len(job.tokens), self.samples - job.settings.n
        self._look_ahead()
        known, source = self._prefixes.claim(block_hashes)
        spare, self._capacity = self.state if capacity == self._capacity else None, capacity
        self.state = _restart(self._model, spare, source or (job.start and job.start.state), capacity)

        for fork in self._prefixes.forks(block_hashes, known):
            yield from self._read(job.tokens[:fork], known)
            self._keep(block_hashes[fork // GRAIN - 1], self._budget.capacity(job.before + fork))
            known = fork
        yield from self._read(job.tokens[: len(job.tokens) - drop], known)

    def state_with(self, capacity: int) -> State:
        """Give the state after the last prompt, for a batch whose capacity may have changed since."""
        if capacity != self._capacity:
            self.state, self._capacity = _restart(self._model, None, self.state, capacity), capacity
        return self.state

    def _read(self, tokens: np.ndarray, first: int) -> Iterator[Bucket]:
        last = None
        for span, size in buckets(len(rest := tokens[first:]), (self._model.chunk_size, *BUCKETS)):
            jax.block_until_ready(last)  # or Ctrl-C would wait for every queued bucket
            length = span.stop - span.start
            self.state, hidden, last = _feed(self._model, self.state, *in_bucket(rest, None, span, size))
            yield Bucket(first + span.start, length, hidden, last)

    def _keep(self, block_hash: int, capacity: int) -> None:
        copy = functools.partial(_restart, self._model, None, self.state, capacity)
        self._prefixes.keep(block_hash, self._budget.row_bytes(capacity), copy)

    def _look_ahead(self) -> None:
        while len(self) < WINDOW_JOBS and self._tokens < WINDOW_TOKENS and (job := next(self._jobs, None)):
            self._window.append((job, block_hashes := block_hashes_of(job)))
            self._prefixes.expect(block_hashes)
            self._tokens, self.samples = self._tokens + len(job.tokens), self.samples + job.settings.n


def read_each(
    model: Model, budget: Budget, jobs: Iterable[Job], counts: collections.Counter[str], drop: int = 0
) -> Iterator[tuple[Job, Iterator[tuple[Bucket, slice]]]]:
    """Feed the jobs in order, but for their last `drop` tokens.

    Each comes with its buckets that have tokens after its context, and where those lie in them.
    """
    queue, capacity = Queue(model, budget, jobs), 0

    def after_context(job: Job) -> Iterator[tuple[Bucket, slice]]:
        for bucket in queue.read_next(capacity, drop):
            counts["prompt tokens fed"] += bucket.length
            if (first := max(job.context - bucket.first, 0)) < bucket.length:
                yield bucket, slice(first, bucket.length)
        counts["prompt tokens"] += len(job.tokens)

    while job := next(iter(queue), None):
        if budget.capacity(len(job.tokens)) > capacity:
            capacity = budget.capacity(max(len(each.tokens) for each in queue))
        yield job, after_context(job)


_feed = jax.jit(passes.hidden, donate_argnums=1)


@functools.partial(jax.jit, static_argnames="capacity", donate_argnames="spare", keep_unused=True)
def _restart(model: Model, spare: State | None, source: State | None, capacity: int) -> State:
    """Give a copy of `source`, or the state before any token, in the memory of `spare`."""
    if source is None:
        return init_state(model, capacity=capacity)
    return constrain(model, resized(source, abstract_state(model, None, capacity)))
