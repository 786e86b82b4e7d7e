"""The CPU's lowered programs, kept on disk so that a later command neither traces nor lowers them.

An entry is found by jssm's source and the arguments' types. That does not cover a user's own layers, so only
the command turns this on.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jssm.cache import DiskCache, cache_folder, digest_of_sources
from jssm.kernels.choice import current_forms, exported_for_this_host, state_kept
from jssm.kernels.partitioning import mesh_of

_caches: list[DiskCache] = []


class _Entry(NamedTuple):
    program: bytearray
    result_tree: Any
    kernels: list[tuple[int, str]]


@contextlib.contextmanager
def keep_lowered_programs() -> Iterator[None]:
    _caches.append(DiskCache(cache_folder("programs")))
    try:
        yield
    finally:
        _caches.pop()


def kept[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Let the body of a jitted function for one CPU come from the cache."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **options: P.kwargs) -> T:
        leaves, tree = jax.tree.flatten((args, options))
        if not _caches or not mesh_of(leaves).empty:
            return function(*args, **options)
        from jssm.kernels.cpu.runtime import native, registry

        def of_traced(*traced: jax.Array) -> T:
            each = iter(traced)
            args, options = jax.tree.unflatten(tree, [next(each) if _is_traced(x) else x for x in leaves])
            return function(*args, **options)

        described = [jax.typeof(leaf) if _is_traced(leaf) else leaf for leaf in leaves]
        settings = jax.__version__, jax.config.values, current_forms.value, state_kept.value
        facts = function.__qualname__, tree, described, settings, native.name_for("")
        key = digest_of_sources(Path(__file__).parent, repr(facts))
        traced = list(filter(_is_traced, leaves))
        stored = _caches[-1].get(key)
        entry = pickle.loads(stored) if stored else None
        if not (entry and registry.load_again(entry.kernels)):
            exported, result_tree = _exported(of_traced, traced, registry.TARGET)
            entry = _Entry(exported.serialize(), result_tree, registry.kernels_in(exported.mlir_module()))
            _caches[-1].put(key, pickle.dumps(entry))
        return entry.result_tree.unflatten(jax.export.deserialize(entry.program).call(*traced))

    return wrapped


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _exported(
    function: Callable[..., object], operands: list[Any], target: str
) -> tuple[jax.export.Exported, Any]:
    """Give the program with a flat list of results, and their structure."""
    trees = []

    def flat(*operands: jax.Array) -> list[jax.Array]:
        results, tree = jax.tree.flatten(function(*operands))
        trees.append(tree)
        return results

    allowed = [jax.export.DisabledSafetyCheck.custom_call(target)]
    with exported_for_this_host(True):
        exported = jax.export.export(jax.jit(flat), platforms=["cpu"], disabled_checks=allowed)(
            *(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type) for x in operands)
        )
    return exported, trees[0]
