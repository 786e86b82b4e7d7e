"""A sequence's state as a safetensors file."""

import dataclasses
import functools
import json
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import xxhash

from jssm.errors import ModelError
from jssm.forks import require_own_runtime
from jssm.formats.gguf.fingerprint import fingerprint
from jssm.formats.replacing import replacing, require_replaceable
from jssm.formats.sources import Source
from jssm.kernels import Cache
from jssm.layers.recurrent import RecurrentState
from jssm.machine import beside, require_memory, to_host
from jssm.model import Model, State
from jssm.pytree import map_nodes
from jssm.sharding import placed_beside, with_auto_axes
from jssm.states import (
    abstract_state,
    as_state,
    bytes_of,
    caches_of,
    check_state,
    first_array,
    overflow,
    resized,
    slots_of,
)

FORMAT, VERSION = "jssm state", "1"
MOST_CAPACITY = 1 << 22  # that a file may ask for, since empty slots take no room in it
FOREIGN = "the state of another model: its weights, adapters or settings differ"


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """A state with what generation needs to carry on exactly as if it had not stopped."""

    state: State
    tokens: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))  # that led to it
    logits: np.ndarray | None = None  # of the next token
    model: Model | None = dataclasses.field(default=None, repr=False)  # that made it, if that is known
    default_seed: int = 0  # of its request, which a resumed one keeps unless it has its own

    @classmethod
    def of(cls, state: "State | Snapshot", model: Model) -> "Snapshot":
        if not isinstance(state, Snapshot):
            return cls(as_state(state))
        maker = state.model
        if maker is not None and maker is not model and fingerprint(maker) != fingerprint(model):
            raise ValueError(f"this is {FOREIGN}")
        return state


def check_destination(path: Source) -> None:
    require_replaceable(path, "a saved state", lambda path: bool(_read(path)))


def save_state(path: Source, model: Model, state: State | Snapshot) -> None:
    """Write a state, or a batch of them, atomically. It replaces only another saved state."""
    require_own_runtime()
    check_destination(path)
    snapshot = Snapshot.of(state, model)
    state, caches = snapshot.state, caches_of(snapshot.state)
    ranks = (first_array(each).ndim for each in (state, abstract_state(model, None, None)))
    batch = len(first_array(state)) if operator.gt(*ranks) else None
    check_state(model, state, batch)
    state = _with_whole_histories(to_host(state), np.concatenate)
    slots, filled = slots_of(state), int(np.max(caches_of(state)[0].position)) if caches else 0
    if any(filled > (cache.capacity or filled) for cache in caches):
        raise ValueError(f"this state has run past its capacity of {slots} tokens, and holds no result")
    arrays = {name: np.asarray(leaf) for name, leaf in _named(state).items()}
    arrays |= {name: arrays[name][..., :filled, :] for name in arrays if name.endswith((".keys", ".values"))}
    arrays |= {"tokens": snapshot.tokens} | ({} if snapshot.logits is None else {"logits": snapshot.logits})
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    about = {"format": FORMAT, "version": VERSION, "model": fingerprint(model)}
    about |= {"capacity": str(slots), "batch": str(batch or 0)}
    about |= {"seed": str(snapshot.default_seed)} if snapshot.default_seed else {}
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, about | {"checksum": _checksum(arrays, about)}))


def load_state(path: Source, model: Model, capacity: int | None = None) -> State:
    """Read a state that was saved with this model and these adapters.

    It keeps its capacity unless given one.
    """
    return load_snapshot(path, model, capacity).state


def load_snapshot(path: Source, model: Model, capacity: int | None = None) -> Snapshot:
    arrays, about = _read(Path(path).expanduser())
    if about.get("model") != fingerprint(model):
        raise ModelError(f"{path} is {FOREIGN}")
    try:
        with beside(model.norm):
            return _assemble(arrays, about, model, capacity)
    except (LookupError, TypeError, ValueError, OverflowError, StopIteration) as error:
        raise ModelError(f"{path} does not hold a state that this model can take: {error}") from error


