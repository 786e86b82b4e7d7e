"""`jssm bench`."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from jssm.benchmark.workloads import HEADLINE, SWEEP
from jssm.cli import options

if TYPE_CHECKING:
    from jssm.benchmark.compare import Result

HEADING = f"{'tokens per second':24}{'jssm':>9}{'llama.cpp':>11}{'ratio':>7}{'GOP/s':>8}  read bandwidth"


@click.command()
@options.model
@click.option("--shape", help="Time random weights of a shape in configs/, such as mamba2-130m.")
@click.option("--type", "file_type", default="Q8_0", show_default=True, help="How to quantize --shape.")
@click.option("--sweep", is_flag=True, help="Also time other lengths, batches and ways of calling.")
@click.option(
    "--only", type=click.Choice(list(SWEEP)), multiple=True, metavar="NAME", help="Time just this row."
)
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--peer/--no-peer", default=True, help="Time llama.cpp too, if llama-cpp-python is installed.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each row.")
@options.activation_bits
def bench(
    model: str | None,
    shape: str | None,
    file_type: str,
    sweep: bool,
    only: tuple[str, ...],
    rounds: int,
    peer: bool,
    as_json: bool,
    activation_bits: int,
) -> None:
    """Time a model beside llama.cpp, on every core that this process may use."""
    from jssm.benchmark import compare
    from jssm.formats.configs import configs

    if model and shape:
        raise click.UsageError("give --model or --shape, not both")
    if shape and shape not in configs():
        raise ValueError(f"there is no shape {shape!r}: choose from {', '.join(configs())}")
    path = (
        compare.random_file(configs()[shape], file_type.upper())
        if shape
        else _as_gguf(options.model_or_demo(model))
    )
    if peer and not compare.has_peer():
        click.echo("llama-cpp-python is not installed, so only jssm is timed.", err=True)
    workloads = {name: SWEEP[name] for name in only} or (SWEEP if sweep else HEADLINE)
    if not as_json:
        click.echo(f"{path.name} on {compare.thread_count()} threads\n{HEADING}")
    for result in compare.compare(path, workloads, rounds, activation_bits, peer and compare.has_peer()):
        click.echo(
            json.dumps(dataclasses.asdict(result) | {"ratio": result.ratio}) if as_json else row(result)
        )


def _as_gguf(source: str) -> Path:
    """Give a GGUF file for both programs to read. A checkpoint is converted to a temporary one."""
    from jssm.architectures.conversion import convert
    from jssm.cache import cache_folder
    from jssm.formats.gguf.splits import read_model_header
    from jssm.formats.sources import Locator

    if not Locator().folder(source):
        return read_model_header(source).path
    (parent := cache_folder("benchmark")).mkdir(parents=True, exist_ok=True)
    folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory(dir=parent))
    convert(source, path := Path(folder) / "converted.gguf")
    return path


def row(result: "Result") -> str:
    peer = f"{result.peer_tokens_per_second:11.1f}{result.ratio:7.2f}" if result.ratio else " " * 18
    memory = (
        f"  {result.bandwidth_share:.0%} of {result.bandwidth / 1e9:.0f} GB/s" if result.bandwidth else ""
    )
    operations = result.operations_per_second / 1e9
    return f"{result.workload:24}{result.tokens_per_second:9.1f}{peer}{operations:8.0f}{memory}"
