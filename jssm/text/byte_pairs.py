"""`gpt2`: byte-level BPE."""

import tokenizers
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from jssm.errors import ModelError
from jssm.text.vocabulary import Defaults, Vocabulary

_CONTRACTIONS = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
LLAMA3 = rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)

PATTERNS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("gpt-2", "mpt", "olmo"), (GPT2,)),
    "refact": (r"\p{N}", GPT2),
    "falcon": (r"[\p{P}$+<=>^~|`]+", GPT2, r"[0-9]{3}"),
    "default": (r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", r"[0-9]{3}"),
    **dict.fromkeys(("dbrx", "llama-bpe", "falcon3", "falcon-h1"), (LLAMA3,)),
    **dict.fromkeys(("tekken", "pixtral"), (TEKKEN,)),
}
"""For each `tokenizer.ggml.pre`, the patterns that in turn cut text into words."""

WHOLE_WORDS = frozenset(("llama-bpe", "falcon3", "falcon-h1", "tekken", "pixtral"))
"""These emit a word that is a token without merging it, and add BOS by default."""

ALPHABET: dict[int, str] = bytes_to_unicode()
_BYTES = {character: bytes([byte]) for byte, character in ALPHABET.items()}


class BytePairs:
    def __init__(self, vocabulary: Vocabulary) -> None:
        pre = vocabulary.key("pre", str, "") or "default"
        if pre not in PATTERNS:
            raise ModelError(f"key tokenizer.ggml.pre is {pre!r}, but must be one of {', '.join(PATTERNS)}")
        self.defaults = Defaults(bos=11, eos=11, add_bos=pre in WHOLE_WORDS)

        # A byte that has no token is dropped. It gets an id past the end, so that nothing merges across it.
        self._size = len(vocabulary.tokens)
        missing = [character for character in _BYTES if character not in vocabulary.ids]
        ids = vocabulary.ids | {character: self._size + i for i, character in enumerate(missing)}
        merges = [tuple(merge.split(" ", 1)) for merge in vocabulary.key("merges", list, [], of=str)]
        splits = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern)) for pattern in PATTERNS[pre]]
        try:
            model = tokenizers.models.BPE(ids, merges, ignore_merges=pre in WHOLE_WORDS, byte_level=True)  # type: ignore[arg-type]
            tokenizer = tokenizers.Tokenizer(model)
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(splits)
            self._tokenizer = tokenizer.compile()
        except (ValueError, TypeError) as error:
            raise ModelError(
                f"keys tokenizer.ggml.tokens and tokenizer.ggml.merges disagree: {error}"
            ) from error

    def encode(self, text: str) -> list[int]:
        return [token for token in self._tokenizer.encode(text).ids if token < self._size]

    def spell(self, token: str, kind: int) -> bytes:
        return (
            b"" if kind == TokenType.UNUSED else b"".join(_BYTES.get(each) or each.encode() for each in token)
        )
