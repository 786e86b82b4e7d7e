"""Text in, text out."""

import dataclasses
import functools
import operator
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jssm.architectures import load
from jssm.errors import ModelError
from jssm.formats.sources import Source
from jssm.inference import feeding
from jssm.inference.decoding import BURST, choose, decode
from jssm.inference.sampling import NO_TOKEN, Sampling
from jssm.layers.attention import DEFAULT_CAPACITY
from jssm.model import Model, State, caches_of, init_state, is_cache
from jssm.text import StreamDecoder, Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

BURST_SECONDS = 0.05
"""How long the device decodes before it reports back."""


@dataclasses.dataclass(frozen=True)
class Completion:
    """What follows a prompt. It does not include the token that ended it."""

    text: str
    tokens: list[int]
    stopped: Literal["end", "length"] | None  # None for a part of a stream that goes on


@dataclasses.dataclass(frozen=True)
class Score:
    text: str
    tokens: list[int]
    logprobs: np.ndarray  # of each token after the first, given those before it

    @property
    def perplexity(self) -> float:
        return float(np.exp(-self.logprobs.mean(dtype=np.float64))) if self.logprobs.size else np.nan


class Engine:
    """A model with its tokenizer. Keyword arguments go to `load`."""

    def __init__(self, source: Source, **options: Any) -> None:
        self.model: Model = load(source, **options)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.origin.metadata)

    def generate(
        self, prompts: Iterable[Prompt], max_new_tokens: int = 128, **options: Any
    ) -> list[Completion]:
        """One completion for each prompt, in order. The options are those of `stream`.

        Each depends only on its own prompt, so several samples of one prompt need several seeds.
        """
        streams = [self.stream(prompt, max_new_tokens, **options) for prompt in _several(prompts)]
        return [
            Completion(
                "".join(p.text for p in parts), [t for p in parts for t in p.tokens], parts[-1].stopped
            )
            for parts in map(list, streams)
        ]

    def stream(
        self, prompt: Prompt, max_new_tokens: int = 128, *, seed: int = 0, **sampling: Any
    ) -> Iterator[Completion]:
        """A completion in parts, as it is made. `sampling` sets the fields of `Sampling`."""
        if operator.index(max_new_tokens) < 0:
            raise ValueError(f"max_new_tokens must be 0 or more, not {max_new_tokens}")
        tokens = self._tokens(prompt) or [self.tokenizer.bos_id]
        if tokens == [None]:
            raise ValueError("the prompt is empty, and this model has no BOS token to start from")
        return self._parts(self._bursts(tokens, max_new_tokens, Sampling(**sampling).checked(), seed))

    def score(self, texts: Iterable[Prompt]) -> list[Score]:
        """The log-probabilities of each text's tokens, in order."""
        return [self._score(text) for text in _several(texts)]

    def _tokens(self, prompt: Any) -> list[Any]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        if _is_chat(prompt):
            return self.tokenizer.encode_chat(prompt)
        if np.ndim(prompt) != 1:
            raise TypeError(
                f"each prompt must be a string, or a list of token ids or of messages, not {prompt!r:.40}"
            )
        return feeding.checked_tokens(self.model, prompt, ndim=1).tolist()

    def _fresh_state(self, tokens: int) -> State:
        """Capacities are powers of two, so that few shapes are ever compiled."""
        return init_state(self.model, capacity=max(DEFAULT_CAPACITY, 1 << (tokens - 1).bit_length()))

    def _with_room(self, state: State, tokens: int) -> State:
        """Caches grow as the text does, so a generous `max_new_tokens` costs nothing."""
        if all(tokens <= (cache.capacity or tokens) for cache in caches_of(state)):
            return state
        grown = lambda old, new: old.moved_into(new) if is_cache(old) else old  # noqa: E731
        return jax.tree.map(grown, state, self._fresh_state(tokens), is_leaf=is_cache)

    def _parts(self, bursts: Iterator[list[int]]) -> Iterator[Completion]:
        decoder = StreamDecoder(self.tokenizer)
        for tokens in bursts:
            if tokens[-1] == NO_TOKEN:
                raise ModelError(
                    "the model gave logits that are not finite: its weights are probably damaged"
                )
            if tokens[-1] in self.tokenizer.end_ids:
                yield Completion(decoder.feed(tokens[:-1], final=True), tokens[:-1], "end")
                return
            yield Completion(decoder.feed(tokens), tokens, None)
        yield Completion(decoder.feed([], final=True), [], "length")

    def _bursts(
        self, prompt: list[int], remaining: int, settings: Sampling, seed: int
    ) -> Iterator[list[int]]:
        if remaining == 0:
            return
        seen, ends = np.zeros((2, self.model.vocabulary_size), bool)
        seen[prompt] = ends[list(self.tokenizer.end_ids)] = True
        state, logits = feeding.prefill(self.model, self._fresh_state(len(prompt)), prompt)
        cursor = choose(settings, jax.random.key(seed), seen, logits)
        yield [int(cursor.token)]
        remaining, limit, fed = remaining - 1, 1, len(prompt)
        while remaining:
            state = self._with_room(state, fed + min(limit, remaining))
            started = time.perf_counter()
            state, cursor, tokens, count = decode(
                self.model, state, cursor, settings, ends, min(limit, remaining)
            )
            burst = np.asarray(tokens)[: int(count)].tolist()
            limit = int(np.clip(len(burst) * BURST_SECONDS / (time.perf_counter() - started), 1, BURST))
            remaining, fed = remaining - len(burst), fed + len(burst)
            yield burst

    def _score(self, text: Prompt) -> Score:
        tokens = np.array(self._tokens(text), np.int32)
        state, logprobs = self._fresh_state(len(tokens)), [np.zeros(0, np.float32)]
        for (inputs, count), (targets, _) in zip(
            feeding.pieces(tokens[:-1]), feeding.pieces(tokens[1:]), strict=True
        ):
            state, piece = _logprobs(self.model, state, inputs, targets, count)
            logprobs.append(np.asarray(piece)[:count])
        return Score(
            text if isinstance(text, str) else self.tokenizer.decode(tokens),
            tokens.tolist(),
            np.concatenate(logprobs),
        )


@functools.partial(jax.jit, donate_argnames="state")
def _logprobs(model: Model, state: State, inputs: jax.Array, targets: jax.Array, count: jax.Array) -> Any:
    state, logits = feeding.forward(model, state, inputs, count)
    return state, jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0] - jax.nn.logsumexp(
        logits, axis=1
    )


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt[:1])


def _several(prompts: Any) -> Iterable[Prompt]:
    return [prompts] if isinstance(prompts, str) or _is_chat(prompts) else prompts
