"""Text in, text out."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Unpack, cast

import jax
import numpy as np

from jssm.architectures import load
from jssm.checks import checked_tokens
from jssm.engine.budget import Budget
from jssm.engine.driver import Driver
from jssm.engine.encoding import PromptEncoder, is_chat, several
from jssm.engine.options import CompletionSettings, DrawSettings, FramingSettings
from jssm.engine.outputs import NOT_FINITE
from jssm.engine.repeats import Repeats
from jssm.engine.requests import (
    BAD_REQUEST,
    FRAMING,
    Completion,
    Framing,
    Job,
    Prompt,
    Request,
    Result,
    Score,
    Settings,
    joined,
    overridden,
    require_known,
)
from jssm.engine.scheduler import Scheduler
from jssm.engine.snapshots import resuming, with_snapshot
from jssm.errors import ModelError
from jssm.forks import require_own_runtime
from jssm.formats.gguf.origin import origin_of
from jssm.formats.sources import Source
from jssm.formats.states import Snapshot
from jssm.kernels.partitioning import DATA, MODEL
from jssm.machine import to_device, to_host
from jssm.model import Model, past_max_length
from jssm.sharding import on_auto_mesh
from jssm.states import check_state
from jssm.text import Tokenizer
from jssm.text.decoding import Detokenizer

POOLINGS = "last", "mean"

_making_driver = threading.Lock()


class Engine:
    """A model with its tokenizer, and one scheduler for all requests, which any threads may share.

    `batch_size` is the most sequences to decode at once; by default, what is fastest and fits in memory.
    `prefix_memory` is the bytes that the states of shared prefixes may take; 0 turns sharing off.
    `speculate` drafts tokens from a lone sequence's own text, which is faster where that repeats.
    `chat_template` is the text of a Jinja template, to use in place of the file's.
    `tokenizer`, from `load_tokenizer`, takes the place of the file's vocabulary and template.
    Other keyword arguments go to `load`. `counts` adds up the engine's tokens and steps.
    """

    def __init__(
        self,
        source: Source | Model,
        *,
        batch_size: int | None = None,
        prefix_memory: int | None = None,
        speculate: bool = False,
        chat_template: str | None = None,
        tokenizer: Tokenizer | None = None,
        **options: Any,
    ) -> None:
        if isinstance(source, Model) and options:
            raise TypeError(f"{', '.join(options)} cannot apply to a model that is already loaded")
        if not isinstance(tokenizer, Tokenizer | None):
            raise TypeError(
                f"tokenizer must come from jssm.load_tokenizer, not be a {type(tokenizer).__name__}"
            )
        self.counts: collections.Counter[str] = collections.Counter()
        self._source, self._options, self._limits = source, options, (batch_size, prefix_memory)
        self._speculate, self._chat_template, self._given_tokenizer = speculate, chat_template, tokenizer
        _ = self._budget  # so that a bad file or setting fails here
        if tokenizer and (size := len(tokenizer.vocabulary.tokens)) > self.model.vocabulary_size:
            raise ValueError(
                f"the tokenizer has {size:,} tokens, and the model {self.model.vocabulary_size:,}"
            )

    def __getstate__(self) -> dict[str, Any]:
        """Weights go as NumPy arrays, which unpickle without JAX. A model on a mesh is loaded again."""
        made_again = "model", "tokenizer", "detokenizer", "_budget", "_shared"
        fields = {name: value for name, value in vars(self).items() if name not in made_again}
        if (mesh := self.model.mesh) and not isinstance(self._source, Model):
            return fields | {
                "_options": self._options | {"mesh": (mesh.shape.get(DATA, 1), mesh.shape.get(MODEL, 1))}
            }
        return fields | {"_source": to_host(self.model)}

    @functools.cached_property
    def model(self) -> Model:
        require_own_runtime()
        if not isinstance(self._source, Model):
            return load(self._source, **self._options)
        if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(self._source)):
            self._source = to_device(self._source)
        return self._source

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if given := self._given_tokenizer:
            return Tokenizer(given.vocabulary.metadata, self._chat_template) if self._chat_template else given
        needed = "tokenizer.ggml." if self._chat_template else "tokenizer."
        return Tokenizer(origin_of(self.model).vouched(needed), self._chat_template)

    @functools.cached_property
    def detokenizer(self) -> Detokenizer:
        """What spells tokens, even for a vocabulary that jssm cannot encode with."""
        if self._given_tokenizer or "tokenizer" in vars(self):
            return self.tokenizer
        return Detokenizer(origin_of(self.model).vouched("tokenizer.ggml."))

    @functools.cached_property
    def _budget(self) -> Budget:
        return Budget(self.model, *self._limits)

    @property
    def _driver(self) -> Driver:
        require_own_runtime()
        with _making_driver:
            if "_shared" not in vars(self):
                # The scheduler leaves sharding to XLA, whatever the types of the mesh's axes.
                parts = on_auto_mesh(self.model), self.detokenizer, self._budget, self.counts
                self._shared = Driver(Scheduler(*parts, self._speculate))
        return self._shared

    @property
    def unfinished(self) -> int:
        """Count the submitted requests whose last result `step` has not yet given."""
        return self._driver.unfinished

    def submit(self, prompt: Prompt | Request | Job, /, **settings: Unpack[CompletionSettings]) -> int:
        """Queue a request from any thread, and give its number. A bad one raises here, and harms no other.

        It may also be a job from `prepare`, `prepare_score` or `prepare_embedding`.
        """
        if isinstance(prompt, Job) and settings:
            raise TypeError(f"{', '.join(settings)} cannot apply to a job that is already prepared")
        job = self._checked(prompt) if isinstance(prompt, Job) else self.prepare(prompt, **settings)
        return self._driver.submit(job)

    def step(self, timeout: float | None = 0) -> list[tuple[int, Result]]:
        """Advance all requests by one step, and give the new results of submitted ones, with their numbers.

        A result is a part of a completion, a score or a vector. There may be none yet.
        If nothing is `unfinished`, first wait `timeout` seconds, or for ever, for a thread to submit.
        """
        return self._driver.step(self._driver.inbox, timeout)

    def abort(self, number: int) -> None:
        """Drop a submitted request from any thread, unless it has finished. It gives no more results."""
        self._driver.abort(self._driver.inbox, [number])

    def generate(
        self, prompts: Iterable[Prompt | Request], max_new_tokens: int = 128, **settings: Unpack[DrawSettings]
    ) -> list[Completion]:
        """Give one completion for each prompt, in order, or its `n` in turn. Without a seed, repeats differ.

        If any fails, the others are finished first, and all are in the `results` of the `ModelError`.
        """
        jobs = list(map(self._preparer({**settings, "max_new_tokens": max_new_tokens}), several(prompts)))
        # Long answers go first, so that the batch does not end with one of them alone.
        order = sorted(range(len(jobs)), key=lambda i: -jobs[i].settings.max_new_tokens)
        wholes = joined(self.run_jobs(jobs[i] for i in order))
        done = {(order[index], whole.sample): whole for index, whole in wholes if whole}
        completions = [done[key] for key in sorted(done)]
        if cause := next((each.error for each in completions if each.error), None):
            raise ModelError(cause, results=completions)
        return completions

    def stream(
        self, prompt: Prompt | Request, max_new_tokens: int = 128, **settings: Unpack[DrawSettings]
    ) -> Iterator[Completion]:
        """Give one completion in parts, as it is made. With `n`, each part says which `sample` it is of."""
        job = self.prepare(prompt, max_new_tokens=max_new_tokens, **settings)
        return (_without_error(part) for _, part in self.run_jobs([job]))

    def run(
        self, prompts: Iterable[Prompt | Request | Job], **settings: Unpack[CompletionSettings]
    ) -> Iterator[tuple[int, Completion]]:
        """Give the parts of all completions as they are made, each with its prompt's index.

        Prompts are taken as they are needed, so there may be any number of them. An iterator is read in
        a thread of its own, so a slow one holds up no result. A bad prompt gives one part, with an `error`.
        """
        require_known(settings, list(CompletionSettings.__annotations__))
        prepare, prompts = self._preparer(dict(settings)), several(prompts)

        def prepared(prompt: Prompt | Request | Job) -> Job | Completion:
            try:
                return prepare(prompt)
            except BAD_REQUEST as error:
                return Completion("", [], "error", error=str(error))

        return self._driver.run(prompts, prepared, may_block=not isinstance(prompts, Sized))

    def score(
        self,
        texts: Iterable[Prompt],
        contexts: Iterable[Prompt] | None = None,
        **settings: Unpack[FramingSettings],
    ) -> list[Score]:
        """Give the log-probabilities of each text's tokens, given its context if there is one.

        The settings are `parse_special` and those for the chat template.
        """
        texts = list(several(texts))
        if isinstance(contexts, str | Mapping | None) or is_chat(contexts):
            contexts = [contexts] * len(texts)  # type: ignore[list-item]
        if len(contexts := list(contexts)) != len(texts):
            raise ValueError(f"there are {len(texts)} texts, but {len(contexts)} contexts")
        jobs = [self.prepare_score(*pair, **settings) for pair in zip(texts, contexts, strict=True)]
        scores = list(self.run_in_order(jobs))
        pairs = zip(scores, texts, strict=True)
        scores = [
            dataclasses.replace(each, text=text) if isinstance(text, str) else each for each, text in pairs
        ]
        if any(np.isnan(score.logprob) for score in scores):
            raise ModelError(NOT_FINITE, results=scores)
        return scores

    def embed(
        self, texts: Iterable[Prompt], pooling: str = "last", **settings: Unpack[FramingSettings]
    ) -> np.ndarray:
        """Give a row for each text: the final hidden state after the norm, of its "last" token or the "mean".

        The other settings are those of `score`.
        """
        jobs = [self.prepare_embedding(text, pooling=pooling, **settings) for text in several(texts)]
        vectors = np.array(list(self.run_in_order(jobs)), np.float32).reshape(
            -1, self.model.embedding.shape[1]
        )
        if not np.isfinite(vectors).all():
            raise ModelError(NOT_FINITE, results=vectors)
        return vectors

    def run_jobs(self, jobs: Iterable[Job]) -> Iterator[tuple[int, Any]]:
        """Give the results of any number of prepared jobs as they are made, each with its job's index."""
        return self._driver.run(jobs, lambda job: job, may_block=False)

    def run_in_order(self, jobs: Iterable[Job]) -> Iterator[Any]:
        """Give the result of each job from `prepare_score` or `prepare_embedding`, in order."""
        early, given = {}, 0
        for index, result in self.run_jobs(jobs):
            early[index] = result
            while given in early:
                yield early.pop(given)
                given += 1

    def prepare(self, prompt: Prompt | Request, /, **settings: object) -> Job:
        """Check and tokenize a request, for `submit` or `run`."""
        if isinstance(prompt, Request):
            settings, prompt = overridden(settings, prompt.settings), prompt.prompt
        settings = with_snapshot(self.model, settings)
        encoder, start = self._encoder(settings, prompt), cast(Snapshot | None, settings.pop("state", None))
        if not ((allowed := settings.pop("allowed_tokens", None)) is None or callable(allowed)):
            raise ValueError(f"allowed_tokens must be a function, not {allowed!r:.40}")
        if start is None:
            job = Job(self._or_bos(encoder.encode(prompt)))
        else:
            job = resuming(start, encoder.encode_after(start.tokens, prompt))
        job = dataclasses.replace(
            job,
            settings=Settings.of(**settings),
            context=max(len(job.tokens) - 1, 0),
            is_chat=is_chat(prompt),
            allowed_tokens=allowed,
        )
        self._require_runnable(job)
        return job

    def _checked(self, job: Job) -> Job:
        """Give a job that this engine can run. Another engine may have prepared it."""
        checked_tokens(self.model, job.tokens, ndim=1)
        if job.start:
            check_state(self.model, job.start.state)
        self._require_runnable(job)
        return job

    def _require_runnable(self, job: Job) -> None:
        if job.settings.stop and not self.detokenizer.has_vocabulary:
            raise ValueError("stop needs text, and this model has no vocabulary that jssm reads")
        if unknown := [token for token in job.settings.logit_bias if token >= self.model.vocabulary_size]:
            raise ValueError(
                f"logit_bias has token {unknown[0]}, outside the vocabulary of {self.model.vocabulary_size}"
            )
        self._require_room(job.before + len(job.tokens) - (job.kind == "score"))

    def prepare_score(self, text: Prompt, context: Prompt | None = None, /, **settings: object) -> Job:
        """Check and tokenize a text to score, for `submit`."""
        require_known(settings, FRAMING)
        encoder = self._encoder(settings, text, context)
        tokens, given = (encoder.encode(text), 0) if context is None else encoder.encode_pair(context, text)
        if context is not None and not given and self.detokenizer.bos_id is not None:
            tokens = np.insert(tokens, 0, self.detokenizer.bos_id)  # so that the first token is scored too
        self._require_room(len(tokens) - 1)
        return Job(tokens, context=max(given - 1, 0), kind="score")

    def prepare_embedding(self, text: Prompt, /, pooling: object = "last", **settings: object) -> Job:
        """Check and tokenize a text to embed, for `submit`."""
        require_known(settings, ("pooling", *FRAMING))
        if pooling not in POOLINGS:
            raise ValueError(f'pooling must be "last" or "mean", not {pooling!r:.40}')
        tokens = self._or_bos(self._encoder(settings, text).encode(text))
        self._require_room(len(tokens))
        return Job(tokens, context=len(tokens) - 1 if pooling == "last" else 0, kind="embedding")

    def _preparer(self, settings: dict[str, Any]) -> Callable[[Prompt | Request | Job], Job]:
        """Give what prepares the prompts of one call, with another seed for each repeat."""
        settings, repeats = with_snapshot(self.model, settings), Repeats()

        def seeded(prompt: Prompt | Request | Job) -> Job:
            job = self._checked(prompt) if isinstance(prompt, Job) else self.prepare(prompt, **settings)
            if job.settings.seed is not None:
                return job
            seed = repeats.next_seed(job.history.tobytes(), job.default_seed)
            return dataclasses.replace(job, default_seed=seed)

        return seeded

    def _encoder(self, settings: dict[str, Any], *prompts: Prompt | None) -> PromptEncoder:
        framing = Framing.take(settings)
        framing.require_chat(any(map(is_chat, prompts)))
        return PromptEncoder(self.model, lambda: self.tokenizer, framing)

    def _or_bos(self, tokens: np.ndarray) -> np.ndarray:
        if len(tokens):
            return tokens
        if self.detokenizer.bos_id is None:
            raise ValueError("the prompt is empty, and this model has no BOS token to start from")
        return np.array([self.detokenizer.bos_id], np.int32)

    def _require_room(self, fed: int) -> None:
        if fed > (self.model.max_length or fed):
            raise ValueError(past_max_length(self.model.max_length))
        self._budget.require_room(fed)


def _without_error(part: Completion) -> Completion:
    if part.error:
        raise ModelError(part.error)
    return part
