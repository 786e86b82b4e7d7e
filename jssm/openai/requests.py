"""From the body of a request to jobs.

Every parameter is honoured, refused, or known not to bear on the result.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jssm.engine.engine import Engine
from jssm.engine.repeats import Repeats
from jssm.engine.requests import FRAMING, MOST_TOP_LOGPROBS, SAMPLING, Job, as_integer, overridden

Body = dict[str, Any]

COMPLETIONS, CHAT, EMBEDDINGS = URLS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"

DEFAULTS: dict[str, Body] = {
    COMPLETIONS: {"temperature": 1.0, "max_new_tokens": 16},
    CHAT: {
        "temperature": 1.0,
        "max_new_tokens": 4096,
    },  # OpenAI has no limit, but not every model ends its turn
}
MOST_PROMPTS = 2048

SETTINGS = {
    **{
        name: name
        for name in (*SAMPLING, "n", "seed", "stop", "presence_penalty", "frequency_penalty", "logit_bias")
    },
    **{name: name for name in FRAMING if name != "tools"},
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_new_tokens"),
    "min_tokens": "min_new_tokens",
}
"""The engine's setting for each parameter of OpenAI's or, beyond those, of vLLM's."""

LABELS = frozenset(
    "model user metadata store service_tier safety_identifier prompt_cache_key parallel_tool_calls".split()  # noqa: SIM905
)
"""These change no result."""

ONLY_VALUES: dict[str, tuple[object, ...]] = {
    "stream": (False,),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
"""Parameters that jssm can honour only with one of these values."""


@dataclasses.dataclass(frozen=True)
class Call:
    """A request after every check."""

    url: str
    model: str
    jobs: list[Job]
    encoding_format: str = "float"


def read_call(engine: Engine, url: object, body: object, defaults: Mapping[str, Any]) -> Call:
    """`defaults` are settings of the engine, for what the body leaves out. A null is as if absent."""
    if not isinstance(url, str) or url not in URLS:
        raise ValueError(f"url must be one of {', '.join(URLS)}, not {url!r:.40}")
    if not isinstance(body, dict):
        raise ValueError(f"body must be an object, not {body!r:.40}")
    given = {
        name: as_integer(value) for name, value in body.items() if value is not None and name not in LABELS
    }
    model = str(body.get("model") or "jssm")
    if url == EMBEDDINGS:
        return _embeddings(engine, model, given, defaults)

    prompts = [_messages(given)] if url == CHAT else _prompts(given, "prompt")
    logprobs = _chat_logprobs(given) if url == CHAT else _completion_logprobs(given)
    settings = overridden(DEFAULTS[url] | dict(defaults), _settings(given) | logprobs)
    jobs = [engine.prepare(prompt, **settings) for prompt in prompts]
    if body.get("seed") is None:  # each repeat of a prompt is then a fresh sample
        repeats = Repeats()
        jobs = [job.with_seed(repeats.next_seed(job.tokens.tobytes(), job.seed)) for job in jobs]
    return Call(url, model, jobs)


def _embeddings(engine: Engine, model: str, given: Body, defaults: Mapping[str, Any]) -> Call:
    texts, width = _prompts(given, "input"), engine.model.embedding.shape[1]
    if (encoding := given.pop("encoding_format", "float")) not in ("float", "base64"):
        raise ValueError(f'encoding_format must be "float" or "base64", not {encoding!r:.40}')
    if (dimensions := given.pop("dimensions", width)) != width:
        raise ValueError(f"dimensions must be this model's {width}, not {dimensions!r:.40}")
    if unknown := given.keys() - {"pooling", "parse_special"}:
        raise ValueError(f"jssm has no parameter {min(unknown)!r:.40} for embeddings")
    settings = {"parse_special": defaults.get("parse_special", False)} | given
    return Call(EMBEDDINGS, model, [engine.prepare_embedding(text, **settings) for text in texts], encoding)


def _prompts(given: Body, name: str) -> list[Any]:
    """Take a string or a list of token ids, or a list of either."""
    value = given.pop(name, None)
    is_one = isinstance(value, str) or (
        isinstance(value, list) and value and not isinstance(value[0], str | list)
    )
    prompts = [value] if is_one else value
    if not isinstance(prompts, list) or not prompts or not all(map(_is_prompt, prompts)):
        raise ValueError(f"{name} must be a string, token ids, or a list of those, not {value!r:.40}")
    if len(prompts) > MOST_PROMPTS:
        raise ValueError(f"{name} has {len(prompts):,} items, and may have {MOST_PROMPTS:,}")
    return prompts


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(each) is int for each in value))


def _messages(given: Body) -> list[Any]:
    messages = given.pop("messages", None)
    if not isinstance(messages, list) or not messages or not isinstance(messages[0], dict):
        raise ValueError(f"messages must be a list of objects, not {messages!r:.40}")
    return messages


def _chat_logprobs(given: Body) -> Body:
    asked = {name: given.pop(name) for name in ("logprobs", "top_logprobs") if name in given}
    if asked.get("top_logprobs") and not asked.get("logprobs"):
        raise ValueError("top_logprobs needs logprobs to be true")
    return {"top_logprobs": 0} | asked if asked else {}


def _completion_logprobs(given: Body) -> Body:
    """Here `logprobs` is the count of likeliest tokens."""
    if (top := given.pop("logprobs", None)) is None:
        return {}
    if type(top) is not int or not 0 <= top <= MOST_TOP_LOGPROBS:
        raise ValueError(f"logprobs must be an integer from 0 to {MOST_TOP_LOGPROBS}, not {top!r:.40}")
    return {"logprobs": True, "top_logprobs": top}


def _settings(given: Body) -> Body:
    if {"max_tokens", "max_completion_tokens"} <= given.keys() and given["max_tokens"] != given[
        "max_completion_tokens"
    ]:
        raise ValueError("max_tokens and max_completion_tokens differ: give one of them")
    for name, value in given.items():
        if name in ONLY_VALUES and value not in ONLY_VALUES[name]:
            raise ValueError(f"jssm cannot honour {name}={value!r:.40}: leave it out")
        if name not in ONLY_VALUES and name not in SETTINGS:
            raise ValueError(f"jssm has no parameter {name!r:.40} for this url")
    return {SETTINGS[name]: value for name, value in given.items() if name in SETTINGS}
