"""The sequences that wait, and which of them start next."""

import collections
import itertools
from collections.abc import Collection, Hashable, Iterator

from jssm.engine.budget import Budget
from jssm.engine.generation import Generation
from jssm.engine.prefixes import LEAST_SAVING, Claim, Prefixes
from jssm.engine.sequences import Reading, Sequence

LOOKED_AT = 256
"""Waiting sequences of each caller, among which to find some that need not wait for a shared prefix."""

MOST_READINGS = 32
"""Scores and embeddings that run at once in each replica. No step has pieces for more."""

FEW = 4
"""With up to this many sequences running, the engine is taken to be answering someone who may go on."""


class Admission:
    """A caller's sequences start in order. Among callers, the one with the fewest running goes first."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.prefixes = budget, Prefixes(budget)
        self._queues: dict[Hashable, collections.OrderedDict[Sequence, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, sequence: Sequence, first: bool = False) -> None:
        queue = self._queues.setdefault(sequence.ticket.caller, collections.OrderedDict())
        queue[sequence], sequence.node = None, self.prefixes.expect(sequence.job)
        queue.move_to_end(sequence, last=not first)

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self._queues.get(sequence.ticket.caller, ()):
            self._remove(sequence)
            self.prefixes.withdraw(sequence.node)
            self.prefixes.leave(sequence.node, [])

    def admit(self, running: Collection[Sequence]) -> Iterator[tuple[Sequence, Claim]]:
        """Give the sequences that there is room for, each with its replica set."""
        budget = self._budget
        free = min(budget.batch_size, budget.most_rows * budget.replicas) - len(running)
        if not free or not self:
            return
        rows, pages = usage(budget, running)
        readings = sum(isinstance(each, Reading) for each in running)
        shares = collections.Counter(each.ticket.caller for each in running)
        for caller in sorted(self._queues, key=shares.__getitem__):
            for sequence in list(itertools.islice(self._queues[caller], LOOKED_AT)):
                needed, is_reading = budget.pages(sequence.reach), isinstance(sequence, Reading)
                fitting = [i for i in range(budget.replicas) if budget.holds(rows[i] + 1, pages[i] + needed)]
                if not free or not fitting or (is_reading and readings >= MOST_READINGS * budget.replicas):
                    return  # or smaller ones would keep it waiting for ever
                keeps_turn = sequence.job.is_chat and (
                    self._is_always_kept(sequence) or self._count() <= free
                )
                if claim := self.prefixes.claim(sequence.node, sequence.job, keeps_turn):
                    self._remove(sequence)
                    if caller in self._queues:  # so that a tie goes to another next time
                        self._queues[caller] = self._queues.pop(caller)
                    sequence.replica = replica = min(fitting, key=rows.__getitem__)
                    rows[replica], pages[replica] = rows[replica] + 1, pages[replica] + needed
                    free, readings = free - 1, readings + is_reading
                    yield sequence, claim

    def may_go_on(self, generation: Generation, running: int) -> bool:
        """Say whether to keep the state of a sequence that ends, for a request that nothing has yet made.

        A batch job would only fill the memory with them.
        """
        job = generation.job
        if not self._budget.prefix_memory or job.start or generation.fed < LEAST_SAVING:
            return False
        return self._is_always_kept(generation) or (not self and (job.is_chat or running <= FEW))

    def _is_always_kept(self, sequence: Sequence) -> bool:
        return self._budget.keeps_everything or (sequence.job.is_chat and sequence.ticket.is_submitted)

    def _count(self) -> int:
        return sum(map(len, self._queues.values()))

    def _remove(self, sequence: Sequence) -> None:
        del (queue := self._queues[sequence.ticket.caller])[sequence]
        if not queue:
            del self._queues[sequence.ticket.caller]


def usage(budget: Budget, running: Collection[Sequence]) -> tuple[list[int], list[int]]:
    """Count the rows and the pages that some sequences need in each replica."""
    rows, pages = [0] * budget.replicas, [0] * budget.replicas
    for sequence in running:
        rows[sequence.replica] += 1
        pages[sequence.replica] += budget.pages(sequence.reach)
    return rows, pages
