"""Learning a state to start from."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jssm.analysis.algebra import scans_of, with_scans
from jssm.analysis.readout import token_losses
from jssm.analysis.running import run
from jssm.checks import Tokens, checked_input
from jssm.kernels.shapes import zero_padding
from jssm.model import Model, State
from jssm.sharding import with_auto_axes
from jssm.states import init_state, with_room

if TYPE_CHECKING:
    import optax

Scans = dict[int, Array]


def tune_state(
    model: Model,
    state: State | None,
    texts: Sequence[Tokens],
    optimizer: "optax.GradientTransformation",
    steps: int = 100,
) -> tuple[State, Float[np.ndarray, " steps"]]:
    """Minimise mean(-log p(token | S, earlier tokens)) over the scans' starting state S alone.

    `texts` are lists of token ids, all used in each step. `optimizer` is from optax. Also gives the losses.
    """
    if not len(texts) or min(map(len, texts)) < 2:
        raise ValueError("there must be at least one text, and each needs at least two tokens")
    longest, fresh = max(map(len, texts)), state is None
    state = tuple(init_state(model, capacity=longest) if state is None else state)
    rows = np.stack(
        [np.pad(checked_input(model, state, text)[1], (0, longest - len(text))) for text in texts]
    )
    counts, scans, losses = np.array([len(text) - 1 for text in texts], np.int32), scans_of(state), []
    moments = optimizer.init(scans)
    for _ in range(steps):
        loss, scans, moments = _step(optimizer, model, state, scans, moments, rows, counts)
        losses.append(float(loss))
    return with_scans(with_room(model, state) if fresh else state, scans), np.array(losses)


@functools.partial(jax.jit, static_argnames="optimizer")
@with_auto_axes
def _step(
    optimizer: "optax.GradientTransformation",
    model: Model,
    state: State,
    scans: Scans,
    moments: "optax.OptState",
    rows: Array,
    counts: Array,
) -> tuple[Array, Scans, "optax.OptState"]:
    def loss(scans: Scans, tokens: Array, count: Array) -> Array:
        hidden = run(model, with_scans(state, scans), tokens[:-1], count).hidden
        losses = zero_padding(token_losses(model, hidden, tokens[1:]), count)
        return losses.sum() / counts.sum().astype(losses.dtype)

    def add_text(totals: tuple[Array, Scans], text: tuple[Array, Array]) -> tuple[tuple[Array, Scans], None]:
        return jax.tree.map(jnp.add, totals, jax.value_and_grad(loss)(scans, *text)), None

    zeros = jnp.zeros((), scans[min(scans)].dtype), jax.tree.map(jnp.zeros_like, scans)
    (total, gradient), _ = jax.lax.scan(add_text, zeros, (rows, counts))  # so that memory is that of one text
    updates, moments = optimizer.update(gradient, moments, scans)
    return total, jax.tree.map(jnp.add, scans, updates), moments
