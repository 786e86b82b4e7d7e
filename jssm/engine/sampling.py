"""Choosing the next token, as a pure function of a key."""

import numbers

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jssm.forks import require_own_runtime
from jssm.kernels.sampling import Sampling, noise_for, sample_rows
from jssm.kernels.shapes import require_shape


def sample(
    settings: Sampling, key: PRNGKeyArray, logits: Float[Array, " V"], seen: Bool[Array, " V"] | None = None
) -> Int[Array, ""]:
    """Draw a token. `seen` marks those that the repetition penalty applies to.

    A logit of -inf forbids its token. NaN, +inf or no allowed token gives -1, which no model takes.
    """
    require_own_runtime()
    logits = jnp.asarray(logits)
    if logits.ndim != 1:
        raise ValueError(f"expected one token's logits, not shape {logits.shape}: batch with jax.vmap")
    if seen is not None:
        require_shape("seen", seen := jnp.asarray(seen), logits.shape)
    if all(isinstance(value, numbers.Real) for value in vars(settings).values()):
        settings = settings.checked()
    return _sample(settings, key, logits, seen)


@jax.jit
def _sample(settings: Sampling, key: PRNGKeyArray, logits: Array, seen: Array | None) -> Int[Array, ""]:
    logits = logits.astype(jnp.result_type(logits, jnp.float32))
    return sample_rows(settings, noise_for(key, logits), logits, seen)
