"""Prompts waiting their turn, and feeding each through the model from the longest prefix already known."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jssm.inference import feeding
from jssm.inference.budget import Budget
from jssm.inference.prefixes import GRAIN, Prefixes, marks_of
from jssm.inference.requests import Job
from jssm.model import Model, State
from jssm.states import abstract_state, init_state, resized

WINDOW_JOBS, WINDOW_TOKENS = 1024, 1 << 22
"""How far the queue looks ahead, for shared prefixes and for the sizes that it will need."""

PIECES = (256, 128, 64, 32, GRAIN)


class Piece(NamedTuple):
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
        self.state: Any = None
        self._look_ahead()

    def __len__(self) -> int:
        return len(self._window)

    def __iter__(self) -> Iterator[Job]:
        return (job for job, _ in self._window)

    def read_next(self, capacity: int, drop: int = 0) -> Iterator[Piece]:
        """Feed the first job's tokens, but for the last `drop`. A kept prefix gives no pieces."""
        job, marks = self._window.popleft()
        self._tokens -= len(job.tokens)
        self._look_ahead()
        known, source = self._prefixes.claim(marks)
        spare, self._capacity = self.state if capacity == self._capacity else None, capacity
        self.state = _restart(self._model, spare, source or (job.start and job.start.state), capacity)

        for fork in self._prefixes.forks(marks, known):
            yield from self._read(job.tokens[:fork], known)
            self._keep(marks[fork // GRAIN - 1], self._budget.capacity(job.before + fork))
            known = fork
        yield from self._read(job.tokens[: len(job.tokens) - drop], known)

    def _read(self, tokens: np.ndarray, first: int) -> Iterator[Piece]:
        last = None
        for piece, length in feeding.pieces(tokens[first:], (self._model.chunk, *PIECES)):
            jax.block_until_ready(last)  # or Ctrl-C would wait for every queued piece
            self.state, hidden, last = _feed(self._model, self.state, piece, length)
            yield Piece(first, int(length), hidden, last)
            first += int(length)

    def _keep(self, mark: int, capacity: int) -> None:
        copy = functools.partial(_restart, self._model, None, self.state, capacity)
        self._prefixes.keep(mark, self._budget.row_bytes(capacity), copy)

    def _look_ahead(self) -> None:
        while len(self) < WINDOW_JOBS and self._tokens < WINDOW_TOKENS and (job := next(self._jobs, None)):
            self._window.append((job, marks := marks_of(job)))
            self._prefixes.expect(marks)
            self._tokens += len(job.tokens)


_feed = jax.jit(feeding.feed_piece, donate_argnums=1)


@functools.partial(jax.jit, static_argnames="capacity", donate_argnames="spare", keep_unused=True)
def _restart(model: Model, spare: State | None, source: State | None, capacity: int) -> State:
    """A copy of `source`, or the state before any token, in the memory of `spare`."""
    if source is None:
        return init_state(model, capacity=capacity)
    return model.sharded(resized(source, abstract_state(model, None, capacity)))
