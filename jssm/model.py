"""The layer stack, from token ids to logits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jssm.kernels.invariant import rounded
from jssm.kernels.pieces import Pieces
from jssm.kernels.planes import Planes
from jssm.kernels.segments import Segments
from jssm.kernels.shapes import zero_padding
from jssm.layers.base import Mixer, MixerState, Norm, Stream
from jssm.layers.linear import Linear
from jssm.pytree import axes, is_traced, nodes_of, pytree, static
from jssm.sharding import constrain, with_auto_axes
from jssm.summary import summarize_model

if TYPE_CHECKING:
    from jssm.formats.gguf.origin import Origin

State = tuple[MixerState, ...]
"""One entry for each block."""


@pytree
class Block:
    """h + scale * post_norm(mixer(norm(h)))."""

    norm: Norm
    mixer: Mixer
    post_norm: Norm | None = None
    scale: float = static(default=1.0)

    def apply(self, state: MixerState, h: Stream, segments: Segments) -> tuple[MixerState, Stream]:
        with jax.named_scope(type(self.mixer).__name__):
            state, y = self.mixer(constrain(self.norm, state), self.norm(h), segments)
            is_long = segments.has_lanes if isinstance(segments, Pieces) else len(h) > 1
            if is_long and nodes_of(self, Planes):
                # Or XLA cuts each block's new state from its activations at the very end, and keeps them all.
                state, y = lax.optimization_barrier((state, y))
            y = self.post_norm(y) if self.post_norm else y
            h += y if self.scale == 1 else rounded(self.scale * y)
            return constrain(self.norm, (state, h))

    @functools.partial(
        jax.jit, static_argnames="recompute"
    )  # so that like blocks are traced and lowered once
    def __call__(
        self, state: MixerState, h: Stream, segments: Segments, recompute: bool | None = None
    ) -> tuple[MixerState, Stream]:
        return recomputed(type(self).apply, recompute)(self, state, h, segments)


def recomputed[**P, T](function: Callable[P, T], recompute: bool | None) -> Callable[P, T]:
    """Have a backward pass run a block's function again, as `Model.recompute` says."""
    return function if recompute is False else jax.checkpoint(function, prevent_cse=bool(recompute))


@pytree
class Model:
    """What `load` gives: a pytree of weights, with the same blocks on every device.

    `chunk` is how many tokens pass through the stack together, which bounds memory. An accelerator takes
    four times as many, so as to be bound by arithmetic and not by reading weights.
    With `recompute`, a backward pass runs each block again, and keeps only its inputs. By default it does
    so for more than one chunk, and XLA may reuse the activations of a single one.
    `origin` holds the file's keys and vocabulary, and takes no part when trees are compared.
    """

    embedding: Linear = axes("vocabulary")  # (V, d)
    blocks: tuple[Block, ...]
    norm: Norm
    head: Linear | None = axes("vocabulary")  # (V, d); None if it is the embedding
    embedding_scale: float = static(default=1.0)
    logit_divisor: float = static(default=1.0)
    chunk: int = static(default=256)
    recompute: bool | None = static(default=None)
    max_length: int | None = static(default=None)  # set if the attention window is unknown: it is no shorter
    origin: "Origin | None" = static(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.origin and is_traced(self):
            object.__setattr__(self, "origin", self.origin.after_tracing)

    def __repr__(self) -> str:
        return summarize_model(self)

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def mesh(self) -> Mesh | None:
        """Give the mesh that the weights lie on, if any."""
        sharding = getattr(next(iter(jax.tree.leaves(self)), None), "sharding", None)
        return sharding.mesh if isinstance(sharding, NamedSharding) else None  # type: ignore[return-value]

    @property
    def is_abstract(self) -> bool:
        """Say whether it has only the shapes of weights."""
        return isinstance(self.norm.weight, jax.ShapeDtypeStruct)

    def require_weights(self) -> None:
        if self.is_abstract:
            raise ValueError(
                "this model has only shapes: load it without abstract=True, or use jax.jit(...).lower"
            )

    @property
    def chunk_size(self) -> int:
        return self.chunk * (4 if self.embedding.weight.planes else 1)

    def empty_state(self, capacity: int | None, dtype: DTypeLike) -> State:
        if self.max_length is not None:
            capacity = min(capacity or self.max_length, self.max_length)
        return tuple(block.mixer.init_state(capacity, dtype) for block in self.blocks)

    def embed(self, tokens: Int[Array, " T"], length: Int[Array, ""], dtype: DTypeLike) -> Stream:
        """Look the tokens up. An id outside the vocabulary gives NaN, and padding may hold anything."""
        tokens = zero_padding(tokens, length)
        known = (tokens >= 0) & (tokens < self.vocabulary_size)
        rows = self.embedding_scale * self.embedding.take(jnp.where(known, tokens, 0), dtype)
        # A sum, so that the scaling is rounded here. Fused with the first residual, it varied by batch.
        return constrain(self.norm, rows + jnp.where(known[:, None], 0, jnp.nan).astype(dtype))

    def mix(self, state: State, h: Stream, segments: Segments) -> tuple[State, Stream]:
        new_state = []
        for block, block_state in zip(self.blocks, state, strict=True):
            block_state, h = block(block_state, h, segments, self.recompute)
            new_state.append(block_state)
        return tuple(new_state), h

    @jax.jit
    @with_auto_axes
    def logits(self, h: Float[Array, "*T d"]) -> Float[Array, "*T V"]:
        """Give the logits for the last block's output."""
        head = self.head or dataclasses.replace(self.embedding, adapters=())
        return head @ (self.norm(h) / self.logit_divisor)


def past_max_length(max_length: int | None) -> str:
    return (
        f"past {max_length:,} tokens, this model's results depend on the attention window that it was "
        "trained with, which its file omits: give sliding_window (--sliding-window) the "
        "attention_window_size in its config.json, or 0 for none"
    )
