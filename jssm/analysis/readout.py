"""From hidden vectors to losses, without ever holding all their logits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jssm.checks import Tokens, checked_tokens
from jssm.kernels.shapes import in_chunks
from jssm.machine import fetch
from jssm.model import Model
from jssm.pytree import is_traced
from jssm.sharding import with_auto_axes

ROWS = 64
"""The tokens whose logits exist at once."""


def token_losses(
    model: Model, hidden: Float[Array | np.ndarray, "T d"], targets: Tokens
) -> Float[Array, " T"]:
    """-log softmax(model.logits(hidden[t]))[targets[t]], in nats. For a text, pass `tokens[1:]`.

    `hidden` is a run's, or any layer's residual, which is the logit lens. Logits exist for only 64 tokens at
    a time, also in a backward pass.
    """
    targets = checked_tokens(model, targets, ndim=1)
    if hidden.shape != (needed := (len(targets), model.embedding.shape[1])):
        raise ValueError(f"hidden has shape {hidden.shape}, but {len(targets)} targets need {needed}")
    if is_traced((model, hidden, targets)) or not len(targets):
        return _losses(model, hidden, targets)
    # From Python, chunks are cut on the host, so that a new length compiles nothing.
    spare = -len(targets) % ROWS
    rows, ids = np.pad(fetch(hidden), ((0, spare), (0, 0))), np.pad(targets, (0, spare))  # type: ignore[arg-type]
    chunks = [_losses(model, rows[i : i + ROWS], ids[i : i + ROWS]) for i in range(0, len(ids), ROWS)]
    if is_traced(chunks):  # a function that is being traced has closed over all its inputs
        return jnp.concatenate(chunks)[: len(targets)]
    return jax.device_put(np.concatenate(list(map(fetch, chunks)))[: len(targets)])


@jax.jit
@with_auto_axes
def _losses(model: Model, hidden: Float[Array, "T d"], targets: Int[Array, " T"]) -> Float[Array, " T"]:
    def of_chunk(chunk: tuple[Array, Array]) -> Array:
        logits = model.logits(chunk[0])
        return jax.nn.logsumexp(logits, axis=1) - jnp.take_along_axis(logits, chunk[1][:, None], axis=1)[:, 0]

    if len(targets) <= ROWS:
        return of_chunk((hidden, targets))
    chunks = in_chunks(hidden, ROWS), in_chunks(targets, ROWS)
    return lax.map(jax.checkpoint(of_chunk), chunks).ravel()[: len(targets)]
