"""The Jacobian from state to state, applied a block at a time, so that each kind of block compiles once."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jssm.analysis.algebra import recurrent_parts, with_recurrent
from jssm.analysis.running import checked_requests, embed
from jssm.analysis.sites import Layers, Record
from jssm.checks import Tokens, checked_input
from jssm.kernels.segments import Segments
from jssm.kernels.shapes import require_shape
from jssm.layers.base import MixerState, Stream
from jssm.layers.recurrent import RecurrentState
from jssm.model import Model, State
from jssm.passes import over_chunks
from jssm.pytree import is_traced, pytree, static
from jssm.sharding import with_auto_axes
from jssm.states import check_state, dtype_of, init_state

Vector = Float[Array, " size"]
Vectors = Float[Array, "count size"]
Parts = dict[int, RecurrentState]

Change = tuple[RecurrentState | None, Array]
"""Of a block's recurrent state, if that is among the chosen, and of the stream."""


@pytree
class _Stage:
    """One block, and the point at which it is linearized."""

    model: Model  # with only that block
    state: MixerState
    point: Change

    def __call__(self, change: Change) -> Change:
        (part, h), (block,) = change, self.model.blocks
        (start,) = with_recurrent((self.state,), {0: part} if part else {})
        end, h = over_chunks(self.model, block, start, h, Segments(jnp.int32(len(h))))
        return part and recurrent_parts((end,))[0], h

    @jax.jit
    @with_auto_axes
    def output(self) -> Stream:
        return self(self.point)[1]

    @jax.jit
    @with_auto_axes
    def push(self, tangents: Change) -> Change:
        return jax.vmap(lambda tangent: jax.jvp(self, (self.point,), (tangent,))[1])(tangents)

    @jax.jit
    @with_auto_axes
    def pull(self, cotangents: Change) -> Change:
        return jax.vmap(jax.vjp(self, self.point)[1])(cotangents)[0]


@pytree
class Jacobian:
    """J = d (state after the tokens) / d (state before), over some layers' recurrent states as one vector."""

    model: Model
    state: State
    tokens: Int[Array, " T"]
    layers: tuple[int, ...] = static()

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(parts_of(self.state, self.layers)))

    @jax.jit
    @with_auto_axes
    def unravel(self, vector: Vector) -> dict[int, RecurrentState]:
        return ravel_pytree(parts_of(self.state, self.layers))[1](vector)

    def __matmul__(self, vector: Vector) -> Vector:
        require_shape("the vector", vector, (self.size,))
        return self._times(self._stages(), vector[None], transposed=False)[0]

    def transposed(self, vector: Vector) -> Vector:
        """J' v."""
        require_shape("the vector", vector, (self.size,))
        return self._times(self._stages(), vector[None], transposed=True)[0]

    def singular_values(
        self, key: PRNGKeyArray, count: int = 4, iterations: int = 20
    ) -> Float[Array, " count"]:
        """Give the largest singular values, by subspace iteration on J'J."""
        basis, stages = random_basis(key, count, self.size, dtype_of(self.state)), self._stages()

        def iterate(_: object, basis: Vectors) -> Vectors:
            image = qr(self._times(stages, basis, transposed=False))[0]
            return qr(self._times(stages, image, transposed=True))[0]

        if is_traced((basis, stages)):
            basis = lax.fori_loop(0, iterations, iterate, basis)
        else:  # a loop of XLA's would be one program of all the blocks
            for i in range(iterations):
                basis = jax.block_until_ready(iterate(i, basis))
        return jnp.linalg.svd(qr(self._times(stages, basis, transposed=False))[1], compute_uv=False)

    def _stages(self) -> dict[int, _Stage]:
        """Give the blocks that a change passes through: from the first chosen layer to the last."""
        h, stages = embed(self.model, self.tokens, dtype_of(self.state)), {}
        parts = parts_of(self.state, self.layers)
        for layer, block in enumerate(self.model.blocks[: max(self.layers) + 1]):
            alone = dataclasses.replace(self.model, blocks=(block,))
            stages[layer] = _Stage(alone, self.state[layer], (parts.get(layer), h))
            h = stages[layer].output()
        return {layer: stage for layer, stage in stages.items() if layer >= min(self.layers)}

    def _times(self, stages: dict[int, _Stage], vectors: Vectors, transposed: bool) -> Vectors:
        parts, h = self._unraveled(vectors)
        for layer in sorted(stages, reverse=transposed):
            through = stages[layer].pull if transposed else stages[layer].push
            part, h = through((parts.get(layer), h))
            parts |= {layer: part} if part else {}
        return _raveled(parts)

    @jax.jit
    @with_auto_axes
    def _unraveled(self, vectors: Vectors) -> tuple[Parts, Array]:
        """Give changes to the states, and none to the stream."""
        zeros = jnp.zeros((len(vectors), len(self.tokens), self.model.embedding.shape[1]), vectors.dtype)
        return jax.vmap(self.unravel)(vectors), zeros


def jacobian(model: Model, state: State | None, tokens: Tokens, layers: Layers = None) -> Jacobian:
    """Give the Jacobian as an operator that never forms the matrix."""
    state = init_state(model, capacity=len(tokens)) if state is None else state
    state, tokens, _ = checked_input(model, state, tokens)
    ((chosen,), _), count = checked_requests(model, Record("state", layers), ()), len(model.blocks)
    check_state(model, state)
    layers = tuple(layer for layer in recurrent_parts(state) if chosen.aliases(layer, count))
    if not layers or not len(tokens):
        raise ValueError("there must be at least one layer and one token")
    return Jacobian(model, state, jnp.asarray(tokens), layers)


def parts_of(state: State, layers: tuple[int, ...]) -> Parts:
    return {layer: part for layer, part in recurrent_parts(state).items() if layer in layers}


@jax.jit
@with_auto_axes
def _raveled(parts: Parts) -> Vectors:
    return jax.vmap(lambda one: ravel_pytree(one)[0])(parts)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def random_basis(key: PRNGKeyArray, count: int, size: int, dtype: jnp.dtype) -> Vectors:
    if not 1 <= count <= size:
        raise ValueError(f"count must be from 1 to the state's {size} numbers, not {count}")
    return qr(jax.random.normal(key, (count, size), dtype))[0]


@jax.jit
def qr(rows: Vectors) -> tuple[Vectors, Float[Array, "count count"]]:
    """Give orthonormal rows that span the same space, and the triangle R."""
    q, r = jnp.linalg.qr(rows.T)
    return q.T, r
