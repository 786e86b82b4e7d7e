"""From a list of messages to the text that a chat model expects, by the template in its file."""

import atexit
import functools
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jssm.errors import ModelError

Message = Mapping[str, Any]

_PRIVATE_USE = range(0xF0000, 0x10FFFE)


_WORKER = Path(__file__).with_name("templates.py")
_idle: list[subprocess.Popen[str]] = []  # one for each thread that has rendered at once


def render(source: str, variables: Mapping[str, Any]) -> str:
    request = json.dumps([source, variables], default=str)
    try:
        worker = _idle.pop()
    except IndexError:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        worker = subprocess.Popen([sys.executable, "-P", _WORKER], text=True, start_new_session=True, **pipes)
    assert worker.stdout
    print(request, file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        worker.communicate()
        raise ModelError("key tokenizer.chat_template runs for too long, and was stopped")
    _idle.append(worker)
    if "broken" in (answer := json.loads(line)):
        raise ModelError(f"key tokenizer.chat_template {answer['broken']}")
    if "refused" in answer:
        raise ValueError(f"the model's chat template fails on these messages: {answer['refused']}")
    return answer["text"]


@atexit.register
def _stop_workers() -> None:
    while _idle:
        _idle.pop().communicate()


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
