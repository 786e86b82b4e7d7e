"""Print docs/accelerators.md's tables of each shape's memory on a chip, and of its padding on a TPU.

Nothing is allocated.
"""

import itertools
import math
from collections.abc import Callable

import jax

import jssm
from jssm.architectures.synthetic import abstract_model
from jssm.formats.configs import Config, configs
from jssm.kernels import forms
from jssm.machine import bytes_on_one_device

MATRIX_TYPES = "BF16", "Q8_0", "Q4_0"

LANES, TILE_BITS = 128, 8 * 128 * 32
"""A TPU's tile is (8, 128) numbers of 32 bits, and has more rows of narrower ones."""


def memory(shape: Config, matrix_type: str | None) -> str:
    """Give the size of the weights, or without a type of the state, for each size of the model axis."""
    sizes = []
    for mesh in ("1x1", "1x4", "1x8"):
        model = abstract_model(shape, matrix_type or "BF16", mesh)
        if matrix_type:
            sizes.append(f"{bytes_on_one_device(model) / 1e9:.2f}")
        else:
            state = jax.jit(jssm.init_state).lower(model).compile()
            sizes.append(f"{bytes_on_one_device(state.out_info) / 1e6:.1f}")
    return " / ".join(sizes)


def tiled_bytes(shape: tuple[int, ...], bits: int) -> int:
    """Count the bytes of an array whose last two axes are padded to whole tiles. A vector fills its tiles."""
    if len(shape) < 2:
        tiles = math.ceil(math.prod(shape) * bits / TILE_BITS)
    else:
        *major, rows, columns = shape
        tiles = math.prod(major) * math.ceil(rows * LANES * bits / TILE_BITS) * math.ceil(columns / LANES)
    return tiles * TILE_BITS // 8


def padding(shape: Config, matrix_type: str | None) -> str:
    """Give padded over logical bytes on one chip: row-major, and with each array's axes in the best order."""
    with forms("accelerator"):
        model = abstract_model(shape, matrix_type or "BF16")
    tree = model if matrix_type else jax.eval_shape(jssm.init_state, model)
    arrays = [(leaf.shape, jax.dtypes.itemsize_bits(leaf.dtype)) for leaf in jax.tree.leaves(tree)]
    row_major = sum(itertools.starmap(tiled_bytes, arrays))
    compact = sum(
        min(tiled_bytes(order, bits) for order in itertools.permutations(axes)) for axes, bits in arrays
    )
    return " / ".join(f"{size / bytes_on_one_device(tree):.2f}" for size in (row_major, compact))


def print_table(headings: list[str], cell: Callable[[Config, str | None], str]) -> None:
    print(f"| Shape | {' | '.join(headings)} |\n|---|---|---|---|---|")
    for name, shape in configs().items():
        print(f"| {name} | {' | '.join(cell(shape, each) for each in (*MATRIX_TYPES, None))} |")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print_table(["bfloat16 (GB)", "Q8_0 (GB)", "Q4_0 (GB)", "Each sequence (MB)"], memory)
    print("\nPadded over logical bytes in a TPU's tiles, row-major / in the most compact order of axes:\n")
    print_table(["bfloat16", "Q8_0", "Q4_0", "State"], padding)
