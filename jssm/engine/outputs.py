"""One sequence's chosen tokens, as the parts of its completion."""

from typing import Any, NamedTuple

from jssm.engine.drawing import Drawn
from jssm.engine.requests import Completion, Job
from jssm.kernels.sampling import NO_TOKEN
from jssm.model import past_max_length
from jssm.text.decoding import Detokenizer, StreamDecoder

NOT_FINITE = "the model gave logits that are not finite: its weights, or a given state, are probably damaged"


class Token(NamedTuple):
    id: int
    logprob: float
    top: tuple[Any, Any] | None = None  # the likeliest ids there, and their log-probabilities


def tokens_of(drawn: Drawn, turns: int = 1) -> list[list[Token]]:
    """Give each draw's token in every turn, from arrays on the host."""
    count = drawn.token.shape[-1]
    ids, logprobs = (each.reshape(-1, count)[:turns].T.tolist() for each in (drawn.token, drawn.logprob))
    if drawn.top is None:
        return [list(map(Token, *each)) for each in zip(ids, logprobs, strict=True)]
    tops = (each.reshape(-1, count, each.shape[-1]).swapaxes(0, 1) for each in drawn.top)
    return [
        list(map(Token, own, theirs, zip(*top, strict=True)))
        for own, theirs, *top in zip(ids, logprobs, *tops, strict=True)
    ]


class Output:
    """Text that may be the start of a stop string is held back until that is known."""

    def __init__(self, sample: int, job: Job, tokenizer: Detokenizer, max_length: int | None) -> None:
        self.sample, self.job = sample, job
        self.tokens: list[int] = []
        self.stopped: Any = None
        self._ends, self._held = tokenizer.end_ids, ""
        self._decoder = StreamDecoder(tokenizer, after=job.history[-3:].tolist())
        self._most, self._max_length = job.settings.max_new_tokens, max_length
        if max_length is not None:  # the last token is fed only for a state that is kept
            room = max_length - job.before - len(job.tokens) + (not job.settings.keep_state)
            self._most = min(self._most, room)

    @property
    def remaining(self) -> int:
        return self._most - len(self.tokens)

    def add(self, drawn: list[Token]) -> Completion:
        """Take this sequence's next tokens. Those that follow a stop are dropped."""
        settings, error = self.job.settings, None
        text, before, stops = self._held, len(self.tokens), settings.stop
        for token, _, _ in drawn[: self.remaining]:
            if token == NO_TOKEN or token in self._ends:
                self.stopped, error = ("error", NOT_FINITE) if token == NO_TOKEN else ("end", None)
                break
            self.tokens.append(token)
            known, text = len(text), text + self._decoder.feed([token])
            # Only a stop string that this token completes counts: min_new_tokens may have passed one over.
            places = (text.find(stop, max(known - len(stop) + 1, 0)) for stop in stops)
            if (found := [i for i in places if i >= 0]) and len(self.tokens) >= settings.min_new_tokens:
                text, self.stopped = text[: min(found)], "stop"
                break
        if not self.stopped and not self.remaining:
            cut_short = self._most < settings.max_new_tokens
            self.stopped, error = (
                ("error", past_max_length(self._max_length)) if cut_short else ("length", None)
            )

        if not self.stopped:
            starts = range(max(len(text) - max(map(len, stops), default=0), 0), len(text))
            cut = next((i for i in starts if any(stop.startswith(text[i:]) for stop in stops)), len(text))
            text, self._held = text[:cut], text[cut:]
        elif self.stopped != "stop" and not settings.keep_state:  # whoever resumes finishes the character
            text += self._decoder.feed([], final=True)
        return self._part(text, drawn[: len(self.tokens) - before], error)

    def fail(self, cause: str) -> Completion:
        self.stopped = "error"
        return self._part(self._held + self._decoder.feed([], final=True), [], cause)

    def _part(self, text: str, kept: list[Token], error: str | None) -> Completion:
        settings = self.job.settings
        return Completion(
            text,
            [token.id for token in kept],
            self.stopped,
            [token.logprob for token in kept] if settings.logprobs else None,
            error=error,
            top_logprobs=list(map(self._likeliest, kept)) if settings.top_logprobs else None,
            sample=self.sample,
            prompt_tokens=len(self.job.tokens),
        )

    def _likeliest(self, token: Token) -> dict[int, float]:
        assert token.top is not None
        ids, logprobs = (each[: self.job.settings.top_logprobs].tolist() for each in token.top)
        return dict(zip(ids, logprobs, strict=True))
