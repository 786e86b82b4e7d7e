"""Rows from CSV, TSV and Parquet."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from jssm.cli.batches.columns import Columns, Fields, Row
from jssm.cli.batches.lines import LONGEST_LINE

DELIMITERS = ",", "\t", ";", "|"
TEXT_SETTINGS = "stop", "context"
TITLE_LINES = 16
"""How far down the header may be."""


def header_delimiter(line: str, columns: Columns, known: Sequence[str]) -> str | None:
    """Give the delimiter by which this line is a header of several columns, with a `known` one among them."""
    for delimiter in DELIMITERS:
        names = [columns.known_as(cell.strip().strip('"')) for cell in line[:100_000].split(delimiter)]
        if len(names) > 1 and any(name in known for name in names):
            return delimiter
    return None


def read_delimited(
    lines: Iterator[str], columns: Columns, usual_delimiter: str, quoted: bool
) -> Iterator[Row]:
    head = list(itertools.islice(lines, TITLE_LINES))
    if not "".join(head).strip():
        return
    skipped, delimiter = _find_header(head, columns, usual_delimiter)
    csv.field_size_limit(LONGEST_LINE)
    reader = csv.reader(
        itertools.chain(head[skipped:], lines),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in head[skipped],  # otherwise a cell's first space is its own
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    number = skipped + 1
    try:
        names = _checked_names(next(reader), columns)
        number = skipped + reader.line_num + 1
        for cells in reader:
            if delimiter == "\t" and _spans_rows(cells, len(names)):
                raise csv.Error("a quoted cell takes in lines that look like rows")
            if any(cell.strip() for cell in cells):
                yield _delimited_row(number, names, cells, columns, decimal_comma=delimiter == ";")
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the row at line {number} has a stray quotation mark, or is too long ({error}): put the cell in "
            'quotation marks, and write each one within it as "". If tabs alone divide the cells, '
            "pass --format unquoted-tsv"
        ) from None


def read_parquet(file: BinaryIO, columns: Columns) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Parquet needs pyarrow: install it, or jssm's extra `parquet`") from None
    try:
        table = pyarrow.parquet.ParquetFile(file)
        names = _checked_names(table.schema_arrow.names, columns)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in table.iter_batches(1024))
        for number, row in enumerate(rows, 1):
            fields = dict(zip(names, row.values(), strict=True))
            asked = {name: _without_nulls(fields[name]) for name in fields.keys() - columns.others(fields)}
            yield Row(number, _typed(fields | asked, columns))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"the input is damaged, or is not Parquet: {error}") from None


def _without_nulls(value: object) -> object:
    """Parquet gives every object of a column the fields of all the others, as nulls."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # as pyarrow gives a map
        value = dict(value)
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _spans_rows(cells: list[str], columns: int) -> bool:
    """Say whether a row has several lines, each of them a whole row if quotation marks were text."""
    lines = "\t".join(cells).split("\n")
    return columns > 1 and len(lines) > 1 and all(line.count("\t") == columns - 1 for line in lines)


def _find_header(head: list[str], columns: Columns, usual_delimiter: str) -> tuple[int, str]:
    """Say how many lines of titles come before the header, and its delimiter."""
    for i, line in enumerate(head):
        alone = columns.known_as(line.strip().strip('"')) in columns.prompts
        if delimiter := header_delimiter(line, columns, columns.prompts) or (alone and usual_delimiter):
            # Above a lone heading, only blank lines can be told from rows.
            if all(_filled_cells(title, delimiter) <= (not alone) for title in head[:i]):
                return i, delimiter
            break
    first = next(line.strip() for line in head if line.strip())
    raise ValueError(
        f"the table's header, {first!r:.200}, has no column {columns.prompts[0]!r}: name the prompt's column "
        "with --column, or for one prompt on each line pass --format text"
    )


def _filled_cells(line: str, delimiter: str) -> int:
    return sum(bool(cell.strip()) for cell in next(csv.reader([line], delimiter=delimiter)))


def _checked_names(headings: Sequence[str], columns: Columns) -> list[str]:
    names = list(map(columns.known_as, headings))
    if not any(name in columns.prompts for name in names):
        raise ValueError(
            f"the table has no column {columns.prompts[0]!r}: give --column one of {', '.join(names):.400}"
        )
    if len(set(named := list(filter(None, names)))) < len(named):
        raise ValueError(f"the table has two columns called {max(named, key=named.count)!r}: rename one")
    columns.require_no_near_miss(names)
    return names


def _delimited_row(
    number: int, names: list[str], cells: list[str], columns: Columns, decimal_comma: bool
) -> Row:
    if any(cell.strip() for cell in cells[len(names) :]):
        return Row(
            number,
            {},
            f"the row has {len(cells)} cells, and the header {len(names)}: put a cell that holds the "
            "delimiter in quotation marks",
        )
    fields: Fields = {}
    for i, (name, cell) in enumerate(
        zip(names, itertools.chain(cells, itertools.repeat("")), strict=False), 1
    ):
        if decimal_comma and name in columns.settings and name not in TEXT_SETTINGS:
            cell = re.sub(r"^(\s*\d+),(\d+\s*)$", r"\1.\2", cell)
        if cell or (name and name not in columns.prompts and name not in columns.settings):
            fields[name or f"column {i}"] = cell
    return Row(number, _typed(fields, columns))


def _typed(fields: Fields, columns: Columns) -> Fields:
    """Turn the settings, token ids and messages that cells spell into their values."""
    for name, cell in fields.items():
        if name in columns.settings or (name in columns.prompts and name in ("tokens", "messages")):
            fields[name] = value_of(cell, may_be_text=name in TEXT_SETTINGS)
    return fields


def value_of(cell: object, may_be_text: bool) -> object:
    if not isinstance(cell, str):
        return None if cell != cell else cell  # pandas writes NaN for a missing number
    if not may_be_text:
        cell = cell.strip()
        if cell.lower() in ("", "true", "false"):
            return {"true": True, "false": False}.get(cell.lower())
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(cell)
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(cell), list) or not may_be_text:
            return value
    if cell.startswith(("['", "[{'")):  # as pandas writes a list
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell)
    return cell
