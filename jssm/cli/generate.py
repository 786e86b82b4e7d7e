"""`jssm generate`."""

from pathlib import Path

import click

from jssm.cli import options


@click.command()
@click.argument("prompt")
@options.loading
@options.framing
@options.generation
@options.encoding
@click.option("--speculate", is_flag=True, help="Draft tokens from the text so far: faster where it repeats.")
@click.option("--load-state", metavar="FILE", help="Carry on from a saved state. PROMPT may then be empty.")
@click.option(
    "--save-state", type=click.Path(dir_okay=False, path_type=Path), help="Save the state at the end."
)
def generate(
    prompt: str,
    loading: options.Values,
    framing: options.Values,
    generation: options.Values,
    encoding: str,
    speculate: bool,
    load_state: str | None,
    save_state: Path | None,
) -> None:
    """Continue PROMPT, printing the text as it comes. A PROMPT of - is read from standard input."""
    from jssm.formats import states

    frame = options.chat_framing(generation)
    if save_state:
        states.check_destination(save_state)  # before the work, not after it
    prompt = options.text_or_input(prompt, encoding)
    engine = options.engine(loading, batch_size=1, prefix_memory=0, speculate=speculate)
    settings = options.given(generation | framing)
    parts = engine.stream(frame(prompt), state=load_state, keep_state=bool(save_state), **settings)
    unprinted = prompt if frame(prompt) is prompt else ""  # until after any notice that jssm is compiling
    for part in parts:
        click.echo(unprinted + part.text, nl=False, color=True)
        unprinted = ""
    click.echo()
    if save_state and part.state:
        states.save_state(save_state, engine.model, part.state)
