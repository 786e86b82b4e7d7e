"""Running one of a model's own blocks, with each watched layer swapped for one that shows its sites."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jssm.analysis.pattern import with_pattern
from jssm.analysis.probe import Probe
from jssm.analysis.sites import (
    ATTENTION_SITES,
    BLOCK_SITES,
    CONV_SITES,
    EXPERT_SITES,
    RECURRENT_SITES,
    SCAN_SITES,
    Editing,
    Recording,
)
from jssm.kernels.pieces import Pieces, each_piece
from jssm.kernels.segments import Segments
from jssm.kernels.selective_scan import Result, State, Streams
from jssm.layers.attention import Attention
from jssm.layers.base import Mixer, MixerState, Stream
from jssm.layers.experts import Experts, Router
from jssm.layers.feed_forward import FeedForward, Multiply
from jssm.layers.recurrent import SSM, Conv1d, Histories, Recurrent
from jssm.model import Block, recomputed
from jssm.pytree import map_nodes, nodes_of, pytree, static


def ssm_in(block: Block) -> SSM | None:
    return next(iter(nodes_of(block, SSM)), None)


def sites_of(block: Block) -> tuple[str, ...]:
    """List the sites that a block has."""
    mixer = block.mixer
    dense = mixer.shared if isinstance(mixer, Experts) else mixer
    groups = {
        RECURRENT_SITES: ssm_in(block),
        ATTENTION_SITES: nodes_of(mixer, Attention),
        ("units",): nodes_of(dense, FeedForward),
        EXPERT_SITES: isinstance(mixer, Experts),
        BLOCK_SITES: True,
    }
    return tuple(site for sites, found in groups.items() if found for site in sites)


@functools.partial(jax.jit, static_argnames="recompute")  # so that like blocks are traced and lowered once
def probe_block(recompute: bool | None, *operands: Any) -> tuple[MixerState, Stream, dict[str, Array]]:
    """Run `_apply`, which a backward pass repeats as `Model.recompute` says."""
    return recomputed(_apply, recompute)(*operands)


def _apply(
    block: Block,
    records: tuple[Recording, ...],
    edits: tuple[Editing, ...],
    state: MixerState,
    h: Stream,
    segments: Segments,
    positions: Int[Array, " T"],
) -> tuple[MixerState, Stream, dict[str, Array]]:
    """Give what the block gives for the tokens at these positions, and what was recorded.

    With `Pieces` for its segments, it can only edit.
    """
    length = jnp.int32(len(h)) if isinstance(segments, Pieces) else segments.length
    probe = Probe(records, edits, positions, length)
    probed = dataclasses.replace(block, mixer=_Output(_probed(block.mixer, probe), probe, "output"))  # type: ignore[arg-type]
    state, h = probed.apply(state, h, segments)
    return state, probe.visit("residual", h), probe.kept


def _probed(mixer: Mixer, probe: Probe) -> Mixer:
    def swapped[T](tree: T, kind: type, probed: type, **fields: str) -> T:
        return map_nodes(lambda layer: probed(**vars(layer), probe=probe, **fields), tree, kind)

    if isinstance(mixer, Experts):
        return dataclasses.replace(
            mixer,
            router=swapped(mixer.router, Router, _Router),
            routed=swapped(mixer.routed, FeedForward, _FeedForward, site="expert_units"),
            shared=swapped(mixer.shared, FeedForward, _FeedForward, site="units"),
        )
    if probe.watches(*CONV_SITES, *SCAN_SITES):  # otherwise a kernel may fuse the two
        mixer = swapped(swapped(mixer, SSM, _SSM), Conv1d, _Conv1d)
    mixer = swapped(swapped(mixer, Attention, _Attention), FeedForward, _FeedForward, site="units")
    mixer = map_nodes(lambda branch: _Output(branch, probe, "ssm_output"), mixer, Recurrent)
    return map_nodes(lambda branch: _Output(branch, probe, "attention_output"), mixer, Attention)


@pytree
class _Output:
    mixer: Any
    probe: Probe = static()
    site: str = static()

    def __call__(self, state: MixerState, u: Stream, segments: Segments) -> tuple[MixerState, Stream]:
        state, y = self.mixer(state, u, segments)
        return state, self.probe.visit(self.site, y)


@pytree
class _Conv1d(Conv1d):
    probe: Probe = static(kw_only=True)

    def __call__(
        self, state: Histories, streams: tuple[Array, ...], segments: Segments | Pieces
    ) -> tuple[Histories, tuple[Array, ...]]:
        state, streams = super().__call__(state, self._visit("conv_input", streams), segments)
        return state, self._visit("conv_output", streams)

    def _visit(self, site: str, streams: tuple[Array, ...]) -> tuple[Array, ...]:
        """Show the channels of all streams as one vector, in the order of the taps."""
        if not self.probe.watches(site):
            return streams
        channels = self.probe.visit(site, jnp.concatenate(streams, axis=1))
        return tuple(jnp.split(channels, list(itertools.accumulate(self.sizes[:-1])), axis=1))


@pytree
class _SSM(SSM):
    probe: Probe = static(kw_only=True)

    def scan(
        self,
        state: State,
        inputs: Streams,
        gate: Array | None,
        segments: Segments,
        decay: Array | None = None,
    ) -> Result:
        assert gate is not None
        return self.probe.scan(self, super().scan, state, inputs, gate, segments)

    def scan_pieces(self, pool: Array, inputs: Streams, gate: Array, pieces: Pieces) -> Result:
        def advance(state: State, streams: tuple[Streams, Array, Array], segments: Segments) -> Result:
            inputs, gate, positions = streams
            probe = dataclasses.replace(self.probe, positions=positions, length=segments.length)
            return dataclasses.replace(self, probe=probe).scan(state, inputs, gate, segments)

        return each_piece(advance, pool, (inputs, gate, self.probe.positions), pieces)


@pytree
class _Attention(Attention):
    probe: Probe = static(kw_only=True)

    def attend(
        self, cache: Any, q: Array, k: Array, v: Array, segments: Segments | Pieces
    ) -> tuple[Any, Array]:
        q, k, v = map(self.probe.visit, "qkv", (q, k, v))
        new_cache, y = super().attend(cache, q, k, v, segments)
        if self.probe.watches("pattern"):
            if isinstance(segments, Pieces):
                raise ValueError("Engine's cache is paged, so it cannot edit a pattern: use step, or edit q")
            y = with_pattern(self.probe, cache, (q * self.scale, k, v), segments, y)
        return new_cache, self.probe.visit("heads", y)


@pytree
class _FeedForward(FeedForward):
    probe: Probe = static(kw_only=True)
    site: str = static(kw_only=True)

    def units(self, u: Array, multiply: Multiply) -> Array:
        if self.site == "expert_units" and self.probe.watches(self.site) and self.down.weight.shards > 1:
            raise ValueError("the site expert_units needs a mesh that does not divide the experts")
        return self.probe.visit(self.site, super().units(u, multiply))


@pytree
class _Router(Router):
    probe: Probe = static(kw_only=True)

    def logits(self, u: Stream) -> Array:
        return self.probe.visit("router", super().logits(u))

    def __call__(self, u: Stream) -> tuple[Array, Array]:
        chosen, weights = super().__call__(u)
        return self.probe.visit("experts", chosen), self.probe.visit("expert_weights", weights)
