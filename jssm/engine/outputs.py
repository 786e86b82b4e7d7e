"""One sequence's chosen tokens, as the parts of its completion."""

from collections.abc import Sequence
from typing import Any

from jssm.engine.requests import Completion, Job
from jssm.kernels.sampling import NO_TOKEN
from jssm.model import past_max_length
from jssm.text.decoding import Detokenizer, StreamDecoder

NOT_FINITE = "the model gave logits that are not finite: its weights are probably damaged"


class Output:
    """Text that may be the start of a stop string is held back until that is known."""

    def __init__(self, index: int, job: Job, tokenizer: Detokenizer, max_length: int | None) -> None:
        self.index, self.job = index, job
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

    def add(self, tokens: Sequence[int], logprobs: Sequence[float]) -> Completion:
        """Tokens that follow a stop are dropped."""
        settings, error = self.job.settings, None
        text, before, stops = self._held, len(self.tokens), settings.stop
        for token in tokens[: self.remaining]:
            if token == NO_TOKEN or token in self._ends:
                self.stopped, error = ("error", NOT_FINITE) if token == NO_TOKEN else ("end", None)
                break
            self.tokens.append(token)
            text += self._decoder.feed([token])
            if found := [text.index(stop) for stop in stops if stop in text]:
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
        kept_logprobs = list(logprobs[: len(kept)]) if settings.logprobs else None
        return Completion(text, kept, self.stopped, kept_logprobs, error=error)
