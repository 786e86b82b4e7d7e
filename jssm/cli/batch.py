"""`jssm batch`."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import click

from jssm.cli import jobs, options


@click.command()
@jobs.files
@options.loading
@options.generation
@click.option("--logprobs", is_flag=True, default=None, help="Also give each new token's log-probability.")
@click.option(
    "--batch-size", type=click.IntRange(min=1), help="[default: what is fastest and fits in memory]"
)
def batch(
    loading: dict[str, Any],
    generation: dict[str, Any],
    logprobs: bool | None,
    batch_size: int | None,
    **files: Any,
) -> None:
    """Complete each prompt in FILE, or in standard input, and write JSON Lines in the same order.

    A line is plain text, or an object with "prompt", "tokens" or "messages", and optionally "id" and
    settings such as "max_new_tokens", which override the options here.
    """
    from jssm.inference.engine import NOT_FINITE
    from jssm.inference.requests import Completion, Settings

    frame, settings = options.chat_framing(generation), generation | {"logprobs": bool(logprobs)}
    described = [
        dataclasses.asdict(Settings.of(**settings)),
        frame(""),
        loading["activation_bits"],
        loading["precision"],
    ]
    engine = options.engine(loading, batch_size=batch_size)

    def prepare(fields: jobs.Fields) -> Any:
        prompt = jobs.one_of(fields, "prompt", "tokens", "messages")
        if ours := {"state", "keep_state"} & fields.keys():
            raise ValueError(f"a line cannot set {ours.pop()!r}")
        return engine.prepare(frame(prompt), **settings | fields)

    def run(prepared: Iterable[Any]) -> Iterator[tuple[int, jobs.Fields | None]]:
        parts = collections.defaultdict(list)
        for index, part in engine.run(prepared):
            parts[index].append(part)
            yield index, record(Completion.join(parts.pop(index))) if part.stopped else None

    def record(completion: Completion) -> jobs.Fields:
        if completion.stopped == "error":
            return {"error": NOT_FINITE}
        return {name: value for name, value in vars(completion).items() if value is not None}

    jobs.process(jobs.Work(engine, described, "prompt", prepare, run), **files)
