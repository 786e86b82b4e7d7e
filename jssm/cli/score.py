"""`jssm score`."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import click

from jssm.cli import jobs, options


@click.command()
@jobs.files
@options.loading
@click.option("--whole", is_flag=True, help="Score all of FILE as one text.")
@click.option("--logprobs", is_flag=True, help="Also give the tokens, and each one's log-probability.")
def score(loading: dict[str, Any], whole: bool, logprobs: bool, **files: Any) -> None:
    """Give the log-probability and perplexity of each text in FILE, or in standard input, as JSON Lines.

    A line is plain text, or an object with "text" or "tokens", and optionally "id" and a "context" for it
    to follow: a string, token ids or chat messages.
    """
    from jssm.inference.engine import NOT_FINITE
    from jssm.inference.requests import Score

    engine = options.engine(loading)

    def prepare(fields: jobs.Fields) -> Any:
        text, context = jobs.one_of(fields, "text", "tokens"), fields.pop("context", None)
        if fields:
            raise ValueError(
                f"there is no field {next(iter(fields))!r}: a line may have text, tokens, context and id"
            )
        return engine.prepare_score(text, context)

    def run(prepared: Iterable[Any]) -> Iterator[tuple[int, jobs.Fields]]:
        return enumerate(map(record, engine.run_scores(prepared)))

    def record(result: Score) -> jobs.Fields:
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

    described = ["score", logprobs, loading["activation_bits"], loading["precision"]]
    jobs.process(jobs.Work(engine, described, "text", prepare, run, whole), **files)
