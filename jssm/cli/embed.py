"""`jssm embed`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from jssm.cli import options


@click.command()
@options.files
@options.loading
@options.framing
@click.option(
    "--pooling",
    type=click.Choice(["last", "mean"]),
    default="last",
    show_default=True,
    help="Take the last token's vector, or the mean of all.",
)
def embed(
    loading: options.Values,
    framing: options.Values,
    pooling: str,
    column: str | None,
    output: Path | None,
    **files: Any,
) -> None:
    """Give a vector for each text in FILE, or in standard input: the final hidden state, after the norm.

    A row is a line of plain text, or has "text", "tokens" or "messages". An --output that ends in .npy gets
    one array, with a row for each. Any other gets JSON Lines, to which a row's other columns are copied.
    """
    import numpy as np

    from jssm.cli import jobs
    from jssm.cli.batches.arrays import array_writer
    from jssm.cli.batches.columns import Columns, Fields
    from jssm.cli.tasks import Work
    from jssm.engine.outputs import NOT_FINITE
    from jssm.engine.requests import FRAMING, Job, overridden

    engine, settings = options.engine(loading), options.given(framing) | {"pooling": pooling}
    array = output if output and output.suffix.lower() == ".npy" else None

    def run(prepared: Iterable[Job]) -> Iterator[tuple[int, Fields]]:
        for index, vector in engine.run_jobs(prepared):
            yield (
                index,
                {"embedding": vector.tolist()} if np.isfinite(vector).all() else {"error": NOT_FINITE},
            )

    work = Work(
        engine,
        loading,
        Columns((column,) if column else ("text", "tokens", "messages"), ("pooling", *FRAMING)),
        options=["embed", settings],
        first_version_options=None,
        prepare=lambda text, own: engine.prepare_embedding(text, **overridden(settings, own)),
        run=run,
    )
    if array is None:
        jobs.process(work, output=output, **files)
    else:
        writer = array_writer(array, engine.model.embedding.shape[1], files["overwrite"])
        jobs.process(work, output=None, writing=writer, **files)
