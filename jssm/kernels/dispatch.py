"""One JAX primitive for all kernels, with its rules for lowering, derivatives and batching.

An implementation is chosen when a program is lowered, so a trace is the same for every platform.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jssm.kernels.choice import current_forms, exported_for_this_host, labelled, state_kept
from jssm.kernels.derivatives import Tangent, tangents_of
from jssm.kernels.kernel import PLATFORMS, Kernel, Operation, backward_of, keeping_residuals
from jssm.kernels.partitioning import (
    WHOLE,
    Division,
    UncoveredError,
    divided_by_heads,
    for_each_shard,
    on_any_mesh,
    varying_alike,
)

Arrays = Sequence[jax.Array]


@on_any_mesh
def run(kernel: Kernel, weights: object, state: object, inputs: object, /, **options: object) -> Any:
    """Give `kernel.reference(weights, state, inputs, **options)`, by the best implementation."""
    operands, tree = jax.tree.flatten((weights, state, inputs))
    operands = varying_alike([jnp.asarray(operand) for operand in operands])
    call = Call(kernel, tree, tuple(options.items()), not state_kept.value, current_forms.value)
    if call.forms == "plain":
        with labelled(kernel.name, operands, "reference"):
            return call.apply(kernel.reference, *operands)
    return call.results(operands)[0].unflatten(_kernel_p.bind(*operands, call=call))


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything static about one use of a kernel."""

    kernel: Kernel
    tree: PyTreeDef
    options: tuple[tuple[str, object], ...]
    in_place: bool
    forms: str
    batched: tuple[bool, ...] = ()  # which operands lead with the batch axis, if there is one
    rows_are_batch: bool = False  # a rowwise kernel's inputs lead with what was a batch axis
    exact: bool = False

    def __repr__(self) -> str:
        return self.kernel.name

    @property
    def weight_count(self) -> int:
        return self.tree.children()[0].num_leaves

    @property
    def leads_with_batch(self) -> tuple[bool, ...]:
        rows = tuple(self.rows_are_batch and i >= self.weight_count for i in range(self.tree.num_leaves))
        return self.batched or rows

    def apply(self, operation: Operation, *operands: jax.Array) -> object:
        def one(*operands: jax.Array) -> object:
            return operation(*self.tree.unflatten(operands), **dict(self.options))

        if self.batched:
            return jax.vmap(one, tuple(0 if batched else None for batched in self.batched))(*operands)
        return one(*operands)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self.apply(self.kernel.reference, *operands))

    def results(self, operands: Sequence[object]) -> tuple[PyTreeDef, list[jax.core.ShapedArray]]:
        """Give the results' structure and types.

        This runs the reference's checks, before any raw pointer is used.
        """
        types = tuple(x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in operands)
        return _trace_reference(self, types, jax.sharding.get_abstract_mesh())

    def divisions(self, result_tree: PyTreeDef) -> list[Division]:
        """Say how each operand, and then each result, can be divided among devices."""
        leading = (*self.leads_with_batch, *[any(self.leads_with_batch)] * result_tree.num_leaves)
        if self.kernel.head_axes is None:
            return [Division(0 if leads else WHOLE, None) for leads in leading]
        whole = tuple(tree.unflatten([WHOLE] * tree.num_leaves) for tree in (self.tree, result_tree))
        heads = jax.tree.leaves(jax.tree.broadcast(self.kernel.head_axes, whole))
        return [
            Division(0 if leads else WHOLE, WHOLE if axis == WHOLE else axis + leads)
            for leads, axis in zip(leading, heads, strict=True)
        ]


@functools.lru_cache(maxsize=1024)
def _trace_reference(
    call: Call, operands: tuple[jax.core.ShapedArray, ...], mesh: object
) -> tuple[PyTreeDef, list[jax.core.ShapedArray]]:
    jaxpr, shapes = jax.make_jaxpr(functools.partial(call.apply, call.kernel.reference), return_shape=True)(
        *operands
    )
    return jax.tree.structure(shapes), jaxpr.out_avals


