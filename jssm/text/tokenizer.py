"""Special tokens, decoding and the end of generation, for every kind of vocabulary."""

import codecs
import json
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gguf import TokenType

from jssm.errors import ModelError
from jssm.formats.reader import Metadata
from jssm.formats.sources import Source
from jssm.formats.splits import read_model_keys
from jssm.text import chat
from jssm.text.byte_pairs import BytePairs
from jssm.text.sentencepiece import SentencePiece
from jssm.text.unigram import Unigram
from jssm.text.vocabulary import Scheme, Vocabulary

SCHEMES: dict[str, Callable[[Vocabulary], Scheme]] = {
    "gpt2": BytePairs,
    "llama": SentencePiece,
    "plamo2": Unigram,
}

MOST_SPECIAL = 1 << 15

ENDING_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
ENDING_SPELLINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<EOT>", "<eos>", "</s>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    *("<|file_sep|>", "<|plamo:file_separator|>"),
)
"""Tokens so spelled are control tokens that end generation, whatever the file calls them."""


class Tokenizer:
    """`end_ids` are the tokens that end generation."""

    def __init__(self, metadata: Metadata) -> None:
        self._vocabulary = vocabulary = Vocabulary(metadata)
        kind = vocabulary.key("model", str)
        if kind not in SCHEMES:
            raise ModelError(f"key tokenizer.ggml.model is {kind!r}, but must be one of {', '.join(SCHEMES)}")
        self._scheme = SCHEMES[kind](vocabulary)
        defaults = self._scheme.defaults
        self.bos_id = vocabulary.special_id("bos", defaults.bos)
        self.eos_id = vocabulary.special_id("eos", defaults.eos)
        self.add_bos: bool = vocabulary.key("add_bos_token", bool, defaults.add_bos)
        self._add_eos = vocabulary.key("add_eos_token", bool, False)
        self._space_prefix = vocabulary.key("add_space_prefix", bool, defaults.space_prefix)

        spellings = set(ENDING_SPELLINGS) - ({"</s>"} if kind == "plamo2" else set())  # HTML, to PLaMo
        spelled = [vocabulary.ids[spelling] for spelling in spellings if spelling in vocabulary.ids]
        for token in spelled:
            vocabulary.types[token] = TokenType.CONTROL
        ends = self.eos_id, *map(vocabulary.special_id, ENDING_ROLES), *spelled
        self.end_ids = frozenset(token for token in ends if token is not None)

        kinds = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED
        special = [i for i, kind in enumerate(vocabulary.types) if kind in kinds and vocabulary.tokens[i]]
        if len(special) > MOST_SPECIAL:
            raise ModelError(
                f"the vocabulary has {len(special):,} special tokens: the limit is {MOST_SPECIAL:,}"
            )
        self._special = sorted(special, key=lambda i: -len(vocabulary.tokens[i].encode(errors="replace")))

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(self, text: str, add_bos: bool | None = None, parse_special: bool = False) -> list[int]:
        """The ids of `text`. The file decides `add_bos` by default. Control tokens need `parse_special`."""
        ids = [self.bos_id] if (self.add_bos if add_bos is None else add_bos) else []
        ids += self._encode(text, parse_special, starts=True)
        ids += [self.eos_id] if self._add_eos and add_bos is None else []
        return [token for token in ids if token is not None]

    def encode_more(self, text: str) -> list[int]:
        """The ids of text that goes on from other text, so with no BOS or space before it."""
        return self._encode(text, parse_special=False, starts=False)

    def _encode(self, text: str, parse_special: bool, starts: bool) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        text.encode()  # refuses lone surrogates
        ids: list[int] = []
        for part in self._cut_out_special(text, parse_special):
            space = " " * (self._space_prefix and (starts or bool(ids)))
            ids += [part] if isinstance(part, int) else self._scheme.encode(space + part)
        return ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The ids of a conversation, up to the start of the reply. `variables` go to the file's template.

        Only the template can write a special token: in a message its spelling is text. An assistant's
        message keeps user-defined ones, such as <think>, since the model wrote them.
        """
        template = self._vocabulary.metadata.get("tokenizer.chat_template", str, None)
        if template is None:
            raise ModelError("this model has no chat template (tokenizer.chat_template): give it plain text")
        tokens, types, messages = self._vocabulary.tokens, self._vocabulary.types, chat.checked(messages)
        control = frozenset(tokens[i] for i in self._special if types[i] != TokenType.USER_DEFINED)
        markup = control | {tokens[i] for i in self._special if tokens[i].strip() and tokens[i] in template}
        text = template + json.dumps([messages, variables], ensure_ascii=False, default=str)
        text.encode()  # refuses lone surrogates
        disguise = chat.Disguise(markup, text)
        messages = [disguise.put_on(m, control if m["role"] == "assistant" else markup) for m in messages]
        roles = {"bos_token": self.bos_id, "eos_token": self.eos_id}
        given = {role: "" if i is None else tokens[i] for role, i in roles.items()} | disguise.put_on(
            variables, markup
        )
        rendered = chat.render(template, {"add_generation_prompt": True, **given, "messages": messages})

        ids: list[int] = []
        for part in self._cut_out_special(rendered, parse_special=True):
            ids += [part] if isinstance(part, int) else self._as_text(disguise.take_off(part), markup)
        lacks_bos = self.add_bos and ids[:1] != [self.bos_id]
        return [self.bos_id, *ids] if lacks_bos and self.bos_id is not None else ids

    def _as_text(self, text: str, markup: frozenset[str]) -> list[int]:
        """A scheme may itself arrive at a special token, which is then spelled out."""
        ids = []
        for token in self._scheme.encode(" " * self._space_prefix + text):
            spelling = self._vocabulary.tokens[token]
            ids += (
                [i for each in spelling for i in self._scheme.encode(each)] if spelling in markup else [token]
            )
        return ids

    def decode(self, ids: Iterable[Any]) -> str:
        """The text of `ids`, less a BOS, and the space after it, that `encode` would have put first."""
        ids = list(map(operator.index, ids))
        starts = self.add_bos and ids[:1] == [self.bos_id]
        text = b"".join(map(self.token_bytes, ids[starts:])).decode(errors="replace")
        return text.removeprefix(" ") if starts and self._space_prefix else text

    def token_bytes(self, token: int) -> bytes:
        if not 0 <= token < len(self):
            raise ValueError(f"token id {token} is outside the vocabulary of {len(self)}")
        text, kind = self._vocabulary.tokens[token], self._vocabulary.types[token]
        if kind == TokenType.BYTE and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", text):
            return bytes.fromhex(text[3:5])
        if kind in (TokenType.NORMAL, TokenType.UNUSED, TokenType.BYTE):
            return self._scheme.spell(text, kind)
        return text.encode(errors="surrogateescape")

    def _cut_out_special(self, text: str, parse_special: bool) -> list[str | int]:
        """Longest first, each over the whole text. User-defined tokens (runs of spaces) always match."""
        parts: list[str | int] = [text] if text else []
        for token in self._special:
            spelling, kind = self._vocabulary.tokens[token], self._vocabulary.types[token]
            if (parse_special or kind == TokenType.USER_DEFINED) and spelling in text:
                parts = [piece for part in parts for piece in _cut(part, spelling, token)]
        return parts


def _cut(part: str | int, spelling: str, token: int) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    pieces = [piece for text in part.split(spelling) for piece in (token, text)]
    return [piece for piece in pieces[1:] if piece != ""]


class StreamDecoder:
    """Text as tokens arrive. The bytes of an unfinished character are held back."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def feed(self, ids: Iterable[int], final: bool = False) -> str:
        return self._utf8.decode(b"".join(map(self._tokenizer.token_bytes, ids)), final)


def load_tokenizer(source: Source) -> Tokenizer:
    """The tokenizer of a model file, or of a GGUF file that holds only a vocabulary."""
    return Tokenizer(read_model_keys(source))
