"""Continuous batching: each step packs pieces of prompts together with the rows that decode.

A step is launched before the results of the one before are read, so the host works while the device does.
"""

import collections
import dataclasses
import functools
import time
from typing import Any

import jax
import numpy as np

from jssm.engine import snapshots
from jssm.engine.admission import Admission, usage
from jssm.engine.budget import Budget
from jssm.engine.generation import Generation
from jssm.engine.outputs import Token
from jssm.engine.packing import Ready
from jssm.engine.pool import Saved
from jssm.engine.prefixes import Claim
from jssm.engine.requests import Completion, Job, Result, Ticket
from jssm.engine.runner import Flight, Runner
from jssm.engine.sequences import Embedding, Reading, Scoring, Sequence
from jssm.engine.speculation import Lookup
from jssm.engine.steps import BURST, has_kernels_for_pieces
from jssm.formats.states import Snapshot
from jssm.kernels.choice import current_forms
from jssm.kernels.paged_attention import PAGE
from jssm.machine import beside, to_host
from jssm.model import Model
from jssm.pytree import nodes_of
from jssm.sharding import ambient_mesh_as_auto
from jssm.text.decoding import Detokenizer

BURST_SECONDS = 0.05
"""How long a CPU decodes before it reports back."""

HORIZON = 1024
"""New tokens of each sequence that a growing pool provides for, so that a generous limit costs little."""


