"""The rows of a file as examples for `jssm tune`."""

import itertools
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from jssm.checks import checked_tokens
from jssm.cli import inputs
from jssm.cli.batches.columns import Columns, Fields
from jssm.engine.encoding import PromptEncoder, is_chat
from jssm.engine.engine import Engine
from jssm.engine.requests import BAD_REQUEST, FRAMING, Framing, overridden
from jssm.tuning.examples import Example, from_chat, in_pieces

HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 256

Document = list[Example]
"""Examples that are held out together: the turns of a chat, or just one piece of a text."""


def read_documents(
    engine: Engine,
    file: BinaryIO,
    form: str | None,
    column: str | None,
    encoding: str,
    framing: Fields,
    length: int,
    after_state: bool,
) -> list[Document]:
    """Read and check every row. Texts that are to come `after_state` get no BOS, as prompts then get none."""
    columns = Columns((column,) if column else ("text", "messages", "tokens"), ("context", *FRAMING))
    name, documents = getattr(file, "name", "the input"), list[Document]()
    with inputs.opened(file, "json" if form == "jsonl" else form, columns, encoding, rereads=False) as given:
        for row in given.rows():
            try:
                if row.error:
                    raise ValueError(row.error)
                content, settings = columns.split(row.fields)
                examples = _examples(engine, content, overridden(framing, settings), after_state)
                pieces = [piece for example in examples for piece in in_pieces(example, length)]
            except BAD_REQUEST as error:
                raise ValueError(f"row {row.number} of {name}: {error}") from None
            documents += [pieces] if is_chat(content) and pieces else [[piece] for piece in pieces]
    if not documents:
        raise ValueError(f"{name} has nothing to learn: it needs a text of two tokens or more, or a chat")
    return documents


def _examples(engine: Engine, content: Any, settings: Fields, after_state: bool) -> list[Example]:
    context, framing = settings.pop("context", None), Framing.take(settings)
    if is_chat(content):
        if context is not None:
            raise ValueError('a chat takes no "context": put it among the messages')
        examples = from_chat(engine.tokenizer, content, **framing.variables)
        return [each._replace(tokens=checked_tokens(engine.model, each.tokens, ndim=1)) for each in examples]
    encoder = PromptEncoder(engine.model, lambda: engine.tokenizer, framing)
    tokens, given = (encoder.encode(content), 0) if context is None else encoder.encode_pair(context, content)
    if isinstance(content, str) and content:
        bos, eos = engine.tokenizer.bos_id, engine.tokenizer.eos_id
        if after_state and not is_chat(context) and tokens[0] == bos:
            tokens, given = tokens[1:], given - 1
        if eos is not None and tokens[-1:].tolist() != [eos]:
            tokens = np.append(tokens, eos)
    return [Example.of(tokens, given)]


def hold_out(documents: Sequence[Document], seed: int) -> tuple[list[Document], list[Document]]:
    """Give the documents to train on, and a random twentieth of them, which is none out of fewer than ten."""
    count = min(int(HELD_OUT_SHARE * len(documents) + 0.5), MOST_HELD_OUT)
    is_held = np.random.default_rng(seed).permutation(len(documents)) < count
    return list(itertools.compress(documents, ~is_held)), list(itertools.compress(documents, is_held))
