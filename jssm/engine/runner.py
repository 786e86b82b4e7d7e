"""The device's side of the scheduler: it holds the pool, launches steps, and copies states in and out."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jssm.engine import drawing, pool, steps
from jssm.engine.budget import Budget, power_of_two
from jssm.engine.drawing import Drawn, Needs
from jssm.engine.generation import Generation
from jssm.engine.outputs import Token, tokens_of
from jssm.engine.packing import Packed, Ready, best_fit, pack
from jssm.engine.pool import Row, Saved
from jssm.engine.seating import Seat, Seating
from jssm.engine.sequences import Embedding, Piece, Scoring, Sequence
from jssm.engine.speculation import WIDTH
from jssm.kernels.paged_attention import PAGE
from jssm.kernels.sampling import Stages
from jssm.machine import to_host
from jssm.model import Model

RESERVED_PAGES = 1024
"""That a pool in place starts with. They take no memory until they are used."""

SCORED_ON_CPU, SCORED = 64, 256
"""Rows of logits at once. A CPU's allocator reuses a small buffer, and would fault a large one in anew."""


FEW_SINGLES = 8
"""Fewer decoding rows wait no longer than this many would."""


class Flight(NamedTuple):
    """A step that has been launched. Its arrays are on the device."""

    pieces: list[Piece]
    outputs: list[tuple[Piece, slice]]
    drawn: Drawn | None  # each of (turns, D * L), or of (D * L) for one turn
    turns: Any
    scores: list[tuple[jax.Array, jax.Array]]  # for one run of the reported places after another
    vectors: jax.Array | None

    def results(self, replicas: int) -> Iterator[tuple[Sequence, Any]]:
        """Wait for the step. Give each sequence's tokens, log-probabilities with greedy flags, or vectors."""
        drawn, scores, vectors = to_host((self.drawn, self.scores, self.vectors))
        tokens = tokens_of(drawn, int(self.turns)) if drawn else []
        scored = [np.concatenate(each, axis=1) for each in zip(*scores, strict=True)]
        for (sequence, *_), span in self.outputs:
            if isinstance(sequence, Generation):
                first = sequence.replica * len(tokens) // replicas
                yield sequence, list(itertools.chain(*tokens[first + span.start : first + span.stop]))
            elif isinstance(sequence, Scoring):
                yield sequence, [each[sequence.replica, span] for each in scored]
            else:
                yield sequence, np.asarray(vectors)[sequence.replica, span]


