"""Sharing a step's places among the sequences that are ready, and laying their pieces out as arrays."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jssm.engine.budget import Shape
from jssm.engine.drawing import Draw, as_words
from jssm.engine.seating import Seating
from jssm.engine.sequences import Piece, Scoring, Sequence
from jssm.engine.steps import FIRST, ROW, Step


class Ready(NamedTuple):
    """One replica's sequences that have something to feed, oldest first."""

    singles: list[Sequence]
    others: dict[Sequence, int]  # with the places that each could use

    @classmethod
    def among(cls, sequences: Iterable[Sequence], replicas: int) -> list["Ready"]:
        ready = [cls([], {}) for _ in range(replicas)]
        for sequence in sequences:
            if sequence.is_single:
                ready[sequence.replica].singles.append(sequence)
            elif places := sequence.ready():
                ready[sequence.replica].others[sequence] = places
        return ready

    @property
    def places(self) -> int:
        return len(self.singles) + sum(self.others.values())

    def within(self, shape: Shape) -> "Ready":
        """Give as much as fits. Each first gets up to half the room, so that none holds up the rest."""
        singles = self.singles[: shape.singles or shape.lanes]
        lanes = shape.lanes - (0 if shape.singles else len(singles))
        room = shape.tokens - (shape.singles or len(singles))
        given = dict.fromkeys(list(self.others)[:lanes], 0)
        for most in (min(-(-room // 2), shape.width), shape.width):
            for sequence, places in given.items():
                given[sequence] += (more := min(min(self.others[sequence], most) - places, room))
                room -= more
        return Ready(singles, {sequence: places for sequence, places in given.items() if places})


def best_fit(shapes: list[Shape], ready: list[Ready]) -> tuple[Shape, list[Ready]]:
    """Choose the first of the shapes that take the most."""
    wanted, most = sum(each.places for each in ready), 0
    for shape in shapes:
        fitted = [each.within(shape) for each in ready]
        if (places := sum(each.places for each in fitted)) > most:
            best, most = (shape, fitted), places
        if most == wanted:
            break
    return best


class Packed(NamedTuple):
    step: Step
    draws: np.ndarray  # as words, for one replica after another
    targets: np.ndarray  # for each of the step's places to report
    outputs: list[tuple[Piece, slice]]  # where a piece's lie among its replica's draws or reports


def pack(
    shape: Shape, pieces: list[list[Piece]], singles: list[int], seating: Seating, most_draws: int
) -> Packed:
    """Lay out each replica's pieces, of which the first so many are singles."""
    replicas, count = len(pieces), shape.singles + shape.lanes
    tokens, targets = (np.zeros((replicas, shape.tokens), np.int32) for _ in range(2))
    drawn_from, reported = (
        np.full((replicas, size), shape.tokens + count, np.int32) for size in (most_draws, shape.tokens)
    )
    table, draws, outputs = np.zeros((replicas, count, 7), np.int32), [Draw()] * replicas * most_draws, []
    table[:, : shape.singles, [ROW, FIRST]] = np.arange(shape.singles)[:, None]

    for replica, own in enumerate(pieces):
        lane = end = shape.singles
        drawn = told = 0
        for i, piece in enumerate(own):
            seat, length = piece.sequence.seat, len(piece.tokens)
            if shape.singles and i < singles[replica]:
                line = first = seat.row
            else:
                line, first, lane, end = lane, end, lane + 1, end + length
            oldest = seat.pages[0] if seat.pages else 0
            table[replica, line] = seat.row, first, length, piece.position, piece.is_new, piece.lags, oldest
            tokens[replica, first : first + length] = piece.tokens
            places = [shape.tokens + line, *range(first, first + length)][length + 1 - piece.outputs :]
            if piece.draws:
                span = slice(drawn, drawn := drawn + piece.outputs)
                drawn_from[replica, span], row = places, seating.row_of(seat)
                for at, draw in enumerate(piece.draws, replica * most_draws + span.start):
                    draws[at] = Draw(row, *draw[1:])
            elif piece.outputs:
                span = slice(told, told := told + piece.outputs)
                reported[replica, span] = places
                if isinstance(piece.sequence, Scoring):
                    targets[replica, span] = piece.sequence.targets_of(piece)
            else:
                continue
            outputs.append((piece, span))
        table[replica, lane:, FIRST] = end

    step = Step(tokens, table, seating.table.copy(), drawn_from, reported, shape.singles, shape.width)
    return Packed(step, as_words(draws), targets, outputs)


def blank_step(shape: Shape, replicas: int, rows: int, pages: int) -> Packed:
    """Give a step of no pieces, to compile its program with."""
    return pack(shape, [[]] * replicas, [0] * replicas, Seating(replicas, rows, pages), rows)
