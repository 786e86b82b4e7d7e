"""What the subcommands share."""

import re
import warnings

import click

from jssm.cache import cache_folder
from jssm.formats.sources import DEMO, HUB_PREFIX

model = click.option(
    "--model",
    "-m",
    metavar="FILE",
    help=f"A GGUF file's path, or {HUB_PREFIX}owner/repo/file.gguf.  [default: a toy that ships with jssm]",
)
sliding_window = click.option(
    "--sliding-window",
    type=click.IntRange(min=0),
    help="How many earlier tokens attention sees; 0 for all.  [default: as `jssm inspect` shows]",
)
activation_bits = click.option(
    "--activation-bits",
    type=click.Choice([16, 8]),
    default=16,
    show_default=True,
    help="8 reads prompts faster, and rounds as coarsely as llama.cpp.",
)


def _with_scale(text: str) -> tuple[str, float]:
    scaled = re.fullmatch(r"(.+):([-+]?[\d.]+(?:e[-+]?\d+)?)", text)
    return (scaled[1], float(scaled[2])) if scaled else (text, 1.0)


lora = click.option(
    "--lora",
    type=_with_scale,
    multiple=True,
    metavar="FILE[:SCALE]",
    help="Apply a GGUF adapter. May be repeated.",
)


def model_or_demo(source: str | None) -> str:
    if source is not None:
        return source
    click.echo(
        "Using the demo model, a toy trained on Jane Austen. For a real one, pass\n"
        f"--model path/to/file.gguf or --model {HUB_PREFIX}owner/repo/file.gguf.",
        err=True,
    )
    return str(DEMO)


def keep_compiled_programs() -> None:
    """Turn on XLA's disk cache. It is a global setting, so the library leaves it to the application."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))
        jax.config.update("jax_compilation_cache_max_size", 1 << 30)  # a limit also makes JAX lock the folder
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
