"""`jssm inspect`."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

from jssm.cli import options
from jssm.errors import ModelError

if TYPE_CHECKING:
    from jssm.model import Model, State
    from jssm.text import Tokenizer


@click.command()
@options.model
@options.sliding_window
def inspect(model: str | None, sliding_window: int | None) -> None:
    """Check that a model has all that `generate` needs, and describe it, without reading its weights."""
    import jax

    from jssm.architectures import open_checkpoint, read_model, with_placeholders
    from jssm.formats.gguf.packing import READABLE
    from jssm.formats.gguf.weights import abstract_weights
    from jssm.states import init_state
    from jssm.text import Tokenizer

    header = read_model(options.model_or_demo(model))
    # The rest of a file is still checked, as if such tensors were floats.
    unreadable = {name: each for name, each in header.tensors.items() if each.type not in READABLE}
    stand_ins = {name: dataclasses.replace(each, type="F16") for name, each in unreadable.items()}
    file = open_checkpoint(dataclasses.replace(header, tensors=header.tensors | stand_ins), sliding_window)
    abstract = abstract_weights(with_placeholders(file))
    keys = header.metadata.values
    mixers = collections.Counter(type(block.mixer).__name__ for block in abstract.blocks)
    tokenizer = " / ".join(
        str(keys[key]) for key in ("tokenizer.ggml.model", "tokenizer.ggml.pre") if key in keys
    )

    _section(
        str(header.path),
        {
            "name": keys.get("general.name", "unnamed"),
            "architecture": file.architecture,
            "parameters": f"{sum(math.prod(tensor.shape) for tensor in header.tensors.values()):,}",
            "blocks": ", ".join(f"{count} {name}" for name, count in mixers.items()),
            "vocabulary": f"{abstract.vocabulary_size:,} tokens ({tokenizer})",
            "chat template": "yes" if "tokenizer.chat_template" in keys else "none",
            **file.notes,
        },
    )
    _section("sizes", file.keys)
    by_type = collections.defaultdict(list)
    for tensor in header.tensors.values():
        by_type[tensor.type].append(tensor.nbytes)
    _section(
        "tensor types",
        {
            name: f"{len(sizes)} tensors" + f", {sum(sizes):,} bytes" * any(sizes)
            for name, sizes in by_type.items()
        },
    )
    state = jax.eval_shape(init_state, abstract)
    _section("state per sequence", _state_sizes(state))
    _section(
        "memory",
        _memory(abstract, state, {unreadable[name].type for name in unreadable.keys() - file.left_out}),
    )
    _check_text(Tokenizer(header.metadata))


def _memory(model: "Model", state: "State", unreadable_types: set[str]) -> dict[str, str]:
    from jssm.machine import default_device, free_memory
    from jssm.states import bytes_of

    if unreadable_types:
        names = ", ".join(sorted(unreadable_types))
        return {"runs here": f"no: jssm cannot read type {names}. Use another quantization"}
    weights, free = bytes_of(model), free_memory()
    fits = weights + bytes_of(state) <= free
    return {
        "weights": f"{weights:,} bytes" + " as a CPU holds them" * (default_device().platform != "cpu"),
        "free": f"{free:,} bytes",
        "runs here": "yes" if fits else "no: use a smaller model or quantization, or a mesh",
    }


def _check_text(tokenizer: "Tokenizer") -> None:
    tokenizer.encode("A line of text, 1 é.\n")
    if tokenizer.chat_template is not None:
        try:
            tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
        except (ModelError, ValueError) as error:
            _section("chat", {"fails": error})


def _state_sizes(state: "State") -> dict[str, str]:
    import jax

    from jssm.states import caches_of, slots_of

    def size(tree: object) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if leaf.ndim)

    caches = caches_of(state)
    sizes = {"recurrent": f"{size(state) - size(caches):,} bytes"}
    if caches:
        slots = slots_of(state)
        limit = "its window" if all(cache.sliding for cache in caches) else "the default capacity"
        sizes["attention"] = (
            f"{size(caches):,} bytes at {limit} of {slots:,} tokens ({size(caches) // slots:,} each)"
        )
    return sizes | {"total": f"{size(state):,} bytes"}


def _section(title: str, rows: Mapping[str, object]) -> None:
    click.secho(title, bold=True)
    width = max(map(len, rows))
    for name, value in rows.items():
        text = f"{value:g}" if isinstance(value, float) else str(value)
        click.echo(f"  {name:{width}}  {text if text.isprintable() else ascii(text)}")
