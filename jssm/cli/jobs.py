"""What `batch` and `score` share: from lines to records, with progress and resumption."""

import collections
import contextlib
import dataclasses
import itertools
import json
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from jssm.cli import options
from jssm.errors import ModelError

if TYPE_CHECKING:
    from jssm import Engine
    from jssm.formats.lines import Line
    from jssm.formats.records import Records

Fields = dict[str, Any]

JSON_BY_SUFFIX = {".jsonl": True, ".ndjson": True, ".json": True, ".txt": False}

files = options.group(
    click.argument("source", metavar="[FILE]", type=click.File("rb"), default="-"),
    click.option(
        "--output",
        "-o",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Write here, carrying on from where an earlier run stopped.  [default: standard output]",
    ),
    click.option("--overwrite", is_flag=True, help="Empty the output file first."),
    click.option(
        "--format",
        "form",
        type=click.Choice(["jsonl", "text"]),
        help="[default: by FILE's suffix, else jsonl if it starts as JSON does]",
    ),
    click.option("--quiet", "-q", is_flag=True, help="Show no progress."),
)


@dataclasses.dataclass(frozen=True)
class Work:
    engine: "Engine"
    settings: Any  # with the model and a line, they decide that line's record
    plain: str  # the field that a line of text is
    prepare: Callable[[Fields], Any]
    run: Callable[[Iterable[Any]], Iterator[tuple[int, Fields | None]]]  # None while a job goes on
    whole: bool = False


def process(
    work: Work, source: BinaryIO, output: Path | None, overwrite: bool, form: str | None, quiet: bool
) -> None:
    import jax
    from tqdm import tqdm

    from jssm.formats.fingerprint import fingerprint
    from jssm.formats.lines import read_lines
    from jssm.formats.records import Records, opened
    from jssm.machine import agreed

    name = Path(str(getattr(source, "name", "")))
    is_json, total = form == "jsonl" if form else JSON_BY_SUFFIX.get(name.suffix.lower()), None
    if source.seekable():
        start, total = source.tell(), sum(1 for _ in read_lines(source, is_json, work.whole))
        source.seek(start)
    if output and output.exists():
        if not stat.S_ISREG(output.stat().st_mode):
            raise ValueError(f"{output} is not a regular file: leave out --output, and redirect the output")
        if source.seekable() and os.path.samestat(os.fstat(source.fileno()), output.stat()):
            raise ValueError(f"{output} is the input: choose another output file")

    with contextlib.ExitStack() as stack:
        if jax.process_index():  # all processes do the work, and the first writes it down
            output, quiet = None, True
            file: BinaryIO = stack.enter_context(open(os.devnull, "wb"))
        else:
            file = stack.enter_context(opened(output, overwrite)) if output else sys.stdout.buffer
        records = Records(file, [fingerprint(work.engine.model), work.settings])
        lines = read_lines(source, is_json, work.whole)
        lines = records.resume(lines) if output else lines
        lines = itertools.islice(lines, agreed(records.count) - records.count, None)
        pace = 0.2 if sys.stderr.isatty() else 10
        with tqdm(
            total=total,
            initial=records.count,
            unit="line",
            disable=quiet,
            mininterval=pace,
            miniters=0,
            smoothing=0,
        ) as bar:
            started = time.perf_counter()
            for _ in _answer(work, lines, records):
                tokens = work.engine.counts["prompt tokens"] + work.engine.counts["new tokens"]
                bar.set_postfix_str(
                    f"{tokens / (time.perf_counter() - started):,.0f} tokens/s", refresh=False
                )
                bar.update(records.count - bar.n)
    if records.errors:
        raise click.ClickException(
            f'{records.errors} of {records.count} lines failed: see the records with "error"'
        )


def _answer(work: Work, lines: Iterator["Line"], records: "Records") -> Iterator[None]:
    """Write each line's record once those before it are written. Pauses now and then, for progress."""
    unwritten: collections.deque[tuple[Line, Fields, int | None]] = collections.deque()  # with a job's index
    results: dict[int, Fields] = {}

    def write_finished() -> None:
        while unwritten and (unwritten[0][2] is None or unwritten[0][2] in results):
            line, record, index = unwritten.popleft()
            records.write(line, record if index is None else record | results.pop(index))

    def jobs() -> Iterator[Any]:
        indices = itertools.count()
        for line in lines:
            record: Fields = {}
            try:
                record = _identity(fields := line.fields(work.plain))
                job = work.prepare({name: value for name, value in fields.items() if value is not None})
            except (ValueError, TypeError, OverflowError, RecursionError, ModelError) as error:
                unwritten.append((line, record | {"error": str(error)}, None))
                write_finished()
            else:
                unwritten.append((line, record, next(indices)))
                yield job

    for index, result in work.run(jobs()):
        if result is not None:
            results[index] = result
            write_finished()
        yield
    yield


def _identity(fields: Fields) -> Fields:
    if "id" not in fields:
        return {}
    try:
        json.dumps(fields["id"], allow_nan=False)
    except ValueError:
        raise ValueError('"id" is not a finite number') from None
    return {"id": fields.pop("id")}


def one_of(fields: Fields, *names: str) -> Any:
    """Take out the one field of these that the line must have."""
    if len(found := [name for name in names if name in fields]) != 1:
        raise ValueError(f"a line needs exactly one of {', '.join(map(json.dumps, names))}")
    value = fields.pop(found[0])
    if found[0] in ("tokens", "messages") and not isinstance(value, list):
        raise ValueError(f'"{found[0]}" must be a list, not {value!r:.40}')
    return value
