"""Print docs/accelerators.md's table of the memory that each shape needs on a chip. Nothing is allocated."""

import math

import jax

jax.config.update("jax_num_cpu_devices", 8)

import jssm  # noqa: E402
from jssm.architectures.synthetic import abstract_model  # noqa: E402
from jssm.formats.configs import configs  # noqa: E402


def on_one_chip(tree, shardings) -> float:
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(shardings), strict=True)
    return sum(
        math.prod(layout.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype) / 8 for x, layout in pairs
    )


def cell(shape, matrix_type: str | None) -> str:
    sizes = []
    for mesh in ("1x1", "1x4", "1x8"):
        model = abstract_model(shape, matrix_type or "BF16", mesh)
        if matrix_type:
            sizes.append(f"{on_one_chip(model, jax.tree.map(lambda x: x.sharding, model)) / 1e9:.2f}")
        else:
            state = jax.jit(jssm.init_state).lower(model).compile()
            sizes.append(f"{on_one_chip(state.out_info, state.output_shardings) / 1e6:.0f}")
    return " / ".join(sizes)


if __name__ == "__main__":
    print("| Shape | bfloat16 (GB) | Q8_0 (GB) | Q4_0 (GB) | Each sequence (MB) |\n|---|---|---|---|---|")
    for name, shape in configs().items():
        print(f"| {name} | {' | '.join(cell(shape, each) for each in ('BF16', 'Q8_0', 'Q4_0', None))} |")
