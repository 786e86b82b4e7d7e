"""Compile the Pallas kernels for an H100 at the shapes in configs/, and fail if any spills registers.

    pip install -e ".[h100]"
    python scripts/check_spills.py [SHAPE]...

Each shape takes about a minute.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import collections
import dataclasses
import itertools

import click
import jax
import numpy as np

import jssm
from jssm.architectures.synthetic import abstract_model
from jssm.formats.configs import configs
from jssm.model import State
from scripts.h100 import device


def decode_prefill_and_gradient(model: jssm.Model, state: State, tokens: jax.Array) -> object:
    floats, rest = jssm.partition(state)
    steps = [jax.vmap(jssm.step, (None, None, 0))(model, state, tokens[:count]) for count in (1, 16, 64)]
    return steps, jax.value_and_grad(lambda x: jssm.prefill(model, jssm.combine(x, rest), tokens)[1][0])(
        floats
    )


@click.command(help=__doc__)
@click.argument("shapes", nargs=-1, type=click.Choice(list(configs())))
@click.option("--type", "types", multiple=True, default=["Q4_K_M"], show_default=True)
def main(shapes: tuple[str, ...], types: tuple[str, ...]) -> None:
    jax.config.update("jax_platforms", "cpu")
    passed = True
    for shape, matrix_type, precision in itertools.product(
        shapes or configs(), types, ("bfloat16", "float32")
    ):
        model = abstract_model(configs()[shape], matrix_type, device.mesh(), precision)
        one_of_each = {jax.tree.structure(block): block for block in model.blocks}
        model = dataclasses.replace(model, blocks=tuple(one_of_each.values()))
        with jssm.kernels.forms("pallas"):
            arguments = model, jssm.init_state(model), np.zeros(1024, np.int32)
            found = device.spilled_bytes(decode_prefill_and_gradient, *arguments)
        spills = [f"{name} spills {size} bytes" for name, size in found if size]
        counts = ", ".join(
            f"{count} {name}" for name, count in collections.Counter(name for name, _ in found).items()
        )
        print(f"{shape} {matrix_type} {precision}: {'; '.join(spills) or 'no spills'} ({counts})", flush=True)
        passed &= not spills
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
