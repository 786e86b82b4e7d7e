"""One text on its way through the model, and the two kinds that only read it: scores and embeddings."""

import abc
from typing import Any, NamedTuple

import numpy as np

from jssm.engine.drawing import Draw
from jssm.engine.prefixes import Node
from jssm.engine.requests import Job, Result, Score, Ticket
from jssm.engine.seating import Seat
from jssm.text.decoding import Detokenizer


class Piece(NamedTuple):
    """What one sequence adds to a step."""

    sequence: "Sequence"
    position: int  # of its first token
    tokens: list[int]
    outputs: int  # how many of its last tokens' outputs are wanted. One more is that of the token before it
    is_new: bool = False
    lags: bool = False  # its one token is a draw that the host has not yet seen
    draws: tuple[Draw, ...] = ()  # one for each output, if they are for drawing


class Sequence(abc.ABC):
    """Its counts run ahead of the device: they include the steps that have been launched."""

    seat: Seat
    node: Node  # of the tokens that it may share with others

    def __init__(self, job: Job, ticket: Ticket) -> None:
        self.job, self.ticket = job, ticket
        self.replica = 0
        self.has_started = False
        self.restart(0, [])

    def restart(self, fed: int, forks: list[Node]) -> None:
        """Go on from a state that has had so many tokens. A copy of the state is to be kept at each fork."""
        self.fed, self.forks = fed, forks

    @property
    @abc.abstractmethod
    def length(self) -> int:
        """Count the tokens that are known, and that a state could have."""

    @property
    def reach(self) -> int:
        """Count the tokens that its attention cache needs room for by the end of the next step."""
        return self.job.before + self.length

    @property
    def is_single(self) -> bool:
        """Say whether its next piece is at most one token, for a row that has a state."""
        return False

    @property
    @abc.abstractmethod
    def is_fed(self) -> bool:
        """Say whether it has no more need of its row."""

    @abc.abstractmethod
    def ready(self) -> int:
        """Count the places in a step that it could use now."""

    @abc.abstractmethod
    def take(self, places: int) -> Piece:
        """Give a piece for at most so many places."""

    @abc.abstractmethod
    def result(self, tokenizer: Detokenizer) -> Result:
        """Give its last result, once it has one."""

    @property
    def _is_new(self) -> bool:
        return not self.fed and self.job.start is None

    @property
    def _unfed(self) -> int:
        """Count the known tokens before the next fork."""
        return (self.forks[0].length if self.forks else self.length) - self.fed


class Reading(Sequence):
    """A sequence that wants the output of each token after its context."""

    def restart(self, fed: int, forks: list[Node]) -> None:
        super().restart(fed, forks)
        self._asked = self._answered = self.job.context  # the next token whose output is wanted

    @property
    def is_fed(self) -> bool:
        return self._asked >= self.length

    @property
    def is_answered(self) -> bool:
        return self._answered >= self.length

    @abc.abstractmethod
    def accept(self, outputs: Any) -> None:
        """Take what a step gave for its next wanted tokens."""

    def ready(self) -> int:
        return self._unfed + (self._asked < self.fed)

    def take(self, places: int) -> Piece:
        first, is_new = self.fed, self._is_new
        self.fed += places - (self._asked < first)
        outputs = max(self.fed - self._asked, 0)
        self._asked += outputs
        return Piece(
            self, self.job.before + first, self.job.tokens[first : self.fed].tolist(), outputs, is_new
        )


class Scoring(Reading):
    """Its first scored token is the one that follows its context and one token more."""

    def restart(self, fed: int, forks: list[Node]) -> None:
        super().restart(fed, forks)
        self._logprobs, self._greedy = [np.zeros(0, np.float32)], True

    @property
    def length(self) -> int:
        return len(self.job.tokens) - 1

    def targets_of(self, piece: Piece) -> np.ndarray:
        end = piece.position + len(piece.tokens) + 1
        return self.job.tokens[end - piece.outputs : end]

    def accept(self, outputs: list[np.ndarray]) -> None:
        logprobs, are_likeliest = outputs
        self._logprobs.append(logprobs)
        self._greedy &= bool(are_likeliest.all())
        self._answered += len(logprobs)

    def result(self, tokenizer: Detokenizer) -> Score:
        tokens = self.job.tokens.tolist()
        return Score(tokenizer.decode(tokens), tokens, np.concatenate(self._logprobs), self._greedy)


class Embedding(Reading):
    """Its result is the mean of the outputs, after the norm."""

    def restart(self, fed: int, forks: list[Node]) -> None:
        super().restart(fed, forks)
        self._total = np.zeros(1, np.float64)

    @property
    def length(self) -> int:
        return len(self.job.tokens)

    def accept(self, outputs: np.ndarray) -> None:
        for vector in outputs:  # in one order, wherever the text was cut
            self._total = self._total + vector
        self._answered += len(outputs)

    def result(self, tokenizer: Detokenizer) -> np.ndarray:
        return (self._total / (self.length - self.job.context)).astype(np.float32)
