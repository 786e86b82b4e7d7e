"""The loss, and the optimizer's step."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from jssm import analysis
from jssm.kernels.partitioning import DATA
from jssm.model import Model
from jssm.tuning.batches import Batch, Batches
from jssm.tuning.methods import Method, Parameters


class Progress(NamedTuple):
    """All that a run needs in order to go on."""

    step: int
    trained: Parameters
    moments: optax.OptState


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Adam on clipped gradients. The rate rises over a twentieth of the steps, then falls as a cosine."""

    method: Method
    steps: int
    learning_rate: float
    seed: int

    @property
    def optimizer(self) -> optax.GradientTransformation:
        peak, warmup = self.learning_rate, self.steps // 20
        schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, warmup, self.steps, peak / 10)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    def start(self, model: Model) -> tuple[Model, Progress]:
        model, trained = self.method.start(model, self.seed)
        return model, Progress(0, trained, jax.jit(self.optimizer.init)(trained))


def advance(recipe: Recipe, model: Model, batches: Batches, progress: Progress) -> tuple[Progress, float]:
    """Take the next step, and give the loss before it."""
    batch = _placed(model, batches.drawn(recipe.seed, progress.step), DATA)
    trained, moments, loss = _step(
        recipe, model, *_placed(model, (progress.trained, progress.moments)), batch
    )
    if not math.isfinite(loss):
        raise ValueError(
            f"the loss or its gradient is not finite at step {progress.step + 1}: lower --learning-rate"
        )
    return Progress(progress.step + 1, trained, moments), float(loss)


def mean_loss(method: Method, model: Model, trained: Parameters, batches: Batches) -> float:
    """Give the mean of -log p over the tokens that count, in nats."""
    total, count, trained = 0.0, 0, _placed(model, trained)
    for batch in batches:
        total += float(total_loss(method, model, trained, _placed(model, batch, DATA)))
        count += int(batch.counted.sum())
    return total / count


@functools.partial(jax.jit, static_argnames="method")
def total_loss(method: Method, model: Model, trained: Parameters, batch: Batch) -> Array:
    model, state = method.apply(model, trained, capacity=batch.tokens.shape[1])

    def of_row(row: Batch) -> Array:
        hidden = analysis.run(model, state, row.tokens, row.lengths, segment_ids=row.segment_ids).hidden
        return jnp.where(row.counted, analysis.token_losses(model, hidden, row.targets), 0).sum()

    return jax.vmap(of_row)(batch).sum()


@functools.partial(jax.jit, static_argnames="recipe")
def _step(
    recipe: Recipe, model: Model, trained: Parameters, moments: optax.OptState, batch: Batch
) -> tuple[Parameters, optax.OptState, Array]:
    def loss(trained: Parameters) -> Array:
        return total_loss(recipe.method, model, trained, batch) / batch.counted.sum()

    value, gradient = jax.value_and_grad(loss)(trained)
    updates, moments = recipe.optimizer.update(gradient, moments, trained)
    is_finite = jnp.isfinite(optax.tree.norm(gradient))
    return optax.apply_updates(trained, updates), moments, jnp.where(is_finite, value, jnp.nan)


def _placed[T](model: Model, tree: T, *axes: str) -> T:
    """Put arrays on the model's mesh, if it has one, with their leading axes divided over `axes`."""
    return jax.device_put(tree, NamedSharding(model.mesh, PartitionSpec(*axes))) if model.mesh else tree
