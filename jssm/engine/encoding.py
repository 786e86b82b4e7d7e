"""From a prompt in any of its forms to checked token ids."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jssm.checks import checked_tokens
from jssm.engine.requests import Framing, Prompt, Request
from jssm.model import Model
from jssm.text import Tokenizer
from jssm.text.remainder import remainder


@dataclasses.dataclass(frozen=True)
class PromptEncoder:
    model: Model
    get_tokenizer: Callable[[], Tokenizer]  # never called for token ids, which need no vocabulary
    framing: Framing

    def encode(self, prompt: Any, continues: bool = False) -> np.ndarray:
        """A text that `continues` other tokens gets no BOS."""
        if isinstance(prompt, str):
            tokenizer = self.get_tokenizer()
            encode = tokenizer.encode_more if continues else tokenizer.encode
            prompt = encode(prompt, parse_special=self.framing.parse_special)
        elif is_chat(prompt):
            prompt = self.get_tokenizer().encode_chat(prompt, **self.framing.variables)
        elif np.ndim(prompt) != 1:
            raise TypeError(
                f"each prompt must be a string, or a list of token ids or of messages, not {prompt!r:.40}"
                " (one prompt of ids is [[1, 2]])"
            )
        return checked_tokens(self.model, prompt, ndim=1)

    def encode_after(self, earlier: np.ndarray, prompt: Prompt) -> np.ndarray:
        """Give the tokens to feed to a state that has read `earlier`, which chat messages repeat."""
        tokens = self.encode(prompt, continues=True)
        if not is_chat(prompt):
            return tokens
        if (rest := remainder(self.get_tokenizer(), earlier.tolist(), tokens.tolist())) is None:
            raise ValueError(
                "these messages do not start with the text that the state was saved after. If a stop "
                "string ended the reply, give it as tokenizer.decode(its tokens); if the template rewrites "
                "earlier turns, give the messages without the state"
            )
        return np.array(rest, np.int32)

    def encode_pair(self, context: Prompt, text: Prompt) -> tuple[np.ndarray, int]:
        """Give the tokens of both, and how many are the context's. One that spans the join is the text's."""
        first = self.encode(context)
        if isinstance(context, str) and isinstance(text, str):
            tokens = self.encode(context + text)
            return tokens, common_length(first, tokens)
        return np.concatenate([first, self.encode(text, continues=True)]), len(first)


def common_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    """Count how many tokens two sequences start with alike."""
    size = min(len(first), len(second))
    return int(np.cumprod(np.equal(first[:size], second[:size])).sum())


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt[:1])


def several(prompts: Any) -> Iterable[Any]:
    """Take one prompt as a list of one."""
    if isinstance(prompts, Mapping):
        raise TypeError(
            "expected prompts, not a dict: put a chat message in a list, and settings in a Request"
        )
    return [prompts] if isinstance(prompts, str | Request) or is_chat(prompts) else prompts
