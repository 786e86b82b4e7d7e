"""Results as JSON Lines. Each starts with its row's number and a digest of all that decides it."""

import json
import math
from typing import BinaryIO, NamedTuple

import regex
import xxhash

from jssm.cli.batches.columns import Fields

VERSION = 2

OWN_FIELDS = frozenset(
    "version line job error text tokens stopped logprobs top_logprobs samples prompt_tokens "  # noqa: SIM905
    "count logprob perplexity greedy embedding".split()
)

_START = regex.compile(rb'\{"version": \d+, "line": \d+, "job": "')
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # to some readers


class Key(NamedTuple):
    """What a row's record is known by."""

    line: int
    job: str
    first_version_job: str | None  # the digest that a record of version 1 would have
    is_repeat: bool  # version 1 gave every repeat of a prompt the first one's sample


def digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, default=str).encode())


def first_version_digest(model: str, settings: object, line: tuple[bool, str]) -> str:
    return digest(json.dumps([model, settings], sort_keys=True), *line)


def copied(fields: Fields) -> Fields:
    """Give a row's other columns, in a form that JSON holds, and clear of the record's own fields."""
    result = {}
    for name, value in fields.items():
        free_name = name
        while free_name in OWN_FIELDS or (free_name != name and free_name in fields):
            free_name = f"input_{free_name}"
        result[free_name] = _finite(value)
    return result


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def encode(record: Fields) -> bytes:
    text = json.dumps(record, ensure_ascii=False, allow_nan=False, default=str)
    return text.translate(_LINE_BREAKS).encode(errors="backslashreplace") + b"\n"


def decode(line: bytes) -> Fields | None:
    """Give the record on this line, if it is a whole one."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    kinds = {"version": int, "line": int, "job": str}
    is_record = isinstance(record, dict) and all(isinstance(record.get(k), kind) for k, kind in kinds.items())
    return record if is_record else None


def has_failed(record: Fields) -> bool:
    """In OpenAI's form, a good record has an error of null."""
    return record.get("error") is not None


def is_debris(line: bytes) -> bool:
    """Say whether an interruption can leave this: the start of a record, then blanks or zeros."""
    return bool(_START.match(line.rstrip(b"\0 \t\r\n"), partial=True))


class RecordWriter:
    """Writes records in the order that it is given them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, key: Key, fields: Fields) -> None:
        self._file.write(encode({"version": VERSION, "line": key.line, "job": key.job} | fields))
        self._file.flush()
