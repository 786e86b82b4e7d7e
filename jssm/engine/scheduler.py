"""Continuous batching: a finished sequence's row goes to the next prompt at once."""

import collections
import dataclasses
import functools
import itertools
import operator
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jssm.calls import step
from jssm.engine.batch import Batch
from jssm.engine.budget import Budget, power_of_two
from jssm.engine.decoding import BURST, DecodeState, SampledTokens, choose_first, decode, decode_queued
from jssm.engine.outputs import Output
from jssm.engine.prompts import Queue
from jssm.engine.requests import Completion, Job
from jssm.engine.speculation import Lookup, speculate
from jssm.formats.states import Snapshot
from jssm.kernels.choice import current_forms
from jssm.kernels.sampling import ALL_STAGES, Stages
from jssm.machine import agreed, to_host
from jssm.model import Model, State
from jssm.text.decoding import Detokenizer

BURST_SECONDS = 0.05
"""How long the device decodes before it reports back."""

HORIZON = 1024
"""New tokens that a cache has room for. It grows with the text, so a generous limit costs nothing."""

Parts = Iterator[tuple[int, Completion]]


class _Read(NamedTuple):
    """A prompt whose state the queue holds, until the last of its samples has a row."""

    index: int  # type: ignore[assignment]
    job: Job
    logits: Any
    sample: int = 0  # the next


