"""What is asked of an `Engine`, and what it answers."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import xxhash

from jssm.errors import ModelError
from jssm.formats.states import Snapshot
from jssm.kernels.sampling import Sampling

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

AllowedTokens = Callable[[int, list[int]], np.ndarray]
"""Given a sample's number and its new tokens so far, says which tokens of the vocabulary may come next."""

SAMPLING = tuple(field.name for field in dataclasses.fields(Sampling))
TEMPLATE_VARIABLES = "tools", "enable_thinking", "add_generation_prompt", "continue_final_message"
FRAMING = ("parse_special", "chat_template_kwargs", *TEMPLATE_VARIABLES)
INTEGERS = "max_new_tokens", "min_new_tokens", "seed", "top_k", "n", "top_logprobs"
MOST_TOKENS, MOST_SAMPLES, MOST_TOP_LOGPROBS = 2**31 - 1, 4096, 20

BAD_REQUEST = ValueError, TypeError, OverflowError, RecursionError, ModelError
"""What preparing a request may raise. These fail it alone, and the others still run."""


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
    seed: int | None = None
    stop: tuple[str, ...] = ()  # the text ends before the first of these
    logprobs: bool = False
    keep_state: bool = False
    n: int = 1  # samples, from one reading of the prompt
    top_logprobs: int = 0
    min_new_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        """Take these fields and those of `Sampling`, or raise an error that names the one at fault."""
        require_known(given, (*SETTINGS, "state", "allowed_tokens"))
        given |= {name: as_integer(given[name]) for name in INTEGERS if name in given}
        sampling = Sampling(**{name: given.pop(name) for name in SAMPLING if name in given}).checked()
        raw = cls(sampling, **given)
        stop: Any = [raw.stop] if isinstance(raw.stop, str) else raw.stop or ()
        texts = isinstance(stop, list | tuple) and all(isinstance(text, str) and text for text in stop)
        most = min(raw.max_new_tokens, MOST_TOKENS) if _is_count(raw.max_new_tokens) else 0
        limits = {
            "max_new_tokens": (_is_count(raw.max_new_tokens), "an integer, 0 or more"),
            "seed": (raw.seed is None or _is_count(raw.seed, 2**32 - 1), "an integer from 0 to 2^32 - 1"),
            "stop": (texts, "a string or a list of them, none empty"),
            "logprobs": (isinstance(raw.logprobs, bool), "true or false"),
            "n": (_is_count(raw.n, MOST_SAMPLES) and raw.n, f"an integer from 1 to {MOST_SAMPLES:,}"),
            "top_logprobs": (
                _is_count(raw.top_logprobs, MOST_TOP_LOGPROBS),
                f"an integer from 0 to {MOST_TOP_LOGPROBS}",
            ),
            "min_new_tokens": (
                _is_count(raw.min_new_tokens, most),
                f"an integer from 0 to max_new_tokens ({most})",
            ),
            "presence_penalty": (_is_within(raw.presence_penalty, 2), "a number from -2 to 2"),
            "frequency_penalty": (_is_within(raw.frequency_penalty, 2), "a number from -2 to 2"),
            "logit_bias": (_is_bias(raw.logit_bias), "a mapping from token ids to numbers from -100 to 100"),
        }
        for name, (holds, needed) in limits.items():
            if not holds:
                raise ValueError(f"{name} must be {needed}, not {getattr(raw, name)!r:.40}")
        bias = {int(token): float(value) for token, value in raw.logit_bias.items()}
        if len(bias) < len(raw.logit_bias):
            raise ValueError("logit_bias names one token twice")
        logprobs = raw.logprobs or raw.top_logprobs > 0
        return dataclasses.replace(
            raw, stop=tuple(stop), max_new_tokens=most, logprobs=logprobs, logit_bias=bias
        )

    @property
    def adjusts_logits(self) -> bool:
        penalizes = self.presence_penalty or self.frequency_penalty or self.sampling.repetition_penalty != 1
        return bool(penalizes or self.min_new_tokens or self.logit_bias)


SETTINGS = (*SAMPLING, *(field.name for field in dataclasses.fields(Settings)[1:]), *FRAMING)


@dataclasses.dataclass(frozen=True)
class Framing:
    """The settings that decide how a prompt becomes tokens."""

    parse_special: bool
    variables: dict[str, Any]  # for the chat template

    @classmethod
    def take(cls, settings: dict[str, Any]) -> "Framing":
        """Remove them from `settings`."""
        parse_special, more = settings.pop("parse_special", False), settings.pop("chat_template_kwargs", None)
        if not isinstance(parse_special, bool):
            raise ValueError(f"parse_special must be true or false, not {parse_special!r:.40}")
        if not isinstance(more, Mapping | None) or "messages" in (more or {}):
            raise ValueError(
                f"chat_template_kwargs must map the template's variables to values, not {more!r:.40}"
            )
        named = {
            name: value for name in TEMPLATE_VARIABLES if (value := settings.pop(name, None)) is not None
        }
        if not isinstance(tools := named.get("tools", ()), list | tuple):
            raise ValueError(f"tools must be a list, not {tools!r:.40}")
        return cls(parse_special, {**(more or {}), **named})

    def require_chat(self, is_chat: bool) -> None:
        if self.variables and not is_chat:
            raise ValueError(
                f"{next(iter(self.variables))} is for a chat template, so it needs chat messages"
            )


