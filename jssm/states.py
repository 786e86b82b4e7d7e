"""A model's state as a whole: making it, checking it, and changing its capacity."""

import functools
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jssm.forks import require_own_runtime
from jssm.kernels import Cache
from jssm.kernels.partitioning import as_auto
from jssm.layers.attention import DEFAULT_CAPACITY, Attention
from jssm.machine import beside, require_memory
from jssm.model import Model, State, past_max_length
from jssm.pytree import nodes_of
from jssm.sharding import abstract_on, constrain, placed_beside, with_auto_axes


def init_state(
    model: Model, batch: int | None = None, capacity: int | None = None, dtype: DTypeLike = jnp.float32
) -> State:
    """Give the state before any token, with a leading `batch` axis if asked, for `jax.vmap`.

    `capacity` is how many tokens the attention caches take: 4,096 by default. A cache as large as the
    model's sliding window, which is then the default, takes any number. `dtype` sets the precision of all
    arithmetic on this state: float32, or float64 with `jax_enable_x64`.
    An abstract model gives an abstract state.
    """
    for name, size in (("batch", batch), ("capacity", capacity)):
        if size is not None and size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}")
    _require_precise(dtype)
    require_own_runtime()

    shapes, mesh = abstract_state(model, batch, capacity, dtype), model.mesh
    if model.is_abstract:
        is_auto = (
            not jax.sharding.get_abstract_mesh().explicit_axes
        )  # or the shapes have their shardings already
        return abstract_on(as_auto(mesh), shapes, batch is not None) if is_auto and mesh else shapes
    size = bytes_of(shapes) // (mesh.size if mesh else 1)
    with beside(model.norm):
        require_memory(size, "this state", "give a smaller batch or capacity")
        return _empty(model, batch, capacity, jnp.dtype(dtype))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
@with_auto_axes
def _empty(model: Model, batch: int | None, capacity: int | None, dtype: np.dtype) -> State:
    if len({layer.window for layer in nodes_of(model, Attention)}) > 1:
        capacity = capacity or DEFAULT_CAPACITY  # or each would choose its own
    one = functools.partial(model.empty_state, capacity, dtype)
    return placed_beside(
        model.norm, one() if batch is None else jax.vmap(one, axis_size=batch)(), batch is not None
    )


def abstract_state(
    model: Model, batch: int | None, capacity: int | None, dtype: DTypeLike = jnp.float32
) -> State:
    """Give the shapes of `init_state`."""
    return _empty.eval_shape(model, batch, capacity, jnp.dtype(dtype))


def _require_precise(dtype: DTypeLike) -> None:
    if jnp.dtype(dtype) not in (jnp.float32, jax.dtypes.canonicalize_dtype(jnp.float64)):
        raise ValueError(f"the state must be float32, or float64 with jax_enable_x64, not {jnp.dtype(dtype)}")


def as_state(state: object) -> State:
    if not isinstance(state, tuple | list):
        raise TypeError(
            f"expected a state, not a {type(state).__name__}: take one from init_state, "
            "or completion.state.state with keep_state=True"
        )
    return tuple(state)


def check_state(model: Model, state: State, batch: int | None = None, dtype: DTypeLike | None = None) -> None:
    capacity = slots_of(state) or None
    _require_precise(dtype := dtype or dtype_of(state))
    expected = abstract_state(model, batch, capacity, dtype)
    if jax.tree.structure(tuple(state)) != jax.tree.structure(expected):  # type: ignore[operator]
        raise ValueError("this state was not made for this model: their layers differ")
    for (path, found), needed in zip(
        jax.tree.leaves_with_path(state), jax.tree.leaves(expected), strict=True
    ):
        if (found.shape, found.dtype) != (needed.shape, needed.dtype):
            hint = ": batch with jax.vmap" if found.shape[1:] == needed.shape else ""
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} is {found.dtype}{list(found.shape)}, "
                f"but this model needs {needed.dtype}{list(needed.shape)}{hint}"
            )


def overflow(model: Model, tokens: int, capacity: int | None) -> str:
    """Say why a cache cannot take so many tokens, and what to do."""
    if tokens > (model.max_length or tokens):
        return f"{tokens:,} tokens are too many: {past_max_length(model.max_length)}"
    return f"{tokens} tokens exceed the capacity of {capacity}: give the state more"


def is_cache(node: object) -> TypeGuard[Cache]:
    return isinstance(node, Cache)


def caches_of(state: object) -> list[Cache]:
    return nodes_of(state, Cache)


def slots_of(state: object) -> int:
    """Count the slots of the largest cache, which is the capacity that the state was made with; or give 0."""
    return max((cache.keys.shape[-2] for cache in caches_of(state)), default=0)


def dtype_of(state: State) -> np.dtype:
    return first_array(state).dtype


def first_array(state: State) -> Array:
    return next(leaf for each in state for leaf in jax.tree.leaves(each))


def bytes_of(tree: object) -> int:
    return sum(leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) // 8 for leaf in jax.tree.leaves(tree))


def resized(state: State, like: State) -> State:
    """Give a state the capacity of `like`, which must have room for its tokens."""
    return jax.tree.map(
        lambda old, new: old.resized(new) if is_cache(old) else old, state, like, is_leaf=is_cache
    )


def with_room(model: Model, state: State) -> State:
    """Give a state the default capacity, or the first multiple of it that is more than the state has."""
    if not (slots := slots_of(state)):
        return state
    default = slots_of(abstract_state(model, None, None, dtype_of(state)))
    return _resized_for(model, state, (slots // default + 1) * default)


@functools.partial(jax.jit, static_argnames="capacity")
@with_auto_axes
def _resized_for(model: Model, state: State, capacity: int) -> State:
    return constrain(model, resized(state, abstract_state(model, None, capacity, dtype_of(state))))
