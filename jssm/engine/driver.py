"""Sharing one scheduler among callers and threads. Whichever thread wants a result takes the next step."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax

from jssm.engine.intake import NOTHING, Intake, ThreadedIntake
from jssm.engine.requests import Completion, Job, Result, Ticket
from jssm.engine.scheduler import Scheduler

T = TypeVar("T")

WINDOW_JOBS, WINDOW_TOKENS = 1024, 1 << 22
"""How far a call looks ahead in its prompts, for the prefixes that they share."""


class Inbox:
    """One caller's requests and results. A request is open until its last result has been taken."""

    def __init__(self) -> None:
        self.open: dict[int, Job] = {}
        self.tokens = 0  # of the open requests
        self.unfinished: dict[int, int] = {}  # the samples of each
        self.results: list[tuple[int, Result]] = []


class Driver:
    """`submit` and `abort` never wait for a step: they leave an order for whoever takes the next."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._changed = scheduler, threading.Condition()
        self._orders: collections.deque[tuple[Ticket, Job | None]] = collections.deque()
        self._is_taken = False
        self.inbox, self._numbers = Inbox(), itertools.count()  # of the requests that no call of `run` made

    def run(
        self, items: Iterable[T], prepare: Callable[[T], Job | Result], may_block: bool
    ) -> Iterator[tuple[int, Any]]:
        """Give each item's results with its index. What is open when the caller leaves is aborted.

        If the items raise an error, those before it are finished first.
        """
        # Several processes must take the same steps, whenever their items come.
        intake = (ThreadedIntake if may_block and jax.process_count() == 1 else Intake)(items)
        inbox, indices = Inbox(), itertools.count()
        try:
            while inbox.open or not intake.has_ended:
                while not intake.has_ended and len(inbox.open) < WINDOW_JOBS and inbox.tokens < WINDOW_TOKENS:
                    if (item := intake.take(is_idle=not inbox.open)) is NOTHING:
                        break
                    if isinstance(prepared := prepare(item), Job):
                        self._submit(inbox, next(indices), prepared)
                    else:
                        yield next(indices), prepared
                yield from self.step(inbox)
        finally:
            intake.close()
            if inbox.open:
                self.abort(inbox, list(inbox.open))
        if intake.error:
            raise intake.error

    def submit(self, job: Job) -> int:
        with self._changed:
            self._submit(self.inbox, number := next(self._numbers), job)
        return number

    def _submit(self, inbox: Inbox, number: int, job: Job) -> None:
        with self._changed:
            inbox.open[number], inbox.unfinished[number] = job, job.settings.n
            inbox.tokens += len(job.tokens)
            self._orders.append((Ticket(inbox, number), job))
            self._changed.notify_all()

    def abort(self, inbox: Inbox, numbers: list[int]) -> None:
        with self._changed:
            for number in filter(inbox.open.__contains__, numbers):
                _close(inbox, number)
                self._orders.append((Ticket(inbox, number), None))
            if self._is_taken:
                return
            self._is_taken = True
        with self._holding():  # so that their memory is freed even if no step follows
            pass

    def step(self, inbox: Inbox, timeout: float | None = 0) -> list[tuple[int, Result]]:
        """Take a step, unless there are results already. With nothing open, wait `timeout` for a request."""
        with self._changed:
            self._changed.wait_for(lambda: inbox.open, timeout)
            self._changed.wait_for(lambda: inbox.results or not inbox.open or not self._is_taken)
            if inbox.results or not inbox.open:
                return _taken_from(inbox)
            self._is_taken = True
        with self._holding():
            self._scheduler.step()
        with self._changed:
            return _taken_from(inbox)

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        """Use the scheduler, which this thread has just taken, and then hand out its results."""
        try:
            self._carry_out_orders()
            yield
            self._carry_out_orders()
        finally:
            with self._changed:
                self._is_taken = False
                while self._scheduler.results:
                    (inbox, number), result = self._scheduler.results.popleft()
                    inbox.results.append((number, result))
                self._changed.notify_all()

    def _carry_out_orders(self) -> None:
        while self._orders:
            ticket, job = self._orders.popleft()
            if job is None:
                self._scheduler.abort(ticket)
            else:
                self._scheduler.add(ticket, job)


def _taken_from(inbox: Inbox) -> list[tuple[int, Result]]:
    results, inbox.results = [each for each in inbox.results if each[0] in inbox.open], []
    for number, result in results:
        if not isinstance(result, Completion) or result.stopped:
            inbox.unfinished[number] -= 1
            if not inbox.unfinished[number]:
                _close(inbox, number)
    return results


def _close(inbox: Inbox, number: int) -> None:
    inbox.tokens -= len(inbox.open.pop(number).tokens)
    del inbox.unfinished[number]
