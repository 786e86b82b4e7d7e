"""The Mamba-2 mixer: one decay for each head, and b and c shared by the heads of a group."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jssm.kernels import conv
from jssm.kernels.planar import Joined
from jssm.layers.base import Length, Norm, Recurrent, RecurrentState, Stream
from jssm.layers.linear import Linear
from jssm.pytree import pytree, static


@pytree
class Mamba2(Recurrent):
    in_proj: Linear  # (I + C + H, d), with C = I + 2GN
    taps: Float[Array, "C K"]
    conv_bias: Float[Array, " C"] | None
    dt_bias: Float[Array, " H"]
    a: Float[Array, " H"]
    skip: Float[Array, " H"]
    norm: Norm | None  # (G, I / G)
    out_proj: Linear  # (d, I)
    groups: int = static()

    @property
    def ends(self) -> tuple[int, ...]:
        """Of the rows for z, x, b and c."""
        inner, channels = self.out_proj.shape[-1], self.taps.shape[-2]
        return inner, 2 * inner, inner + (inner + channels) // 2, inner + channels

    def init_state(self, capacity: int | None, dtype: Any) -> RecurrentState:
        inner, x_end, b_end, _ = self.ends
        state = RecurrentState.zeros(
            self.taps, (len(self.a), inner // len(self.a), (b_end - x_end) // self.groups), dtype
        )
        apart = isinstance(self.in_proj.weight, Joined)
        return dataclasses.replace(state, conv=tuple(self._apart(state.conv, 1))) if apart else state

    def __call__(self, state: RecurrentState, u: Stream, length: Length) -> tuple[RecurrentState, Stream]:
        by_head, by_group = (len(u), len(self.a), -1), (len(u), self.groups, -1)
        history, z, (x, b, c), dt = self._project_and_convolve(state.conv, u, length)
        inputs, z = (x.reshape(by_head), dt, b.reshape(by_group), c.reshape(by_group)), z.reshape(by_head)
        memory, y = self.scan(
            self.a, state.scan, inputs, length, dt_bias=self.dt_bias, skip=self.skip, gate=z
        )
        if self.norm:
            y = self.norm(y.reshape(by_group))
        return RecurrentState(history, memory), self.out_proj @ y.reshape(len(u), -1)

    def _project_and_convolve(self, history: Any, u: Stream, length: Length) -> tuple[Any, Array, Any, Array]:
        """x, b and c go as one, unless they are sharded apart: then each has a history of its own."""
        if not isinstance(history, tuple):
            z, xbc, dt = self.in_proj.split(u, [self.ends[0], self.ends[-1]])
            history, xbc = conv(self.taps, history, xbc, length, bias=self.conv_bias, silu=True)
            return history, z, self._apart(xbc, 1), dt
        z, *inputs, dt = self.in_proj.split(u, self.ends)
        parts, results = self.in_proj.weight.parts[1:4], []
        for i, (part, old, x) in enumerate(zip(parts, history, inputs, strict=True)):
            own = lambda whole: part.replicated(self._apart(whole, 0)[i])  # noqa: B023, E731
            taps, bias = jax.tree.map(own, (self.taps, self.conv_bias))
            old, x = conv(taps, old, x, length, bias=bias, silu=True)
            results.append((old, part.like_rows(x)))
        history, streams = zip(*results, strict=True)
        return history, z, streams, dt

    def _apart(self, channels: Array, axis: int) -> list[Array]:
        return jnp.split(channels, [end - self.ends[0] for end in self.ends[1:3]], axis)
