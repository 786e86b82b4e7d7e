"""Frozen dataclasses that JAX treats as pytrees, and taking such trees apart."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that is part of the tree's structure: a size or a switch, never an array."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def partition(tree: T, within: type | None = None) -> tuple[T, T]:
    """The differentiable leaves of a model or state, and the rest. Each tree has None for the other's.

    With `within`, only the leaves inside nodes of that type count: `partition(model, Adapter)`.
    """

    def mark(node: Any) -> Any:
        counts = within is None or isinstance(node, within)
        return jax.tree.map(lambda leaf: counts and jnp.issubdtype(leaf.dtype, jnp.floating), node)

    marks = jax.tree.map(mark, tree, is_leaf=lambda node: isinstance(node, within or ()))
    chosen = jax.tree.map(lambda leaf, marked: leaf if marked else None, tree, marks)
    return chosen, jax.tree.map(lambda leaf, marked: None if marked else leaf, tree, marks)


def combine(chosen: T, rest: T) -> T:
    """The inverse of `partition`."""
    return jax.tree.map(lambda x, y: y if x is None else x, chosen, rest, is_leaf=lambda x: x is None)