class Runner:
    """It lives while any sequence does.

    If `in_place`, the CPU's kernels go straight to each piece's row and pages. A step then costs nothing for
    the rest of the pool, which so has one size. Otherwise decoding meets all of it, and its size
    follows the load.
    """

    def __init__(self, model: Model, budget: Budget, ends: np.ndarray, in_place: bool) -> None:
        self._model, self._budget, self._ends, self.in_place = model, budget, ends, in_place
        self._head = dataclasses.replace(model, blocks=())  # each array that a call is given costs time
        self.seating = Seating(budget.replicas, 0, 0)
        self._pool: Any = None
        self._sampler: Any = None
        self._waited = 0  # the steps in a row that have left out the decoding rows

    def make_room(self, seats: list[Seat], rows: int, pages: int, foreseen: int, may_shrink: bool) -> None:
        """Have so many rows and pages in each replica.

        A change compiles every step again, so it provides for the `foreseen` pages.
        """
        budget, old = self._budget, self.seating
        if self.in_place:
            reserved = min(power_of_two(budget.most_pages + 1) // 2, RESERVED_PAGES)
            rows, foreseen = budget.most_rows, max(pages, reserved)
        rows = min(power_of_two(rows), budget.most_rows)
        foreseen = min(power_of_two(foreseen), budget.most_pages)
        is_too_large = may_shrink and (rows < old.rows or 4 * foreseen <= old.pages)
        if rows <= old.rows and pages <= old.pages and not is_too_large:
            return
        self.seating = Seating(budget.replicas, rows if may_shrink else max(rows, old.rows), foreseen)
        if seats:
            order = self.seating.take_over(old, seats)
            self._pool, self._sampler = pool.rearranged(self._pool, self._sampler, *order)
        else:
            self._pool = self._sampler = None  # first, to make room
            sizes = (budget.replicas * size for size in (self.seating.rows, self.seating.pages))
            self._pool, self._sampler = pool.empty(self._model, self._ends, *sizes, self.in_place)

    def seat(self, replica: int, saved: Saved | None) -> Seat:
        """Take a row, and copy a state into it."""
        seat = self.seating.take(replica, saved.skipped if saved else 0)
        if saved:
            self.restore(seat, saved.row)
            self.seating.cover(seat, 0, (saved.skipped + len(saved.pages)) * PAGE)
            for index, page in zip(self.seating.pages_of(seat), saved.pages, strict=True):
                self._pool = self._pool._replace(pages=pool.replaced(self._pool.pages, index, page))
        return seat

    def row(self, seat: Seat) -> Row:
        return pool.taken(self._pool.rows, self.seating.row_of(seat))

    def restore(self, seat: Seat, row: Row) -> None:
        self._pool = self._pool._replace(rows=pool.replaced(self._pool.rows, self.seating.row_of(seat), row))

    def save(self, seat: Seat, end: int) -> Saved:
        """Copy the state of a sequence that has had `end` tokens."""
        indices = self.seating.pages_of(seat)[: -(-end // PAGE) - seat.skipped]
        return Saved(self.row(seat), [pool.taken(self._pool.pages, index) for index in indices], seat.skipped)

    def adjust(self, seat: Seat, counts: np.ndarray, bias: np.ndarray) -> None:
        tallies = self._sampler.counts, self._sampler.bias
        counts, bias = pool.replaced(tallies, self.seating.row_of(seat), (counts, bias))
        self._sampler = dataclasses.replace(self._sampler, counts=counts, bias=bias)

    def draw_from(self, generation: Generation, logits: np.ndarray) -> list[Token]:
        """Make a sequence's next draw from logits that came with its state."""
        words = drawing.as_words([generation.draws()[0]._replace(row=self.seating.row_of(generation.seat))])
        logits = np.asarray(logits, np.float32)[None]
        self._sampler, drawn = drawing.draw(self._sampler, words, logits, _needs_of([generation]))
        return tokens_of(to_host(drawn))[0]

    def launch(self, ready: list[Ready], turns: int) -> Flight:
        """Start a step with as much of what is ready as fits. More `turns` are for `steps.burst`."""
        budget, rows = self._budget, self.seating.rows
        self._waited = self._waited + 1 if self._singles_wait(ready) else 0
        ready = [each._replace(singles=[]) for each in ready] if self._waited else ready
        decodes = any(each.singles for each in ready)
        shapes = budget.shapes_in_place(rows) if self.in_place else budget.shapes_in_lanes(rows, decodes)
        shape, ready = best_fit(shapes, ready)
        by_replica = [
            [*(each.take(1) for each in singles), *(each.take(places) for each, places in others.items())]
            for singles, others in ready
        ]
        pieces = [piece for own in by_replica for piece in own]
        if budget.pages(1):
            for sequence, position, tokens, *_ in pieces:
                oldest = position - budget.window if budget.window else 0
                self.seating.cover(sequence.seat, oldest, position + len(tokens) + turns - 1)

        generations = [piece.sequence for piece in pieces if isinstance(piece.sequence, Generation)]
        has_draft = any(len(piece.draws) > 1 for piece in pieces)
        most_draws = min(max(rows, WIDTH if has_draft or self.in_place else 1), shape.tokens)
        packed = pack(shape, by_replica, [len(each.singles) for each in ready], self.seating, most_draws)
        if self.in_place:
            needs = _needs_of(generations)
            only = needs if budget.specializes_for(needs) else None
            self._pool, self._sampler, drawn, turns, reported = steps.burst(
                self._model,
                self._pool,
                self._sampler,
                packed.step,
                packed.draws,
                turns,
                shapes[-1].tokens,
                only,
            )
        else:
            drawn, reported = self._feed_and_draw(packed, pieces, generations)
        return Flight(pieces, packed.outputs, drawn, turns, *self._read(packed, reported))

    def _singles_wait(self, ready: list[Ready]) -> bool:
        """Say whether to read only prompts, since decoding would stream a pool of mostly idle rows.

        While prompts fill whole steps, one step in so many decodes, as if half of the rows did in each.
        """
        singles = max(len(each.singles) for each in ready)
        has_backlog = any(sum(each.others.values()) >= self._model.chunk_size for each in ready)
        period = self.seating.rows // (2 * max(singles, FEW_SINGLES))
        return not self.in_place and has_backlog and singles > 0 and self._waited + 1 < period

    def _feed_and_draw(
        self, packed: Packed, pieces: list[Piece], generations: list[Generation]
    ) -> tuple[Drawn | None, jax.Array | None]:
        step = dataclasses.replace(
            packed.step,
            drawn_from=packed.step.drawn_from if generations else None,
            reported=packed.step.reported if len(generations) < len(pieces) else None,
        )
        self._pool, logits, reported = steps.feed(self._model, self._pool, self._sampler, step)
        if not any(piece.draws for piece in pieces):
            return None, reported
        self._sampler, drawn = drawing.draw(self._sampler, packed.draws, logits, _needs_of(generations))
        return drawn, reported

    def _read(
        self, packed: Packed, reported: Any
    ) -> tuple[list[tuple[jax.Array, jax.Array]], jax.Array | None]:
        """Start what scores and embeddings need of the places that a step reports."""
        scores, vectors = [], None
        if ends := [span.stop for piece, span in packed.outputs if isinstance(piece.sequence, Scoring)]:
            size = min(SCORED_ON_CPU if self._budget.platform == "cpu" else SCORED, reported.shape[1])
            targets = np.pad(packed.targets, [(0, 0), (0, size)])
            for first in range(0, max(ends), size):
                scores.append(steps.score(self._head, reported, first, targets[:, first : first + size]))
        if any(isinstance(piece.sequence, Embedding) for piece, _ in packed.outputs):
            vectors = steps.normalize(self._model.norm, reported)
        return scores, vectors


def _needs_of(generations: list[Generation]) -> Needs:
    settings = [each.job.settings for each in generations]
    ranks = any(each.top_logprobs for each in settings)
    return Needs(
        Stages.used_by(each.sampling for each in settings), any(each.adjusts for each in generations), ranks
    )
