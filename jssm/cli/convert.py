"""`jssm convert`."""

from pathlib import Path

import click

from jssm.cli import options

UNKNOWN_TO_LLAMA_CPP = (
    *(
        "attention.sliding_window",
        "attention.is_global",
        "attention.qk_norm_epsilon",
        "falcon-h1.logit_scale",
    ),
    *("ssm.dt_b_c_rms_epsilon", "ssm.time_step_min", "ssm.time_step_max"),
    *("tokenizer.ggml.patterns", "tokenizer.ggml.normal_form", "tokenizer.ggml.eos_token_ids"),
)
"""The ends of keys that keep a checkpoint's settings for jssm."""


@click.command()
@options.model
@click.option(
    "--output",
    "-o",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The GGUF file to write.",
)
@options.matrix_type
def convert(model: str | None, output: Path, matrix_type: str | None) -> None:
    """Write a Hugging Face checkpoint, or another GGUF file, as a GGUF file."""
    from jssm.architectures.conversion import convert

    keys = convert(options.model_or_demo(model), output, matrix_type).values
    click.echo(f"Wrote {output} ({output.expanduser().stat().st_size:,} bytes).", err=True)
    if lost := [key for key, value in keys.items() if value and key.endswith(UNKNOWN_TO_LLAMA_CPP)]:
        click.echo(
            f"jssm reads these keys and llama.cpp does not, so they may differ: {', '.join(lost)}.", err=True
        )
    if absent := keys.get("tokenizer.ggml.absent"):
        click.echo(f"It has no vocabulary, and takes only token ids: {absent!a}.", err=True)
