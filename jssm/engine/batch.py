"""A batch on the device, whose rows sequences take and leave."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jssm.engine.decoding import DecodeState
from jssm.engine.outputs import Output
from jssm.model import Model, State
from jssm.sharding import constrain
from jssm.states import abstract_state, resized


class Batch:
    """`owners` has None for each free row."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.owners: list[Output | None] = []
        self.capacity = 0
        self.state: State = ()
        self.decode_state: Any = None

    @property
    def taken(self) -> dict[int, Output]:
        return {row: owner for row, owner in enumerate(self.owners) if owner is not None}

    def put(self, owner: Output, state: State, decode_state: DecodeState) -> None:
        """Copy a sequence's state into a free row."""
        row = self.owners.index(None)
        if not self.state:
            self.state, self.decode_state = _repeated(self._model, state, decode_state, len(self.owners))
        else:
            others = self.state, self.decode_state.able_to_join(decode_state)
            decode_state = decode_state.able_to_join(self.decode_state)
            self.state, self.decode_state = _with_row(self._model, others, state, decode_state, row)
        self.owners[row] = owner

    def state_in(self, row: int) -> State:
        return _row_of(self.state, row)

    def resize(self, rows: int, capacity: int) -> None:
        """Change the size, moving the owners to the first rows."""
        if (rows, capacity) == (len(self.owners), self.capacity):
            return
        if taken := self.taken:
            order = np.resize(np.array(list(taken), np.int32), rows)
            self.state, self.decode_state = _gathered(
                self._model, (self.state, self.decode_state), order, capacity
            )
        else:
            self.state, self.decode_state = (), None
        self.owners, self.capacity = [*taken.values(), *[None] * (rows - len(taken))], capacity


@functools.partial(jax.jit, static_argnames="rows")
def _repeated(model: Model, state: State, decode_state: DecodeState, rows: int) -> tuple[State, DecodeState]:
    one = jax.tree.map(lambda x: x[None], state), decode_state
    return _sharded(model, *jax.tree.map(lambda x: jnp.repeat(x, rows, axis=0), one))


@functools.partial(jax.jit, donate_argnames="batch")
def _with_row(
    model: Model, batch: tuple[State, DecodeState], state: State, decode_state: DecodeState, row: jax.Array
) -> tuple[State, DecodeState]:
    return _sharded(
        model,
        *jax.tree.map(
            lambda x, new: lax.dynamic_update_index_in_dim(x, new, row, 0), batch, (state, decode_state)
        ),
    )


@jax.jit
def _row_of(state: State, row: jax.Array) -> State:
    return jax.tree.map(lambda x: x[row], state)


@functools.partial(jax.jit, static_argnames="capacity")
def _gathered(
    model: Model, batch: tuple[State, DecodeState], order: jax.Array, capacity: int
) -> tuple[State, DecodeState]:
    state, decode_state = jax.tree.map(lambda x: x[order], batch)
    return _sharded(model, resized(state, abstract_state(model, None, capacity)), decode_state)


def _sharded(model: Model, state: State, decode_state: DecodeState) -> tuple[State, DecodeState]:
    return constrain(model, (state, decode_state), batched=True)
