"""One sequence's chosen tokens, as the parts of its completion."""

from collections.abc import Sequence
from typing import Any

from jssm.inference.requests import Completion, Job
from jssm.inference.sampling import NO_TOKEN
from jssm.text import StreamDecoder, Tokenizer


class Output:
    """Text that may be the start of a stop string is held back until that is known."""

    def __init__(self, index: int, job: Job, tokenizer: Tokenizer) -> None:
        self.index, self.job = index, job
        self.tokens: list[int] = []
        self.stopped: Any = None
        self._ends, self._decoder, self._held = tokenizer.end_ids, StreamDecoder(tokenizer), ""

    @property
    def remaining(self) -> int:
        return self.job.settings.max_new_tokens - len(self.tokens)

    def add(self, tokens: Sequence[int], logprobs: Sequence[float]) -> Completion:
        """Tokens that follow a stop are dropped."""
        text, before, stops = self._held, len(self.tokens), self.job.settings.stop
        for token in tokens[: self.remaining]:
            if token == NO_TOKEN or token in self._ends:
                self.stopped = "error" if token == NO_TOKEN else "end"
                break
            self.tokens.append(token)
            text += self._decoder.feed([token])
            if found := [text.index(stop) for stop in stops if stop in text]:
                text, self.stopped = text[: min(found)], "stop"
                break
        self.stopped = self.stopped or (None if self.remaining else "length")
        if self.stopped:
            text += "" if self.stopped == "stop" else self._decoder.feed([], final=True)
        else:
            starts = range(max(len(text) - max(map(len, stops), default=0), 0), len(text))
            cut = next((i for i in starts if any(stop.startswith(text[i:]) for stop in stops)), len(text))
            text, self._held = text[:cut], text[cut:]
        kept = self.tokens[before:]
        return Completion(
            text, kept, self.stopped, list(logprobs[: len(kept)]) if self.job.settings.logprobs else None
        )
