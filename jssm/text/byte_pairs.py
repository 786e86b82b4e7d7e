"""`gpt2`: byte-level BPE."""

import contextlib
import dataclasses
import unicodedata
from typing import Any

import regex
import tokenizers
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from jssm.errors import ModelError
from jssm.formats.patterns import compile_pattern, time_limit
from jssm.text.vocabulary import Defaults, Vocabulary, remembering

_CONTRACTIONS = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
LLAMA3 = rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


@dataclasses.dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # which in turn cut text into words
    whole_words: bool = False  # a word that is a token is not merged
    add_bos: bool = False  # where the file does not say
    byte_patterns: tuple[str, ...] = ()  # which go on to cut words that are spelled in `ALPHABET`
    normal_form: Any = None  # one of `NORMAL_FORMS`, which text is first put in


NORMAL_FORMS = "NFC", "NFD", "NFKC", "NFKD"
MOST_PATTERNS = 16


_NAMES = {
    PreTokenizer((GPT2,)): (
        "gpt-2 mpt olmo granite-docling jais trillion exaone4 phi-2 gigachat a.x-4.0 mellum modern-bert "
        "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code"
    ),
    PreTokenizer((r"\p{N}", GPT2)): "refact smollm starcoder command-r codeshell exaone minerva-7b mellum2",
    PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, r"[0-9]{3}")): "falcon",
    PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", r"[0-9]{3}")): "default",
    PreTokenizer((LLAMA3,)): "dbrx smaug-bpe chatglm-bpe",
    PreTokenizer((LLAMA3,), whole_words=True): "glm4 glm5",
    PreTokenizer((LLAMA3,), whole_words=True, add_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano"
    ),
    PreTokenizer((TEKKEN,), whole_words=True, add_bos=True): "tekken pixtral nemotron-3.5-embed",
}
PRE_TOKENIZERS = {name: rule for rule, names in _NAMES.items() for name in names.split()}
"""What each value of `tokenizer.ggml.pre` means to llama.cpp."""

LANDMARKS = {
    "olmo": {1: "<|padding|>", 245: "ĠĠ", 253: "Ġthe", 50253: "ĠOutcomes"},  # GPT-NeoX
    "tekken": {0: "<unk>", 1: "<s>", 2: "</s>", 999: "<SPECIAL_999>"},
}
"""Tokens that give away the vocabularies which old converters, and Ollama's, left without their `pre`."""

ALPHABET: dict[int, str] = bytes_to_unicode()
_BYTES = {character: bytes([byte]) for byte, character in ALPHABET.items()}


def pre_tokenizer_name(vocabulary: Vocabulary) -> str:
    if (name := vocabulary.key("pre", str, "")) not in ("", "default"):
        return name
    for name, landmarks in LANDMARKS.items():
        if all(vocabulary.ids.get(token) == index for index, token in landmarks.items()):
            return name
    return "default"


def rule_of(vocabulary: Vocabulary) -> PreTokenizer:
    """Give the rule that `pre` names, or the one that jssm spelled out from a checkpoint's tokenizer.json."""
    if (name := pre_tokenizer_name(vocabulary)) not in PRE_TOKENIZERS:
        raise ModelError(
            f"key tokenizer.ggml.pre is {name!r}, a rule for cutting text into words that jssm lacks: "
            "update jssm, or give it token ids"
        )
    rule = PRE_TOKENIZERS[name]
    if (whole_words := vocabulary.key("whole_words", bool, None)) is not None:
        patterns, of_bytes = (
            tuple(vocabulary.key(x, list, [], of=str)) for x in ("patterns", "byte_patterns")
        )
        if len(patterns + of_bytes) > MOST_PATTERNS:
            raise ModelError(f"the vocabulary cuts text by more than {MOST_PATTERNS} patterns")
        rule = PreTokenizer(patterns, whole_words, rule.add_bos, of_bytes)
    if (form := vocabulary.key("normal_form", str, None)) not in (None, *NORMAL_FORMS):
        raise ModelError(f"key tokenizer.ggml.normal_form is {form!r:.60}, but must be one of {NORMAL_FORMS}")
    return dataclasses.replace(rule, normal_form=form)


class BytePairs:
    def __init__(self, vocabulary: Vocabulary) -> None:
        rule = rule_of(vocabulary)
        self._normal_form = rule.normal_form
        self._is_trusted = any(rule.patterns == known.patterns for known in _NAMES)
        self._patterns, self._byte_patterns = (
            [compile_pattern(f"({pattern})") for pattern in some]
            for some in (rule.patterns, rule.byte_patterns)
        )

        # A byte that has no token is dropped. It gets an id past the end, so that nothing merges across it.
        self._size = len(vocabulary.tokens)
        missing = [character for character in _BYTES if character not in vocabulary.ids]
        ids = vocabulary.ids | {character: self._size + i for i, character in enumerate(missing)}
        merges = [merge.partition(" ")[::2] for merge in vocabulary.key("merges", list, [], of=str)]
        for left, right in merges:
            if left not in ids or right not in ids or left + right not in ids:
                raise ModelError(
                    f"key tokenizer.ggml.merges joins {left!r:.40} and {right!r:.40} of no token"
                )
        try:
            self._model = tokenizers.models.BPE(ids, merges, ignore_merges=rule.whole_words)
        except (ValueError, TypeError) as error:
            raise ModelError(f"key tokenizer.ggml.tokens is not byte-level text: {error}") from error
        self._encode_word = remembering(self._merge)

    @staticmethod
    def defaults(vocabulary: Vocabulary) -> Defaults:
        rule = PRE_TOKENIZERS.get(pre_tokenizer_name(vocabulary))
        return Defaults(bos=11, eos=11, add_bos=bool(rule and rule.add_bos))

    @staticmethod
    def spell(token: str, kind: int) -> bytes:
        if kind == TokenType.UNUSED:
            return b""
        return b"".join(_BYTES.get(each) or each.encode(errors="surrogateescape") for each in token)

    def encode(self, text: str) -> list[int]:
        # Cut here, not by `tokenizers`, which tracks every character's offset and takes five times as long.
        text = unicodedata.normalize(self._normal_form, text) if self._normal_form else text
        return [
            token
            for word in _cut(text, self._patterns, self._is_trusted)
            for token in self._encode_word(word)
        ]

    def _merge(self, word: str) -> list[int]:
        spelled = word.encode().decode("latin-1").translate(ALPHABET)
        pieces = _cut(spelled, self._byte_patterns) if self._byte_patterns else [spelled]
        return [
            token.id for piece in pieces for token in self._model.tokenize(piece) if token.id < self._size
        ]


def _cut(text: str, patterns: list[regex.Pattern[str]], is_trusted: bool = False) -> list[str]:
    """Give the matches of each pattern in turn, and the gaps between them."""
    words = [text]
    with contextlib.nullcontext() if is_trusted else time_limit(text) as timeout:
        for pattern in patterns:
            words = [word for piece in words for word in _split(pattern, piece, timeout) if word]
    return words


def _split(pattern: regex.Pattern[str], text: str, timeout: float | None) -> list[str]:
    parts = pattern.split(text, timeout=timeout)  # a gap, the match, any groups within it, and so on
    stride = pattern.groups + 1
    return parts if stride == 2 else [part for i, part in enumerate(parts) if i % stride < 2]
