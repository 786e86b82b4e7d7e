"""What can be trained. Each method has parameters by name, puts them to use, and writes what was learned."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jssm.analysis.algebra import scans_of, with_scans
from jssm.formats.gguf.adapters import save_adapter
from jssm.formats.gguf.reader import read_header
from jssm.formats.gguf.writer import require_gguf_name
from jssm.formats.huggingface.adapters import STEM
from jssm.formats.huggingface.configs import adapted_config, links_of
from jssm.formats.huggingface.saving import is_adaptable, replacing_checkpoint, save_peft_adapter
from jssm.formats.replacing import require_replaceable
from jssm.formats.states import check_destination, save_state
from jssm.kernels.segments import CONTINUED, Segments
from jssm.kernels.selective_scan import Result, Streams, delta_of, log_decay
from jssm.kernels.shapes import einsum, where_tokens, zero_padding
from jssm.layers.linear import Adapter
from jssm.layers.recurrent import SSM
from jssm.lora import add_adapter, usual_targets
from jssm.model import Block, Model, State
from jssm.pytree import map_nodes, pytree
from jssm.states import init_state
from jssm.weights import parameters, with_parameters

Parameters = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Lora:
    """A new adapter. Any that the model has already stay as they are, and are saved with it."""

    rank: int = 8
    alpha: float = 16.0
    targets: tuple[str, ...] = ()  # by default, those of `add_adapter`
    learning_rate: ClassVar[float] = 3e-4

    def start(self, model: Model, seed: int) -> tuple[Model, Parameters]:
        adapted = add_adapter(model, jax.random.key(seed), self.rank, self.alpha, self.targets or None)
        frozen = parameters(model, Adapter)
        return adapted, {name: x for name, x in parameters(adapted, Adapter).items() if name not in frozen}

    def apply(self, model: Model, trained: Parameters, capacity: int) -> tuple[Model, State]:
        return with_parameters(model, trained), init_state(model, capacity=capacity)

    def check_destination(self, path: Path) -> None:
        require_gguf_name(path)
        require_replaceable(path, "an adapter", _is_adapter)

    def save(self, path: Path, model: Model, trained: Parameters) -> None:
        save_adapter(path, with_parameters(model, trained))


def _is_adapter(path: Path) -> bool:
    return read_header(path).metadata.get("adapter.type", str, "") == "lora"


@dataclasses.dataclass(frozen=True)
class PeftLora(Lora):
    """The same as a PEFT folder, and by default only on the projections that PEFT can adapt."""

    def start(self, model: Model, seed: int) -> tuple[Model, Parameters]:
        targets = self.targets or _peft_targets(model)
        adapted, trained = Lora(self.rank, self.alpha, targets).start(model, seed)
        with tempfile.TemporaryDirectory() as folder:  # so that a refusal comes before the work
            self.save(Path(folder), adapted, trained)
        return adapted, trained

    def check_destination(self, path: Path) -> None:
        with contextlib.suppress(_Abandoned), replacing_checkpoint(path, STEM):
            raise _Abandoned

    def save(self, path: Path, model: Model, trained: Parameters) -> None:
        save_peft_adapter(path, with_parameters(model, trained))


class _Abandoned(Exception):
    """Ends a write that was begun only for its checks."""


def _peft_targets(model: Model) -> tuple[str, ...]:
    family, links = adapted_config(model)["model_type"], links_of(model)
    return tuple(name for name in usual_targets(model) if is_adaptable(name, links, family))


@dataclasses.dataclass(frozen=True)
class StartingState:
    """The S that each scan starts a document from, named by its layer."""

    learning_rate: ClassVar[float] = 1e-2

    def start(self, model: Model, seed: int) -> tuple[Model, Parameters]:
        if not (scans := scans_of(init_state(model, capacity=1))):
            raise ValueError("this model has only attention layers, so it has no recurrent state to tune")
        return model, {str(layer): scan for layer, scan in scans.items()}

    def apply(self, model: Model, trained: Parameters, capacity: int) -> tuple[Model, State]:
        def restarting(layer: int, block: Block) -> Block:
            return map_nodes(lambda ssm: _RestartingSSM(**vars(ssm), start=trained[str(layer)]), block, SSM)

        blocks = tuple(restarting(*each) for each in enumerate(model.blocks))
        return dataclasses.replace(model, blocks=blocks), self._state(model, trained, capacity)

    def check_destination(self, path: Path) -> None:
        check_destination(path)

    def save(self, path: Path, model: Model, trained: Parameters) -> None:
        save_state(path, model, self._state(model, trained, None))

    def _state(self, model: Model, trained: Parameters, capacity: int | None) -> State:
        scans = {int(layer): scan for layer, scan in trained.items()}
        return with_scans(init_state(model, capacity=capacity), scans)


Method = Lora | StartingState


@pytree
class _RestartingSSM(SSM):
    """A packed document begins at `start`, where the kernel begins it at zero.

    The recurrence is linear in S, so the difference is `start` times the decay since the document began.
    """

    start: Float[Array, "H P N"] = dataclasses.field(kw_only=True)

    def scan(
        self,
        state: Array,
        inputs: Streams,
        gate: Array | None,
        segments: Segments,
        decay: Array | None = None,
    ) -> Result:
        assert gate is not None
        assert segments.starts is not None
        _, dt, _, c = inputs
        end, y = super().scan(state, inputs, gate, segments)
        elapsed = _sums_since(segments.starts, zero_padding(delta_of(self.dt_bias, dt), segments.length))
        left = jnp.exp(log_decay(self.a, elapsed)).reshape(*dt.shape, -1)
        left = where_tokens(segments.firsts() != CONTINUED, left)  # `state` has the first document's share
        c = jnp.repeat(c, self.num_heads // self.num_groups, axis=1)
        read = einsum("hpn,thn->thp", self.start, left * c)
        return end + left[-1][:, None] * self.start, y + read * jax.nn.silu(gate)


def _sums_since(starts: Array, x: Float[Array, "T H"]) -> Float[Array, "T H"]:
    """Give running sums that begin again at each start. Differences of one sum would lose small terms."""

    def add(total: Array, token: tuple[Array, Array]) -> tuple[Array, Array]:
        total = jnp.where(token[0], 0, total) + token[1]
        return total, total

    return lax.scan(add, jnp.zeros_like(x[0]), (starts, x))[1]
