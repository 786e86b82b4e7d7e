"""From a row of `batch` or `score` to what it asks for, and to the digest that its record is known by."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jssm.cli.batches import records
from jssm.cli.batches.columns import Columns, Fields, OpenAIRow, Row
from jssm.engine.engine import Engine
from jssm.engine.repeats import Repeats
from jssm.engine.requests import BAD_REQUEST, as_integer
from jssm.formats.gguf.fingerprint import fingerprint
from jssm.formats.gguf.origin import origin_of
from jssm.text.vocabulary import tokenizer_digest


@dataclasses.dataclass(frozen=True)
class Task:
    key: records.Key
    copied: Fields  # the row's other columns
    prompt: Any
    settings: Fields
    error: str | None


@dataclasses.dataclass(frozen=True)
class Work:
    engine: Engine
    loading: Fields  # the options that the engine was made with
    columns: Columns
    options: object  # all others that bear on a record
    first_version_options: list[object] | None  # as version 1 listed them; None if it lacked one of them
    prepare: Callable[[Any, Fields], Any]  # gives a job, in whatever form `run` takes
    run: Callable[[Iterable[Any]], Iterator[tuple[int, Fields | None]]]  # None while a job goes on
    seeds_repeats: bool = False

    def tasks(self, rows: Iterable[Row]) -> Iterator[Task]:
        repeats = Repeats()
        return (self._task(row, repeats) for row in rows)

    def job(self, task: Task) -> Any:
        if task.error:
            raise ValueError(task.error)
        return self.prepare(task.prompt, task.settings)

    def _task(self, row: Row, repeats: Repeats) -> Task:
        prompt, settings, copied, error, seed = None, {}, {}, row.error, 0
        try:
            copied = records.copied(self.columns.others(row.fields))
            prompt, settings = (None, {}) if error else self.columns.split(row.fields)
        except BAD_REQUEST as problem:
            error = str(problem)
        prompt = list(map(as_integer, prompt)) if isinstance(prompt, list) else prompt
        settings = {name: as_integer(value) for name, value in settings.items()}
        if self.seeds_repeats and "seed" not in settings:
            label = records.digest(sorted(copied.items())).encode() if copied else b""
            asked = prompt.body if isinstance(prompt, OpenAIRow) else prompt
            settings["seed"] = seed = repeats.next_seed(records.digest(asked).encode(), label=label)
        job = records.digest(self._setup, prompt, settings, sorted(copied.items()), error)
        return Task(
            records.Key(row.number, job, self._first_version_job(row), bool(seed)),
            copied,
            prompt,
            settings,
            error,
        )

    @functools.cached_property
    def _setup(self) -> str:
        model = self.engine.model
        tokenizer = tokenizer_digest(origin_of(model).metadata, self.loading["chat_template"])
        arithmetic = [
            model.logit_divisor,
            *(self.loading[name] for name in ("activation_bits", "precision", "dense")),
        ]
        return records.digest(fingerprint(model), arithmetic, tokenizer, self.options)

    def _first_version_job(self, row: Row) -> str | None:
        if row.line is None or self.first_version_options is None or self.loading["chat_template"]:
            return None
        options = [*self.first_version_options, self.loading["activation_bits"], self.loading["precision"]]
        return records.first_version_digest(fingerprint(self.engine.model), options, row.line)
