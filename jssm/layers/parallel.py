"""Mixers side by side."""

from typing import Any

from jssm.layers.base import Length, Mixer, Stream
from jssm.pytree import pytree


@pytree
class Parallel:
    """first(u) + second(u). Its state is the pair of theirs."""

    first: Mixer
    second: Mixer

    def init_state(self, capacity: int | None, dtype: Any) -> tuple[Any, Any]:
        return self.first.init_state(capacity, dtype), self.second.init_state(capacity, dtype)

    def __call__(self, state: tuple[Any, Any], u: Stream, length: Length) -> tuple[tuple[Any, Any], Stream]:
        first_state, first = self.first(state[0], u, length)
        second_state, second = self.second(state[1], u, length)
        return (first_state, second_state), first + second
