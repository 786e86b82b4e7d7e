"""Speculative decoding for one sequence, with drafts looked up in its own text.

Checking several tokens reads the weights once. Each token is still drawn with its own key from its own
logits, so the drafts decide only how far one pass gets.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jssm.calls import forward
from jssm.engine.decoding import DecodeState, SampledTokens, choose, is_end, next_tokens
from jssm.kernels.choice import state_kept
from jssm.kernels.sampling import Stages
from jssm.kernels.selective_scan import STEPWISE
from jssm.model import Model, State
from jssm.states import is_cache

WIDTH = STEPWISE
"""Tokens in a pass. More would be scanned in another order, and differ from single steps in the last bit."""

MATCHES = 12, 6, 3, 2
"""How many of the last tokens to look for, in order of trust."""

TRUSTED, MEMORY = 0.85, 0.8
"""Drafts are checked while this share of recent guesses was right, with older ones fading at this rate."""

GoesOn = Callable[[DecodeState, Array], Bool[Array, " B"]]
"""Says whether a pass has logits for a step, given where the sequence stands before it."""


class Lookup:
    """Guesses that the text goes on as it did before. It keeps score even while no draft is checked."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._tokens: list[int] = []
        self._follows: dict[int, int] = {}  # the hash of some tokens -> where they last ended
        self._source: int | None = None  # of the next guess
        self.confidence = 0.0
        self.extend(prompt)
        self.confidence = 0.6

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            right = self._source is not None and self._tokens[self._source] == token
            self.confidence = MEMORY * self.confidence + (1 - MEMORY) * right
            self._tokens.append(token)
            keys = [hash(tuple(self._tokens[-size:])) for size in MATCHES]
            found = next((self._follows[key] for key in keys if key in self._follows), None)
            self._source = self._source + 1 if right and self._source is not None else found
            self._follows.update(dict.fromkeys(keys, len(self._tokens)))

    def draft(self, most: int) -> list[int]:
        """Guess the next tokens, or none if they are not worth checking."""
        if self._source is None or self.confidence < TRUSTED:
            return []
        period = self._tokens[self._source : self._source + WIDTH]
        return (period * WIDTH)[: min(most, WIDTH - 1)]


def speculate(
    model: Model,
    state: State,
    decode_state: DecodeState,
    ends: Bool[Array, " V"],
    draft: list[int],
    stages: Stages | None,
) -> tuple[State, DecodeState, SampledTokens]:
    """Do as `decode` does on a batch of one, for as many steps as the draft is right, and one more.

    With `stages`, as on an accelerator, all the tokens are drawn at once. Without, they are drawn in turn.
    """
    drafted = np.zeros(WIDTH - 1, np.int32)
    drafted[: len(draft)] = draft
    # A cache that does not wrap is rolled back by its position alone, so it is updated in place.
    kept = jax.tree.map(lambda x: _without_slots(x) if _appends(x) else x, state, is_leaf=is_cache)
    after, new_decode_state, sampled = _verify(
        model, kept, _slots(state), decode_state, ends, drafted, len(draft) + 1, stages
    )
    if (count := int(sampled.steps)) <= len(draft):
        after, _, _ = _verify(model, kept, _slots(after), decode_state, ends, drafted, count, stages)
    return after, new_decode_state, sampled


def _appends(node: object) -> bool:
    return is_cache(node) and not node.sliding


def _without_slots(cache: object) -> object:
    return dataclasses.replace(cache, keys=None, values=None)  # type: ignore[type-var]


def _slots(state: State) -> list[dict[str, Array]]:
    return [{"keys": x.keys, "values": x.values} for x in jax.tree.leaves(state, is_cache) if _appends(x)]


@functools.partial(jax.jit, static_argnames="stages", donate_argnames="slots")
def _verify(
    model: Model,
    kept: State,
    slots: list[dict[str, Array]],
    decode_state: DecodeState,
    ends: Bool[Array, " V"],
    drafted: Int[Array, " WIDTH-1"],
    length: Array,
    stages: Stages | None,
) -> tuple[State, DecodeState, SampledTokens]:
    each = iter(slots)
    state = jax.tree.map(
        lambda x: dataclasses.replace(x, **next(each)) if _appends(x) else x, kept, is_leaf=is_cache
    )
    tokens = jnp.concatenate([decode_state.token, drafted])
    with state_kept(True):
        state, logits = jax.vmap(forward, (None, 0, None, None))(model, state, tokens, length)

    def goes_on(decode_state: DecodeState, step: Array) -> Array:
        return (step < length) & (decode_state.token == tokens[step]) & ~is_end(decode_state.token, ends)

    if stages is None:
        return state, *_choose_in_turn(decode_state, logits[0], goes_on)
    return state, *_choose_at_once(decode_state, logits[0], goes_on, drafted, stages)


def _choose_in_turn(
    decode_state: DecodeState, logits: Float[Array, "WIDTH V"], goes_on: GoesOn
) -> tuple[DecodeState, SampledTokens]:
    return lax.while_loop(
        lambda carry: goes_on(carry[0], carry[1].steps)[0],
        lambda carry: choose(*carry, logits[None, carry[1].steps]),
        (decode_state, SampledTokens.none(WIDTH, decode_state)),
    )


def _choose_at_once(
    decode_state: DecodeState,
    logits: Float[Array, "WIDTH V"],
    goes_on: GoesOn,
    drafted: Int[Array, " WIDTH-1"],
    stages: Stages,
) -> tuple[DecodeState, SampledTokens]:
    """Give each step a row, which takes the draft to be right so far. Keep the rows for which it was."""
    supposed = itertools.accumulate(drafted[:, None], DecodeState.followed_by, initial=decode_state)
    rows = jax.tree.map(lambda *each: jnp.concatenate(each), *supposed)
    draws = next_tokens(rows, logits, stages)
    after = rows.followed_by(draws.token)
    last = jnp.argmin(goes_on(after, jnp.arange(1, WIDTH + 1))).astype(jnp.int32)
    sampled = SampledTokens(jax.tree.map(lambda x: x[:, None], draws), last + 1)
    return jax.tree.map(lambda x: x[None, last], after), sampled