class Scheduler:
    """One thread at a time may use it. `results` gains what it makes, and `counts` what it has done."""

    def __init__(
        self,
        model: Model,
        tokenizer: Detokenizer,
        budget: Budget,
        counts: collections.Counter[str],
        speculates: bool,
    ) -> None:
        self._model, self._tokenizer, self._budget, self._counts = model, tokenizer, budget, counts
        self._ends = np.isin(np.arange(model.vocabulary_size), list(tokenizer.end_ids))
        self._speculates, self._turns = speculates, 1
        self._forms, self._in_place = "", False
        self._waiting = Admission(budget)
        self._unfinished: dict[Ticket, dict[Sequence, None]] = {}
        self._running: dict[Sequence, None] = {}  # those that have a row, oldest first
        self._started: dict[Sequence, None] = {}  # those, and any whose last step is in flight
        self._runner: Any = None
        self._flight: Flight | None = None
        self._in_pages = functools.lru_cache(1)(lambda start: snapshots.in_pages(model, start.state))
        self.results: collections.deque[tuple[Ticket, Result]] = collections.deque()

    def add(self, ticket: Ticket, job: Job) -> None:
        sequences: list[Sequence]
        if job.kind == "completion":
            model, samples = self._model, range(job.settings.n)
            sequences = [Generation(job, ticket, each, self._tokenizer, model.max_length) for each in samples]
        else:
            sequences = [(Scoring if job.kind == "score" else Embedding)(job, ticket)]
        self._unfinished[ticket] = dict.fromkeys(sequences)
        for sequence in sequences:
            if isinstance(sequence, Generation) and not sequence.output.remaining:
                sequence.ending = sequence.accept([])
            if not sequence.is_fed:
                self._waiting.add(sequence)
            else:  # it asks for nothing that the model must give
                self._count_prompt(sequence)
                self._finish(sequence, sequence.result(self._tokenizer))

    def abort(self, ticket: Ticket) -> None:
        for sequence in list(self._unfinished.get(ticket, ())):
            self._finish(sequence, None)

    def step(self) -> None:
        """Launch a step, and read the one before. If that raises, what had started will start again."""
        if not self._unfinished:
            return
        try:
            if not self._runner:
                self._make_runner()
            with current_forms(self._forms), ambient_mesh_as_auto(), beside(self._model.norm):
                self._advance()
        except BaseException:
            for sequence in reversed(list(self._started)):
                self._suspend(sequence)
            self._runner = self._flight = None
            raise

    def _make_runner(self) -> None:
        model = self._model
        if self._forms != current_forms.value:  # other kernels give other last bits
            self._waiting.prefixes.clear()
            self._forms, is_alone = current_forms.value, not model.mesh or model.mesh.size == 1
            is_tuned = self._budget.platform == "cpu" and self._forms == "tuned"
            self._in_place = is_tuned and is_alone and has_kernels_for_pieces(model)
        self._runner = Runner(model, self._budget, self._ends, self._in_place)

    def _advance(self) -> None:
        # Both taking a row away and a burst need every token so far.
        lacks_pages = max(usage(self._budget, self._running)[1]) > self._budget.most_pages
        if self._flight and lacks_pages:
            self._collect()
            return
        self._suspend_until_all_fit()
        self._admit()
        bursts = self._in_place and self._all_decode()
        if self._flight and bursts:
            self._collect()
            return
        if self._speculates:
            self._draft()
        started, flight = time.perf_counter(), self._launch(self._burst_length() if bursts else 1)
        self._collect()
        self._flight = flight if self._started else None
        if flight and bursts:
            self._collect()
            turns = int(flight.turns) * BURST_SECONDS / (time.perf_counter() - started)
            self._turns = min(int(turns) + 1, BURST)

    def _all_decode(self) -> bool:
        return bool(self._running) and all(
            isinstance(each, Generation) and each.decodes for each in self._running
        )

    def _burst_length(self) -> int:
        """Count the turns that can pass before any sequence needs the host, or another page."""
        generations: Any = self._running
        return min(self._turns, *(each.turns_alone for each in generations))

    def _suspend_until_all_fit(self) -> None:
        """While a replica's rows have outgrown its pages, send the youngest back to wait."""
        budget = self._budget
        for replica, pages in enumerate(usage(budget, self._running)[1]):
            while pages > budget.most_pages:
                youngest = next(each for each in reversed(self._running) if each.replica == replica)
                pages -= budget.pages(youngest.reach)
                self._suspend(youngest)

    def _admit(self) -> None:
        admitted: dict[Sequence, Claim] = {}
        for sequence, claim in self._waiting.admit(self._running):
            sequence.restart(claim.known, claim.forks)
            admitted[sequence], self._started[sequence] = claim, None
        if not (everyone := [*self._running, *admitted]):
            return
        (rows, pages), foreseen = usage(self._budget, everyone), [0] * self._budget.replicas
        for each in everyone:
            more = min(each.output.remaining, HORIZON) if isinstance(each, Generation) else 0
            foreseen[each.replica] += self._budget.pages(each.reach + more)
        seats = [each.seat for each in self._running]
        self._runner.make_room(seats, max(rows), max(pages), max(foreseen), may_shrink=not self._waiting)
        for sequence, claim in admitted.items():
            start = None if _has_lost_its_state(sequence) else sequence.job.start
            sequence.seat = self._runner.seat(
                sequence.replica, claim.saved or (start and self._in_pages(start))
            )
            self._running[sequence] = None
        for sequence in admitted:
            self._count_prompt(sequence)
            if isinstance(sequence, Generation):
                self._begin(sequence)

    def _count_prompt(self, sequence: Sequence) -> None:
        if not sequence.has_started and not (isinstance(sequence, Generation) and sequence.output.sample):
            self._counts["prompt tokens"] += len(sequence.job.tokens)
        sequence.has_started = True

    def _begin(self, generation: Generation) -> None:
        """Set up a new row. A given state with no prompt after it brings the logits for its first draw."""
        if _has_lost_its_state(generation):
            self._fail(generation, "its state was deleted or donated before the request started")
        elif generation.ending:
            self._close(generation)
        elif (not generation.adjusts or self._adjust(generation)) and not generation.length:
            assert generation.job.start
            self._accept(generation, self._runner.draw_from(generation, generation.job.start.logits))

    def _adjust(self, generation: Generation) -> bool:
        try:
            adjustments = generation.adjustments(self._model.vocabulary_size)
        except Exception as error:  # of the caller's own function
            self._fail(generation, f"allowed_tokens failed: {error!r}")
            return False
        self._runner.adjust(generation.seat, *adjustments)
        return True

    def _draft(self) -> None:
        """Let a sequence that runs alone guess its next tokens. Its row is copied, in case they are wrong."""
        generations = [each for each in self._running if isinstance(each, Generation)]
        if len(self._running) > 1 or not generations:
            for each in generations:
                each.lookup = None
            return
        (alone,) = generations
        alone.lookup = alone.lookup or Lookup(alone.history.tolist())
        if alone.decodes and not alone.in_flight and not alone.job.allowed_tokens:
            alone.draft = alone.lookup.draft(min(alone.output.remaining - 1, -alone.reach % PAGE))
            alone.before_draft = self._runner.row(alone.seat) if alone.draft else None

    def _launch(self, turns: int) -> Flight | None:
        ready = Ready.among(self._running, self._budget.replicas)
        if not any(each.places for each in ready):
            return None
        flight: Flight = self._runner.launch(ready, turns)
        for sequence, position, tokens, *_ in flight.pieces:
            unread = sequence.job.before + len(sequence.job.tokens) - position
            self._counts["prompt tokens fed"] += max(min(len(tokens), unread), 0)
            if sequence.forks and sequence.forks[0].length == sequence.fed:
                self._waiting.prefixes.keep(sequence.forks[0], self._save(sequence))
                del sequence.forks[0]
            if isinstance(sequence, Generation) and sequence.ending:
                self._close(sequence)
            elif sequence.is_fed and not self._may_go_on(sequence):
                self._release(sequence)
        return flight

    def _collect(self) -> None:
        flight, self._flight = self._flight, None
        if not flight:
            return
        turns = int(flight.turns)
        self._counts["steps"] += turns
        for sequence, outputs in flight.results(self._budget.replicas):
            if sequence not in self._started:  # it has ended since
                continue
            if isinstance(sequence, Generation):
                sequence.in_flight, sequence.fed = sequence.in_flight - 1, sequence.fed + turns - 1
                self._accept(sequence, outputs)
            elif isinstance(sequence, Reading):
                sequence.accept(outputs)
                if sequence.is_answered:
                    self._finish(sequence, sequence.result(self._tokenizer))

    def _accept(self, generation: Generation, drawn: list[Token]) -> None:
        """Take a sequence's draws, as far as its draft was right."""
        draft, generation.draft = generation.draft, []
        right = next((i for i, guess in enumerate(draft) if guess != drawn[i].id), len(draft))
        part = generation.accept(drawn[: right + 1] if draft else drawn)
        self._counts["new tokens"] += len(part.tokens)
        if draft:
            self._counts.update({"drafted tokens": len(draft), "accepted tokens": right})
            if right < len(draft) or generation.fed > generation.length:
                # The tokens that were right are fed again in the next step, which draws as any other does.
                self._runner.restore(generation.seat, generation.before_draft)
                generation.fed -= 1 + len(draft)
            generation.before_draft = None
        if part.stopped == "end":  # the device feeds no end token
            generation.fed = min(generation.fed, generation.length)

        if not part.stopped:
            self.results.append((generation.ticket, part))
            if generation.job.allowed_tokens:
                self._adjust(generation)
        elif generation.job.settings.keep_state and not part.error:
            generation.ending = part
            self._close(generation)
        else:
            self._remember(generation, part)
            self._finish(generation, part)

    def _close(self, generation: Generation) -> None:
        """Finish a sequence that keeps its state, if that has had all its tokens."""
        if generation.fed < generation.length:
            return
        job, saved, model = generation.job, self._save(generation), self._model
        logits = (
            to_host(model.logits(saved.row.last)) if generation.fed or not job.start else job.start.logits
        )
        state = snapshots.as_state(model, saved, job.before + generation.fed)
        snapshot = Snapshot(state, generation.history, logits, model, job.seed)
        assert generation.ending
        self._finish(generation, dataclasses.replace(generation.ending, state=snapshot))

    def _may_go_on(self, sequence: Sequence) -> bool:
        return isinstance(sequence, Generation) and self._waiting.may_go_on(sequence, len(self._running))

    def _remember(self, generation: Generation, last: Completion) -> None:
        is_intact = generation in self._running and generation.fed <= generation.length and not last.error
        if is_intact and self._may_go_on(generation):
            copy = functools.partial(self._save, generation)
            self._waiting.prefixes.remember(generation.job, generation.history[: generation.fed], copy)

    def _save(self, sequence: Sequence) -> Saved:
        return self._runner.save(sequence.seat, sequence.job.before + sequence.fed)

    def _fail(self, generation: Any, cause: str) -> None:
        self._finish(generation, generation.output.fail(cause))

    def _release(self, sequence: Sequence) -> None:
        """Free a sequence's row. Its last results may still be on their way."""
        if sequence in self._running:
            del self._running[sequence]
            self._runner.seating.leave(sequence.seat)

    def _stop(self, sequence: Sequence) -> None:
        self._release(sequence)
        del self._started[sequence]
        self._waiting.prefixes.leave(sequence.node, sequence.forks)

    def _suspend(self, sequence: Sequence) -> None:
        """Give up a sequence's state. Its tokens are read again when it has room, if it ever can."""
        self._stop(sequence)
        sequence.restart(0, [])
        if self._budget.pages(sequence.reach) > self._budget.most_pages:
            self._fail(sequence, self._budget.no_room_for(sequence.reach))
        else:
            self._waiting.add(sequence, first=True)

    def _finish(self, sequence: Sequence, result: Result | None) -> None:
        if result is not None:
            self.results.append((sequence.ticket, result))
        if sequence in self._started:
            self._stop(sequence)
        self._waiting.cancel(sequence)
        del (siblings := self._unfinished[sequence.ticket])[sequence]
        if not siblings:
            del self._unfinished[sequence.ticket]
        if not self._unfinished:  # an idle engine holds only its prefixes
            self._runner = self._flight = None
            self._in_pages.cache_clear()


def _has_lost_its_state(sequence: Sequence) -> bool:
    start = sequence.job.start
    return any(x.is_deleted() for x in nodes_of(start and start.state, jax.Array))
