"""What the subcommands share."""

import functools
import re
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from jssm.cache import cache_folder
from jssm.formats.sources import DEMO, HUB_PREFIX

if TYPE_CHECKING:
    from jssm import Engine

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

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


def group(*options: Decorator, into: str | None = None) -> Decorator:
    """Several options as one. With `into`, the command gets their values in a dict of that name."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def gathering(**values: Any) -> Any:
            gathered = {into: {name: values.pop(name) for name in names}} if into else {}
            return command(**values, **gathered)

        known = len(getattr(gathering, "__click_params__", ()))
        decorated: Callable[..., Any] = gathering
        for option in reversed(options):
            decorated = option(decorated)
        names = [parameter.name for parameter in vars(decorated)["__click_params__"][known:]]
        return decorated

    return decorate


FLOATS = click.Choice(["float32", "bfloat16"])

loading = group(
    model,
    lora,
    sliding_window,
    activation_bits,
    click.option(
        "--mesh",
        metavar="DxM",
        help="Shard over devices: data by model, as 2x4, or a file of configs/meshes.",
    ),
    click.option(
        "--distributed",
        metavar="HOST:PORT,COUNT,ID",
        help="Be one of several processes; auto on a TPU pod or Slurm.",
    ),
    click.option("--dense", type=FLOATS, help="Expand quantized weights to this type."),
    click.option(
        "--precision",
        type=FLOATS,
        default="float32",
        show_default=True,
        help="Of products on an accelerator.",
    ),
    into="loading",
)

generation = group(
    click.option("--chat", is_flag=True, help="Send a prompt as a user's message, and give the reply."),
    click.option("--system", metavar="TEXT", help="A system message for --chat."),
    click.option("--max-new-tokens", "-n", type=click.IntRange(min=0), default=128, show_default=True),
    click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. May be repeated."),
    click.option(
        "--temperature", "-t", type=float, help="0 always takes the likeliest token.  [default: 0.8]"
    ),
    click.option("--top-k", type=int, help="Keep only this many likeliest tokens."),
    click.option(
        "--top-p", type=float, help="Keep the fewest likeliest tokens that hold this much probability."
    ),
    click.option("--min-p", type=float, help="Drop tokens less likely than this times the likeliest."),
    click.option("--repetition-penalty", type=float, help="Above 1, discourage tokens already in the text."),
    click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True),
    into="generation",
)


def chat_framing(generation: dict[str, Any]) -> Callable[[Any], Any]:
    """What --chat makes of a prompt. Leaves in `generation` only the settings that `Engine` is to get."""
    chat, system = generation.pop("chat"), generation.pop("system")
    if system is not None and not chat:
        raise click.UsageError("--system needs --chat")
    for name in [name for name, value in generation.items() if value is None]:
        del generation[name]
    before = [] if system is None else [{"role": "system", "content": system}]

    def frame(prompt: Any) -> Any:
        if isinstance(prompt, str):
            return [*before, {"role": "user", "content": prompt}] if chat else prompt
        roles = (
            [each.get("role") for each in prompt if isinstance(each, dict)]
            if isinstance(prompt, list)
            else []
        )
        return [*before, *prompt] if roles and "system" not in roles else prompt

    return frame


def engine(loading: dict[str, Any], **options: Any) -> "Engine":
    from jssm import Engine

    keep_compiled_programs()
    if loading["distributed"]:
        _join_processes(loading["distributed"])
    others = {name: value for name, value in loading.items() if name not in ("model", "distributed")}
    return Engine(model_or_demo(loading["model"]), **others, **options)


def _join_processes(text: str) -> None:
    import jax

    if not (given := re.fullmatch(r"auto|(.+),(\d+),(\d+)", text)):
        raise click.UsageError(
            "--distributed takes auto, or the first process's HOST:PORT, the COUNT and this ID"
        )
    jax.distributed.initialize(*(() if text == "auto" else (given[1], int(given[2]), int(given[3]))))


def text_or_input(text: str) -> str:
    from jssm.formats.lines import checked_text, read_text

    return (
        checked_text(read_text(sys.stdin.buffer).read(), "standard input")
        if text == "-"
        else checked_text(text, "the text")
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
