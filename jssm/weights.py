"""A model's weights as ordinary arrays by name, which is how an optimizer should see them."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jssm.kernels import Matrix
from jssm.kernels.partitioning import on_any_mesh
from jssm.kernels.planes import Planes
from jssm.layers.attention import Rotary
from jssm.machine import require_memory
from jssm.model import Model
from jssm.pytree import dotted, is_traced, named_nodes

LOG_DECAY = ".ssm.a_log"


def parameters(model: Model, within: type | None = None) -> dict[str, Array]:
    """Give the weights as float32 arrays by their path, such as "blocks.0.mixer.in_proj.weight".

    A matrix is (out, in), or (experts, out, in), and is dequantized. A norm's weight is a vector. The decay
    is `ssm.a_log`, log(-A), so that no step can turn it into growth.
    With `within`, only the weights inside nodes of that type count: `parameters(model, Adapter)`.
    """
    model.require_weights()
    weights = _weights(model)
    if within is not None:
        prefixes = tuple(f"{name}." for name in named_nodes(model, within))
        weights = {name: weight for name, weight in weights.items() if name.startswith(prefixes)}
    size = sum(4 * math.prod(each.shape) for each in weights.values() if isinstance(each, Matrix))
    shards = model.mesh.size if model.mesh else 1
    require_memory(size // shards, "these parameters", "take only some, as with within=jssm.Adapter")
    return {name: _as_parameter(name, weight) for name, weight in weights.items()}


def with_parameters(model: Model, parameters: Mapping[str, ArrayLike]) -> Model:
    """Undo `parameters`, differentiably. Any that are not given stay as they are, and so stay quantized.

    A matrix is then held as floats of the dtype that it is given in.
    """
    weights = _weights(model)
    for name, array in parameters.items():
        if name not in weights:
            nearest = difflib.get_close_matches(name, weights, cutoff=0)
            raise ValueError(f"the model has no parameter {name!r}: the nearest are {', '.join(nearest)}")
        if jnp.shape(array) != (shape := _shape(name, weights[name])):
            raise ValueError(f"{name} has shape {jnp.shape(array)}, but needs {shape}")
        if not jnp.issubdtype(dtype := jnp.result_type(array), jnp.floating):
            raise TypeError(f"{name} must be floats, not {dtype}")

    def put(path: jax.tree_util.KeyPath, old: Any) -> object:
        name = _parameter_name(dotted(path))
        return _as_weight(name, old, jnp.asarray(parameters[name])) if name in parameters else old

    return jax.tree.map_with_path(put, model, is_leaf=lambda node: isinstance(node, Matrix))


def _weights(model: Model) -> dict[str, Any]:
    """Give each matrix and array by its parameter's name. Rotary's factors are a setting, and not learned."""
    nodes = jax.tree.leaves_with_path(model, lambda node: isinstance(node, Matrix | Rotary))
    return {_parameter_name(dotted(path)): node for path, node in nodes if not isinstance(node, Rotary)}


def _parameter_name(path: str) -> str:
    return f"{path}_log" if f"{path}_log".endswith(LOG_DECAY) else path


def _shape(name: str, weight: Matrix | Array) -> tuple[int, ...]:
    is_norm = name.endswith(".weight") and not isinstance(weight, Matrix)
    return (math.prod(weight.shape),) if is_norm else weight.shape


def _as_parameter(name: str, weight: Matrix | Array) -> Array:
    if isinstance(weight, Matrix):
        return unpacked(weight)
    # A copy, so that a training step may donate it.
    return jnp.log(-weight) if name.endswith(LOG_DECAY) else jnp.array(weight).reshape(_shape(name, weight))


def _as_weight(name: str, old: Matrix | Array, array: Array) -> Matrix | Array:
    if isinstance(old, Matrix):
        return packed_like(old, array)
    array = array.astype(old.dtype).reshape(old.shape)
    return _placed_like(old, -jnp.exp(array) if name.endswith(LOG_DECAY) else array)


unpacked = jax.jit(Matrix.to_array)


def packed_like(old: Matrix, array: Array) -> Matrix:
    """Give a matrix of these floats, packed and placed for the devices that `old` lies on."""
    if not old.planes:
        return dataclasses.replace(old, data=_placed_like(old.panels, _as_panels(array)), layout=None)
    runs = _as_runs(array, tuple(itertools.accumulate(len(each.codes) for each in old.planes[:-1])))
    planes = (
        Planes(_placed_like(each.codes, rows), shards=each.shards)
        for each, rows in zip(old.planes, runs, strict=True)
    )
    return dataclasses.replace(old, data=tuple(planes), layout=None)


@jax.jit
@on_any_mesh
def _as_panels(array: Array) -> Array:
    return Matrix.from_array(array).panels


def _as_runs(array: Array, ends: tuple[int, ...]) -> list[Array]:
    return on_any_mesh(lambda x: jnp.split(x.reshape(-1, x.shape[-1]), ends))(array)


def _placed_like(old: Array, new: Array) -> Array:
    """Put an array on the devices that another is committed to. In a traced function, XLA chooses."""
    is_placed = not is_traced((old, new)) and getattr(old, "committed", False)
    return jax.device_put(new, old.sharding) if is_placed else new
