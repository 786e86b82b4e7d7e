"""The bridge from XLA's foreign function interface to kernels written in Numba.

A kernel is a factory: given its compile-time options, it returns `task(index, buffers)`, which does one
independent part of the work for one sequence.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from jssm.cache import digest_of_file
from jssm.kernels.cpu.runtime import registry
from jssm.kernels.cpu.runtime.handler import ELEMENTS, Task, entry_point
from jssm.kernels.partitioning import UncoveredError

SERIAL_WORK = 20_000
"""Fewer multiply-adds than this take less time than sharing them out."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """How to run a kernel on one sequence."""

    tasks: int
    work: int  # roughly its multiply-adds
    results: Sequence[jax.Array | jax.ShapeDtypeStruct]  # their shapes and dtypes
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)  # result -> the operand it reuses
    streams: float = 0  # the share of the first operand that the tasks read in order, from its start


def launch(
    factory: Callable[..., Task], how: Launch, *operands: jax.Array, **options: object
) -> list[jax.Array]:
    """Run `factory(**options)` on `operands`, whose shapes the caller has checked."""
    buffers = tuple((np.dtype(each.dtype).name, len(each.shape)) for each in (*operands, *how.results))
    if how.tasks == 0 or any(dtype not in ELEMENTS for dtype, _ in buffers):
        raise UncoveredError
    digest = registry.register(
        repr((factory.__module__, factory.__name__, options, buffers)),
        digest_of_file(Path(inspect.getfile(factory))),  # it may lie outside this package
        lambda: entry_point(factory(**options), buffers, len(operands)),
    )
    results = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in how.results]
    aliases = {operand: result for result, operand in how.aliases.items()}
    call = jax.ffi.ffi_call(registry.TARGET, results, vmap_method="expand_dims", input_output_aliases=aliases)
    serial_tasks = how.tasks * SERIAL_WORK // max(how.work, 1)
    streamed = int(operands[0].size * operands[0].dtype.itemsize * how.streams)
    fields = np.array([digest, how.tasks, len(results[0].shape), serial_tasks, streamed], np.int64)
    with jax.named_scope(factory.__name__):
        return list(call(*operands, call=fields))
