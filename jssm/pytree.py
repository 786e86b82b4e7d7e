"""Frozen dataclasses that JAX treats as pytrees, and taking such trees apart."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp

LogicalAxis = str | tuple[str | None, ...] | None
"""The name of an array's axis, such as "heads". Where a field has parts, a tuple has a name for each."""


def static(*, counts: str | None = None, **options: Any) -> Any:
    """Declare a size or a switch, which is part of the tree's structure.

    `counts` names the logical axis whose indivisible units the field counts.
    """
    return dataclasses.field(metadata={"static": True, "counts": counts}, **options)


def axes(*names: LogicalAxis, **options: Any) -> Any:
    """Declare the leading logical axes of the arrays in a field. `sharding.py` maps them to a mesh."""
    return dataclasses.field(metadata={"axes": names}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, axes))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree node, which prints shapes and which `jax.export` takes."""
    if "__repr__" not in vars(cls):
        cls.__repr__ = _summary  # type: ignore[assignment, method-assign]
    jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, repr=False)(cls))
    with contextlib.suppress(ValueError):  # the class was defined before, as in a notebook
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"{cls.__module__}.{cls.__qualname__}",
            serialize_auxdata=lambda fields: json.dumps(fields, default=lambda _: None).encode(),
            deserialize_auxdata=lambda text: _as_tuples(json.loads(bytes(text))),
        )
    return cls


def _as_tuples(value: object) -> object:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def describe(value: object) -> str:
    """Give `repr(value)`, with each array reduced to its dtype and shape."""
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    if hasattr(value, "dtype") and (shape := getattr(value, "shape", None)) is not None:
        return f"{value.dtype}{list(shape)}"
    return repr(value)


def described_fields(node: Any) -> list[str]:
    """List `name=value` for each field of a dataclass that is not at its default."""
    described = ((field, describe(getattr(node, field.name))) for field in dataclasses.fields(node))
    return [f"{field.name}={text}" for field, text in described if field.repr and text != repr(field.default)]


def _summary(node: object) -> str:
    return f"{type(node).__name__}({', '.join(described_fields(node))})"


def nodes_of[T](tree: object, kind: type[T]) -> list[T]:
    """List the outermost nodes of a type within a tree, in the order of its leaves."""
    found = jax.tree.leaves(tree, lambda node: isinstance(node, kind))
    return [node for node in found if isinstance(node, kind)]


def named_nodes[T](tree: object, kind: type[T]) -> dict[str, T]:
    """Give the nodes that `nodes_of` lists by their paths, such as "blocks.0.mixer"."""
    found = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, kind))
    return {dotted(path): node for path, node in found if isinstance(node, kind)}


def dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def map_nodes[T, Tree](change: Callable[[T], object], tree: Tree, kind: type[T]) -> Tree:
    """Replace each node that `nodes_of` lists."""
    return jax.tree.map(
        lambda node: change(node) if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )


def is_traced(tree: object) -> bool:
    """Say whether any leaf stands for a value that Python cannot read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def partition[T](tree: T, within: type | None = None) -> tuple[T, T]:
    """Give the differentiable leaves of a model or state, and the rest. Each tree has None for the other's.

    With `within`, only the leaves inside nodes of that type count: `partition(model, Adapter)`.
    """

    def mark(node: object) -> object:
        counts = within is None or isinstance(node, within)
        return jax.tree.map(lambda leaf: counts and _is_differentiable(leaf.dtype), node)

    marks = jax.tree.map(mark, tree, is_leaf=lambda node: isinstance(node, within or ()))
    chosen = jax.tree.map(lambda leaf, marked: leaf if marked else None, tree, marks)
    return chosen, jax.tree.map(lambda leaf, marked: None if marked else leaf, tree, marks)


def _is_differentiable(dtype: jnp.dtype) -> bool:
    """Floats of 8 bits count as quantized: a gradient would be rounded to them too."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def combine[T](chosen: T, rest: T) -> T:
    """Undo `partition`. A model takes its `origin` from `rest`."""
    return jax.tree.map(lambda x, y: y if x is None else x, rest, chosen, is_leaf=lambda x: x is None)
