"""A sequence that draws tokens: one sample of a request."""

import functools
import itertools

import numpy as np

from jssm.engine.drawing import IN_PROMPT, Draw, extended, history_of
from jssm.engine.outputs import Output, Token
from jssm.engine.pool import Row
from jssm.engine.prefixes import Node
from jssm.engine.requests import Completion, Job, Ticket
from jssm.engine.sequences import Piece, Sequence
from jssm.engine.speculation import Lookup
from jssm.kernels.paged_attention import PAGE
from jssm.kernels.sampling import NO_TOKEN
from jssm.text.decoding import Detokenizer


class Generation(Sequence):
    """Its next token may be fed before the host has seen it, unless something must look at it first."""

    def __init__(
        self, job: Job, ticket: Ticket, sample: int, tokenizer: Detokenizer, max_length: int | None
    ) -> None:
        super().__init__(job.of_sample(sample), ticket)
        self.output = Output(sample, self.job, tokenizer, max_length)
        self.lookup: Lookup | None = None  # while it runs alone, and speculates
        self.ending: Completion | None = None  # its last part, held until the state to keep has every token
        self._end_ids, settings = tokenizer.end_ids, job.settings
        self.adjusts = settings.adjusts_logits or job.allowed_tokens is not None
        # A state that is to be kept must not run past a stop string.
        self.takes_turns = bool(settings.keep_state and settings.stop) or job.allowed_tokens is not None

    def restart(self, fed: int, forks: list[Node]) -> None:
        super().restart(fed, forks)
        self.in_flight = 0  # the steps with its draws that the host has not seen
        self.draft: list[int] = []
        self.before_draft: Row | None = None

    @property
    def length(self) -> int:
        return len(self.job.tokens) + len(self.output.tokens)

    @property
    def reach(self) -> int:
        return self.job.before + self.length + self.in_flight

    @property
    def history(self) -> np.ndarray:
        """Give all known tokens, with those of a given state."""
        return np.concatenate([self.job.history, np.array(self.output.tokens, np.int32)])

    @property
    def is_single(self) -> bool:
        return not self._is_new and self.ready() == 1

    @property
    def decodes(self) -> bool:
        """Say whether all that it has left to feed is the token that it drew last."""
        return not self.ending and bool(
            self.in_flight or (self.output.tokens and self._unfed == 1 and not self.forks)
        )

    @property
    def is_fed(self) -> bool:
        return not self.job.settings.keep_state and self.in_flight >= self.output.remaining

    @property
    def turns_alone(self) -> int:
        """Count the tokens that it may draw before it needs the host, or another page."""
        if self.takes_turns or self.draft:
            return 1
        until_next_look = (4 if self.lookup.confidence > 0.5 else 8) if self.lookup else PAGE
        return min(self.output.remaining, 1 + -self.reach % PAGE, until_next_look)

    def ready(self) -> int:
        if self.ending:
            return self._unfed
        if self.in_flight:
            waits = self.takes_turns or self.draft or (self.lookup and self.lookup.is_trusted)
            return int(not waits and self.in_flight < self.output.remaining)
        return max(self._unfed, 1) + len(self.draft)

    def take(self, places: int) -> Piece:
        first, is_new, position = self.fed, self._is_new, self.job.before + self.fed
        if self.in_flight and not self.ending:
            draws = self.draws(lags=True)
            self.fed, self.in_flight = first + 1, self.in_flight + 1
            return Piece(self, position, [0], 1, lags=True, draws=draws)
        self.fed += min(places, self._unfed)
        own = len(self.job.tokens)
        tokens = self.job.tokens[first : self.fed].tolist()
        tokens += self.output.tokens[max(first - own, 0) : max(self.fed - own, 0)]
        if self.ending or self.fed < self.length:
            return Piece(self, position, tokens, 0, is_new)
        self.draft = self.draft[: places - len(tokens)]
        self.fed, self.in_flight = self.fed + len(self.draft), 1
        return Piece(self, position, tokens + self.draft, 1 + len(self.draft), is_new, draws=self.draws())

    def draws(self, lags: bool = False) -> tuple[Draw, ...]:
        """Give the next draw, and one more after each token of the draft. Their rows are left to fill in."""
        barred_for = self.job.settings.min_new_tokens - len(self.output.tokens) - lags
        histories = itertools.accumulate(self.draft, extended, initial=self._hash)
        return tuple(
            self._usual_draw._replace(history=history, lags=lags, guess=guess, barred_for=barred_for - i)
            for i, (history, guess) in enumerate(zip(histories, [*self.draft, NO_TOKEN], strict=True))
        )

    def accept(self, drawn: list[Token]) -> Completion:
        """Take tokens that follow one another, and give the part that they make."""
        history, part = self._hash, self.output.add(drawn)
        self._hash = functools.reduce(extended, part.tokens, history)
        if self.lookup:
            self.lookup.extend(part.tokens)
        return part

    def result(self, tokenizer: Detokenizer) -> Completion:
        assert self.ending
        return self.ending

    def adjustments(self, vocabulary_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Give the counts and the bias for its row of the `Sampler`. `allowed_tokens` may raise anything."""
        counts, bias = np.zeros(vocabulary_size, np.float32), np.zeros(vocabulary_size, np.float32)
        counts[self.job.history] = IN_PROMPT
        np.add.at(counts, self.output.tokens, 1)
        bias[list(self.job.settings.logit_bias)] = list(self.job.settings.logit_bias.values())
        if self.job.allowed_tokens:
            allowed = np.asarray(self.job.allowed_tokens(self.output.sample, list(self.output.tokens)))
            if (allowed.shape, allowed.dtype) != (bias.shape, bool) or not allowed.any():
                raise ValueError(f"it must give {vocabulary_size:,} booleans, of which some are true")
            bias[~allowed] = -np.inf
            may_end = len(self.output.tokens) >= self.job.settings.min_new_tokens
            if not may_end and allowed.sum() == allowed[list(self._end_ids)].sum():
                raise ValueError("it allows only an end token, which min_new_tokens forbids here")
        return counts, bias

    @functools.cached_property
    def _hash(self) -> int:
        return history_of(self.history)

    @functools.cached_property
    def _usual_draw(self) -> Draw:
        settings = self.job.settings
        return Draw(
            seed=self.job.seed,
            adjusts=self.adjusts,
            ranks=settings.top_logprobs > 0,
            presence_penalty=settings.presence_penalty,
            frequency_penalty=settings.frequency_penalty,
            **vars(settings.sampling),
        )
