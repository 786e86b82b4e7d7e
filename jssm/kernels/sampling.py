"""Drawing a token from each row of logits. Every row has its own settings and its own noise.

The reference is straight-line code, since a GPU waits for the host at each `cond`. It leaves out only the
stages that its caller says no row uses.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jssm.kernels.cuts import Measure, Weights, keep_down_to, last_of_the_tied, threshold
from jssm.kernels.dispatch import run
from jssm.kernels.kernel import Implementation, Kernel, lazy
from jssm.kernels.partitioning import WHOLE
from jssm.kernels.shapes import require_shape
from jssm.kernels.softmax import BLOCK, summarize
from jssm.pytree import pytree

NO_TOKEN = -1
COLDEST = 1e-30  # a lower temperature is greedy


@pytree
class Sampling:
    """Applied in this order. Each is a leaf, so changing one compiles nothing, and `vmap` can vary them."""

    repetition_penalty: float = 1.0  # divides a seen token's logit if positive, and multiplies it if not
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 0  # keep the k likeliest; 0 keeps all
    top_p: float = 1.0  # keep the fewest likeliest whose share of what remains reaches p
    min_p: float = 0.0  # keep those at least this likely relative to the likeliest

    @property
    def cuts(self) -> Any:
        return (self.temperature > COLDEST) & ((self.top_k > 0) | (self.top_p < 1) | (self.min_p > 0))

    @property
    def restricts(self) -> Any:
        """Say whether any setting but the temperature has an effect."""
        return self.cuts | (self.repetition_penalty != 1)

    def checked(self) -> "Sampling":
        """These settings in fixed types, or an error that names the one out of range."""
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise ValueError(f"{name} must be a number, not {value!r:.40}")
        limits = {
            "repetition_penalty": (1e-3 <= self.repetition_penalty <= 1e3, "from 0.001 to 1000"),
            "temperature": (0 <= self.temperature <= 1e6, "from 0 to 1,000,000"),
            "top_k": (isinstance(self.top_k, numbers.Integral) and self.top_k >= 0, "an integer, 0 or more"),
            "top_p": (1e-30 <= self.top_p <= 1, "from 1e-30 to 1"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
        }
        for name, (holds, needed) in limits.items():
            if not holds:
                raise ValueError(f"{name} must be {needed}, not {getattr(self, name)}")
        return dataclasses.replace(
            jax.tree.map(lambda x: float(min(x, 2**31)), self), top_k=min(int(self.top_k), 2**31 - 1)
        )


class Stages(NamedTuple):
    """Which work some row may need. Each stage leaves alone the rows that do not ask for it."""

    restrict: bool = True  # anything but the temperature; the penalty and min-p are too cheap to tell apart
    top_k: bool = True
    top_p: bool = True

    @classmethod
    def used_by(cls, rows: Iterable[Sampling]) -> "Stages":
        """Find the stages that some settings on the host need. There are five possible answers."""
        needs = [(row.restricts, row.cuts and row.top_k > 0, row.cuts and row.top_p < 1) for row in rows]
        return cls(*map(any, zip(*needs, strict=True)))


ALL_STAGES = Stages()


class Inputs(NamedTuple):
    settings: Sampling  # each of shape *B
    noise: Float[Array, "*B blocks+BLOCK"]
    logits: Float[Array, "*B V"]
    seen: Bool[Array, "*B V"] | None


def noise_for(key: PRNGKeyArray, logits: Float[Array, " V"]) -> Float[Array, " blocks+BLOCK"]:
    """Give the random numbers that one draw takes."""
    return jax.random.gumbel(key, (-(-len(logits) // BLOCK) + BLOCK,), logits.dtype)


def sample_rows(
    settings: Sampling,
    noise: Float[Array, "*B blocks+BLOCK"],
    logits: Float[Array, "*B V"],
    seen: Bool[Array, "*B V"] | None,
    stages: Stages = ALL_STAGES,
) -> Int[Array, "*B"]:
    """Draw a token for each row, or give NO_TOKEN where its logits allow none."""
    inputs = lax.stop_gradient(Inputs(settings, noise, logits, seen))
    return run(_SAMPLE, None, None, inputs, stages=stages)[1]


def sampling(weights: None, state: None, inputs: Inputs, *, stages: Stages) -> tuple[None, Int[Array, "*B"]]:
    def one(row: Inputs) -> Array:
        if not stages.restrict:
            return draw(row, row.logits)
        logits = penalize(row)
        cut = cut_logits(row.settings, logits, functools.partial(keep_top, stages=stages))
        return draw(row, jnp.where(row.settings.cuts, cut, logits))

    return state, jax.vmap(one)(as_rows(inputs)).reshape(inputs.logits.shape[:-1])


def as_rows(inputs: Inputs) -> Inputs:
    """Give the inputs exactly one leading axis."""
    leading = inputs.logits.shape[:-1]
    for name, value in vars(inputs.settings).items():
        require_shape(name, value, leading)
    return jax.tree.map(lambda x: lax.collapse(x, 0, len(leading)), inputs)


def penalize(row: Inputs) -> Float[Array, " V"]:
    """Give the logits after the repetition penalty."""
    logits, penalty = row.logits, row.settings.repetition_penalty
    if row.seen is None:
        return logits
    return jnp.where(row.seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def keep_likeliest(weights: Weights, measure: Measure, target: Array) -> Weights:
    """Keep the fewest largest weights whose `measure` sums to `target`; all, if that is 0."""
    least = threshold(weights, measure, target)
    last = last_of_the_tied(weights, measure, target, least)
    return keep_down_to(weights, jnp.where(target == 0, 0, least), last)


def keep_top(
    settings: Sampling,
    weights: Weights,
    stages: Stages = ALL_STAGES,
    keep: Callable[[Weights, Measure, Array], Weights] = keep_likeliest,
) -> Weights:
    """Apply top-k and then top-p. Ties go to the lower id."""
    if stages.top_k:
        weights = keep(weights, jnp.ones_like, jnp.float32(settings.top_k))
    if stages.top_p:
        share = jnp.where(settings.top_p < 1, settings.top_p * weights.sum(), 0)
        weights = keep(weights, lambda x: x, share)
    return weights


def cut_logits(
    settings: Sampling, logits: Float[Array, " V"], top: Callable[[Sampling, Weights], Weights]
) -> Float[Array, " V"]:
    """Give -inf to the tokens that `top` or min-p cuts. NaN and +inf stay, for `draw` to report."""
    weights = top(settings, jnp.exp((logits - logits.max()) / settings.temperature).astype(jnp.float32))
    return jnp.where(((weights > 0) & (weights >= settings.min_p)) | ~(logits < jnp.inf), logits, -jnp.inf)


def draw(row: Inputs, logits: Float[Array, " V"]) -> Int[Array, ""]:
    """Draw a block of the vocabulary by its total, then a token within it, to need few random numbers."""
    greedy = row.settings.temperature <= COLDEST
    temperature = jnp.where(greedy, 1, row.settings.temperature).astype(logits.dtype)
    top, likeliest, totals = summarize(logits, temperature)
    block = jnp.argmax(jnp.log(totals) + row.noise[BLOCK:]).astype(jnp.int32)
    ids = BLOCK * block + jnp.arange(BLOCK, dtype=jnp.int32)
    within = logits.at[ids].get(mode="fill", fill_value=-jnp.inf)
    token = jnp.where(greedy, likeliest, ids[jnp.argmax((within - top) / temperature + row.noise[:BLOCK])])
    return jnp.where(jnp.isnan(totals).any(), NO_TOKEN, token)


_SAMPLE = Kernel(
    "sample", sampling, cpu=Implementation(lazy("cpu.ops.sampling:sampling")), head_axes=WHOLE, rowwise=True
)
