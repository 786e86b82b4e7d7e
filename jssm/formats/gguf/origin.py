"""What a model remembers of its file: the keys, the vocabulary, and the name of each tensor."""

import dataclasses
import functools

import jax
import numpy as np
import xxhash
from jax.tree_util import PyTreeDef

from jssm.formats.gguf.checkpoint import Checkpoint, Placeholder
from jssm.formats.gguf.reader import Metadata
from jssm.formats.gguf.weights import is_matrix, placeholder_of
from jssm.kernels import Matrix
from jssm.layers.linear import Linear
from jssm.model import Model
from jssm.pytree import nodes_of

TENSORS = "the list of tensors"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """It equals every other, so that models of one shape share a tree structure and compiled programs.

    A compiled function therefore returns the origin of the first such model that it saw. So an origin notes
    the keys in which the others that it met differ, and after a trace it does not vouch for those.
    """

    metadata: Metadata
    placeholders: tuple[Placeholder, ...]  # in the order of the model's leaves
    projections: tuple[str, ...]  # the name of each `Linear`'s weight
    structure: PyTreeDef
    left_out: frozenset[str]  # the file's tensors that were not loaded
    adapted_norms: frozenset[str] = frozenset()
    disputed: set[str] = dataclasses.field(default_factory=set)
    was_traced: bool = False

    @classmethod
    def of(cls, model: Model, file: Checkpoint) -> "Origin":
        leaves, structure = jax.tree.flatten(model, is_matrix)
        names = tuple(placeholder_of(linear.weight).name for linear in nodes_of(model, Linear))
        return cls(
            file.metadata, tuple(map(placeholder_of, leaves)), names, structure, frozenset(file.left_out)
        )

    @functools.cached_property
    def after_tracing(self) -> "Origin":
        return self if self.was_traced else dataclasses.replace(self, was_traced=True)

    def __repr__(self) -> str:
        return "Origin(...)"  # with no address, so that like trees print alike in every process

    def __hash__(self) -> int:
        return hash(None)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Origin) and other.disputed is not self.disputed:
            differing = {key for key, _ in self._digests ^ other._digests}
            for one, another in ((self, other), (other, self)):
                one.disputed.update(differing, another.disputed if another.was_traced else ())
        return other is None or isinstance(other, Origin)

    @functools.cached_property
    def _digests(self) -> frozenset[tuple[str, int]]:
        tensors = [each.name for each in self.placeholders], sorted(self.adapted_norms)
        values = self.metadata.values | {TENSORS: tensors}
        return frozenset(
            (key, xxhash.xxh3_64_intdigest(ascii(value).encode())) for key, value in values.items()
        )

    def vouched(self, *needed: str) -> Metadata:
        """Give the keys that are surely this model's. All that start with a `needed` prefix must be."""
        doubtful = sorted(self.disputed) if self.was_traced else []
        if lacking := [key for key in doubtful if key.startswith(needed)]:
            raise ValueError(
                f"this model came out of a traced function, and models of its shape that differ in "
                f"{lacking[0]} are in use, so its file is not known: say which with "
                "dataclasses.replace(model, origin=loaded.origin), or give Engine a tokenizer"
            )
        return self.metadata.updated(dict.fromkeys(doubtful))

    @property
    def arithmetic_keys(self) -> tuple[str, ...]:
        """Give the prefixes of the keys that describe the layers."""
        return "general.architecture", f"{self.metadata.values['general.architecture']}.", TENSORS


def origin_of(model: Model) -> Origin:
    if model.origin is None:
        raise ValueError("this model did not come from load, so it has no keys or vocabulary")
    return model.origin


def tensors_of(model: Model) -> dict[str, Matrix | np.ndarray]:
    """Give the tensors, by name, of a model that has no adapters."""
    origin = origin_of(model)
    leaves, structure = jax.tree.flatten(
        dataclasses.replace(model, origin=None, chunk=Model.chunk, recompute=Model.recompute), is_matrix
    )
    shapes = [each.shape for each in origin.placeholders]
    if origin.structure != structure or [leaf.shape for leaf in leaves] != shapes:
        raise ValueError(
            "only weights may change before a model or its state is saved: not its layers, shapes or edits"
        )
    return {each.name: leaf for each, leaf in zip(origin.placeholders, leaves, strict=True)}
