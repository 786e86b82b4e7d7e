"""What `batch`, `score` and `embed` share: from rows to records, with progress and resumption."""

import collections
import contextlib
import dataclasses
import itertools
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import click
import jax
import numpy as np
from tqdm import tqdm

from jssm.cli import inputs
from jssm.cli.batches import resuming
from jssm.cli.batches.columns import Fields
from jssm.cli.batches.records import RecordWriter, has_failed
from jssm.cli.plans import failure
from jssm.cli.tasks import Task, Work
from jssm.engine.requests import BAD_REQUEST
from jssm.machine import agreed_flags


@dataclasses.dataclass
class _Tally:
    records: int
    errors: int


def process(
    work: Work,
    source: BinaryIO,
    output: Path | None,
    overwrite: bool,
    form: str | None,
    encoding: str,
    quiet: bool,
    writing: contextlib.AbstractContextManager[RecordWriter] | None = None,
) -> None:
    """Write the records to `output`, or else to what `writing` opens, or else to standard output."""
    is_first = not jax.process_index()  # all processes do the work, and the first writes it down
    has_contents = is_first and output is not None and _has_contents(output, source)
    with contextlib.ExitStack() as stack:
        form = "json" if form == "jsonl" else form
        given = stack.enter_context(inputs.opened(source, form, work.columns, encoding, rereads=has_contents))
        total = None if given.start is None else sum(1 for _ in given.rows())  # before anything is written

        def tasks() -> Iterator[Task]:
            return work.tasks(given.rows())

        kept: list[bool] = []
        file = stack.enter_context(resuming.opened(output)) if output and is_first else None
        if file and has_contents and overwrite:
            _require_a_good_row(work, tasks())
            file.empty()
        elif file:
            kept = file.resume(task.key for task in tasks())
        kept = agreed_flags(np.array(kept, bool)).tolist()

        if not is_first:
            writer = RecordWriter(stack.enter_context(open(os.devnull, "wb")))
        else:
            writer = stack.enter_context(writing) if writing else file or RecordWriter(sys.stdout.buffer)
        wanted = itertools.chain((not each for each in kept), itertools.repeat(True))
        tally = _Tally(sum(kept), file.kept_failures if file else 0)
        steps = _answer(work, itertools.compress(tasks(), wanted), writer, tally)
        _show_progress(steps, work, tally, total, quiet or not is_first)
        if file and (count := file.finish()):
            click.echo(
                f"{count} earlier records answer no row now, and were moved to {file.replaced_path}.",
                err=True,
            )
    if not tally.records:
        click.echo("The input has no rows.", err=True)
    if tally.errors:
        advice = "their vectors are NaN" if writing else 'see the records with "error"'
        raise click.ClickException(f"{tally.errors} of {tally.records} rows failed: {advice}")


def _has_contents(output: Path, source: BinaryIO) -> bool:
    if not output.exists():
        return False
    if not stat.S_ISREG((status := output.stat()).st_mode):
        raise ValueError(f"{output} is not a regular file: leave out --output, and redirect the output")
    with contextlib.suppress(OSError):  # the input may have no file behind it
        if os.path.samestat(os.fstat(source.fileno()), status):
            raise ValueError(f"{output} is the input: choose another output file")
    return status.st_size > 0


def _require_a_good_row(work: Work, tasks: Iterator[Task]) -> None:
    causes: list[str] = []
    for task in tasks:
        try:
            work.job(task)
            return
        except BAD_REQUEST as error:
            causes = causes or [f"row {task.key.line}: {error}"]
    raise ValueError(
        f"no row of the input can be run, so the output is left as it was ({(*causes, 'it is empty')[0]})"
    )


def _answer(work: Work, tasks: Iterable[Task], writer: RecordWriter, tally: _Tally) -> Iterator[None]:
    """Write each row's record once those before it are written. Pauses now and then, for progress."""
    unwritten: collections.deque[Task] = collections.deque()
    running: dict[int, Task] = {}  # by the index of its job
    results: dict[int, Fields] = {}  # by the number of its row

    def finish(task: Task, result: Fields) -> None:
        results[task.key.line] = result
        while unwritten and unwritten[0].key.line in results:
            task = unwritten.popleft()
            writer.write(task.key, task.copied | (result := results.pop(task.key.line)))
            tally.records, tally.errors = tally.records + 1, tally.errors + has_failed(result)

    def jobs() -> Iterator[object]:
        indices = itertools.count()
        for task in tasks:
            unwritten.append(task)
            try:
                job = work.job(task)
            except BAD_REQUEST as error:
                finish(task, failure(task.prompt, str(error)))
            else:
                running[next(indices)] = task
                yield job

    for index, result in work.run(jobs()):
        if result is not None:
            finish(running.pop(index), result)
        yield
    yield


def _show_progress(steps: Iterator[None], work: Work, tally: _Tally, total: int | None, quiet: bool) -> None:
    pace, counts, started = 0.2 if sys.stderr.isatty() else 10, work.engine.counts, time.perf_counter()
    style = {"unit": "row", "mininterval": pace, "miniters": 0, "smoothing": 0}
    with tqdm(total=total, initial=tally.records, disable=quiet, **style) as bar:
        for _ in steps:
            rate = (counts["prompt tokens"] + counts["new tokens"]) / (time.perf_counter() - started)
            bar.set_postfix_str(f"{rate:,.0f} tokens/s", refresh=False)
            bar.update(tally.records - bar.n)
