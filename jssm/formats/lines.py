"""A file of requests: JSON Lines, or one text on each line."""

import dataclasses
import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

LONGEST_LINE = 1 << 26
"""In characters."""

AS_LINES = "write one object on each line, as `jq -c '.[]'` does, or for plain text pass --format text"


@dataclasses.dataclass(frozen=True)
class Line:
    number: int  # from 1
    text: str
    is_json: bool

    def fields(self, plain: str) -> dict[str, Any]:
        """What the line asks for. Plain text becomes the field called `plain`."""
        if len(self.text) > LONGEST_LINE:
            raise ValueError(f"the line is longer than {LONGEST_LINE:,} characters")
        checked_text(self.text, "the line")
        try:
            value = json.loads(self.text) if self.is_json else self.text
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the line is not JSON ({error}): for plain text, pass --format text") from None
        if isinstance(value, list):
            raise ValueError(f"the line is a JSON array: {AS_LINES}")
        return value if isinstance(value, dict) else {plain: value}


def read_text(file: BinaryIO) -> io.TextIOWrapper:
    """With any line ending, and with or without a byte-order mark."""
    return io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape")


def checked_text(text: str, what: str) -> str:
    if "\0" in text or text != text.encode(errors="replace").decode():
        raise ValueError(f"{what} is not UTF-8 text: save it as UTF-8")
    return text


def read_lines(file: BinaryIO, is_json: bool | None, whole: bool = False) -> Iterator[Line]:
    """All that are not blank. If `is_json` is None, it holds when the first of them starts as JSON does."""
    text = read_text(file)
    try:
        for number, line in enumerate([text.read(LONGEST_LINE + 1)] if whole else _cut_short(text), 1):
            if not (bare := line.strip()):
                continue
            is_json = not whole and (bool(re.match(r'{|\[\s*(["{]|$)', bare)) if is_json is None else is_json)
            if is_json and number == 1 and bare in ("[", "{"):
                raise ValueError(f"the input is one JSON document over several lines: {AS_LINES}")
            yield Line(number, line, is_json)
    finally:
        if not file.closed:
            text.detach()


def _cut_short(text: io.TextIOWrapper) -> Iterator[str]:
    while line := (rest := text.readline(LONGEST_LINE + 1)):
        while rest and not rest.endswith("\n"):
            rest = text.readline(LONGEST_LINE)
        yield line.removesuffix("\n")