def _assemble(
    arrays: dict[str, np.ndarray], about: dict[str, str], model: Model, capacity: int | None
) -> Snapshot:
    tokens, logits = arrays.pop("tokens"), arrays.pop("logits", None)
    known = (
        tokens.dtype == np.int32
        and tokens.ndim == 1
        and np.all((tokens >= 0) & (tokens < model.vocabulary_size))
    )
    if not known or (
        logits is not None and (logits.shape != (model.vocabulary_size,) or logits.dtype.kind != "f")
    ):
        raise ValueError("its tokens are not of this vocabulary")
    if not capacity and int(about["capacity"]) > MOST_CAPACITY:
        raise ValueError(f"its capacity is over {MOST_CAPACITY:,} tokens, so load_state needs capacity=")
    batch, capacity = int(about["batch"]) or None, capacity or int(about["capacity"]) or None
    if min(batch or 1, capacity or 1) < 1:
        raise ValueError("a batch or capacity must be at least 1")
    dtype = next(array.dtype for array in arrays.values() if array.dtype.kind == "f")
    like = abstract_state(model, None, capacity, dtype)
    expected = _with_whole_histories(like, lambda parts, axis: parts[0])
    require_memory(bytes_of(like) * (batch or 1), "it", "give a smaller capacity")
    state = jax.tree.unflatten(jax.tree.structure(expected), [arrays[name] for name in _named(expected)])
    for saved, wanted in zip(caches_of(state), caches_of(expected), strict=True):
        filled, slots = int(np.max(saved.position)), wanted.keys.shape[-2]
        if filled > (wanted.capacity or filled):
            raise ValueError(f"its {overflow(model, filled, wanted.capacity)}")
        if np.min(saved.position) < 0 or saved.keys.shape[-2] != min(filled, slots):
            raise ValueError("its caches do not hold as many tokens as they say")

    state = _restored(model, state, capacity, bool(batch))
    check_state(model, state, batch)
    return Snapshot(state, tokens, logits, model, int(about.get("seed", 0)) % 2**32)


@functools.partial(jax.jit, static_argnames=("capacity", "batched"))
@with_auto_axes
def _restored(model: Model, saved: State, capacity: int | None, batched: bool) -> State:
    like = abstract_state(model, None, capacity, first_array(saved).dtype)

    def apart(whole: RecurrentState, wanted: RecurrentState) -> RecurrentState:
        if not isinstance(whole, RecurrentState):
            return whole
        ends = np.cumsum([part.shape[-1] for part in wanted.conv[:-1]])
        return whole.updated(tuple(jnp.split(whole.conv, ends, axis=-1)), whole.scan)  # type: ignore[arg-type]

    state = jax.tree.map(apart, saved, like, is_leaf=lambda node: isinstance(node, RecurrentState | Cache))
    return placed_beside(model.norm, resized(state, like), batched)


def _with_whole_histories(state: State, join: Callable[..., Any]) -> State:
    """A file has one array for each convolution, with the channels of all its streams."""
    return map_nodes(lambda node: node.updated(join(node.conv, axis=-1), node.scan), state, RecurrentState)


def _named(state: State) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _checksum(arrays: Mapping[str, np.ndarray], about: Mapping[str, str]) -> str:
    shapes = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    digest = xxhash.xxh3_128(json.dumps([about, shapes], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].ravel().data)
    return digest.hexdigest()


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            about = file.metadata() or {}
            if about.get("format") != FORMAT:
                raise ModelError(f"{path} is a safetensors file, but not a state that jssm saved")
            if about.get("version") != VERSION:
                raise ModelError(
                    f"{path} is a state of version {about.get('version')}, and jssm reads {VERSION}"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from error
    except (safetensors.SafetensorError, TypeError) as error:
        raise ModelError(f"{path} is damaged, or is not a state file: {error}") from error
    if about.pop("checksum", None) != _checksum(arrays, about):
        raise ModelError(f"{path} is damaged: its contents do not match its checksum")
    return arrays, about
