"""How a small change to the recurrent state grows or fades.

Changes start in, and are measured on, the chosen recurrent states. They also pass through all the rest.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from jssm.analysis.algebra import with_recurrent
from jssm.analysis.jacobians import Vector, jacobian, parts_of, qr, random_basis
from jssm.analysis.running import embed, run
from jssm.analysis.sites import Layers
from jssm.checks import Tokens
from jssm.model import Model, State
from jssm.pytree import combine, partition
from jssm.sharding import with_auto_axes
from jssm.states import first_array


def lyapunov_exponents(
    model: Model,
    state: State | None,
    tokens: Tokens,
    key: PRNGKeyArray,
    count: int = 4,
    layers: Layers = None,
    warmup: int = 0,
) -> Float[Array, " count"]:
    """Give the largest rates, per token, at which changes grow with the tokens fixed: mean(log |diag R|).

    R is from a QR of the directions after each token past `warmup`. For one layer the rates tend to
    A mean(dt), each repeated for all elements that share it.
    """
    operator = jacobian(model, state, tokens, layers)
    return _exponents(
        _feed_token, model, operator.state, jnp.zeros(0), operator.tokens, key, count, operator.layers, warmup
    )


def closed_loop_exponents(
    model: Model,
    state: State | None,
    token: int,
    steps: int,
    key: PRNGKeyArray,
    count: int = 4,
    temperature: float = 1.0,
    warmup: int = 0,
) -> Float[Array, " count"]:
    """Give the Lyapunov exponents while the model reads its own output, from `token` on.

    A positive rate means chaos. To have a derivative, the next input is the mean embedding under
    softmax(logits / temperature).
    """
    operator = jacobian(model, state, [token] * steps)
    dtype = first_array(operator.state).dtype
    table = embed(model, jnp.arange(model.vocabulary_size), dtype)
    temperatures = jnp.full(steps, temperature, dtype)
    return _exponents(
        _feed_back,
        (model, table),
        operator.state,
        table[token],
        temperatures,
        key,
        count,
        operator.layers,
        warmup,
    )


def _feed_token(model: Model, state: State, nothing: Array, token: Array) -> tuple[State, Array]:
    return run(model, state, token[None]).state, nothing


def _feed_back(
    weights: tuple[Model, Array], state: State, embedding: Array, temperature: Array
) -> tuple[State, Array]:
    model, table = weights
    result = run(model, state, embedding[None])
    return result.state, jnp.matmul(jax.nn.softmax(result.logits / temperature), table, precision="highest")


@functools.partial(jax.jit, static_argnames=("feed", "count", "layers", "warmup"))
@with_auto_axes
def _exponents(
    feed: Callable[..., tuple[State, Array]],
    weights: Model | tuple[Model, Array],
    state: State,
    loop: Array,
    inputs: Array,
    key: PRNGKeyArray,
    count: int,
    layers: tuple[int, ...],
    warmup: int,
) -> Array:
    """`loop` is whatever else passes from one step to the next."""
    if not 0 <= warmup < len(inputs):
        raise ValueError(f"warmup must be less than the {len(inputs)} steps, not {warmup}")

    def flattened(
        state: State, loop: Array
    ) -> tuple[tuple[Vector, Vector], Callable[..., tuple[State, Array]]]:
        """Give the numbers that are measured, those that only carry a change onward, and the way back."""
        floats, integers = partition(state)
        chosen = parts_of(state, layers)
        measured, unravel_measured = ravel_pytree((chosen, loop))
        others = with_recurrent(floats, jax.tree.map(lambda _: None, chosen))
        carried, unravel_carried = ravel_pytree(others)

        def restore(measured: Vector, carried: Vector) -> tuple[State, Array]:
            parts, loop = unravel_measured(measured)
            return combine(with_recurrent(unravel_carried(carried), parts), integers), loop

        return (measured, carried.astype(measured.dtype)), restore

    Carry = tuple[State, Array, tuple[Array, Array]]

    def step(carry: Carry, given: Array) -> tuple[Carry, Array]:
        state, loop, directions = carry
        point, restore = flattened(state, loop)

        def advance(measured: Vector, carried: Vector) -> tuple[tuple[Vector, Vector], tuple[State, Array]]:
            after = feed(weights, *restore(measured, carried), given)
            return flattened(*after)[0], after

        push = functools.partial(jax.jvp, advance, point, has_aux=True)
        _, (measured, carried), after = jax.vmap(push, out_axes=(None, 0, None))(directions)
        basis, growth = qr(measured)
        # The same combinations that made the measured parts orthonormal. What overflows never reaches them.
        carried = lax.linalg.triangular_solve(growth.T, carried, left_side=True, lower=True)
        carried = jnp.nan_to_num(carried, posinf=0, neginf=0)
        return (after[0], after[1], (basis, carried)), jnp.log(jnp.abs(jnp.diag(growth)))

    (measured, carried), _ = flattened(state, loop)
    start = (
        random_basis(key, count, measured.size, measured.dtype),
        jnp.zeros((count, carried.size), carried.dtype),
    )
    return jnp.sort(lax.scan(step, (state, loop, start), inputs)[1][warmup:].mean(axis=0), descending=True)
