"""`jssm convert`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from jssm.cli import options

if TYPE_CHECKING:
    from jssm.formats.gguf.reader import Header

UNKNOWN_TO_LLAMA_CPP = (
    *("attention.sliding_window", "attention.is_global", "attention.qk_norm_epsilon"),
    "falcon-h1.logit_scale",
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

    if model is None and output.expanduser().exists():
        raise click.UsageError(f"without --model, the demo model would replace {output}: name a model")
    header = convert(options.model_or_demo(model), output, matrix_type)
    click.echo(f"Wrote {output} ({output.expanduser().stat().st_size:,} bytes).", err=True)
    for caveat in _caveats(header):
        click.echo(caveat, err=True)


def _caveats(header: "Header") -> Iterator[str]:
    from jssm.formats.gguf.checkpoint import Checkpoint

    values, file = header.metadata.values, Checkpoint(header.metadata, header.tensors)
    if lost := [key for key, value in values.items() if value and key.endswith(UNKNOWN_TO_LLAMA_CPP)]:
        yield f"jssm reads these keys and llama.cpp does not, so they may differ: {', '.join(lost)}."
    if absent := values.get("tokenizer.ggml.absent"):
        yield f"It has no vocabulary, and takes only token ids: {absent!a}."

    kind, keys, width = file.architecture, file.keys, file.size("embedding_length")
    tensors = {name.split(".", 2)[-1]: tensor for name, tensor in header.tensors.items()}  # of any layer
    queries = tensors["attn_q.weight"].shape[0] if "attn_q.weight" in tensors else width
    if kind in ("mamba", "jamba", "granitehybrid") and keys.get("ssm.inner_size") != 2 * width:
        yield f"llama.cpp runs a {kind} only if its mixers are twice as wide as the model."
    if kind == "jamba" and queries != width:
        yield "llama.cpp runs a jamba only if its attention is as wide as the model."
    if kind == "nemotron_h_moe" and "ffn_up.weight" in tensors:
        yield "llama.cpp does not run a Nemotron that has both dense layers and experts."
