"""What sampling and scoring need of a softmax over the vocabulary, without its probabilities."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jssm.kernels.dispatch import run
from jssm.kernels.invariant import sum_in_order
from jssm.kernels.kernel import Implementation, Kernel, lazy
from jssm.kernels.shapes import pad_to_multiple, require_shape

BLOCK = 256


class Summary(NamedTuple):
    top: Float[Array, "*T"]  # the largest logit
    likeliest: Int[Array, "*T"]  # the first token that has it
    totals: Float[Array, "*T blocks"]  # of exp((logit - top) / temperature), for each BLOCK of tokens


def summarize(logits: Float[Array, "*T V"], temperature: ArrayLike = 1.0) -> Summary:
    """A total is NaN if the logits hold NaN or +inf, or are all -inf."""
    temperature = jnp.broadcast_to(jnp.asarray(temperature, logits.dtype), logits.shape[:-1])
    return run(_SUMMARY, None, None, (logits, temperature))[1]


def log_probability(logits: Float[Array, "*T V"], tokens: Int[Array, "*T"]) -> tuple[Array, Summary]:
    summary = summarize(logits)
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")[..., 0]
    return chosen - summary.top - jnp.log(sum_in_order(summary.totals)), summary


def softmax_summary(weights: None, state: None, inputs: tuple[Array, Array]) -> tuple[None, Summary]:
    logits, temperature = inputs
    require_shape("the temperature", temperature, logits.shape[:-1])
    top = logits.max(axis=-1)
    probs = pad_to_multiple(jnp.exp((logits - top[..., None]) / temperature[..., None]), -1, BLOCK)
    totals = probs.reshape(*top.shape, probs.shape[-1] // BLOCK, BLOCK).sum(axis=-1)
    return state, Summary(top, logits.argmax(axis=-1).astype(jnp.int32), totals)


_SUMMARY = Kernel(
    "softmax", softmax_summary, cpu=Implementation(lazy("cpu.ops.softmax:softmax_summary")), rowwise=True
)
