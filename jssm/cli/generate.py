"""`jssm generate`."""

import io
import sys
from typing import Any

import click

from jssm.cli import options


@click.command()
@click.argument("prompt")
@options.model
@click.option("--chat", is_flag=True, help="Send PROMPT as a user's message, and print the reply.")
@click.option("--system", metavar="TEXT", help="A system message for --chat.")
@click.option("--max-new-tokens", "-n", type=click.IntRange(min=0), default=128, show_default=True)
@click.option("--temperature", "-t", type=float, help="0 always takes the likeliest token.  [default: 0.8]")
@click.option("--top-k", type=int, help="Keep only this many likeliest tokens.")
@click.option("--top-p", type=float, help="Keep the fewest likeliest tokens that hold this much probability.")
@click.option("--min-p", type=float, help="Drop tokens less likely than this times the likeliest.")
@click.option("--repetition-penalty", type=float, help="Above 1, discourage tokens already in the text.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@options.lora
@options.sliding_window
@options.activation_bits
def generate(prompt: str, model: str | None, chat: bool, system: str | None, **settings: Any) -> None:
    """Continue PROMPT, printing the text as it comes. A PROMPT of - is read from standard input."""
    from jssm import Engine

    if system is not None and not chat:
        raise click.UsageError("--system needs --chat")
    if prompt == "-":
        prompt = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read()
    options.keep_compiled_programs()
    loading = {name: settings.pop(name) for name in ("lora", "sliding_window", "activation_bits")}
    engine = Engine(options.model_or_demo(model), **loading)
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    given = {name: value for name, value in settings.items() if value is not None}
    parts = engine.stream(messages if chat else prompt, **given)
    click.echo("" if chat else prompt, nl=False, color=True)
    for part in parts:
        click.echo(part.text, nl=False, color=True)
    click.echo()
