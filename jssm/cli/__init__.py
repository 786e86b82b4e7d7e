"""The `jssm` command. Subcommands import JAX when they run, so that help is instant."""

from typing import Any

import click

from jssm.cli import analyze, batch, bench, generate, inspect, score
from jssm.errors import ModelError


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly
        except (ModelError, ValueError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[generate.generate, batch.batch, score.score, analyze.analyze, inspect.inspect, bench.bench],
)
@click.version_option(package_name="jssm")
def main() -> None:
    """Run Mamba-family language models from GGUF files."""
