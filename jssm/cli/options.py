"""What the subcommands share."""

import functools
import io
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jssm.cache import keep_compiled_programs
from jssm.formats.sources import DEMO

if TYPE_CHECKING:
    from jssm import Engine

Values = dict[str, Any]  # of a group of options, by name
Decorator = Callable[[Callable[..., object]], Callable[..., object]]

model = click.option(
    "--model",
    "-m",
    metavar="PATH",
    help="A GGUF file or a Hugging Face folder; on the hub, owner/repo:Q4_K_M or owner/repo.  "
    "[default: a toy that ships with jssm]",
)
matrix_type = click.option(
    "--matrix-type",
    type=str.upper,
    metavar="TYPE",
    help="Round the matrices to Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, BF16, F16 or F32.  [default: as stored]",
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
    metavar="PATH[:SCALE]",
    help="Apply a GGUF or PEFT adapter. May be repeated.",
)


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise click.BadParameter(f"there is no text encoding called {name!r}") from None
    return name


encoding = click.option(
    "--encoding", type=_encoding, default="UTF-8", show_default=True, metavar="NAME", help="Of the input."
)


def _text_of_file(path: str) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise click.BadParameter(f"cannot read {path!r:.60} as a UTF-8 file ({error!s:.100})") from None


def _json_object(text: str) -> Values:
    if not isinstance(value := json.loads(text), dict):
        raise click.BadParameter('it must be a JSON object, such as {"name": 1}')
    return value


def group(*options: Decorator, into: str | None = None) -> Decorator:
    """Several options as one. With `into`, the command gets their values in a dict of that name."""

    def decorate(command: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(command)
        def gathering(**values: object) -> object:
            gathered = {into: {name: values.pop(name) for name in names}} if into else {}
            return command(**values, **gathered)

        known = len(getattr(gathering, "__click_params__", ()))
        decorated: Callable[..., object] = gathering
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
    click.option("--logit-scale", type=float, help="Divide the logits of a Falcon-H1 or a Granite by this."),
    click.option(
        "--chat-template",
        type=_text_of_file,
        metavar="FILE",
        help="A Jinja template, in place of the model's.",
    ),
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
    matrix_type,
    click.option("--dense", type=FLOATS, help="Expand quantized weights to this type."),
    click.option(
        "--precision",
        type=FLOATS,
        default="float32",
        show_default=True,
        help="Of matmuls on an accelerator.",
    ),
    into="loading",
)

form = click.option(
    "--format",
    "form",
    type=click.Choice(["text", "jsonl", "json", "csv", "tsv", "unquoted-tsv", "parquet"]),
    help="[default: by FILE's suffix, else by how it starts]",
)
column = click.option("--column", "--prompt-column", metavar="NAME", help="The column or field to read.")
quiet = click.option("--quiet", "-q", is_flag=True, help="Show no progress.")

files = group(
    click.argument("source", metavar="[FILE]", type=click.File("rb"), default="-"),
    click.option(
        "--output",
        "-o",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Write here, keeping earlier records that still match.  [default: standard output]",
    ),
    click.option("--overwrite", is_flag=True, help="Discard the output file's records first."),
    form,
    column,
    encoding,
    quiet,
)

framing = group(
    click.option(
        "--parse-special", is_flag=True, default=None, help="Read spellings such as [INST] as control tokens."
    ),
    click.option(
        "--chat-template-kwargs", type=_json_object, metavar="JSON", help="Variables for the chat template."
    ),
    into="framing",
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
    click.option("--presence-penalty", type=float, help="Take this off the logit of each token made so far."),
    click.option("--frequency-penalty", type=float, help="The same, for each time that it was made."),
    click.option(
        "--logit-bias", type=_json_object, metavar="JSON", help='Add to logits, by token id: {"5": -100}.'
    ),
    click.option("--min-new-tokens", type=int, help="Do not end before so many tokens."),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**32 - 1),
        help="[default: 0, and another for each repeat of a prompt]",
    ),
    into="generation",
)


def given(values: Values) -> Values:
    return {name: value for name, value in values.items() if value is not None}


def chat_framing(generation: Values) -> Callable[[Any], Any]:
    """Give what --chat makes of a prompt.

    This leaves in `generation` only the settings that `Engine` is to get.
    """
    chat, system = generation.pop("chat"), generation.pop("system")
    if system is not None and not chat:
        raise click.UsageError("--system needs --chat")
    before = [] if system is None else [{"role": "system", "content": system}]

    def frame(prompt: Any) -> Any:
        if isinstance(prompt, str):
            return [*before, {"role": "user", "content": prompt}] if chat else prompt
        roles = (
            [each.get("role") for each in prompt if isinstance(each, dict)]
            if isinstance(prompt, list)
            else []
        )
        return [*before, *prompt] if roles and "system" not in roles and "developer" not in roles else prompt

    return frame


def engine(loading: Values, **options: Any) -> "Engine":
    from jssm import Engine
    from jssm.cli.processes import join_processes
    from jssm.programs import keep_lowered_programs

    keep_compiled_programs()
    click.get_current_context().with_resource(keep_lowered_programs())
    if loading["distributed"]:
        join_processes(loading["distributed"])
    others = {name: value for name, value in loading.items() if name not in ("model", "distributed")}
    return Engine(model_or_demo(loading["model"]), **others, **options)


def text_or_input(text: str, encoding: str) -> str:
    from jssm.cli.batches.lines import LONGEST_LINE, read_lines

    if text == "-":
        (text,) = read_lines(sys.stdin.buffer, encoding, whole=True)
    if len(text) > LONGEST_LINE:
        raise ValueError(f"the text is longer than {LONGEST_LINE:,} characters")
    if text != text.encode(errors="replace").decode():
        raise ValueError("the text is not UTF-8: give it on standard input, with --encoding")
    return text


def model_or_demo(source: str | None) -> str:
    if source is not None:
        return source
    click.echo(
        "Using the demo model, a toy trained on Jane Austen. For a real one, pass\n"
        "--model path/to/file.gguf or, from the Hugging Face hub, --model owner/repo:Q4_K_M.",
        err=True,
    )
    return str(DEMO)