class Scheduler:
    """One run over some jobs. `counts` gains what the run has done."""

    def __init__(
        self,
        model: Model,
        tokenizer: Detokenizer,
        budget: Budget,
        jobs: Iterable[Job],
        counts: collections.Counter[str],
        speculates: bool,
    ) -> None:
        self._model, self._tokenizer, self._budget, self._counts = model, tokenizer, budget, counts
        self._queue, self._batch, self._indices = Queue(model, budget, jobs), Batch(model), itertools.count()
        self._ends: Any = np.isin(np.arange(model.vocabulary_size), list(tokenizer.end_ids))
        self._speculates, self._steps = speculates, 1
        self._read: _Read | None = None
        self._lookup: tuple[Output, Lookup] | None = None

    def run(self) -> Parts:
        self._ends = jax.device_put(self._ends)  # under the mesh that the run has
        while self._read or self._queue or self._batch.taken:
            yield from self._admit() if self._make_room() else self._advance()

    def _make_room(self) -> bool:
        """Size the batch for the sequences in it and, if the next one can join them, for that too."""
        outputs = list(self._batch.taken.values())
        job = self._read.job if self._read else next(iter(self._queue), None)
        waiting = self._queue.samples + (self._read.job.settings.n - self._read.sample if self._read else 0)
        tokens = max((room(output.job, len(output.tokens)) for output in outputs), default=0)
        capacity = self._capacity(max(tokens, room(job)) if job else tokens)
        joins = job is not None and len(outputs) < self._budget.rows(capacity)
        capacity = capacity if joins else self._capacity(tokens)
        wanted = min(power_of_two(len(outputs) + waiting), self._budget.rows(capacity))
        self._batch.resize(max(wanted, min(power_of_two(len(outputs)), len(self._batch.owners))), capacity)
        return joins

    def _capacity(self, tokens: int) -> int:
        """A change compiles every program again, so it provides for all waiting jobs if memory allows."""
        budget, capacity = self._budget, self._batch.capacity
        if (needed := budget.capacity(tokens)) > capacity:
            capacity = budget.capacity(max([tokens, *map(room, self._queue)]))
        return capacity if budget.rows(capacity) == budget.rows(needed) else needed

    def _read_next(self) -> _Read:
        job = next(iter(self._queue))
        logits = job.start and job.start.logits
        for bucket in self._queue.read_next(self._batch.capacity):
            self._counts["prompt tokens fed"] += bucket.length
        if len(job.tokens):
            logits = self._model.logits(bucket.last)
        self._counts["prompt tokens"] += len(job.tokens)
        return _Read(next(self._indices), job, logits)

    def _admit(self) -> Parts:
        """Start the next sample."""
        index, asked, logits, sample = read = self._read or self._read_next()
        self._read = read._replace(sample=sample + 1) if sample + 1 < asked.settings.n else None
        output = Output(
            index, sample, job := asked.of_sample(sample), self._tokenizer, self._model.max_length
        )
        start = DecodeState.after(job, len(self._ends), self._tokenizer.end_ids)
        decode_state, sampled = choose_first(start, logits, self._stages([output]) or ALL_STAGES)
        (part,) = self._parts({0: output}, sampled)
        if not output.stopped:
            self._batch.put(output, self._queue.state_with(self._batch.capacity), decode_state)
        elif job.settings.keep_state:
            part = self._with_state(part, output, jax.tree.map(jax.numpy.copy, self._queue.state), logits)
        yield output.index, part

    def _advance(self) -> Parts:
        batch, outputs = self._batch, self._batch.taken
        # A state that is to be kept must not run past a stop string.
        kept = any(each.job.settings.keep_state and each.job.settings.stop for each in outputs.values())
        most = 1 if kept else min(each.remaining for each in outputs.values())
        lookup = self._lookup_for(outputs[0]) if self._speculates and len(batch.owners) == 1 else None
        if lookup and (draft := lookup.draft(most - 1)):
            batch.state, batch.decode_state, sampled = speculate(
                self._model,
                batch.state,
                batch.decode_state,
                self._ends,
                draft,
                self._stages(outputs.values()),
            )
            self._counts.update({"drafted tokens": len(draft), "accepted tokens": int(sampled.steps) - 1})
        else:
            sampled = self._decode(min(most, 4) if lookup and lookup.confidence > 0.5 else most)

        for (row, output), part in zip(outputs.items(), self._parts(outputs, sampled), strict=True):
            if lookup:
                lookup.extend(part.tokens)
            if output.stopped:
                batch.owners[row] = None
                if output.job.settings.keep_state:
                    part = self._with_state(part, output, batch.state_in(row), None)
            yield output.index, part

    def _decode(self, most: int) -> SampledTokens:
        batch, started = self._batch, time.perf_counter()
        live = np.array([owner is not None for owner in batch.owners])
        stages = self._stages(batch.taken.values())
        loop = decode if stages is None else functools.partial(decode_queued, stages=stages)
        batch.state, batch.decode_state, sampled = loop(
            self._model, batch.state, batch.decode_state, live, self._ends, min(most, self._steps)
        )
        self._steps = int(
            np.clip(int(sampled.steps) * BURST_SECONDS / agreed(time.perf_counter() - started) + 1, 1, BURST)
        )
        return sampled

    def _stages(self, outputs: Iterable[Output]) -> Stages | None:
        """Tell an accelerator which stages of sampling some rows use. A CPU branches, and needs none."""
        if self._budget.platform == "cpu" and current_forms.value in ("tuned", "plain"):
            return None
        return Stages.used_by(each.job.settings.sampling for each in outputs)

    def _lookup_for(self, output: Output) -> Lookup:
        if self._lookup is None or self._lookup[0] is not output:
            self._lookup = output, Lookup([*output.job.history.tolist(), *output.tokens])
        return self._lookup[1]

    def _parts(self, outputs: dict[int, Output], sampled: SampledTokens) -> list[Completion]:
        draws, steps = to_host(sampled.draws), int(sampled.steps)
        parts = [
            output.add(jax.tree.map(operator.itemgetter((slice(steps), row)), draws))
            for row, output in outputs.items()
        ]
        self._counts["new tokens"] += sum(len(part.tokens) for part in parts)
        return parts

    def _with_state(self, part: Completion, output: Output, state: State, logits: Any) -> Completion:
        """Give the state after exactly the tokens of the completion."""
        if output.stopped == "error":
            return part
        if output.tokens and output.stopped != "end":
            state, logits = step(self._model, state, output.tokens[-1])
        tokens = np.concatenate([output.job.history, np.array(output.tokens, np.int32)])
        snapshot = Snapshot(state, tokens, to_host(logits), self._model, output.job.seed)
        return dataclasses.replace(part, state=snapshot)


def room(job: Job, made: int = 0) -> int:
    """Count the tokens of attention cache for a job that has `made` so many."""
    return (
        job.before
        + len(job.tokens)
        + min(job.settings.max_new_tokens, (made // HORIZON + 1) * HORIZON + BURST)
    )
