"""`jssm tune`."""

import contextlib
import itertools
import math
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import click
from click.core import ParameterSource

from jssm.cli import options

COUNT = click.IntRange(min=1)


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise click.BadParameter(f"{text} is not a positive number")
    return value


@click.command()
@click.argument("source", metavar="FILE", type=click.File("rb"))
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    help="[default: adapter.gguf, state.safetensors, or for --peft the folder adapter]",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier result, once the new one is whole.")
@click.option("--train", "kind", type=click.Choice(["lora", "state"]), default="lora", show_default=True)
@click.option(
    "--peft", is_flag=True, help="Train only what PEFT can adapt, and write a folder that it loads."
)
@options.group(
    click.option("--rank", type=click.IntRange(1, 4096), default=8, show_default=True),
    click.option("--alpha", type=_positive, metavar="FLOAT", default=16.0, show_default=True),
    click.option(
        "--target",
        "targets",
        multiple=True,
        metavar="NAME",
        help="A projection to adapt. May be repeated.  [default: all of the layers' but routers]",
    ),
    into="adapter",
)
@click.option("--epochs", type=COUNT, help="Passes over FILE.  [default: 1]")
@click.option("--steps", type=COUNT, help="Take this many steps, in place of --epochs.")
@click.option("--learning-rate", type=_positive, metavar="FLOAT", help="[default: 3e-4, or 1e-2 for a state]")
@click.option(
    "--length", type=click.IntRange(1, 1 << 20), default=512, show_default=True, help="Tokens in a row."
)
@click.option(
    "--batch-size",
    type=click.IntRange(1, 1 << 16),
    help="Rows in a step.  [default: 4, or one for each replica]",
)
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, show_default=True)
@click.option("--held-out", type=click.File("rb"), help="Measure on this.  [default: a twentieth of FILE]")
@click.option("--whole", is_flag=True, help="Read all of FILE as one text.")
@options.group(
    options.form,
    click.option("--column", metavar="NAME", help="The column or field to learn."),
    click.option(
        "--context-column", metavar="NAME", help="The one that comes before it, and is not learned."
    ),
    options.encoding,
    into="reading",
)
@options.loading
@options.framing
@options.quiet
def tune(
    source: BinaryIO,
    output: Path | None,
    overwrite: bool,
    kind: str,
    peft: bool,
    adapter: options.Values,
    epochs: int | None,
    steps: int | None,
    learning_rate: float | None,
    length: int,
    batch_size: int | None,
    seed: int,
    held_out: BinaryIO | None,
    whole: bool,
    reading: options.Values,
    loading: options.Values,
    framing: options.Values,
    quiet: bool,
) -> None:
    """Train a LoRA adapter or a starting state on the texts or chats in FILE.

    A row is a line of plain text, or has "text", "tokens", "messages", or "prompt" and "completion". Of a
    chat, only the replies are learned. To resume a run that was interrupted, repeat its command.
    """
    context = click.get_current_context()
    if epochs and steps:
        raise click.UsageError("give --epochs or --steps, not both")
    sources = {context.get_parameter_source(name) for name in (*adapter, "peft")}
    if kind == "state" and sources != {ParameterSource.DEFAULT}:
        raise click.UsageError("--rank, --alpha, --target and --peft are for --train lora")
    usual = "adapter" if peft else "adapter.gguf" if kind == "lora" else "state.safetensors"
    output = (output or Path(usual)).expanduser()
    output = output.resolve() if output.name in ("", "..") else output
    checkpoint = output.with_name(f"{output.name}.checkpoint")

    import jax

    from jssm.cli.examples import hold_out, read_documents
    from jssm.cli.locks import locked
    from jssm.formats.gguf.fingerprint import fingerprint
    from jssm.formats.huggingface.configs import source_config
    from jssm.kernels.partitioning import DATA
    from jssm.machine import agreed, require_memory
    from jssm.model import past_max_length
    from jssm.tuning import checkpoints
    from jssm.tuning.batches import Batches
    from jssm.tuning.loop import train
    from jssm.tuning.methods import Lora, Method, PeftLora, StartingState
    from jssm.tuning.training import Recipe

    method: Method = (PeftLora if peft else Lora)(**adapter) if kind == "lora" else StartingState()

    def require_free(output: Path) -> None:
        method.check_destination(output)
        if output.exists() and not overwrite:
            raise ValueError(f"{output} exists: choose another --output, or pass --overwrite")

    require_free(output)  # before the work, as well as after it
    engine = options.engine(loading)
    if is_first := not jax.process_index():
        context.with_resource(locked(checkpoint))
    if length > (engine.model.max_length or length):
        raise ValueError(f"--length is too large: {past_max_length(engine.model.max_length)}")
    replicas = engine.model.mesh.shape[DATA] if engine.model.mesh else 1
    if (batch_size := batch_size or 4 + -4 % replicas) % replicas:
        raise ValueError(f"--batch-size must be a multiple of the mesh's {replicas} replicas")

    # A backward pass keeps at least each block's input, in float32.
    floats = batch_size // replicas * length * len(engine.model.blocks) * engine.model.embedding.shape[1]
    require_memory(4 * floats, "the least that a step keeps", "lower --length or --batch-size")

    reading |= {"framing": options.given(framing), "length": length, "after_state": kind == "state"}
    reading |= {"form": "whole"} if whole else {}
    documents = read_documents(engine, source, **reading)
    if held_out:
        others = read_documents(engine, held_out, **reading)
    else:
        documents, others = hold_out(documents, seed)
    batches = Batches(list(itertools.chain(*documents)), length, batch_size)
    unseen = Batches(list(itertools.chain(*others)), length, batch_size)

    steps = steps or (epochs or 1) * len(batches)
    recipe = Recipe(method, steps, learning_rate or method.learning_rate, seed)
    model, progress = recipe.start(engine.model)
    facts: dict[str, Any] = {"--train": kind, "--peft": peft, "--seed": seed}
    facts |= {"--rank": adapter["rank"], "--alpha": adapter["alpha"], "--target": adapter["targets"]}
    facts |= {"--length": length, "--batch-size": batch_size, "--learning-rate": recipe.learning_rate}
    facts |= {"the model": fingerprint(engine.model), "the data": batches.digest(), "steps": recipe.steps}
    if agreed(int(checkpoint.exists())):
        progress = checkpoints.load_checkpoint(checkpoint, facts, progress)
        click.echo(f"Resuming from {checkpoint}, after step {progress.step}.", err=True)
    if is_first and not quiet:
        count = sum(array.size for array in progress.trained.values())
        click.echo(f"Training {count:,} parameters on {batches.summary()}.", err=True)
        if kind == "lora" and not peft and source_config(engine.model):
            click.echo("This trains a GGUF adapter. For one that PEFT loads, pass --peft.", err=True)
    if not unseen:
        click.echo("There are too few documents to hold any out: see --held-out.", err=True)

    def save(progress: Any) -> None:
        checkpoints.save_checkpoint(checkpoint, facts, progress)

    progress = train(recipe, model, progress, batches, unseen, save, quiet)
    if progress.step < recipe.steps:
        raise click.ClickException(f"stopped after step {progress.step}: repeat the command to resume")
    with contextlib.ExitStack() as stack:
        if is_first:
            require_free(output)
        else:  # all processes gather the result, and the first one's is kept
            output = Path(stack.enter_context(tempfile.TemporaryDirectory())) / output.name
        method.save(output, model, progress.trained)
    if is_first:
        checkpoint.unlink()
        use = "--lora" if kind == "lora" else "--load-state"
        if loading["lora"]:
            use += ", in place of the adapters that it includes" if kind == "lora" else " and the same --lora"
        click.echo(f"Wrote {output}: use it with {use}.", err=True)
