"""`jssm generate`."""

import io
import sys
from typing import Any

import click

from jssm.cli import options


@click.command()
@click.argument("prompt")
@options.model
@click.option("--max-new-tokens", "-n", type=click.IntRange(min=0), default=128, show_default=True)
@click.option("--temperature", "-t", type=float, help="0 always takes the likeliest token.  [default: 0.8]")
@click.option("--top-k", type=int, help="Keep only this many likeliest tokens.")
@click.option("--top-p", type=float, help="Keep the fewest likeliest tokens that hold this much probability.")
@click.option("--min-p", type=float, help="Drop tokens less likely than this times the likeliest.")
@click.option("--repetition-penalty", type=float, help="Above 1, discourage tokens already in the text.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@options.sliding_window
@options.activation_bits
def generate(
    prompt: str, model: str | None, sliding_window: int | None, activation_bits: int, **settings: Any
) -> None:
    """Continue PROMPT, printing the text as it comes. A PROMPT of - is read from standard input."""
    from jssm import Engine

    if prompt == "-":
        prompt = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read()
    options.keep_compiled_programs()
    engine = Engine(
        options.model_or_demo(model), sliding_window=sliding_window, activation_bits=activation_bits
    )
    parts = engine.stream(prompt, **{name: value for name, value in settings.items() if value is not None})
    click.echo(prompt, nl=False, color=True)
    for part in parts:
        click.echo(part.text, nl=False, color=True)
    click.echo()
