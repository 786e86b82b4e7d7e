"""The programs that take a packed step. D replicas, T tokens, K pieces, N pages, L draws."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jssm.engine.drawing import Draw, Drawn, Needs, Sampler, caught_up, choose, from_words
from jssm.engine.pool import Pool
from jssm.kernels.pieces import NOBODY, PageTable, Pieces, each_piece
from jssm.kernels.sampling import ALL_STAGES
from jssm.kernels.shapes import pad_to_multiple, where_tokens
from jssm.kernels.softmax import log_probability
from jssm.layers.attention import Attention
from jssm.layers.base import Mixer, MixerState, Norm, Stream
from jssm.layers.experts import Experts
from jssm.layers.feed_forward import FeedForward
from jssm.layers.limited import LimitedMamba2
from jssm.layers.mamba1 import Mamba1
from jssm.layers.mamba2 import Mamba2
from jssm.layers.parallel import Parallel
from jssm.layers.plamo2 import Plamo2Mamba
from jssm.layers.recurrent import SSM, Conv1d
from jssm.model import Model
from jssm.programs import kept
from jssm.pytree import nodes_of, pytree, static
from jssm.sharding import constrain

BURST = 64
"""The most tokens that one call of `burst` gives a sequence."""

ROW, FIRST, LENGTH, POSITION, IS_NEW, LAGS, OLDEST_PAGE = range(7)
"""A line of the table of pieces. One that lags is the row's last draw, which the host has not yet seen."""

Table = Any  # an array, on the host or the device


@pytree
class Step:
    """What the host sends for a step.

    A place is a token, or T + k for the token before piece k. Any larger one is padding.
    """

    tokens: Int[Table, "D T"]
    pieces: Int[Table, "D K 7"]
    pages: Int[Table, "D N 3"]  # as `Seating` keeps them
    drawn_from: Int[Table, "D L"] | None  # the places that need logits
    reported: Int[Table, "D T"] | None  # the places whose last block's output is wanted
    singles: int = static()
    width: int = static()


@functools.partial(jax.jit, donate_argnames="pool")
def feed(
    model: Model, pool: Pool, sampler: Sampler, step: Step
) -> tuple[Pool, Float[Array, "D*L V"] | None, Float[Array, "D T d"] | None]:
    """Pass a step through the model. Give the logits to draw from, and the outputs to report."""
    if (replicas := len(step.tokens)) == 1:  # a reshape would make XLA copy the states
        pool, outputs = _feed_replica(
            model, pool, sampler.tokens, jax.tree.map(lambda x: x[0], step), sampler
        )
        drawn_from, reported = jax.tree.map(lambda x: x[None], outputs)
    else:
        own = jax.tree.map(lambda x: x.reshape(replicas, -1, *x.shape[1:]), (pool, sampler.tokens))
        (pool, last_drawn), step = constrain(model, (own, step), batched=True)
        pool, outputs = jax.vmap(_feed_replica, (None, 0, 0, 0, None))(model, pool, last_drawn, step, sampler)
        pool = jax.tree.map(lambda x: lax.collapse(x, 0, 2), pool)
        pool, (drawn_from, reported) = constrain(model, (pool, outputs), batched=True)
    return pool, None if drawn_from is None else model.logits(lax.collapse(drawn_from, 0, 2)), reported


def _feed_replica(
    model: Model, pool: Pool, last_drawn: Int[Array, " rows"], step: Step, sampler: Sampler
) -> tuple[Pool, Any]:
    rows, firsts, lengths, positions, is_new, lags, oldest = step.pieces.T
    steps, drawn, last = len(step.tokens), last_drawn[rows], pool.rows.last
    # A row that has just ended sits the step out, and so keeps its state.
    lengths = jnp.where((lags > 0) & sampler.is_end(drawn), 0, lengths)
    table = PageTable(oldest, *step.pages.T)
    pieces = Pieces(rows, firsts, lengths, positions, is_new > 0, table, step.singles, step.width)
    piece, _, is_real = pieces.locate(steps)
    tokens = jnp.where(lags[piece] > 0, drawn[piece], step.tokens)

    h = where_tokens(is_real, model.embed(tokens, jnp.int32(steps), last.dtype))
    state, h = _for_pieces(model, pieces).mix(pool.state, h, pieces)  # type: ignore[arg-type]

    places = jnp.concatenate([h, last[rows]])
    outputs = jax.tree.map(
        lambda x: places.at[x].get(mode="fill", fill_value=0), (step.drawn_from, step.reported)
    )
    last = last.at[jnp.where(lengths > 0, rows, len(last))].set(h[firsts + lengths - 1], mode="drop")
    return Pool.of(state, last), outputs


