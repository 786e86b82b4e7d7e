"""The named places in a block, and requests to record or edit what passes them."""

import dataclasses
import operator
from collections.abc import Callable, Container, Iterable, Sequence

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Int

from jssm.pytree import pytree, static

SCAN_SITES = "x", "dt", "decay", "B", "C", "gate", "y", "state"
CONV_SITES = "conv_input", "conv_output"
RECURRENT_SITES = (*CONV_SITES, *SCAN_SITES, "ssm_output")
ATTENTION_SITES = "q", "k", "v", "pattern", "heads", "attention_output"
EXPERT_SITES = "router", "experts", "expert_weights", "expert_units"
BLOCK_SITES = "output", "residual"
SITES = (*RECURRENT_SITES, *ATTENTION_SITES, "units", *EXPERT_SITES, *BLOCK_SITES)
"""For one token:

    conv_input, conv_output (C,)    before the convolution, and after its bias and silu
    x (H, P), B and C (G, N)        the scan's inputs
    dt (H,)                         after its bias and softplus
    decay (H,) or (H, N)            exp(dt A), with any edit to dt
    y (H, P)                        S C + D x
    gate (H, P)                     y is multiplied by silu(gate)
    state (H, P, N)                 S, as the token leaves it for the next
    q (H, D), k and v (G, D)        after any norm and rotation
    pattern (H, positions)          the softmax, by the position in the document of the token that is read
    heads (H, D)                    each attention head's output
    ssm_output, attention_output    (d,): what each kind of mixer gives, also where a block has both
    units (F,)                      what a feed-forward layer's last projection reads, or a shared expert's
    router (E,)                     the experts' logits
    experts, expert_weights (k,)    those chosen, and their weights
    expert_units (k, F)             the units of each
    output, residual (d,)           the mixer's result, and the stream after the block; every block has these
"""

Layers = int | Iterable[int] | None


@pytree
class _Request:
    site: str = static()
    layers: tuple[int, ...] | None = static()

    def aliases(self, layer: int, count: int) -> list[int]:
        """Give the numbers by which this asks for a layer, out of `count`. It may count from the end."""
        if self.layers is None:
            return [layer]
        return [each for each in (layer, layer - count) if each in self.layers]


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
    if isinstance(at, slice):
        raise TypeError("at must be a list of positions, not a slice: for the last three, give range(-3, 0)")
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
    requests: Iterable[Request], layer: int, count: int, sites: Container[str]
) -> tuple[Request, ...]:
    """Give the requests that apply, in one form for every layer, so that like blocks compile once."""
    wanted = (each for each in requests if each.site in sites and each.aliases(layer, count))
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
