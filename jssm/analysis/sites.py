"""The named places in a block, and requests to record or edit what passes them."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Int

from jssm.pytree import pytree, static

SCAN_SITES = "x", "dt", "decay", "B", "C", "gate", "y", "state"
SITES = (*SCAN_SITES, "output", "residual")
"""For one token:

    x (H, P), B and C (G, N)    the scan's inputs
    dt (H,)                     after its bias and softplus
    decay (H,) or (H, N)        exp(dt A), with any edit to dt
    y (H, P)                    S C + D x
    gate (H, P)                 y is multiplied by silu(gate)
    state (H, P, N)             S, as the token leaves it for the next
    output, residual (d,)       the mixer's result, and the stream after the block; every block has these
"""

Layers = int | Iterable[int] | None


@pytree
class _Request:
    site: str = static()
    layers: tuple[int, ...] | None = static()

    def applies_to(self, layer: int) -> bool:
        return self.layers is None or layer in self.layers


def _place(site: str, layers: Layers) -> tuple[str, tuple[int, ...] | None]:
    if site not in SITES:
        raise ValueError(f"there is no site {site!r}: choose from {', '.join(SITES)}")
    if layers is None:
        return site, None
    return site, tuple(map(operator.index, layers if isinstance(layers, Iterable) else [layers]))


@pytree
class Recording(_Request):
    name: str = static()
    reduce: Partial | None
    at: Int[Array, " k"] | None


@pytree
class Editing(_Request):
    function: Partial


def Record(
    site: str,
    layers: Layers = None,
    *,
    at: int | Sequence[int] | Array | None = None,
    reduce: Callable[[Array], Array] | None = None,
    name: str = "",
) -> Recording:
    """Keep `reduce(value)` for all tokens or those `at` some positions, in all layers or the given ones."""
    positions = None if at is None else jnp.atleast_1d(jnp.asarray(at))
    if positions is not None and (positions.ndim > 1 or not jnp.issubdtype(positions.dtype, jnp.integer)):
        raise TypeError(f"at must be a list of positions, not {positions.dtype}{list(positions.shape)}")
    return Recording(*_place(site, layers), name or site, reduce and as_tree(reduce), positions)


def Edit(site: str, function: Callable[[Array, Array], Array], layers: Layers = None) -> Editing:
    """Replace each token's value with `function(value, position)`, in all layers or the given ones.

    The arguments bound in a `jax.tree_util.Partial` are leaves, so new values of them compile nothing.
    """
    return Editing(*_place(site, layers), as_tree(function))


def as_tree(function: Callable[..., Array]) -> Partial:
    return function if isinstance(function, Partial) else Partial(function)


def for_layer[Request: _Request](
    requests: Iterable[Request], layer: int, has_scan: bool
) -> tuple[Request, ...]:
    """Give the requests that apply, in one form for every layer, so that like blocks compile once."""
    wanted = (
        each for each in requests if each.applies_to(layer) and (has_scan or each.site not in SCAN_SITES)
    )
    return tuple(dataclasses.replace(each, layers=None) for each in wanted)


def apply_edits(edits: Iterable[Editing], site: str, value: Array, position: Array) -> Array:
    """Apply a site's edits to one token's value."""
    for edit in edits:
        if edit.site == site:
            result = jnp.asarray(edit.function(value, position))
            if result.shape != value.shape:
                raise ValueError(f"an edit of {site} must give shape {value.shape}, not {result.shape}")
            value = result.astype(value.dtype)
    return value


def reduced(record: Recording, value: Array) -> Array:
    return value if record.reduce is None else jnp.asarray(record.reduce(value))
