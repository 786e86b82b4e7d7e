"""LoRA adapters on a model's projections."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from jssm.forks import require_own_runtime
from jssm.kernels import Matrix
from jssm.kernels.partitioning import on_any_mesh
from jssm.kernels.shapes import einsum
from jssm.layers.linear import Adapter, Linear
from jssm.machine import require_memory
from jssm.model import Model
from jssm.pytree import map_nodes, named_nodes, nodes_of
from jssm.weights import packed_like

EMBEDDING = "token_embd.weight"


def add_adapter(
    model: Model, key: PRNGKeyArray, rank: int = 8, alpha: float = 16.0, targets: Iterable[str] | None = None
) -> Model:
    """Give the model with a new adapter to train, which at first changes nothing.

    `targets` are parts of projections' names, in `parameters` or in GGUF: "in_proj" or "ssm_in" for every
    layer's, and "blocks.3.mixer.in_proj" or "blk.3.ssm_in" for one. By default they are all those of the
    layers, apart from routers. `save_peft_adapter` refuses some of those in most families, so try it before
    you train.
    """
    require_own_runtime()
    if rank < 1:
        raise ValueError(f"rank must be at least 1, not {rank}")
    named, adapters = projections_by_name(model), {}
    if targets is None:
        chosen = usual_targets(model)
    else:
        paths = dict(zip(named, named_nodes(model, Linear), strict=True))
        targets = [targets] if isinstance(targets, str) else targets
        chosen = [name for target in targets for name in _matching(paths, target)]
    if not chosen:
        raise ValueError("targets must name at least one projection, or be None for the usual ones")
    for name, part in zip(chosen, jax.random.split(key, len(chosen)), strict=True):
        a, b = adapter_shapes(name, named[name], rank)
        drawn = jax.random.normal(part, a, jnp.float32) / math.sqrt(a[-1])
        adapters[name] = Adapter(
            Matrix.from_array(drawn), Matrix.from_array(jnp.zeros(b, jnp.float32)), adapter_scale(alpha, rank)
        )
    return attach(model, adapters)


def usual_targets(model: Model) -> list[str]:
    return [
        name for name in projections_by_name(model) if name.startswith("blk.") and "ffn_gate_inp" not in name
    ]


def merge_adapters(model: Model, dtype: DTypeLike = jnp.float32) -> Model:
    """Give the model with each adapter added into its matrix, W + scale b a, for `save` to write as one file.

    Those matrices are then floats of `dtype`, and the others stay as they are.
    """
    model.require_weights()
    if jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"dtype must be float32 or bfloat16, not {jnp.dtype(dtype)}")
    if model.embedding.adapters and model.head is None:
        raise ValueError(
            "this model's head is its embedding, whose adapter does not touch the head, so one matrix cannot "
            "hold both: keep the adapter in a file of its own"
        )
    count = sum(math.prod(each.shape) for each in nodes_of(model, Linear) if each.adapters)
    size = count * jnp.dtype(dtype).itemsize // (model.mesh.size if model.mesh else 1)
    require_memory(size, "the merged matrices", "pass dtype=jnp.bfloat16, or keep the adapter apart")

    def merged(linear: Linear) -> Linear:
        if not linear.adapters:
            return linear
        array = _merged_array(linear, is_embedding=linear is model.embedding, dtype=jnp.dtype(dtype))
        return dataclasses.replace(linear, weight=packed_like(linear.weight, array), adapters=())

    origin = model.origin and dataclasses.replace(model.origin, adapted_norms=frozenset())
    return dataclasses.replace(map_nodes(merged, model, Linear), origin=origin)


@functools.partial(jax.jit, static_argnames=("is_embedding", "dtype"))
@on_any_mesh
def _merged_array(linear: Linear, *, is_embedding: bool, dtype: DTypeLike) -> Array:
    product = "dr,vr->vd" if is_embedding else "...or,...ri->...oi"
    change = sum(
        each.scale * einsum(product, each.b.to_array(), each.a.to_array()) for each in linear.adapters
    )
    if linear.scale is not None:  # which multiplies the matrix, and not the adapters
        change /= linear.scale.reshape(*linear.shape[:-2], 1, 1)
    return (linear.weight.to_array() + change).astype(dtype)


def adapters_of(model: Model) -> dict[str, tuple[Adapter, ...]]:
    return {name: linear.adapters for name, linear in projections_by_name(model).items() if linear.adapters}


def without_adapters(model: Model) -> Model:
    return map_nodes(lambda linear: dataclasses.replace(linear, adapters=()), model, Linear)


def adapter_shapes(name: str, linear: Linear, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    *stack, rows, columns = linear.shape
    if name == EMBEDDING:
        return (rows, rank), (columns, rank)
    return (*stack, rank, columns), (*stack, rows, rank)


def adapter_scale(alpha: float, rank: int) -> float:
    return alpha / rank if alpha else 1.0


def projections_by_name(model: Model) -> dict[str, Linear]:
    if model.origin is None:
        raise ValueError("this model did not come from load, so its projections have no names")
    return dict(zip(model.origin.projections, nodes_of(model, Linear), strict=True))


def _matching(paths: Mapping[str, str], target: str) -> list[str]:
    """Give the projections that have the target within their GGUF name, or within the path beside it."""
    if found := [name for name, path in paths.items() if f".{target}." in f".{name}. .{path}.weight."]:
        return found
    layer = re.compile(r"^(blk\.\d+|blocks\.\d+\.mixer)\.|\.weight$")
    choices = dict.fromkeys(f"{layer.sub('', path)} ({layer.sub('', name)})" for name, path in paths.items())
    raise ValueError(f"the model has no projection called {target!r}: choose from {', '.join(choices)}")


def attach(model: Model, adapters: Mapping[str, Adapter]) -> Model:
    names = iter(projections_by_name(model))

    def adapted(linear: Linear) -> Linear:
        adapter = adapters.get(next(names))
        return dataclasses.replace(linear, adapters=(*linear.adapters, adapter)) if adapter else linear

    return map_nodes(adapted, model, Linear)
