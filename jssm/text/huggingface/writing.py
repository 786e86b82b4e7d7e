"""Writing a vocabulary as the tokenizer files of a checkpoint."""

import contextlib
import json
from pathlib import Path

import tokenizers
from gguf import TokenType
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from jssm.errors import ModelError
from jssm.formats.gguf.reader import Metadata
from jssm.formats.huggingface.saving import write_json
from jssm.formats.sources import Folder
from jssm.text.byte_pairs import rule_of
from jssm.text.huggingface.reading import (
    ROLES,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    read_vocabulary,
)
from jssm.text.sentencepiece import SPACE, merge_scores
from jssm.text.tokenizer import Tokenizer
from jssm.text.vocabulary import Vocabulary

FILES = *VOCABULARIES, TEMPLATE, TOKENIZER_CONFIG, SPECIAL_TOKENS, "added_tokens.json"
"""All that a folder's tokenizer may consist of."""


def has_vocabulary(folder: Folder, metadata: Metadata) -> bool:
    """Say whether a folder's tokenizer files give exactly these keys."""
    with contextlib.suppress(ModelError):
        return read_vocabulary(folder) == {
            k: v for k, v in metadata.values.items() if k.startswith("tokenizer.")
        }
    return False


def generation_ids(tokenizer: Tokenizer) -> dict[str, object]:
    """Give the settings that tell transformers how a text starts, ends and is padded."""
    ids = {f"{name}_token_id": token for name, token in _special_ids(tokenizer).items() if name != "unk"}
    return ids | {"eos_token_id": tokenizer.vocabulary.key("eos_token_ids", list, tokenizer.eos_id, of=int)}


def _special_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """Give the ids of special tokens, by transformers' names for their roles."""
    ids = {name: tokenizer.vocabulary.special_id(role) for role, name in ROLES.items()}
    return {
        name: i
        for name, i in (ids | {"bos": tokenizer.bos_id, "eos": tokenizer.eos_id}).items()
        if i is not None
    }


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    vocabulary = tokenizer.vocabulary
    settings = {f"{name}_token": vocabulary.tokens[i] for name, i in _special_ids(tokenizer).items()}
    if vocabulary.key("model", str) == "plamo2":
        rows = zip(
            vocabulary.tokens, vocabulary.per_token("scores", float, 0.0), vocabulary.types, strict=True
        )
        lines = (json.dumps([token, score, TokenType(kind).name]) + "\n" for token, score, kind in rows)
        (folder / "tokenizer.jsonl").write_text("".join(lines))
        about = {"tokenizer_class": "Plamo2Tokenizer", "add_bos_token": tokenizer.add_bos}
    else:
        _as_library_tokenizer(tokenizer).save(str(folder / "tokenizer.json"))
        about = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    write_json(folder / TOKENIZER_CONFIG, settings | about)
    if tokenizer.chat_template:
        (folder / TEMPLATE).write_bytes(tokenizer.chat_template.encode())


def _as_library_tokenizer(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    vocabulary = tokenizer.vocabulary
    tokens, kinds = vocabulary.tokens, vocabulary.types
    size = 1 + max(i for i, kind in enumerate(kinds) if kind != TokenType.UNUSED)  # without the last padding
    ids = {token: i for token, i in vocabulary.ids.items() if i < size}
    is_byte_level = vocabulary.key("model", str) == "gpt2"
    made = (
        _byte_level(vocabulary, ids)
        if is_byte_level
        else _sentencepiece(vocabulary, ids, tokenizer.space_prefix)
    )
    made.add_tokens(
        [
            tokenizers.AddedToken(tokens[i], special=tokenizer.is_control(i), normalized=False)
            for i in filter(tokenizer.is_special, range(size))
        ]
    )
    if tokenizer.add_bos and tokenizer.bos_id is not None:
        bos = tokens[tokenizer.bos_id]
        made.post_processor = processors.TemplateProcessing(
            [bos, "$A"], special_tokens=[(bos, tokenizer.bos_id)]
        )
    return made


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    rule, merges = (
        rule_of(vocabulary),
        [x.partition(" ")[::2] for x in vocabulary.key("merges", list, [], of=str)],
    )
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=rule.whole_words))
    before, after = (
        [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
        for patterns in (rule.patterns, rule.byte_patterns)
    )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.pre_tokenizer, made.decoder = (
        pre_tokenizers.Sequence([*before, to_bytes, *after]),
        decoders.ByteLevel(),
    )
    if rule.normal_form:
        made.normalizer = getattr(normalizers, rule.normal_form)()
    return made


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int], has_prefix: bool) -> tokenizers.Tokenizer:
    """Every way to cut a token into two others is a merge, ranked by the token's score."""
    scores = merge_scores(vocabulary)
    ranked = sorted(
        (x for x, i in ids.items() if vocabulary.types[i] == TokenType.NORMAL), key=lambda x: -scores[x]
    )
    merges = [(x[:i], x[i:]) for x in ranked for i in range(1, len(x)) if x[:i] in ids and x[i:] in ids]
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    made.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE)] * has_prefix + [normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
    return made
