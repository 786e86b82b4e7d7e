"""One sequence's chosen tokens, as the parts of its completion."""

from typing import Any

from jssm.engine.decoding import Draw
from jssm.engine.requests import Completion, Job
from jssm.kernels.sampling import NO_TOKEN
from jssm.model import past_max_length
from jssm.text.decoding import Detokenizer, StreamDecoder

NOT_FINITE = "the model gave logits that are not finite: its weights are probably damaged"


class Output:
    """Text that may be the start of a stop string is held back until that is known."""

    def __init__(
        self, index: int, sample: int, job: Job, tokenizer: Detokenizer, max_length: int | None
    ) -> None:
        self.index, self.sample, self.job = index, sample, job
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

    def add(self, draws: Draw) -> Completion:
        """Take this sequence's draws, on the host. Those that follow a stop are dropped."""
        settings, error = self.job.settings, None
        text, before, stops = self._held, len(self.tokens), settings.stop
        for token in draws.token[: self.remaining].tolist():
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
        kept = self.tokens[before:]
        return Completion(
            text,
            kept,
            self.stopped,
            draws.logprob[: len(kept)].tolist() if settings.logprobs else None,
            error=error,
            top_logprobs=self._likeliest(draws, len(kept)),
            sample=self.sample,
            prompt_tokens=len(self.job.tokens),
        )

    def _likeliest(self, draws: Draw, steps: int) -> list[dict[int, float]] | None:
        if not (count := self.job.settings.top_logprobs):
            return None
        assert draws.top is not None
        tokens, logprobs = (each[:steps, :count].tolist() for each in draws.top)
        return [dict(zip(*each, strict=True)) for each in zip(tokens, logprobs, strict=True)]
