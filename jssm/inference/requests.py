"""What is asked of an `Engine`, and what it answers."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jssm.formats.states import Snapshot
from jssm.inference.sampling import Sampling

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

SAMPLING = tuple(field.name for field in dataclasses.fields(Sampling))
MOST_TOKENS = 2**31 - 1


class Request:
    """A prompt with settings of its own, which override those of the call."""

    def __init__(self, prompt: Prompt, **settings: Any) -> None:
        self.prompt, self.settings = prompt, settings

    def __repr__(self) -> str:
        return f"Request({self.prompt!r:.60}, {self.settings})"


@dataclasses.dataclass(frozen=True)
class Settings:
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    max_new_tokens: int = 128
    seed: int = 0
    stop: tuple[str, ...] = ()  # the text ends before the first of these
    logprobs: bool = False
    keep_state: bool = False

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        """From these fields and those of `Sampling`, or an error that names the one at fault."""
        known = [*SAMPLING, *(field.name for field in dataclasses.fields(cls)[1:])]
        if unknown := [name for name in given if name not in known]:
            raise TypeError(f"there is no setting {unknown[0]!r}: choose from {', '.join(known)}")
        sampling = Sampling(**{name: given.pop(name) for name in SAMPLING if name in given}).checked()
        raw = cls(sampling, **given)
        stop: Any = [raw.stop] if isinstance(raw.stop, str) else raw.stop or ()
        texts = isinstance(stop, list | tuple) and all(isinstance(text, str) and text for text in stop)
        limits = {
            "max_new_tokens": (_is_count(raw.max_new_tokens), "an integer, 0 or more"),
            "seed": (_is_count(raw.seed) and raw.seed < 2**32, "an integer from 0 to 2^32 - 1"),
            "stop": (texts, "a string or a list of them, none empty"),
            "logprobs": (isinstance(raw.logprobs, bool), "true or false"),
        }
        for name, (holds, needed) in limits.items():
            if not holds:
                raise ValueError(f"{name} must be {needed}, not {getattr(raw, name)!r:.40}")
        return dataclasses.replace(raw, stop=tuple(stop), max_new_tokens=min(raw.max_new_tokens, MOST_TOKENS))


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A request after every check, as token ids."""

    tokens: np.ndarray
    settings: Settings = dataclasses.field(default_factory=Settings)
    start: Snapshot | None = None  # what comes before the tokens
    before: int = 0  # how many tokens of that the attention caches hold
    context: int = 0  # how many of the tokens are fed for the state alone


@dataclasses.dataclass(frozen=True)
class Completion:
    """What follows a prompt, or a part of that. It leaves out the end token, and `text` the stop string."""

    text: str
    tokens: list[int]
    stopped: Literal["end", "length", "stop", "error"] | None  # None for a part that more will follow
    logprobs: list[float] | None = None  # of `tokens`, before any sampling setting
    state: Snapshot | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def join(cls, parts: Sequence["Completion"]) -> "Completion":
        logprobs = [each for part in parts for each in part.logprobs or ()]
        return dataclasses.replace(
            parts[-1],
            text="".join(part.text for part in parts),
            tokens=[token for part in parts for token in part.tokens],
            logprobs=None if parts[-1].logprobs is None else logprobs,
        )


@dataclasses.dataclass(frozen=True)
class Score:
    """`logprobs` are of the last so many `tokens`, each given all before it."""

    text: str
    tokens: list[int]  # the context's included
    logprobs: np.ndarray
    greedy: bool  # whether each of those was the likeliest

    @property
    def logprob(self) -> float:
        return float(self.logprobs.sum(dtype=np.float64))

    @property
    def perplexity(self) -> float:
        return float(np.exp(-self.logprob / self.logprobs.size)) if self.logprobs.size else np.nan
