"""Running one token of a Mamba-2 mixer as one kernel, so that an implementation can fuse its operations."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from jssm.kernels.choice import current_forms
from jssm.kernels.dispatch import run
from jssm.kernels.gpu import on_hopper
from jssm.kernels.kernel import Implementation, Kernel
from jssm.kernels.segments import Segments
from jssm.layers.base import Stream
from jssm.layers.recurrent import SSM, RecurrentState

if TYPE_CHECKING:
    from jssm.layers.mamba2 import Mamba2

Call = Callable[["Mamba2", RecurrentState, Stream, Segments], tuple[RecurrentState, Stream]]


def with_fused_step(call: Call) -> Call:
    """Make a mixer's equations the reference of such a kernel."""
    kernel = Kernel(
        "mamba2_step",
        lambda mixer, state, inputs: call(mixer, state, *inputs),
        gpu=Implementation(_step_on_gpu, only_by_name=True),
    )

    @functools.wraps(call)
    def wrapped(
        mixer: "Mamba2", state: RecurrentState, u: Stream, segments: Segments
    ) -> tuple[RecurrentState, Stream]:
        # Analysis has its own kind of SSM, which must see the operations apart.
        if len(u) == 1 and current_forms.value == "pallas" and type(mixer.ssm) is SSM:
            return run(kernel, mixer, state, (u, segments))
        return call(mixer, state, u, segments)

    return wrapped


def _step_on_gpu(
    mixer: "Mamba2", state: RecurrentState, inputs: tuple[Stream, Segments], *, in_place: bool
) -> tuple[RecurrentState, Stream]:
    (u, segments), conv, ssm = inputs, mixer.conv, mixer.ssm
    states, y = on_hopper("step:mamba2_step")(
        (conv.taps, conv.bias),
        (ssm.a, ssm.dt_bias, ssm.skip),
        (state.conv, state.scan),
        mixer.in_proj(u),
        segments,
        in_place=in_place,
    )
    return state.updated(*states), mixer.output(y)
