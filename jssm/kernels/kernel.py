"""What a kernel is: a `jax.numpy` reference, and implementations of it by platform."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Operation = Callable[..., Any]
"""`(weights, state, inputs, **options) -> (state, y)`, over pytrees of each kernel's own."""

PLATFORMS = "cpu", "gpu", "tpu"


def lazy(name: str) -> Operation:
    """Refer to `module:function` within `jssm.kernels`, which is imported only for its platform."""
    return lambda *args, **options: pkgutil.resolve_name(f"jssm.kernels.{name}")(*args, **options)


@dataclasses.dataclass(frozen=True)
class Implementation:
    """A kernel on one platform. Either pass may raise `UncoveredError`, and leave a case to the next.

    `forward` takes the reference's arguments, and `in_place`. `backward` takes the same, but for inputs it
    has `(inputs, state_bar, y_bar)`, and it gives the cotangents `(state_bar, inputs_bar)`.

    With `residuals`, which gives zeros of their shapes from the reference's arguments, `forward` may be
    passed `keep_residuals=True`. It then gives them third, and `backward` gets them after `y_bar`.
    With `weight_gradients`, `backward` may be passed `with_weights=True`, and then gives `weights_bar` third.
    """

    forward: Operation
    backward: Operation | None = None
    residuals: Operation | None = None
    weight_gradients: bool = False
    only_by_name: bool = False  # it runs under forms("pallas") alone, since it is untried on its platform


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """The reference is a kernel's specification, checks its shapes, and supplies any missing derivative."""

    name: str
    reference: Operation
    cpu: Implementation | None = None
    gpu: Implementation | None = None
    tpu: Implementation | None = None
    xla: Implementation | None = None  # in plain XLA, for any accelerator that has none of its own
    head_axes: object = None  # for ((weights, state, inputs), results), each array's axis of heads
    rowwise: bool = False  # it has no state, and its inputs and results may have any leading axes
    linear: bool = False  # in its one float input; an implementation then takes `exact`, to round nothing

    @property
    def with_backward(self) -> dict[str, Implementation]:
        """Give the implementations that have a backward pass, by platform."""
        found = {platform: getattr(self, platform) for platform in PLATFORMS}
        return {platform: each for platform, each in found.items() if each and each.backward}

    @property
    def keeps_residuals(self) -> bool:
        return any(each.residuals for each in self.with_backward.values())


@functools.cache
def keeping_residuals(kernel: Kernel) -> Kernel:
    """Make the kernel that gives its residuals third, by platform. Those of other platforms are zeros."""

    def zeros(*args: object, **options: object) -> dict[str, object]:
        found = kernel.with_backward.items()
        return {platform: each.residuals(*args, **options) for platform, each in found if each.residuals}

    def reference(*args: object, **options: object) -> tuple[object, ...]:
        return *kernel.reference(*args, **options), zeros(*args, **options)

    def keeping(platform: str, own: Implementation) -> Implementation:
        def forward(*args: object, in_place: bool, **options: object) -> tuple[object, ...]:
            if not own.residuals:
                return *own.forward(*args, in_place=in_place, **options), zeros(*args, **options)
            state, y, residuals = own.forward(*args, in_place=in_place, keep_residuals=True, **options)
            return state, y, zeros(*args, **options) | {platform: residuals}

        return Implementation(forward, only_by_name=own.only_by_name)

    found: dict[str, Any] = {
        name: keeping(name, own) for name in (*PLATFORMS, "xla") if (own := getattr(kernel, name))
    }
    return Kernel(kernel.name, reference, rowwise=kernel.rowwise, **found)


def pulled_back(
    operation: Operation,
    with_weights: bool,
    weights: object,
    state: object,
    inputs: object,
    *cotangents: object,
) -> object:
    """Give what a backward pass gives, by differentiating a forward one."""

    def forward(state: object, inputs: object, weights: object = weights) -> object:
        return operation(weights, state, inputs)

    _, pull = jax.vjp(forward, state, inputs, *[weights] * with_weights)
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, pull(cotangents))


@functools.cache
def backward_of(kernel: Kernel, with_weights: bool) -> Kernel:
    """Make the kernel of the backward pass, whose inputs are `(inputs, state_bar, y_bar, residuals)`."""

    def reference(weights: object, state: object, operands: tuple[object, ...], **options: object) -> object:
        operation = functools.partial(kernel.reference, **options)
        return pulled_back(operation, with_weights, weights, state, *operands[:-1])

    def pulling(platform: str, own: Implementation) -> Implementation:
        def backward(weights: object, state: object, operands: tuple[Any, ...], **options: object) -> object:
            assert own.backward
            *given, residuals = operands
            given += [residuals[platform]] if own.residuals else []
            options |= {"with_weights": True} if with_weights else {}
            return own.backward(weights, state, tuple(given), **options)

        return Implementation(backward, only_by_name=own.only_by_name)

    able = kernel.with_backward.items()
    found: dict[str, Any] = {
        name: pulling(name, own) for name, own in able if own.weight_gradients or not with_weights
    }
    return Kernel(f"{kernel.name}_backward", reference, rowwise=kernel.rowwise and not with_weights, **found)
