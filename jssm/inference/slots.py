"""A batch on the device, whose rows sequences take and leave."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jssm.inference.decoding import Cursor
from jssm.model import Model, State
from jssm.sharding import constrain
from jssm.states import abstract_state, resized


class Slots:
    """`owners` has None for each free row."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.owners: list[Any] = []
        self.capacity = 0
        self.state: Any = None
        self.cursor: Any = None

    @property
    def taken(self) -> dict[int, Any]:
        return {row: owner for row, owner in enumerate(self.owners) if owner is not None}

    def put(self, owner: Any, state: State, cursor: Cursor) -> None:
        """Into a free row. The state is copied."""
        row = self.owners.index(None)
        if self.state is None:
            self.state, self.cursor = _repeated(self._model, state, cursor, len(self.owners))
        else:
            self.state, self.cursor = _with_row(self._model, (self.state, self.cursor), state, cursor, row)
        self.owners[row] = owner

    def state_in(self, row: int) -> State:
        return _row_of(self.state, row)

    def resize(self, rows: int, capacity: int) -> None:
        """The owners move to the first rows."""
        if (rows, capacity) == (len(self.owners), self.capacity):
            return
        if taken := self.taken:
            order = np.resize(np.array(list(taken), np.int32), rows)
            self.state, self.cursor = _gathered(self._model, (self.state, self.cursor), order, capacity)
        else:
            self.state = self.cursor = None
        self.owners, self.capacity = [*taken.values(), *[None] * (rows - len(taken))], capacity


@functools.partial(jax.jit, static_argnames="rows")
def _repeated(model: Model, state: State, cursor: Cursor, rows: int) -> tuple[State, Cursor]:
    one = jax.tree.map(lambda x: x[None], state), cursor
    return _laid_out(model, *jax.tree.map(lambda x: jnp.repeat(x, rows, axis=0), one))


@functools.partial(jax.jit, donate_argnames="batch")
def _with_row(
    model: Model, batch: tuple[State, Cursor], state: State, cursor: Cursor, row: jax.Array
) -> tuple[State, Cursor]:
    return _laid_out(
        model,
        *jax.tree.map(lambda x, new: lax.dynamic_update_index_in_dim(x, new, row, 0), batch, (state, cursor)),
    )


@jax.jit
def _row_of(state: State, row: jax.Array) -> State:
    return jax.tree.map(lambda x: x[row], state)


@functools.partial(jax.jit, static_argnames="capacity")
def _gathered(
    model: Model, batch: tuple[State, Cursor], order: jax.Array, capacity: int
) -> tuple[State, Cursor]:
    state, cursor = jax.tree.map(lambda x: x[order], batch)
    return _laid_out(model, resized(state, abstract_state(model, None, capacity)), cursor)


def _laid_out(model: Model, state: State, cursor: Cursor) -> tuple[State, Cursor]:
    return model.sharded(state, batched=True), constrain(model.mesh, cursor, batched=True)
