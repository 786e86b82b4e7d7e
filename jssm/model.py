"""The layer stack, from token ids to logits."""

import dataclasses
import functools
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jssm.kernels import Cache
from jssm.kernels.shapes import zero_padding
from jssm.layers.base import Length, Mixer, Norm, Stream
from jssm.layers.linear import Linear
from jssm.pytree import pytree, static

State = tuple[Any, ...]
"""One entry for each block: a `RecurrentState`, a `Cache`, a pair of them, or None."""


@pytree
class Block:
    """h + scale * post_norm(mixer(norm(h)))."""

    norm: Norm
    mixer: Mixer
    post_norm: Norm | None = None
    scale: float = static(default=1.0)

    @jax.jit  # so that like blocks are traced and lowered once
    @functools.partial(jax.checkpoint, prevent_cse=False)  # a backward pass keeps only its inputs
    def __call__(self, state: Any, h: Stream, length: Length) -> tuple[Any, Stream]:
        with jax.named_scope(type(self.mixer).__name__):
            state, y = self.mixer(state, self.norm(h), length)
            return state, self.add(h, y)

    def add(self, h: Stream, y: Stream) -> Stream:
        return h + self.scale * (self.post_norm(y) if self.post_norm else y)


@pytree
class Model:
    embedding: Linear  # (V, d)
    blocks: tuple[Block, ...]
    norm: Norm
    head: Linear | None  # (V, d); None if it is the embedding
    embedding_scale: float = static(default=1.0)
    logit_divisor: float = static(default=1.0)
    origin: Any = static(default=None)  # what `save` needs beyond the weights

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.shape[0]

    def empty_state(self, capacity: int | None, dtype: Any) -> State:
        return tuple(block.mixer.init_state(capacity, dtype) for block in self.blocks)

    def embed(self, tokens: Int[Array, " T"], length: Length, dtype: Any) -> Stream:
        """An id outside the vocabulary gives NaN. Padding may hold anything."""
        tokens = zero_padding(tokens, length)
        known = (tokens >= 0) & (tokens < self.vocabulary_size)
        rows = self.embedding_scale * self.embedding.take(jnp.where(known, tokens, 0), dtype)
        return jnp.where(known[:, None], rows, jnp.nan)

    def mix(self, state: State, h: Stream, length: Length) -> tuple[State, Stream]:
        new_state = []
        for block, block_state in zip(self.blocks, state, strict=True):
            block_state, h = block(block_state, h, length)
            new_state.append(block_state)
        return tuple(new_state), h

    def logits(self, h: Float[Array, "*T d"]) -> Float[Array, "*T V"]:
        head = self.head or dataclasses.replace(self.embedding, adapters=())
        return head @ (self.norm(h) / self.logit_divisor)


def init_state(
    model: Model, batch: int | None = None, capacity: int | None = None, dtype: Any = jnp.float32
) -> State:
    """The state before any token, with a leading `batch` axis if asked, for `jax.vmap`.

    `capacity` is how many tokens the attention caches take: 4,096 by default. A cache as large as the
    model's sliding window, which is then the default, takes any number. `dtype` sets the precision of all
    arithmetic on this state: float32, or float64 with `jax_enable_x64`.
    """
    for name, size in (("batch", batch), ("capacity", capacity)):
        if size is not None and size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}")
    if jnp.dtype(dtype) not in (jnp.float32, jax.dtypes.canonicalize_dtype(jnp.float64)):
        raise ValueError(f"the state must be float32, or float64 with jax_enable_x64, not {jnp.dtype(dtype)}")

    one = functools.partial(model.empty_state, capacity, dtype)
    return one() if batch is None else jax.vmap(one, axis_size=batch)()


def abstract_state(model: Model, batch: int | None, capacity: int | None, dtype: Any = jnp.float32) -> State:
    """The shapes of `init_state`."""
    return _abstract_init.eval_shape(model, batch, capacity, jnp.dtype(dtype))


_abstract_init = jax.jit(init_state, static_argnums=(1, 2, 3))


def check_state(model: Model, state: State, batch: int | None = None, dtype: Any = None) -> None:
    capacity = next((cache.keys.shape[-2] for cache in caches_of(state)), None)
    expected = abstract_state(model, batch, capacity, dtype or first_array(state).dtype)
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


def is_cache(node: Any) -> TypeGuard[Cache]:
    return isinstance(node, Cache)


def caches_of(state: State) -> list[Cache]:
    return list(filter(is_cache, jax.tree.leaves(state, is_cache)))


def first_array(state: State) -> Array:
    return next(leaf for each in state for leaf in jax.tree.leaves(each))


def state_bytes(state: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def resized(state: State, like: State) -> State:
    """With the capacity of `like`, which must have room for its tokens."""
    return jax.tree.map(
        lambda old, new: old.resized(new) if is_cache(old) else old, state, like, is_leaf=is_cache
    )
