"""Texts and chats as tokens, each marked with whether the loss counts it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jssm.engine.encoding import common_length
from jssm.text import Tokenizer
from jssm.text.messages import Message, normalized


class Example(NamedTuple):
    """One document. Nothing predicts its first token, so that never counts."""

    tokens: Int[np.ndarray, " T"]
    counted: Bool[np.ndarray, " T"]

    @classmethod
    def of(cls, tokens: Sequence[int] | np.ndarray, context: int = 0) -> "Example":
        """Count the tokens after the first `context`."""
        return cls(np.asarray(tokens, np.int32), np.arange(len(tokens)) >= max(context, 1))


def from_chat(tokenizer: Tokenizer, messages: Sequence[Message], **variables: object) -> list[Example]:
    """Count only the assistant's replies, with the tokens that end them.

    A chat is one example, unless its template rewrites earlier turns, as those that drop old reasoning do.
    Each reply is then learned after the prompt that it would really follow.
    One with a "weight" of 0 is not learned, as in OpenAI's files.
    """

    def encode(turns: Sequence[Message], prompts: bool = False) -> list[int]:
        return tokenizer.encode_chat(turns, **variables | {"add_generation_prompt": prompts})

    messages, examples = normalized(messages), list[Example]()
    for turn in (i for i in range(1, len(messages)) if _is_learned(messages[i])):
        prompt, whole = encode(messages[:turn], prompts=True), encode(messages[: turn + 1])
        if whole[: len(prompt)] != prompt:  # then the reply starts where it parts from an empty one
            empty = encode([*messages[:turn], {"role": "assistant", "content": ""}])
            prompt = whole[: common_length(whole, empty)]
        example = Example.of(whole, len(prompt))
        if examples and np.array_equal(example.tokens[: len(examples[-1].tokens)], examples[-1].tokens):
            earlier = examples.pop()
            example.counted[: len(earlier.counted)] = earlier.counted
        examples.append(example)
    if not examples:
        raise ValueError(
            'the chat has no reply to learn: after a prompt, it needs a message of the role "assistant" '
            'whose "weight" is not 0'
        )
    return examples


def _is_learned(message: Message) -> bool:
    if (weight := message.get("weight", 1)) not in (0, 1):
        raise ValueError(f'a message\'s "weight" must be 0 or 1, not {weight!r:.40}')
    return message["role"] == "assistant" and weight == 1


def in_pieces(example: Example, length: int) -> list[Example]:
    """Cut a text into examples of `length` inputs at most. They overlap by one, so that no target is lost."""
    tokens, counted = example
    if len(tokens) - 1 > length and not counted[1:].all():
        raise ValueError(
            f"it takes {len(tokens) - 1:,} tokens, and cutting it would part a reply from its prompt: "
            f"raise --length from {length:,}"
        )
    spans = (slice(first, first + length + 1) for first in range(0, len(tokens) - 1, length))
    return [Example(tokens[span], counted[span]) for span in spans if counted[span][1:].any()]
