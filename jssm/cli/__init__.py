"""The `jssm` command. Subcommands import JAX when they run, so that help is instant."""

import atexit
import gc
import signal

import click

from jssm.cli import analyze, batch, bench, convert, embed, generate, inspect, score, tune
from jssm.errors import ModelError


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> object:
        # Python would hold Ctrl-C back while XLA compiles. Whatever we write survives a sudden end.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            context.call_on_close(lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly
        except (ModelError, ValueError, OSError) as error:
            raise click.ClickException(_printable(str(error))) from error


def _printable(message: str) -> str:
    """A message may quote a file, which must not be able to steer the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in message)


@click.group(
    cls=_Commands,
    commands=[
        generate.generate,
        batch.batch,
        score.score,
        embed.embed,
        analyze.analyze,
        tune.tune,
        inspect.inspect,
        convert.convert,
        bench.bench,
    ],
)
@click.version_option(package_name="jssm")
def main() -> None:
    """Run Mamba-family language models from GGUF files."""
    # Importing and tracing make many objects and little garbage. Searching it less saves a tenth of start-up.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
