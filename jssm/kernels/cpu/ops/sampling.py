"""Sampling in plain XLA, a row at a time. A branch is cheap on a CPU, so a row skips what it can."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jssm.kernels import sampling as reference
from jssm.kernels.cuts import Measure, Weights, keep_down_to, last_of_the_tied, threshold
from jssm.kernels.partitioning import varying_alike
from jssm.kernels.sampling import Inputs, Sampling, Stages

SHORTLIST = 64
"""A cut that falls among this many likeliest tokens is found without searching the vocabulary."""


def sampling(
    weights: None, state: None, inputs: Inputs, *, in_place: bool, stages: Stages
) -> tuple[None, jax.Array]:
    if not stages.restrict:
        return reference.sampling(weights, state, inputs, stages=stages)
    if inputs.logits.ndim == 1:  # one row needs no branch but its own
        return state, reference.draw(inputs, _restrict(inputs))
    rows = reference.as_rows(inputs)
    draw = functools.partial(jax.vmap(reference.draw), rows)
    # Each branch draws, or the logits would be copied out of it.
    tokens = lax.cond(
        rows.settings.restricts.any(), lambda: draw(lax.map(_restrict, rows)), lambda: draw(rows.logits)
    )
    return state, tokens.reshape(inputs.logits.shape[:-1])


def _restrict(row: Inputs) -> jax.Array:
    logits = reference.penalize(row)
    return lax.cond(
        row.settings.cuts, lambda: reference.cut_logits(row.settings, logits, keep_top), lambda: logits
    )


def keep_top(settings: Sampling, weights: Weights) -> Weights:
    """Apply top-k and then top-p, if the row has either."""

    def cut(weights: Weights) -> Weights:
        shortlist = lax.top_k(weights, min(SHORTLIST, len(weights)))[0]
        return reference.keep_top(settings, weights, keep=functools.partial(_keep_likeliest, shortlist))

    return lax.cond((settings.top_k > 0) | (settings.top_p < 1), cut, lambda weights: weights, weights)


def _keep_likeliest(shortlist: jax.Array, weights: Weights, measure: Measure, target: jax.Array) -> Weights:
    reached = jnp.cumsum(measure(shortlist)) >= target
    least = lax.cond(
        reached[-1],
        lambda: shortlist[jnp.argmax(reached)],
        lambda: threshold(weights, measure, target, bits_per_pass=1),
    )
    last = lax.cond(
        (target > 0) & ((weights == least).sum() > 1),
        lambda: last_of_the_tied(weights, measure, target, least),
        lambda: varying_alike(jnp.int32(len(weights)), weights),
    )
    return keep_down_to(weights, jnp.where(target == 0, 0, least), last)
