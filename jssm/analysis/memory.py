"""How long each head remembers. Results are by layer; per head (H,), or (H, N) for Mamba-1."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jssm.analysis.running import rates, run
from jssm.analysis.sites import Layers, Record
from jssm.checks import Tokens
from jssm.kernels.selective_scan import log_decay
from jssm.model import Model, State


def retention(model: Model, state: State | None, tokens: Tokens, layers: Layers = None) -> dict[int, Array]:
    """exp(A sum(dt)): the share of the starting state that is left after the tokens."""
    steps, a = run(model, state, tokens, record=Record("dt", layers)).traces["dt"], rates(model)
    return {layer: jnp.exp(log_decay(a[layer], dt.sum(axis=0))) for layer, dt in steps.items()}


def half_life(model: Model, state: State | None, tokens: Tokens, layers: Layers = None) -> dict[int, Array]:
    """ln 2 / -(A mean(dt)): the tokens it takes to forget half, at this text's mean rate."""
    return half_lives_from(model, run(model, state, tokens, record=Record("dt", layers)).traces["dt"])


def half_lives_from(model: Model, steps: dict[int, Float[Array, "T H"]]) -> dict[int, Array]:
    a = rates(model)
    return {layer: math.log(2) / jnp.abs(log_decay(a[layer], dt.mean(axis=0))) for layer, dt in steps.items()}


def state_norms(
    model: Model, state: State | None, tokens: Tokens, layers: Layers = None
) -> dict[int, Float[Array, "T H"]]:
    """sqrt(sum_pn S[h, p, n]^2) after each token. A norm that runs away shows a head that never forgets."""
    return run(model, state, tokens, record=Record("state", layers, reduce=head_norms)).traces["state"]


def head_norms(state: Float[Array, "H P N"]) -> Float[Array, " H"]:
    return jnp.sqrt(jnp.einsum("hpn,hpn->h", state, state, precision="highest"))
