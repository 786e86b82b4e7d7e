"""The convolution and the state-space model that the three Mamba mixers share."""

import dataclasses

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jssm.kernels import scan
from jssm.kernels.convolution import conv_streams
from jssm.kernels.pieces import Pieces
from jssm.kernels.segments import Segments
from jssm.kernels.selective_scan import Result, State, Streams, Weights, scan_pieces
from jssm.pytree import axes, pytree, static

Histories = tuple[Float[Array, "history _"], ...]


@pytree
class Conv1d:
    """y[t] = silu(sum_j taps[:, j] x[t - (K-1) + j] + bias), for each of some streams of channels."""

    taps: Float[Array, "C K"]
    bias: Float[Array, " C"] | None
    sizes: tuple[int, ...] = static()  # the channels of each stream
    kernel_size: int = static()  # K

    def init_state(self, dtype: DTypeLike) -> Histories:
        return tuple(jnp.zeros((self.kernel_size - 1, size), dtype) for size in self.sizes)

    def __call__(
        self, state: Histories, streams: tuple[Array, ...], segments: Segments | Pieces
    ) -> tuple[Histories, tuple[Array, ...]]:
        return conv_streams((self.taps, self.bias), state, (streams, segments), silu=True)


@pytree
class SSM:
    """For each head, with the b and c of its group:

    delta = softplus(dt + dt_bias)
    S     = exp(delta a) S + delta x b'
    y     = (S c + skip x) silu(z)
    """

    a: Float[Array, " H"] | Float[Array, "H N"] = axes("heads")
    dt_bias: Float[Array, " H"] = axes("heads")
    skip: Float[Array, " H"] = axes("heads")
    num_heads: int = static(counts="heads")  # H
    head_dim: int = static()  # P
    state_size: int = static()  # N
    num_groups: int = static(counts="groups", default=1)  # G
    compute_dtype: str | None = static(default=None, repr=False)

    def __call__(
        self, state: State, x: Array, dt: Array, b: Array, c: Array, z: Array, segments: Segments | Pieces
    ) -> tuple[State, Float[Array, "T H*P"]]:
        x, z = (each.reshape(len(dt), self.num_heads, self.head_dim) for each in (x, z))
        b, c = (each.reshape(len(dt), self.num_groups, self.state_size) for each in (b, c))
        if isinstance(segments, Pieces):
            state, y = self.scan_pieces(state, (x, dt, b, c), z, segments)
        else:
            state, y = self.scan(state, (x, dt, b, c), z, segments)
        return state, y.reshape(len(dt), -1)

    def scan(
        self,
        state: State,
        inputs: Streams,
        gate: Array | None,
        segments: Segments,
        decay: Array | None = None,
    ) -> Result:
        """Run the kernel. Analysis overrides this."""
        return scan(
            self.a,
            state,
            inputs,
            segments.length,
            dt_bias=self.dt_bias,
            skip=self.skip,
            gate=gate,
            decay=decay,
            operands=self.compute_dtype,
            starts=segments.starts,
        )

    def scan_pieces(self, pool: Array, inputs: Streams, gate: Array, pieces: Pieces) -> Result:
        """Run the kernel for a pool of states. Analysis overrides this too."""
        weights = Weights(self.a, self.dt_bias, self.skip, self.compute_dtype)
        return scan_pieces(weights, pool, (*inputs, gate), pieces)


@pytree
class RecurrentState:
    """The last K-1 inputs of each convolved stream, and the SSM's state S."""

    conv: Histories = axes(None, ("heads", "groups", "groups"))  # of x and, in Mamba-2, of b and c
    scan: Float[Array, "H P N"] = axes("heads", None, None)
    num_heads: int = static(counts="heads", repr=False)
    num_groups: int = static(counts="groups", repr=False)

    def updated(self, conv: Histories, scan: State) -> "RecurrentState":
        return dataclasses.replace(self, conv=conv, scan=scan)


class Recurrent:
    """A mixer with a convolution and an SSM."""

    conv: Conv1d
    ssm: SSM

    def init_state(self, capacity: int | None, dtype: DTypeLike) -> RecurrentState:
        ssm = self.ssm
        zeros = jnp.zeros((ssm.num_heads, ssm.head_dim, ssm.state_size), dtype)
        return RecurrentState(self.conv.init_state(dtype), zeros, ssm.num_heads, ssm.num_groups)
