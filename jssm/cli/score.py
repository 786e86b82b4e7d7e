"""`jssm score`."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import click

from jssm.cli import options


@click.command()
@options.files
@options.loading
@options.framing
@click.option("--whole", is_flag=True, help="Score all of FILE as one text.")
@click.option("--logprobs", is_flag=True, help="Also give the tokens, and each one's log-probability.")
def score(
    loading: options.Values,
    framing: options.Values,
    whole: bool,
    logprobs: bool,
    column: str | None,
    **files: Any,
) -> None:
    """Give the log-probability and perplexity of each text in FILE, or in standard input, as JSON Lines.

    A row is a line of plain text, or has "text" or "tokens", and optionally a "context" for it to follow:
    a string, token ids or chat messages. Its other columns are copied to its record.
    """
    from jssm.cli import jobs
    from jssm.cli.batches.columns import Columns, Fields
    from jssm.cli.tasks import Work
    from jssm.engine.outputs import NOT_FINITE
    from jssm.engine.requests import FRAMING, Job, Score, overridden

    engine, framing = options.engine(loading), options.given(framing)

    def prepare(text: Any, own: Fields) -> Job:
        settings = overridden(framing, own)
        return engine.prepare_score(text, settings.pop("context", None), **settings)

    def run(prepared: Iterable[Job]) -> Iterator[tuple[int, Fields]]:
        return ((index, record(result)) for index, result in engine.run_jobs(prepared))

    def record(result: Score) -> Fields:
        if not math.isfinite(result.logprob):
            return {"error": NOT_FINITE}
        count, perplexity = len(result.logprobs), result.perplexity
        fields = {
            "count": count,
            "logprob": result.logprob,
            "perplexity": perplexity if math.isfinite(perplexity) else None,
        }
        each = {"tokens": result.tokens[len(result.tokens) - count :], "logprobs": result.logprobs.tolist()}
        return fields | {"greedy": result.greedy} | (each if logprobs else {})

    work = Work(
        engine,
        loading,
        Columns((column,) if column else ("text", "tokens"), ("context", *FRAMING)),
        options=["score", logprobs, framing],
        first_version_options=None if framing else ["score", logprobs],
        prepare=prepare,
        run=run,
    )
    files["form"] = "whole" if whole else files["form"]
    jobs.process(work, **files)