@functools.partial(jax.jit, static_argnames="call")
def _compiled(*operands: jax.Array, call: Call) -> list[jax.Array]:
    return _kernel_p.bind(*operands, call=call)


def _run_eagerly(*operands: jax.Array, call: Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, call=dataclasses.replace(call, in_place=False))


def _candidates(call: Call, platform: str | None, context: mlir.LoweringRuleContext) -> Iterator[str]:
    """Name the implementations to try before the reference, best first."""
    # An exported program must run in a process that has not compiled the CPU's kernels.
    is_exported = platform == "cpu" and context.module_context.lowering_parameters.for_export
    is_exported &= not exported_for_this_host.value
    own = getattr(call.kernel, platform) if platform and not is_exported else None
    if platform and own and call.forms == ("pallas" if own.only_by_name else "tuned"):
        yield platform
    if call.kernel.xla and (platform != "cpu" or call.forms != "tuned" or not _is_one_shard(context)):
        yield "xla"


def _is_one_shard(context: mlir.LoweringRuleContext) -> bool:
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):  # within shard_map or pmap
        return all(name in axes.manual_axes or size == 1 for name, size in axes.mesh.shape.items())
    return axes.num_devices == 1


def _lower(platform: str | None, context: mlir.LoweringRuleContext, *values: object, call: Call) -> Any:
    def by(name: str, *operands: jax.Array) -> list[jax.Array]:
        hints = {"in_place": call.in_place} | ({"exact": True} if call.exact else {})
        own = getattr(call.kernel, name)
        operation = own if name == "reference" else functools.partial(own.forward, **hints)

        def whole(*operands: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(call.apply(operation, *operands))

        # A reference may itself run kernels.
        with (
            labelled(call.kernel.name, operands, name),
            current_forms(call.forms),
            state_kept(not call.in_place),
        ):
            if _is_one_shard(context):
                return whole(*operands)
            tree, types = call.results(operands)
            if name in PLATFORMS:
                return for_each_shard(whole, operands, types, call.divisions(tree))
            return whole(*divided_by_heads(operands, call.divisions(tree)))

    for name in _candidates(call, platform, context):
        with contextlib.suppress(UncoveredError):  # raised while tracing, before anything is emitted
            return mlir.lower_fun(functools.partial(by, name))(context, *values)
    return mlir.lower_fun(functools.partial(by, "reference"))(context, *values)


def _pull_back(
    call: Call, with_weights: bool, primals: Arrays, residuals: Arrays, cotangents: Arrays
) -> list[Any]:
    """Give a cotangent for each primal. It is None for integers, and for weights unless they are wanted."""
    kept = dataclasses.replace(call, kernel=keeping_residuals(call.kernel)) if residuals else call
    result_tree, _ = kept.results(primals)

    def one(primals: Arrays, results: Arrays) -> list[jax.Array | None]:
        weights, state, inputs = call.tree.unflatten(primals)
        operands = inputs, *result_tree.unflatten(results), *([] if residuals else [None])
        with current_forms(call.forms), state_kept(True):
            pulled = run(
                backward_of(call.kernel, with_weights), weights, state, operands, **dict(call.options)
            )
        weights_bar = pulled[2] if with_weights else jax.tree.map(lambda _: None, weights)
        return call.tree.flatten_up_to((weights_bar, *pulled[:2]))

    mapped = call.batched if with_weights else call.leads_with_batch
    if not any(mapped):
        return one(primals, [*cotangents, *residuals])
    pulled = jax.vmap(one, ([0 if each else None for each in mapped], 0))(
        list(primals), [*cotangents, *residuals]
    )
    return [bar if bar is None or own else bar.sum(axis=0) for bar, own in zip(pulled, mapped, strict=True)]


def _jvp(primals: Arrays, tangents: Sequence[Tangent], *, call: Call) -> tuple[Arrays, Sequence[Tangent]]:
    kernel, call = call.kernel, dataclasses.replace(call, in_place=False)
    with_weights = not all(isinstance(tangent, ad.Zero) for tangent in tangents[: call.weight_count])
    if kernel.linear and not with_weights and not kernel.keeps_residuals:
        operands = (x if isinstance(t, ad.Zero) else t for x, t in zip(primals, tangents, strict=True))
        result_tangents = _kernel_p.bind(*operands, call=dataclasses.replace(call, exact=True))
        return _kernel_p.bind(*primals, call=call), result_tangents

    has_backward = any(each.weight_gradients or not with_weights for each in kernel.with_backward.values())
    forward = keeping_residuals(kernel) if has_backward and kernel.keeps_residuals else kernel
    results = _kernel_p.bind(*primals, call=dataclasses.replace(call, kernel=forward))
    count = call.results(primals)[0].num_leaves
    pull_back = functools.partial(_pull_back, call, with_weights) if has_backward else None
    return results[:count], tangents_of(
        kernel.name, call.reference, pull_back, primals, results[count:], tangents
    )


def _transpose(cotangents: Sequence[Tangent], *operands: Any, call: Call) -> list[jax.Array | None]:
    wanted = list(map(ad.is_undefined_primal, operands))
    if not call.kernel.linear or any(wanted[: call.weight_count]):
        raise NotImplementedError(f"{call} has no transpose in these arguments: use jax.vjp")
    primals = [ad.zeros_like_aval(x.aval) if w else x for x, w in zip(operands, wanted, strict=True)]
    pulled = _pull_back(call, False, primals, (), list(map(ad.instantiate_zeros, cotangents)))
    return [each if w else None for each, w in zip(pulled, wanted, strict=True)]


def _batch(
    mapped: Any, operands: Arrays, axes: Sequence[int | None], *, call: Call
) -> tuple[Arrays, list[Any]]:
    if all(axis is None for axis in axes):
        results = _kernel_p.bind(*operands, call=call)
        return results, [None] * len(results)

    leading = functools.partial(batching.bdim_at_front, size=mapped.size)
    count = call.weight_count
    if call.kernel.rowwise and all(axis is None for axis in axes[:count]):
        # Sequences that share their weights become more rows of the inputs: the weights are read once.
        row_axis = 1 if call.batched else 0
        inputs = (
            leading(*each).swapaxes(0, row_axis) for each in zip(operands[count:], axes[count:], strict=True)
        )
        results = _kernel_p.bind(
            *operands[:count], *inputs, call=dataclasses.replace(call, rows_are_batch=True)
        )
        return results, [row_axis] * len(results)

    # Otherwise the new axis joins the call's one batch axis. Only weights may stay off it.
    inner = call.batched or (False,) * len(operands)
    batched = tuple(i >= count or inner[i] or axis is not None for i, axis in enumerate(axes))
    outer = [
        leading(x, axis) if wanted else x for x, axis, wanted in zip(operands, axes, batched, strict=True)
    ]
    sizes = outer[-1].shape[: 2 if call.batched else 1]

    def join(operand: jax.Array, had_axis: bool) -> jax.Array:
        if call.batched and not had_axis:
            operand = jnp.broadcast_to(operand[:, None], sizes + operand.shape[1:])
        return jax.lax.collapse(operand, 0, len(sizes))

    joined = [join(x, had) if wanted else x for x, had, wanted in zip(outer, inner, batched, strict=True)]
    results = _kernel_p.bind(*joined, call=dataclasses.replace(call, batched=batched))
    return [result.reshape(sizes + result.shape[1:]) for result in results], [0] * len(results)


_kernel_p = Primitive("jssm_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_run_eagerly)
_kernel_p.def_abstract_eval(lambda *operands, call: call.results(operands)[1])
for _backend, _platform in {None: None, "cpu": "cpu", "cuda": "gpu", "tpu": "tpu"}.items():
    mlir.register_lowering(_kernel_p, functools.partial(_lower, _platform), platform=_backend)
ad.primitive_jvps[_kernel_p] = _jvp
ad.primitive_transposes[_kernel_p] = _transpose
batching.fancy_primitive_batchers[_kernel_p] = _batch
