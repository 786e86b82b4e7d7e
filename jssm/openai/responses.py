"""From the results of a call's jobs to the body of its response."""

import base64
import itertools
import time
import uuid
from collections.abc import Sequence

import numpy as np

from jssm.engine.requests import Completion
from jssm.openai.requests import CHAT, Body, Call
from jssm.text.decoding import Detokenizer, StreamDecoder


def unique_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def of_embeddings(call: Call, vectors: Sequence[np.ndarray]) -> Body:
    """Each vector is scaled to unit length, as OpenAI's are."""

    def encoded(vector: np.ndarray) -> object:
        unit = (vector / (np.linalg.norm(vector) or 1)).astype("<f4")
        return base64.b64encode(unit.data).decode() if call.encoding_format == "base64" else unit.tolist()

    data = [{"object": "embedding", "index": i, "embedding": encoded(each)} for i, each in enumerate(vectors)]
    tokens = _prompt_tokens(call)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": call.model, "usage": usage}


def of_completions(call: Call, completions: Sequence[Completion], tokenizer: Detokenizer) -> Body:
    """Take the samples of each prompt in turn."""
    is_chat = call.url == CHAT

    def choice(index: int, completion: Completion) -> Body:
        message = {"role": "assistant", "content": completion.text, "refusal": None}
        logprobs = _chat_logprobs if is_chat else _completion_logprobs
        return {
            "index": index,
            **({"message": message} if is_chat else {"text": completion.text}),
            "logprobs": None if completion.logprobs is None else logprobs(completion, tokenizer),
            "finish_reason": "length" if completion.stopped == "length" else "stop",
        }

    given, made = _prompt_tokens(call), sum(len(each.tokens) for each in completions)
    return {
        "id": unique_id("chatcmpl-" if is_chat else "cmpl-"),
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": call.model,
        "choices": list(itertools.starmap(choice, enumerate(completions))),
        "usage": {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made},
    }


def _prompt_tokens(call: Call) -> int:
    return sum(len(job.tokens) for job in call.jobs)


def _spelling(tokenizer: Detokenizer, token: int) -> str:
    """A part of a character is written in escapes, so that different tokens read differently."""
    return tokenizer.token_bytes(token).decode(errors="backslashreplace")


def _chat_logprobs(completion: Completion, tokenizer: Detokenizer) -> Body:
    def entry(token: int, logprob: float) -> Body:
        return {
            "token": _spelling(tokenizer, token),
            "logprob": logprob,
            "bytes": list(tokenizer.token_bytes(token)),
        }

    tops = completion.top_logprobs or [{}] * len(completion.tokens)
    content = [
        entry(token, logprob) | {"top_logprobs": list(itertools.starmap(entry, top.items()))}
        for token, logprob, top in zip(completion.tokens, completion.logprobs or (), tops, strict=True)
    ]
    return {"content": content, "refusal": None}


def _completion_logprobs(completion: Completion, tokenizer: Detokenizer) -> Body:
    """Each of `top_logprobs` also holds the token that was drawn."""
    tops, decoder = completion.top_logprobs or [{}] * len(completion.tokens), StreamDecoder(tokenizer)
    each = zip(completion.tokens, completion.logprobs or (), tops, strict=True)
    sizes = (len(decoder.feed([token])) for token in completion.tokens)
    return {
        "tokens": [_spelling(tokenizer, token) for token in completion.tokens],
        "token_logprobs": completion.logprobs,
        "top_logprobs": [
            {_spelling(tokenizer, other): value for other, value in (top | {token: logprob}).items()}
            for token, logprob, top in each
        ],
        "text_offset": list(itertools.accumulate(sizes, initial=0))[:-1],
    }
