"""From a list of messages to the text that a chat model expects, by the template in its file."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from jssm.errors import ModelError

Message = Mapping[str, Any]

_PRIVATE_USE = range(0xF0000, 0x10FFFE)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks a reply for training, and prints what it holds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """In the environment that templates are written for: that of transformers."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda value, **style: json.dumps(
        value, **style | {"ensure_ascii": False}
    )
    now = lambda pattern: datetime.datetime.now().strftime(pattern)  # noqa: E731
    try:
        return environment.from_string(source, {"raise_exception": _refuse, "strftime_now": now})
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(
            f"key tokenizer.chat_template has an error on line {error.lineno}: {error}"
        ) from None


def render(source: str, variables: Mapping[str, Any]) -> str:
    template = _compile(source)
    try:
        return template.render(variables)
    except (jinja2.TemplateError, TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"the model's chat template fails on these messages: {error}") from None


def checked(messages: Sequence[Message]) -> list[Message]:
    """With each content that is a list of text parts joined into a string."""
    if isinstance(messages, str | Mapping) or not messages:
        raise ValueError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    return list(map(_checked, messages))


def _checked(message: Message) -> Message:
    if not isinstance(message, Mapping) or not re.fullmatch(r"\w+", str(message.get("role") or "")):
        raise ValueError(f'a message needs a "role", such as "user": {message!r:.60}')
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str) or not ("content" in message or "tool_calls" in message):
        raise ValueError(f'a message needs text as its "content": {message!r:.60}')
    return {**message, "content": content}


class Disguise:
    """Keeps spellings from being recognised, by swapping their first character for one that `text` lacks."""

    def __init__(self, spellings: Iterable[str], text: str) -> None:
        present = set(text)
        unused = (character for character in map(chr, _PRIVATE_USE) if character not in present)
        self._stand_ins = dict(zip(sorted({spelling[0] for spelling in spellings}), unused, strict=False))
        self._back = str.maketrans({stand_in: first for first, stand_in in self._stand_ins.items()})

    def put_on(self, value: Any, spellings: frozenset[str]) -> Any:
        """On every string in `value`."""
        starts = _starts(spellings)
        return _on_strings(lambda text: starts.sub(lambda at: self._stand_ins[at[0]], text), value)

    def take_off(self, text: str) -> str:
        return text.translate(self._back)


@functools.lru_cache(maxsize=8)
def _starts(spellings: frozenset[str]) -> re.Pattern[str]:
    """The first character of a spelling, or of the part of one that ends a text: the next might finish it."""
    choices = []
    for first in {spelling[0] for spelling in spellings}:
        rests = {spelling[1:] for spelling in spellings if spelling[0] == first}
        parts = {rest[:size] for rest in rests for size in range(len(rest))}
        whole, partial = ("|".join(map(re.escape, each)) for each in (rests, parts))
        choices.append(rf"{re.escape(first)}(?={whole}|(?:{partial})\s*\Z)")
    return re.compile("|".join(choices) or "(?!)")


def _on_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_on_strings(change, key): _on_strings(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_on_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
