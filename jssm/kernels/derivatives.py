"""A primitive for a kernel's tangent, whose transpose is the kernel's tuned backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Flat = Callable[..., list[Any]]


def tangents_of(
    definition: Flat, pullback: Flat | None, primals: Sequence[jax.Array], tangents: Sequence[Any]
) -> list[Any]:
    """Of the results of `definition`. `pullback(primals, cotangents)` gives each primal's cotangent.

    Either way a backward pass keeps only the primals, not dequantized weights or all states.
    """
    moving = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    operands = *primals, *(tangents[i] for i in moving)
    if pullback is None:
        return _tangents(*operands, definition=definition, moving=moving)
    return _tangent_p.bind(*operands, definition=definition, moving=moving, pullback=pullback)


def _tangents(
    *operands: jax.Array, definition: Flat, moving: tuple[int, ...], pullback: Any = None
) -> list[Any]:
    primals, tangents = operands[: -len(moving)], list(operands[-len(moving) :])

    @jax.checkpoint
    def of_moving(*moved: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(moving, moved, strict=True))
        return definition(*(replaced.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], tangents)[1]


def _abstract_eval(*operands: Any, definition: Flat, moving: tuple[int, ...], pullback: Flat) -> list[Any]:
    return [jax.typeof(result) for result in jax.eval_shape(definition, *operands[: -len(moving)])]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, definition: Flat, moving: tuple[int, ...], pullback: Flat
) -> list[Any]:
    primals, tangents = operands[: -len(moving)], operands[-len(moving) :]
    pulled = pullback(primals, list(map(ad.instantiate_zeros, cotangents)))
    wanted = (
        pulled[i] if ad.is_undefined_primal(each) else None for i, each in zip(moving, tangents, strict=True)
    )
    return [*[None] * len(primals), *wanted]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    return jax.jvp(
        functools.partial(_tangents, **params), list(primals), list(map(ad.instantiate_zeros, tangents))
    )


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    results = jax.vmap(functools.partial(_tangents, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


def pulled_back(definition: Callable[..., Any]) -> Callable[..., Any]:
    """The definition of a kernel's backward pass, with None as the cotangent of an integer."""

    def pullback(weights: Any, state: Any, operands: Any, /, **options: Any) -> Any:
        inputs, *cotangents = operands
        _, pull = jax.vjp(functools.partial(definition, weights, **options), state, inputs)
        return jax.tree.map(
            lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, pull(tuple(cotangents))
        )

    pullback.__name__ = f"{definition.__name__}_pullback"
    return pullback


_tangent_p = Primitive("jssm_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_tangents)
_tangent_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_tangents))
ad.primitive_jvps[_tangent_p] = _jvp
ad.primitive_transposes[_tangent_p] = _transpose
batching.primitive_batchers[_tangent_p] = _batch
