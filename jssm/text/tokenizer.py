"""From text and from chat messages to token ids, for every kind of vocabulary."""

import functools
import re
from collections.abc import Sequence

from gguf import TokenType

from jssm.errors import ModelError
from jssm.formats.gguf.reader import Metadata
from jssm.formats.gguf.splits import read_model_keys
from jssm.formats.sources import Locator, Source
from jssm.text.chat import ChatTemplate
from jssm.text.decoding import SCHEMES, SPECIAL_TYPES, Detokenizer
from jssm.text.huggingface.reading import read_vocabulary
from jssm.text.messages import Message

MOST_SPECIAL = 1 << 15


class Tokenizer(Detokenizer):
    """`end_ids` are the tokens that end generation. `chat_template` takes the place of the file's."""

    def __init__(self, metadata: Metadata, chat_template: str | None = None) -> None:
        super().__init__(metadata)
        vocabulary = self.vocabulary
        if not vocabulary.tokens:
            cause = vocabulary.key("absent", str, "tokenizer.ggml.tokens")
            raise ModelError(f"this model has no vocabulary ({cause:.300}): give it token ids")
        if (kind := vocabulary.key("model", str)) not in SCHEMES:
            raise ModelError(f"key tokenizer.ggml.model is {kind!r}, but must be one of {', '.join(SCHEMES)}")
        self._scheme = SCHEMES[kind](vocabulary)
        if chat_template is not None and not (
            isinstance(chat_template, str) and re.search("{[{%]", chat_template)
        ):
            raise ValueError(f"chat_template must be the text of a Jinja template, not {chat_template!r:.60}")
        self.chat_template: str | None = chat_template or metadata.get("tokenizer.chat_template", str, None)

        tokens = vocabulary.tokens
        special = [i for i, kind in enumerate(vocabulary.types) if kind in SPECIAL_TYPES and tokens[i]]
        if len(special) > MOST_SPECIAL:
            raise ModelError(
                f"the vocabulary has {len(special):,} special tokens: the limit is {MOST_SPECIAL:,}"
            )
        self._special = sorted(special, key=lambda i: -len(tokens[i].encode(errors="replace")))

    def __reduce__(self) -> tuple[type["Tokenizer"], tuple[Metadata, str | None]]:
        return Tokenizer, (self.vocabulary.metadata, self.chat_template)

    def encode(self, text: str, add_bos: bool | None = None, parse_special: bool = False) -> list[int]:
        """Give the ids of `text`. Control tokens need `parse_special`.

        By default BOS is added if the file asks for it and the text does not start with one. EOS never is.
        """
        ids = self._encode(text, parse_special, starts=True)
        if add_bos is None and parse_special:
            return self._with_one_bos(ids)
        add_bos = self.add_bos if add_bos is None else add_bos
        return [self.bos_id, *ids] if add_bos and self.bos_id is not None else ids

    def encode_more(self, text: str, parse_special: bool = False) -> list[int]:
        """Give the ids of text that goes on from other text, so with no BOS or space before it."""
        return self._encode(text, parse_special, starts=False)

    def encode_chat(self, messages: Sequence[Message], **variables: object) -> list[int]:
        """Give the ids of a conversation, up to the start of the reply. `variables` go to the template.

        With `continue_final_message=True`, they end with the words of the last message.
        Only the template can write a special token: in a message its spelling is text. An assistant's
        message keeps those that a reply may hold, such as <think>, since the model wrote them.
        """
        text, disguise = self._chat.render(messages, variables)
        ids: list[int] = []
        for part in self._cut_out_special(text, parse_special=True):
            ids += [part] if isinstance(part, int) else self._as_text(disguise.take_off(part))
        return self._with_one_bos(ids)

    def render_chat(self, messages: Sequence[Message], **variables: object) -> str:
        """Give the text of a conversation, in which the template's special tokens are only spelled."""
        text, disguise = self._chat.render(messages, variables)
        return disguise.take_off(text)

    @functools.cached_property
    def _chat(self) -> ChatTemplate:
        if self.chat_template is None:
            raise ModelError(
                "this model has no chat template (tokenizer.chat_template): supply one with chat_template "
                "or --chat-template, or give it text, in which parse_special allows control tokens"
            )
        tokens = self.vocabulary.tokens
        roles = {"bos_token": self.bos_id, "eos_token": self.eos_id}
        return ChatTemplate(
            self.chat_template,
            control={tokens[i] for i in self._special if self.is_control(i)},
            user_defined={tokens[i] for i in self._special if not self.is_control(i)},
            variables={role: "" if i is None else tokens[i] for role, i in roles.items()},
        )

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        lacks_bos = self.add_bos and ids[:1] != [self.bos_id]
        return [self.bos_id, *ids] if lacks_bos and self.bos_id is not None else ids

    def _encode(self, text: str, parse_special: bool, starts: bool) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        text.encode()  # refuses lone surrogates
        ids: list[int] = []
        for part in self._cut_out_special(text, parse_special):
            space = " " * (self.space_prefix and (starts or bool(ids)))
            ids += [part] if isinstance(part, int) else self._scheme.encode(space + part)
        return ids

    def _as_text(self, text: str) -> list[int]:
        """A scheme may itself arrive at a special token, which is then spelled out."""
        ids = []
        for token in self._scheme.encode(" " * self.space_prefix + text):
            spelling = self.vocabulary.tokens[token]
            if spelling in self._chat.markup:
                ids += [i for character in spelling for i in self._scheme.encode(character)]
            else:
                ids.append(token)
        return ids

    def _cut_out_special(self, text: str, parse_special: bool) -> list[str | int]:
        """Longest first, each over the whole text. User-defined tokens (runs of spaces) always match."""
        parts: list[str | int] = [text] if text else []
        for token in self._special:
            spelling, kind = self.vocabulary.tokens[token], self.vocabulary.types[token]
            if (parse_special or kind == TokenType.USER_DEFINED) and spelling in text:
                parts = [piece for part in parts for piece in _cut(part, spelling, token)]
        return parts


def _cut(part: str | int, spelling: str, token: int) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    pieces = [piece for text in part.split(spelling) for piece in (token, text)]
    return [piece for piece in pieces[1:] if piece != ""]


def load_tokenizer(source: Source, chat_template: str | None = None) -> Tokenizer:
    """Read the tokenizer of a model's file or folder, or of a GGUF file that holds only a vocabulary.

    `chat_template` is the text of a Jinja template, to use in place of the file's.
    """
    folder = Locator().folder(source)
    return Tokenizer(Metadata(read_vocabulary(folder)) if folder else read_model_keys(source), chat_template)
