"""The keyword settings of `Engine`, for editors and type checkers. docs/engine.md has their ranges."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from jssm.engine.requests import AllowedTokens
from jssm.formats.sources import Source
from jssm.formats.states import Snapshot
from jssm.model import State


class FramingSettings(TypedDict, total=False):
    """How a prompt becomes tokens."""

    parse_special: bool  # read the spellings of control tokens in a text as such
    tools: Sequence[Mapping[str, Any]] | None  # this and the rest go to the chat template
    enable_thinking: bool | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class DrawSettings(FramingSettings, total=False):
    """Every setting of a completion but `max_new_tokens`, which some calls take by position."""

    min_new_tokens: int  # until then no end token is drawn, and stop strings are passed over
    n: int  # samples, from one reading of the prompt
    stop: str | Sequence[str] | None  # the text ends before the first of these
    seed: int | None  # with the tokens so far, it decides each draw
    logprobs: bool  # give each new token's log-probability
    top_logprobs: int  # and those of so many likeliest tokens
    state: Source | Snapshot | State | None  # what the prompt follows
    keep_state: bool  # give the state after the completion
    allowed_tokens: AllowedTokens | None  # asked before each draw
    logit_bias: Mapping[int, float]  # added to the logits
    presence_penalty: float  # taken off the logit of a token that the completion has
    frequency_penalty: float  # the same, for each time that it has it
    repetition_penalty: float  # scales the logit of a token in the prompt or the completion
    temperature: float  # 0 is greedy
    top_k: int  # keep the k likeliest; 0 keeps all
    top_p: float  # keep the fewest likeliest whose share reaches p
    min_p: float  # keep those at least this likely relative to the likeliest


class CompletionSettings(DrawSettings, total=False):
    max_new_tokens: int
