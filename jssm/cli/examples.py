"""The rows of a file as examples for `jssm tune`."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from jssm.checks import checked_tokens
from jssm.cli import inputs
from jssm.cli.batches.columns import Columns, Fields
from jssm.cli.batches.tables import value_of
from jssm.engine.encoding import PromptEncoder, is_chat
from jssm.engine.engine import Engine
from jssm.engine.requests import BAD_REQUEST, FRAMING, Framing, overridden
from jssm.text.messages import normalized
from jssm.tuning.examples import Example, from_chat, in_pieces

HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 256
CONTENTS = "text", "messages", "tokens", "completion", "conversations"
SHAREGPT_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
}
SPELLED_CHAT = re.compile(r"""\s*\[\s*{\s*["'](role|content|from|value)["']""")

Document = list[Example]
"""Examples that are held out together: the turns of a chat, or just one piece of a text."""


def read_documents(
    engine: Engine,
    file: BinaryIO,
    form: str | None,
    column: str | None,
    context_column: str | None,
    encoding: str,
    framing: Fields,
    length: int,
    after_state: bool,
) -> list[Document]:
    """Read and check every row. Texts that are to come `after_state` are encoded as prompts then are."""
    columns = Columns((column,) if column else CONTENTS, ("context", *FRAMING))
    name, documents = getattr(file, "name", "the input"), list[Document]()
    with inputs.opened(file, "json" if form == "jsonl" else form, columns, encoding, rereads=False) as given:
        for row in given.rows():
            try:
                if row.error:
                    raise ValueError(row.error)
                content, settings = columns.split(row.fields)
                context = _context(row.fields, columns, context_column)
                context, content = _understood(context), _understood(content)
                own = Framing.take(overridden(framing, settings))
                examples = _examples(engine, context, content, own, after_state)
                pieces = [piece for example in examples for piece in in_pieces(example, length)]
            except BAD_REQUEST as error:
                raise ValueError(f"row {row.number} of {name}: {error}") from None
            documents += [pieces] if is_chat(content) and pieces else [[piece] for piece in pieces]
    if not documents:
        raise ValueError(f"{name} has nothing to learn: it needs a text of two tokens or more, or a chat")
    return documents


def _context(fields: Fields, columns: Columns, context_column: str | None) -> Any:
    """Give what comes before a row's text or chat, if anything does."""
    if context_column:
        for name, value in fields.items():
            if name.casefold() == context_column.casefold():
                return value
        raise ValueError(f"the row has no {context_column!r}: it has {', '.join(map(repr, fields)):.400}")
    if "completion" in columns.prompts and fields.get("completion") is not None:
        prompts = [value for name, value in fields.items() if name.casefold() == "prompt"]
        if prompts and fields.get("context") is not None:
            raise ValueError('the row has a "prompt" and a "context": --context-column names the one to use')
        if prompts:
            return prompts[0]
    return fields.get("context")


def _understood(content: Any) -> Any:
    """Give a chat as messages, also if a cell spells it, or if it is in ShareGPT's form."""
    if isinstance(content, str) and SPELLED_CHAT.match(content):
        content = value_of(content.strip(), may_be_text=True)
    return list(map(_as_message, content)) if is_chat(content) else content


def _as_message(turn: Any) -> Any:
    if not isinstance(turn, Mapping) or "role" in turn or not turn.keys() >= {"from", "value"}:
        return turn
    if (role := SHAREGPT_ROLES.get(str(turn["from"]))) is None:
        raise ValueError(f'"from" must be one of {", ".join(SHAREGPT_ROLES)}, not {turn["from"]!r:.40}')
    return {"role": role, "content": turn["value"], "weight": turn.get("weight")}


class _AfterState(PromptEncoder):
    """Encodes as `Engine` does after a state: a text gets no BOS, and no space before it."""

    def encode(self, prompt: Any, continues: bool = False) -> np.ndarray:
        return super().encode(prompt, continues=True)


def _examples(
    engine: Engine, context: Any, content: Any, framing: Framing, after_state: bool
) -> list[Example]:
    if is_chat(content):
        if context is not None and not is_chat(context):
            raise ValueError("a chat's context must be messages too")
        earlier = [message | {"weight": 0} for message in normalized(context)] if context else []
        examples = from_chat(engine.tokenizer, [*earlier, *content], **framing.variables)
        return [each._replace(tokens=checked_tokens(engine.model, each.tokens, ndim=1)) for each in examples]
    encoder = (_AfterState if after_state else PromptEncoder)(engine.model, lambda: engine.tokenizer, framing)
    tokens, given = (encoder.encode(content), 0) if context is None else encoder.encode_pair(context, content)
    if isinstance(content, str) and content:
        eos = engine.tokenizer.eos_id
        if eos is not None and tokens[-1:].tolist() != [eos]:
            tokens = np.append(tokens, eos)
    return [Example.of(tokens, given)]


def hold_out(documents: Sequence[Document], seed: int) -> tuple[list[Document], list[Document]]:
    """Give the documents to train on, and a random twentieth of them, which is none out of fewer than ten."""
    count = min(int(HELD_OUT_SHARE * len(documents) + 0.5), MOST_HELD_OUT)
    is_held = np.random.default_rng(seed).permutation(len(documents)) < count
    return list(itertools.compress(documents, ~is_held)), list(itertools.compress(documents, is_held))
