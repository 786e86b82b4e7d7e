"""Text in, text out."""

import collections
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jssm.architectures import load
from jssm.errors import ModelError
from jssm.formats.sources import Source
from jssm.formats.states import Snapshot, load_snapshot
from jssm.inference import feeding
from jssm.inference.budget import Budget
from jssm.inference.requests import Completion, Job, Prompt, Request, Score, Settings
from jssm.inference.scheduler import Scheduler, room
from jssm.inference.scoring import score_each
from jssm.model import Model
from jssm.states import caches_of, check_state
from jssm.text import Tokenizer

NOT_FINITE = "the model gave logits that are not finite: its weights are probably damaged"


class Engine:
    """A model with its tokenizer, and a scheduler for many prompts.

    `batch_size` is the most sequences to decode at once; by default, what is fastest and fits in memory.
    `prefix_memory` is the bytes that the states of shared prefixes may take; 0 turns sharing off.
    `speculate` drafts tokens from a lone sequence's own text, which is faster where that repeats.
    Other keyword arguments go to `load`. `counts` adds up the tokens that the engine has handled.
    """

    def __init__(
        self,
        source: Source | Model,
        *,
        batch_size: int | None = None,
        prefix_memory: int | None = None,
        speculate: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(source, Model) and options:
            raise TypeError(f"{', '.join(options)} cannot apply to a model that is already loaded")
        self.model: Model = source if isinstance(source, Model) else load(source, **options)
        self.counts: collections.Counter[str] = collections.Counter()
        self._budget, self._speculate = Budget(self.model, batch_size, prefix_memory), speculate

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.origin.metadata)

    def generate(
        self, prompts: Iterable[Prompt | Request], max_new_tokens: int = 128, **settings: Any
    ) -> list[Completion]:
        """One completion for each prompt, in order.

        Each depends only on its own prompt and settings, so several samples of one prompt need several seeds.
        """
        settings = self._with_snapshot(settings | {"max_new_tokens": max_new_tokens})
        jobs = [self.prepare(prompt, **settings) for prompt in _several(prompts)]
        # Long answers go first, so that the batch does not end with one of them alone.
        order = sorted(range(len(jobs)), key=lambda i: -jobs[i].settings.max_new_tokens)
        parts: list[list[Completion]] = [[] for _ in jobs]
        for index, part in self.run(jobs[i] for i in order):
            parts[order[index]].append(_finite(part))
        return list(map(Completion.join, parts))

    def stream(
        self, prompt: Prompt | Request, max_new_tokens: int = 128, **settings: Any
    ) -> Iterator[Completion]:
        """One completion in parts, as it is made."""
        job = self.prepare(prompt, max_new_tokens=max_new_tokens, **settings)
        return (_finite(part) for _, part in self.run([job]))

    def run(
        self, prompts: Iterable[Prompt | Request | Job], **settings: Any
    ) -> Iterator[tuple[int, Completion]]:
        """The parts of all completions as they are made, each with its prompt's index.

        Prompts are taken as they are needed, so there may be any number of them.
        """
        settings = self._with_snapshot(settings)
        jobs = (
            each if isinstance(each, Job) else self.prepare(each, **settings) for each in _several(prompts)
        )
        return Scheduler(self.model, self.tokenizer, self._budget, jobs, self.counts, self._speculate).run()

    def score(self, texts: Iterable[Prompt], contexts: Iterable[Prompt] | None = None) -> list[Score]:
        """The log-probabilities of each text's tokens, given its context if there is one."""
        texts = list(_several(texts))
        if isinstance(contexts, str | Mapping | None) or _is_chat(contexts):
            contexts = [contexts] * len(texts)  # type: ignore[list-item]
        if len(contexts := list(contexts)) != len(texts):
            raise ValueError(f"there are {len(texts)} texts, but {len(contexts)} contexts")
        scores = list(self.run_scores(list(map(self.prepare_score, texts, contexts))))
        if any(np.isnan(score.logprob) for score in scores):
            raise ModelError(NOT_FINITE)
        pairs = zip(scores, texts, strict=True)
        return [
            dataclasses.replace(score, text=text) if isinstance(text, str) else score for score, text in pairs
        ]

    def run_scores(self, jobs: Iterable[Job]) -> Iterator[Score]:
        """Scores for any number of jobs from `prepare_score`, in order."""
        return score_each(self.model, self.tokenizer, self._budget, jobs, self.counts)

    def prepare(self, prompt: Prompt | Request, /, **settings: Any) -> Job:
        """Check and tokenize a request for `run`."""
        if isinstance(prompt, Request):
            settings, prompt = settings | prompt.settings, prompt.prompt
        settings = self._with_snapshot(settings)
        start, before = settings.pop("state", None), 0
        if start is None:
            tokens = self._tokens(prompt)
            if not len(tokens) and self.tokenizer.bos_id is None:
                raise ValueError("the prompt is empty, and this model has no BOS token to start from")
            tokens = tokens if len(tokens) else np.array([self.tokenizer.bos_id], np.int32)
        else:
            tokens = self._tokens_after(start, prompt)
            before = max((int(np.max(cache.position)) for cache in caches_of(start.state)[:1]), default=0)
        job = Job(tokens, Settings.of(**settings), start, before, max(len(tokens) - 1, 0))
        self._budget.require_room(room(job))
        return job

    def prepare_score(self, text: Prompt, context: Prompt | None = None) -> Job:
        """Strings are tokenized together. A token that spans the join counts as the text's."""
        if context is None:
            tokens, given = self._tokens(text), 0
        elif isinstance(context, str) and isinstance(text, str):
            tokens = self._tokens(context + text)
            given = int(
                np.cumprod([x == y for x, y in zip(self._tokens(context), tokens, strict=False)]).sum()
            )
        else:
            first = self._tokens(context)
            tokens, given = np.concatenate([first, self._tokens(text, continues=True)]), len(first)
        if context is not None and not given and self.tokenizer.bos_id is not None:
            tokens = np.insert(tokens, 0, self.tokenizer.bos_id)  # so that the first token is scored too
        self._budget.require_room(len(tokens))
        return Job(tokens, context=max(given - 1, 0))

    def _tokens(self, prompt: Any, continues: bool = False) -> np.ndarray:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode_more(prompt) if continues else self.tokenizer.encode(prompt)
        elif _is_chat(prompt):
            prompt = self.tokenizer.encode_chat(prompt)
        elif np.ndim(prompt) != 1:
            raise TypeError(
                f"each prompt must be a string, or a list of token ids or of messages, not {prompt!r:.40}"
                " (one prompt of ids is [[1, 2]])"
            )
        return feeding.checked_tokens(self.model, prompt, ndim=1)

    def _tokens_after(self, start: Snapshot, prompt: Prompt) -> np.ndarray:
        tokens = self._tokens(prompt, continues=True)
        if _is_chat(prompt):
            if not np.array_equal(tokens[: len(start.tokens)], start.tokens):
                raise ValueError("these messages do not start with the text that the state was saved after")
            tokens = tokens[len(start.tokens) :]
        if not len(tokens) and start.logits is None:
            raise ValueError(
                "the prompt is empty, and this state does not say what comes next: give some text"
            )
        return tokens

    def _with_snapshot(self, settings: dict[str, Any]) -> dict[str, Any]:
        """`state` may be a file, a state or a snapshot."""
        if (start := settings.get("state")) is None:
            return dict(settings)
        if isinstance(start, str | os.PathLike):
            start = load_snapshot(start, self.model)
        start = Snapshot.of(start, self.model)
        check_state(self.model, start.state, dtype=np.float32)
        return settings | {"state": start}


def _finite(part: Completion) -> Completion:
    if part.stopped == "error":
        raise ModelError(NOT_FINITE)
    return part


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt[:1])


def _several(prompts: Any) -> Iterable[Any]:
    if isinstance(prompts, Mapping):
        raise TypeError(
            "expected prompts, not a dict: put a chat message in a list, and settings in a Request"
        )
    return [prompts] if isinstance(prompts, str | Request) or _is_chat(prompts) else prompts
