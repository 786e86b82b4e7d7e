"""Sharing one scheduler among callers and threads. Whichever thread wants a result takes the next step."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jssm.engine.intake import NOTHING, Intake, ThreadedIntake
from jssm.engine.requests import Completion, Job, Result, Ticket
from jssm.engine.scheduler import Scheduler
from jssm.engine.signals import signals_deferred

WINDOW_SAMPLES, WINDOW_TOKENS = 1024, 1 << 22
"""How far a call looks ahead in its prompts, for the prefixes that they share."""


class Inbox:
    """One caller's requests and results. A request is open until its last result has been taken."""

    def __init__(self) -> None:
        self.open: dict[int, Job] = {}
        self.results: list[tuple[int, Result]] = []
        self.ready: list[tuple[int, Result]] = []  # taken, and kept here until no signal can lose them
        self._unfinished: dict[int, int] = {}  # the samples of each open request
        self._samples = self._tokens = 0  # of all of them

    @property
    def is_full(self) -> bool:
        # One request of many samples must not keep the next from starting as it ends.
        return len(self.open) > 1 and (self._samples >= WINDOW_SAMPLES or self._tokens >= WINDOW_TOKENS)

    def add(self, number: int, job: Job) -> None:
        self.open[number], self._unfinished[number] = job, job.settings.n
        self._samples, self._tokens = self._samples + job.settings.n, self._tokens + len(job.tokens)

    def close(self, number: int) -> None:
        job, _ = self.open.pop(number), self._unfinished.pop(number)
        self._samples, self._tokens = self._samples - job.settings.n, self._tokens - len(job.tokens)

    def take(self) -> list[tuple[int, Result]]:
        """Give the results of the open requests, and close those that have no more."""
        results, self.results = [each for each in self.results if each[0] in self.open], []
        for number, result in results:
            if not isinstance(result, Completion) or result.stopped:
                self._unfinished[number] -= 1
                if not self._unfinished[number]:
                    self.close(number)
        return results


class Driver:
    """`submit` and `abort` never wait for a step: they leave an order for whoever takes the next."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._changed = scheduler, threading.Condition()
        self._orders: collections.deque[tuple[Ticket, Job | None]] = collections.deque()
        self._holder: int | None = None  # the thread that is using the scheduler
        self.inbox, self._numbers = Inbox(), itertools.count()  # of the requests that no call of `run` made

    def run[T](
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
                while not intake.has_ended and not inbox.is_full:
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

    @property
    def unfinished(self) -> int:
        with self._changed:
            closed = {number for number, _ in self.inbox.ready if number not in self.inbox.open}
            return len(self.inbox.open) + len(closed)

    def submit(self, job: Job) -> int:
        with self._changed:
            self._submit(self.inbox, number := next(self._numbers), job)
        return number

    def _submit(self, inbox: Inbox, number: int, job: Job) -> None:
        with signals_deferred(), self._changed:
            inbox.add(number, job)
            self._orders.append((Ticket(inbox, number, inbox is self.inbox), job))
            self._changed.notify_all()

    def abort(self, inbox: Inbox, numbers: list[int]) -> None:
        with signals_deferred(), self._changed:
            for number in filter(inbox.open.__contains__, numbers):
                inbox.close(number)
                self._orders.append((Ticket(inbox, number, inbox is self.inbox), None))
            inbox.ready = [each for each in inbox.ready if each[0] not in numbers]
        self._if_free(lambda: None)  # so that their memory is freed even if no step follows

    def step(self, inbox: Inbox, timeout: float | None = 0) -> list[tuple[int, Result]]:
        """Take a step, unless there are results already. With nothing open, wait `timeout` for a request."""
        if self._holder == threading.get_ident():
            raise RuntimeError("a function that the engine calls during a step cannot wait for that engine")
        with self._changed:
            timeout = timeout and min(timeout, threading.TIMEOUT_MAX)
            self._changed.wait_for(lambda: inbox.open or inbox.ready, timeout)
            self._changed.wait_for(lambda: inbox.results or not inbox.open or self._holder is None)
            is_needed = inbox.open and not inbox.results
        if is_needed:
            self._if_free(self._scheduler.step)
        with signals_deferred(), self._changed:
            inbox.ready += inbox.take()
        with self._changed:
            results, inbox.ready = inbox.ready, []
        return results

    def _if_free(self, work: Callable[[], None]) -> None:
        """Use the scheduler, unless another thread has it, and then hand out its results."""
        with signals_deferred():
            with self._changed:
                if self._holder is not None:
                    return
                self._holder = threading.get_ident()
            try:
                self._carry_out_orders()
                work()
                self._carry_out_orders()
            finally:
                with self._changed:
                    self._holder = None
                    while self._scheduler.results:
                        ticket, result = self._scheduler.results.popleft()
                        ticket.caller.results.append((ticket.number, result))
                    self._changed.notify_all()

    def _carry_out_orders(self) -> None:
        while self._orders:
            ticket, job = self._orders.popleft()
            if job is None:
                self._scheduler.abort(ticket)
            else:
                self._scheduler.add(ticket, job)
