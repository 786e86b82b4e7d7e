"""The scan on a GPU: a kernel for the recurrence, and XLA for what is done to each token before and after."""

import jax
import jax.numpy as jnp

from jssm.kernels import selective_scan as reference
from jssm.kernels.gpu import chunked_scan, stepwise_scan
from jssm.kernels.kernel import pulled_back
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.selective_scan import Inputs, Result, State, Weights


def selective_scan(weights: Weights, state: State, inputs: Inputs, *, in_place: bool = False) -> Result:
    if inputs.decay is not None or state.dtype != jnp.float32 or len(inputs.x) < 2 or not state.size:
        raise UncoveredError
    if weights.a.ndim == 1:
        return reference.selective_scan(weights, state, inputs, chunked_scan.recurrence)
    return reference.selective_scan(weights, state, inputs, stepwise_scan.recurrence, recur_skips=True)


def backward(
    weights: Weights,
    state: State,
    operands: tuple[Inputs, State, jax.Array],
    *,
    in_place: bool,
    with_weights: bool = False,
) -> object:
    """Run the forward kernel again, keeping a state for each chunk, and then the backward one."""
    return pulled_back(selective_scan, with_weights, weights, state, *operands)