def overridden(settings: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Give a call's settings with those of one request, whose template variables join the call's."""
    merged = {**settings, **own}
    variables = [each.get("chat_template_kwargs") for each in (settings, own)]
    if isinstance(variables[0], Mapping) and isinstance(variables[1], Mapping):
        merged["chat_template_kwargs"] = {**variables[0], **variables[1]}
    return merged


def require_known(names: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise TypeError(f"there is no setting {unknown[0]!r}: choose from {', '.join(known)}")


def as_integer(value: object) -> object:
    """Tables and JSON writers turn 4 into 4.0, and NumPy has its own integers.

    Any other value is left alone.
    """
    is_whole = isinstance(value, float | np.floating | np.integer) and float(value).is_integer()
    return int(cast(float, value)) if is_whole else value


def _is_count(value: object, most: float = math.inf) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and 0 <= int(value) <= most


def _is_within(value: object, limit: float) -> bool:
    return (
        isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(cast(float, value)) <= limit
    )


def _is_bias(value: object) -> bool:
    """JSON writes the ids as strings."""
    return isinstance(value, Mapping) and all(
        (_is_count(token) or (isinstance(token, str) and token.isdecimal())) and _is_within(bias, 100)
        for token, bias in value.items()
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A request after every check, as token ids."""

    tokens: np.ndarray
    settings: Settings = dataclasses.field(default_factory=Settings)
    start: Snapshot | None = None  # what comes before the tokens
    before: int = 0  # how many tokens of that the attention caches hold
    context: int = 0  # how many of the tokens are fed for the state alone
    default_seed: int = 0  # if the settings give none
    kind: Literal["completion", "score", "embedding"] = "completion"
    is_chat: bool = False
    allowed_tokens: AllowedTokens | None = None

    @property
    def history(self) -> np.ndarray:
        """Give all known tokens before the first new one."""
        return np.concatenate([self.start.tokens, self.tokens]) if self.start else self.tokens

    @property
    def seed(self) -> int:
        return self.default_seed if self.settings.seed is None else self.settings.seed

    def of_sample(self, sample: int) -> "Job":
        """Give the job of one of the `n` samples. The first is what the job would give alone."""
        seed = xxhash.xxh32_intdigest(f"sample {sample}".encode(), seed=self.seed) if sample else self.seed
        return self.with_seed(seed)

    def with_seed(self, seed: int) -> "Job":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, seed=seed))


@dataclasses.dataclass(frozen=True)
class Completion:
    """What follows a prompt, or a part of that. It leaves out the end token, and `text` the stop string."""

    text: str
    tokens: list[int]
    stopped: Literal["end", "length", "stop", "error"] | None  # None for a part that more will follow
    logprobs: list[float] | None = None  # of `tokens`, before any sampling setting
    state: Snapshot | None = dataclasses.field(default=None, compare=False, repr=False)
    error: str | None = None  # the cause, if `stopped` is "error"
    top_logprobs: list[dict[int, float]] | None = None  # for each of `tokens`, the likeliest there, in order
    sample: int = 0  # which of a request's `n` this is
    prompt_tokens: int = dataclasses.field(default=0, compare=False)  # those of a given state left out

    @classmethod
    def join(cls, parts: Sequence["Completion"]) -> "Completion":
        def chained(name: str) -> Any:
            lists = [getattr(part, name) for part in parts]
            return None if lists[-1] is None else [item for each in lists for item in each]

        listed = {name: chained(name) for name in ("tokens", "logprobs", "top_logprobs")}
        return dataclasses.replace(parts[-1], text="".join(part.text for part in parts), **listed)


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


Result = Completion | Score | np.ndarray
"""A part of a completion, a score or an embedding."""


def joined(results: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Give each completion whole in place of its last part, and None for the others. Other results pass."""
    parts: dict[tuple[int, int], list[Completion]] = {}
    for index, result in results:
        if isinstance(result, Completion):
            parts.setdefault(key := (index, result.sample), []).append(result)
            result = Completion.join(parts.pop(key)) if result.stopped else None
        yield index, result


class Ticket(NamedTuple):
    """Where a request's results go."""

    caller: Any
    number: int
    is_submitted: bool  # it came by itself, as a server's do, and not as one of a call's prompts
