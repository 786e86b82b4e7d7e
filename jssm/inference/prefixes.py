"""States after the prefixes that waiting prompts share."""

import collections
import itertools
from collections.abc import Callable

import xxhash

from jssm.inference.requests import Job
from jssm.model import State

GRAIN = 16
"""Prompts fork at multiples of this, where the tuned scan's chunks end, so that a fork changes no bit."""

LEAST_SAVING = 32
"""Tokens that are quicker to feed again than to keep a state for."""


def marks_of(job: Job) -> list[int]:
    """For each whole grain of the job's context, a digest of everything up to its end."""
    digest, marks = xxhash.xxh3_128(str(id(job.start)).encode()), []
    for end in range(GRAIN, job.context + 1, GRAIN):
        digest.update(job.tokens[end - GRAIN : end].data)
        marks.append(digest.intdigest())
    return marks


class Prefixes:
    """Keeps a state only while a waiting job starts with its prefix, and within `memory` bytes."""

    def __init__(self, memory: int) -> None:
        self._memory, self._used = memory, 0
        self._waiting: collections.Counter[int] = collections.Counter()
        self._states: dict[int, tuple[State, int]] = {}  # with their sizes, the least recently used first

    def expect(self, marks: list[int]) -> None:
        self._waiting.update(marks)

    def claim(self, marks: list[int]) -> tuple[int, State | None]:
        """The length and state of the longest kept prefix of a job, which now waits no more."""
        length, state = 0, None
        for i, mark in enumerate(marks):
            self._waiting[mark] -= 1
            if mark in self._states:
                length, state = GRAIN * (i + 1), self._states[mark][0]
                self._states[mark] = self._states.pop(mark)
            if not self._waiting[mark]:
                del self._waiting[mark]
                self._drop(mark)
        return length, state

    def forks(self, marks: list[int], known: int) -> list[int]:
        """The lengths past `known` at which a waiting job leaves this one."""
        counts, lengths = [self._waiting[mark] for mark in marks], [known]
        for i, (sharing, staying) in enumerate(itertools.pairwise([*counts, 0])):
            if self._memory and sharing > staying and GRAIN * (i + 1) - lengths[-1] >= LEAST_SAVING:
                lengths.append(GRAIN * (i + 1))
        return lengths[1:]

    def keep(self, mark: int, size: int, copy: Callable[[], State]) -> None:
        if size <= self._memory:
            while self._used + size > self._memory:
                self._drop(next(iter(self._states)))
            self._states[mark], self._used = (copy(), size), self._used + size

    def _drop(self, mark: int) -> None:
        self._used -= self._states.pop(mark, (None, 0))[1]
