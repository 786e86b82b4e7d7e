"""What edits and records the values that pass a block's sites."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jssm.analysis.sites import Editing, Recording, apply_edits, reduced
from jssm.kernels.segments import Segments
from jssm.kernels.selective_scan import Result, State, Streams, discretize
from jssm.kernels.shapes import zero_padding
from jssm.layers.recurrent import SSM

Advance = Callable[[State, Streams, Array | None, Segments, Array | None], Result]
"""An SSM's own `scan`."""


@dataclasses.dataclass(eq=False)
class Probe:
    """A record `at` some positions holds zeros for those of other calls."""

    records: tuple[Recording, ...]
    edits: tuple[Editing, ...]
    positions: Int[Array, " T"]
    length: Int[Array, ""]
    kept: dict[str, Array] = dataclasses.field(default_factory=dict)

    def edits_any(self, *sites: str) -> bool:
        return any(edit.site in sites for edit in self.edits)

    def watches(self, *sites: str) -> bool:
        return self.edits_any(*sites) or any(record.site in sites for record in self.records)

    def visit(self, site: str, values: Array) -> Array:
        if self.edits_any(site):
            values = jax.vmap(functools.partial(apply_edits, self.edits, site))(values, self.positions)
        for record in self.records:
            if record.site == site:
                self._keep(
                    record, jax.vmap(functools.partial(reduced, record))(values), jnp.arange(len(values))
                )
        return values

    def scan(
        self, ssm: SSM, advance: Advance, state: State, inputs: Streams, gate: Array, segments: Segments
    ) -> Result:
        """Scan with the sites exposed. Until an edit changes something, the results are the kernel's own."""
        x, dt, b, c = inputs
        x, b, c, gate = map(self.visit, ("x", "B", "C", "gate"), (x, b, c, gate))
        delta, decay = discretize(ssm.a, ssm.dt_bias, dt)
        delta = self.visit("dt", delta)
        decay = discretize(ssm.a, None, delta)[1] if self.edits_any("dt") else decay
        decay = self.visit("decay", decay)
        dt, given = (delta, decay) if self.edits_any("dt", "decay") else (dt, None)

        inputs = x, dt, b, c
        end, out = advance(state, inputs, gate, segments, given)
        if not self.watches("y", "state"):
            return end, out
        if self.watches("state"):
            own_end, y, changes = self._token_by_token(advance, state, inputs, given, segments.starts)
        else:
            (own_end, y), changes = advance(state, inputs, None, segments, given), jnp.zeros(len(x), bool)
        new_y = self.visit("y", y)
        if not self.edits_any("y", "state"):
            return end, out
        differs = (jnp.cumsum(changes) > changes) | (new_y != y).any(axis=(1, 2))
        own_out = zero_padding(new_y * jax.nn.silu(gate), segments.length)
        return _where_changed(changes.any(), own_end, end), _where_changed(
            differs[:, None, None], own_out, out
        )

    def _token_by_token(
        self, advance: Advance, state: State, inputs: Streams, decay: Array | None, starts: Array | None
    ) -> tuple[Array, Array, Bool[Array, " T"]]:
        """Scan, and also give the tokens whose state an edit changed.

        Only what a record asks for outlives a step.
        """
        records = [record for record in self.records if record.site == "state"]

        def row_of(record: Recording, position: Array) -> Array:
            """Give a position's row in a buffer with one for each of the record's positions, and a spare."""
            return (
                position - self.positions[0]
                if record.at is None
                else jnp.append(record.at == position, True).argmax()
            )

        def step(
            carry: tuple[State, list[Array]], token: tuple[object, Array]
        ) -> tuple[tuple[State, list[Array]], tuple[Array, Array]]:
            (state, buffers), position = carry, token[1]
            inputs, decay, starts = jax.tree.map(lambda x: x[None], token[0])
            valid = position - self.positions[0] < self.length
            state, y = advance(state, inputs, None, Segments(valid.astype(jnp.int32), starts), decay)
            changed = jnp.bool_(False)
            if self.edits_any("state"):
                new = jnp.where(valid, apply_edits(self.edits, "state", state, position), state)
                state, changed = new, (new != state).any()
            pairs = zip(records, buffers, strict=True)
            buffers = [
                rows.at[row_of(record, position)].set(reduced(record, state)) for record, rows in pairs
            ]
            return (state, buffers), (y[0], changed)

        def empty(record: Recording) -> Array:
            one = jax.eval_shape(reduced, record, state)
            return jnp.zeros(
                (len(self.positions) if record.at is None else len(record.at) + 1, *one.shape), one.dtype
            )

        (state, buffers), (y, changes) = lax.scan(
            step, (state, list(map(empty, records))), ((inputs, decay, starts), self.positions)
        )
        for record, rows in zip(records, buffers, strict=True):
            self._keep(record, rows, jax.vmap(functools.partial(row_of, record))(self.positions))
        return state, y, changes

    def _keep(self, record: Recording, rows: Array, row_of_token: Int[Array, " T"]) -> None:
        if record.at is None:
            self.kept[record.name] = zero_padding(rows, self.length)
            return
        tokens = record.at - self.positions[0]
        here = jnp.expand_dims((tokens >= 0) & (tokens < self.length), range(1, rows.ndim))
        self.kept[record.name] = jnp.where(here, rows[row_of_token[tokens]], jnp.zeros((), rows.dtype))


def _where_changed(changed: Array, own: Array, usual: Array) -> Array:
    """Elsewhere the two differ only by rounding, but the derivative is always that of `own`."""
    return lax.stop_gradient(jnp.where(changed, own, usual)) + (own - lax.stop_gradient(own))
