"""`jssm inspect`."""

import collections
import math
from typing import Any

import click

from jssm.cli import options


@click.command()
@options.model
@options.sliding_window
def inspect(model: str | None, sliding_window: int | None) -> None:
    """Check a model file and describe it, without reading its weights."""
    import jax

    from jssm.architectures import open_checkpoint, outline
    from jssm.formats.splits import read_model_header
    from jssm.formats.weights import abstract_weights
    from jssm.states import init_state

    header = read_model_header(options.model_or_demo(model))
    file = open_checkpoint(header, sliding_window)
    skeleton = abstract_weights(outline(file))
    keys = header.metadata.values
    mixers = collections.Counter(type(block.mixer).__name__ for block in skeleton.blocks)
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
            "vocabulary": f"{skeleton.vocabulary_size:,} tokens ({tokenizer})",
            **file.notes,
        },
    )
    _section("sizes", file.keys)
    by_type = collections.defaultdict(list)
    for tensor in header.tensors.values():
        by_type[tensor.type].append(tensor.nbytes)
    _section(
        "tensor types",
        {name: f"{len(sizes)} tensors, {sum(sizes):,} bytes" for name, sizes in by_type.items()},
    )
    _section("state per sequence", _state_sizes(jax.eval_shape(init_state, skeleton)))


def _state_sizes(state: Any) -> dict[str, str]:
    import jax

    from jssm.states import caches_of

    def size(tree: Any) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if leaf.ndim)

    caches = caches_of(state)
    sizes = {"recurrent": f"{size(state) - size(caches):,} bytes"}
    if caches:
        slots = caches[0].keys.shape[1]
        limit = "its window" if caches[0].sliding else "the default capacity"
        sizes["attention"] = (
            f"{size(caches):,} bytes at {limit} of {slots:,} tokens ({size(caches) // slots:,} each)"
        )
    return sizes | {"total": f"{size(state):,} bytes"}


def _section(title: str, rows: dict[str, Any]) -> None:
    click.secho(title, bold=True)
    width = max(map(len, rows))
    for name, value in rows.items():
        text = f"{value:g}" if isinstance(value, float) else str(value)
        click.echo(f"  {name:{width}}  {text if text.isprintable() else ascii(text)}")
