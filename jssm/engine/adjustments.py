"""What is added to the logits: a request's biases and penalties, and a bar on ending early."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jssm.engine.requests import Settings
from jssm.pytree import pytree


@pytree
class Adjustments:
    """A batch has these only once one of its rows asks for any. The other rows add zeros."""

    offsets: Float[Array, "B V"]  # the bias, less the penalties so far
    made: Bool[Array, "B V"]  # the tokens of the completion
    presence_penalty: Float[Array, " B"]
    frequency_penalty: Float[Array, " B"]
    ends: Bool[Array, "B V"]
    barred_for: Int[Array, " B"]  # the draws to come that may not be an end token

    @classmethod
    def of(
        cls, settings: Settings, vocabulary_size: int, end_ids: Collection[int], rows: int = 1
    ) -> "Adjustments":
        """Give so many like rows, on the host."""
        offsets, made, ends = (np.zeros(vocabulary_size, dtype) for dtype in (np.float32, bool, bool))
        offsets[list(settings.logit_bias)], ends[list(end_ids)] = list(settings.logit_bias.values()), True
        penalties = np.float32(settings.presence_penalty), np.float32(settings.frequency_penalty)
        one = offsets, made, *penalties, ends, np.int32(settings.min_new_tokens)
        return cls(*jax.tree.map(lambda x: np.repeat(x[None], rows, axis=0), one))

    def apply(self, logits: Float[Array, "B V"]) -> Float[Array, "B V"]:
        # Adding keeps a NaN, which must still be reported.
        return logits + jnp.where(self.ends & (self.barred_for > 0)[:, None], -jnp.inf, self.offsets)

    def followed_by(self, token: Int[Array, " B"]) -> "Adjustments":
        drawn = jnp.arange(len(token)), token
        penalty = self.frequency_penalty + jnp.where(self.made[drawn], 0, self.presence_penalty)
        return dataclasses.replace(
            self,
            offsets=self.offsets.at[drawn].subtract(penalty),
            made=self.made.at[drawn].set(True),
            barred_for=jnp.maximum(self.barred_for - 1, 0),
        )
