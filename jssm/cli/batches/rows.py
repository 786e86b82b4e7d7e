"""The rows of an input file, in whichever format it has."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import BinaryIO

from jssm.cli.batches import tables
from jssm.cli.batches.columns import Columns, Row
from jssm.cli.batches.lines import LONGEST_LINE, read_lines

FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
    ".txt": "text",
}
PACKED_SUFFIXES = (
    ".xlsx",
    ".xls",
    ".ods",
    ".numbers",
    ".arrow",
    ".feather",
    ".zip",
    ".gz",
    ".zst",
    ".bz2",
    ".xz",
)

LONGEST_DOCUMENT = 1 << 30
"""The characters of a JSON array, which unlike the other formats is read at once."""

_AS_TEXT = "for plain text, pass --format text"
_SPACE = re.compile(r"\s*")


def format_by_name(name: str, has_columns: bool) -> str | None:
    """Give a file's format, or None if only the contents can tell.

    A spreadsheet saves its tab-separated tables as .txt.
    """
    if (suffix := PurePath(name).suffix.lower()) in PACKED_SUFFIXES:
        raise ValueError(f"jssm does not read {suffix} files: unpack or save {name} as CSV, JSON or Parquet")
    return None if suffix == ".txt" and has_columns else FORMAT_BY_SUFFIX.get(suffix)


def read_rows(file: BinaryIO, form: str | None, columns: Columns, encoding: str) -> Iterator[Row]:
    """Read all rows that are not blank.

    A `form` of "whole" is the file as one text, and None goes by how it starts.
    """
    if form == "parquet":
        yield from tables.read_parquet(file, columns)
        return
    lines, head = read_lines(file, encoding, whole=form == "whole"), []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    else:
        return
    lines, first = itertools.chain(head, lines), head[-1].strip()
    form = form or _format_by_start(first, columns)
    if form in ("csv", "tsv", "unquoted-tsv"):
        yield from tables.read_delimited(
            lines, columns, "," if form == "csv" else "\t", form != "unquoted-tsv"
        )
    elif form == "json" and (first == "{" or first.startswith("[")):
        yield from _read_document(lines, columns)
    else:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield _line_row(
                    number, line if form == "whole" else line.removesuffix("\n"), form == "json", columns
                )


def _format_by_start(line: str, columns: Columns) -> str:
    if re.match(r'{|\[\s*(["{\]]|$)', line):
        return "json"
    if columns.prompt_is_named or columns.known_as(line) in columns.prompts:
        return "csv"
    # A sentence may have "text" between commas too, but it has spaces after them.
    delimiter = tables.header_delimiter(line, columns, (*columns.prompts, *columns.settings, "id"))
    return "csv" if delimiter and f"{delimiter} " not in line else "text"


def _line_row(number: int, text: str, is_json: bool, columns: Columns) -> Row:
    if len(text) > LONGEST_LINE:
        return Row(number, {}, f"the line is longer than {LONGEST_LINE:,} characters")
    try:
        value = json.loads(text) if is_json else text
    except (ValueError, RecursionError) as error:
        return Row(number, {}, f"the line is not JSON ({error}): {_AS_TEXT}")
    return _value_row(number, value, columns, (is_json, text))


def _value_row(number: int, value: object, columns: Columns, line: tuple[bool, str] | None = None) -> Row:
    if isinstance(value, list):
        is_chat = any(isinstance(each, dict) for each in value)
        example = '{"messages": [...]}' if is_chat else '{"tokens": [1, 2]}'
        return Row(number, {}, f"the row is an array: make it an object, such as {example}")
    return Row(number, value if isinstance(value, dict) else {columns.prompts[0]: value}, line=line)


def _read_document(lines: Iterator[str], columns: Columns) -> Iterator[Row]:
    """Read an array of rows, or indented objects one after another."""
    parts, size = [], 0
    for line in lines:
        parts.append(line)
        if (size := size + len(line)) > LONGEST_DOCUMENT or len(line) > LONGEST_LINE:
            raise ValueError(
                "the JSON array is too large: write one object on each line, as `jq -c '.[]'` does"
            )
    text, decoder, values = "".join(parts).rstrip(), json.JSONDecoder(), []
    end = 0
    while end < len(text):
        try:
            value, end = decoder.raw_decode(text, _SPACE.match(text, end).end())  # type: ignore[union-attr]
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the input is not JSON ({error}): {_AS_TEXT}") from None
        values.append(value)
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return (_value_row(number, value, columns) for number, value in enumerate(rows, 1))
