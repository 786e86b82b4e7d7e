"""The Mamba-2 mixer."""

from jaxtyping import Array, Float

from jssm.kernels.segments import Segments
from jssm.layers.base import Norm, Stream
from jssm.layers.fusing import with_fused_step
from jssm.layers.linear import FusedLinear, Linear
from jssm.layers.recurrent import SSM, Conv1d, Recurrent, RecurrentState
from jssm.pytree import axes, pytree


@pytree
class Mamba2(Recurrent):
    """Each head has one decay, and the heads of a group share b and c.

    z, x, b, c, dt = in_proj(u)
    x, b, c        = silu(conv(x, b, c))
    y              = out_proj(norm(SSM(x, dt, b, c) silu(z)))
    """

    in_proj: FusedLinear = axes(("heads", "heads", "groups", "groups", "heads"))
    conv: Conv1d
    ssm: SSM
    norm: Norm | None  # over each group
    out_proj: Linear = axes(None, "heads")

    @with_fused_step
    def __call__(self, state: RecurrentState, u: Stream, segments: Segments) -> tuple[RecurrentState, Stream]:
        z, x, b, c, dt = self.in_proj(u)
        conv_state, (x, b, c) = self.conv(state.conv, (x, b, c), segments)
        ssm_state, y = self.ssm(state.scan, x, dt, b, c, z, segments)
        return state.updated(conv_state, ssm_state), self.output(y)

    def output(self, y: Float[Array, "T inner"]) -> Stream:
        if self.norm:
            y = self.norm(y.reshape(len(y), self.ssm.num_groups, -1)).reshape(y.shape)
        return self.out_proj @ y