@functools.partial(jax.jit, static_argnames=("widest", "only"), donate_argnames=("pool", "sampler"))
@kept
def burst(
    model: Model,
    pool: Pool,
    sampler: Sampler,
    step: Step,
    words: Array,
    turns: Array,
    widest: int,
    only: Needs | None = None,
) -> tuple[Pool, Sampler, Drawn, Array, Float[Array, "D widest d"]]:
    """Feed and draw in one program, for a CPU. Give each turn's draws, their count, and what to report.

    A step whose pieces are one token and one draw each may take several `turns`, until one of them ends.
    What is reported has one shape whatever the step's, so that it needs only one more program.
    It branches on what the draws need, unless it is told the `only` needs: that compiles in half the time.
    """
    Carry = tuple[Array, Pool, Sampler, Step, Draw, Drawn, Array]

    def goes_on(carry: Carry) -> Array:
        turn, _, sampler, _, draws, *_ = carry
        has_ended = ((draws.row != NOBODY) & sampler.is_end(sampler.tokens[draws.row])).any()
        return (turn < turns) & ~(has_ended & (turn > 0))

    def advance(carry: Carry) -> Carry:
        turn, pool, sampler, step, draws, made, _ = carry
        pool, logits, reported = feed(model, pool, sampler, step)
        draws = caught_up(sampler, draws)
        sampler, drawn = choose(sampler, draws, logits, needs)
        pieces = step.pieces.at[..., POSITION].add(1).at[..., LAGS].set(1)
        draws = draws._replace(lags=~draws.lags, barred_for=draws.barred_for - 1)
        made = jax.tree.map(lambda each, new: each.at[turn].set(new), made, drawn)
        return turn + 1, pool, sampler, dataclasses.replace(step, pieces=pieces), draws, made, reported

    draws = from_words(words)
    needs = only or Needs(ALL_STAGES, draws.adjusts.any(), draws.ranks.any())
    made = Drawn.none((BURST, len(words)), model.vocabulary_size)
    made = made._replace(top=None) if needs.ranks is False else made
    reported = jnp.zeros((*step.tokens.shape, pool.rows.last.shape[1]), pool.rows.last.dtype)
    start = jnp.int32(0), pool, sampler, step, draws, made, reported
    turns, pool, sampler, _, _, made, reported = lax.while_loop(goes_on, advance, start)
    return pool, sampler, made, turns, pad_to_multiple(reported, 1, widest)


@jax.jit
def score(
    model: Model, reported: Float[Array, "D T d"], first: Int[Array, ""], targets: Int[Array, "D rows"]
) -> tuple[Float[Array, "D rows"], Bool[Array, "D rows"]]:
    """Give the log-probability of each target from place `first` on, and say whether it is the likeliest."""

    def one(reported: Array, targets: Array) -> tuple[Array, Array]:
        h = reported.at[first + jnp.arange(len(targets), dtype=jnp.int32)].get(mode="fill", fill_value=0)
        logprobs, summary = log_probability(model.logits(h), targets)
        return logprobs, summary.likeliest == targets

    return jax.vmap(one)(*constrain(model, (reported, targets), batched=True))


normalize = jax.jit(Norm.__call__)


@pytree
class _EachPiece:
    """A mixer that runs whole on one piece at a time, under `vmap`."""

    mixer: Mixer

    def init_state(self, capacity: int | None, dtype: DTypeLike) -> MixerState:
        return self.mixer.init_state(capacity, dtype)

    def __call__(self, pool: MixerState, u: Stream, pieces: Any) -> tuple[MixerState, Stream]:
        return each_piece(self.mixer, pool, u, pieces, self.init_state(1, u.dtype))


RECURRENT, OTHERS = (Mamba1, Mamba2, LimitedMamba2, Plamo2Mamba), (Attention, FeedForward, Experts)
"""The mixers that take `Pieces`."""


def _for_pieces(model: Model, pieces: Pieces) -> Model:
    """Wrap each mixer that is not jssm's own, and so knows only `Segments`.

    In a step of singles alone, wrap the recurrent ones too: an accelerator fuses their one-token path.
    """
    as_they_are = OTHERS if type(model) is Model and not pieces.has_lanes else RECURRENT + OTHERS

    def adapted(mixer: Mixer) -> Mixer:
        if isinstance(mixer, Parallel):
            return Parallel(adapted(mixer.first), adapted(mixer.second))
        return mixer if type(mixer) in as_they_are or nodes_of(mixer, Attention) else _EachPiece(mixer)

    blocks = (dataclasses.replace(block, mixer=adapted(block.mixer)) for block in model.blocks)
    return dataclasses.replace(model, blocks=tuple(blocks))


def has_kernels_for_pieces(model: Model) -> bool:
    """Say whether the CPU's kernels take every state of this model where it lies in the pool."""
    mixers = [block.mixer for block in model.blocks]
    mixers = [part for each in mixers for part in (vars(each).values() if type(each) is Parallel else [each])]
    if type(model) is not Model or any(type(mixer) not in RECURRENT + OTHERS for mixer in mixers):
        return False
    from jssm.kernels.cpu import coverage
    from jssm.kernels.cpu.runtime import registry

    return (
        registry.is_available()
        and all(
            coverage.covers_convolution(each.kernel_size, each.sizes) for each in nodes_of(mixers, Conv1d)
        )
        and all(
            coverage.covers_scan(ssm.num_heads, ssm.head_dim, ssm.state_size, ssm.num_groups, ssm.a.ndim == 1)
            for ssm in nodes_of(mixers, SSM)
        )
        and all(coverage.covers_attention(each.head_dim) for each in nodes_of(mixers, Attention))
    )
