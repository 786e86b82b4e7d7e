"""`jssm analyze`."""

from pathlib import Path
from typing import Any

import click

from jssm.cli import options


@click.command()
@click.argument("text")
@options.loading
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    default="analysis.html",
    show_default=True,
)
@click.option("--overwrite", is_flag=True, help="Replace the output files if they exist.")
@click.option(
    "--target", metavar="TEXT", help="Explain the first token of this text.  [default: the likeliest]"
)
def analyze(text: str, loading: dict[str, Any], output: Path, overwrite: bool, target: str | None) -> None:
    """Write an HTML report on how the state handles TEXT, and its arrays beside it as .npz.

    A TEXT of - is read from standard input.
    """
    page, archive = output, output.with_suffix(".npz")
    if page == archive:
        raise click.UsageError("--output names the HTML file, and the .npz goes beside it")
    for path in (page, archive):
        path.resolve().parent.stat()  # before the work, not after it
        if path.exists() and not overwrite:
            raise ValueError(f"{path} exists: choose another --output, or pass --overwrite")

    import numpy as np

    from jssm.analysis.report.measurements import measure
    from jssm.analysis.report.page import render
    from jssm.formats.writer import replacing

    text, engine = options.text_or_input(text), options.engine(loading)
    targets = engine.tokenizer.encode_more(target or "")
    arrays = measure(engine.model, engine.tokenizer.encode(text), targets[0] if targets else None)
    name = engine.model.origin.metadata.get("general.name", str, "") or Path(loading["model"]).stem
    with replacing(page) as new_page, replacing(archive) as new_archive:
        new_page.write_text(render(arrays, engine.tokenizer, name), "utf-8")
        np.savez(new_archive, allow_pickle=False, **arrays)
    click.echo(f"Wrote {page} and {archive}.")
