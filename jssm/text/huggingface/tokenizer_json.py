"""Reading the vocabulary and the rules in a `tokenizer.json`."""

import string
from typing import Any

import regex
from gguf import TokenType

from jssm.errors import ModelError
from jssm.formats.huggingface.settings import Settings
from jssm.text.byte_pairs import GPT2, NORMAL_FORMS, PRE_TOKENIZERS
from jssm.text.sentencepiece import SPACE

Values = dict[str, Any]

_PUNCTUATION = rf"[\p{{P}}{regex.escape(string.punctuation)}]"
_SPACE_MARKERS = (
    {"type": "Prepend", "prepend": SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
)


class UnsupportedError(ModelError):
    """A tokenizer that is absent, or sound and of a kind that jssm lacks. The model can still take ids."""


def read_tokenizer_json(values: Values, usual_pre: str) -> Values:
    """Give GGUF's keys, with `tokens` as a dict from ids. `usual_pre` is for llama.cpp, if no name fits."""
    file = Settings(values)
    model = Settings(file.key("model", dict))
    plain = not any(
        model.keys.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    )
    if model.key("type", str, "BPE") != "BPE" or not plain:
        raise UnsupportedError("its model is not plain BPE")
    ids = model.key("vocab", dict)
    model.require("vocab", all(type(i) is int for i in ids.values()), "a map from tokens to ids")
    pairs = [merge.split(" ", 1) if type(merge) is str else merge for merge in model.key("merges", list)]
    sound = all(type(pair) is list and list(map(type, pair)) == [str, str] for pair in pairs)
    model.require("merges", sound, "a list of pairs of tokens")

    normalizers, steps = (
        _steps(file, "normalizer", "normalizers"),
        _steps(file, "pre_tokenizer", "pretokenizers"),
    )
    if any(step.get("type") == "ByteLevel" for step in steps):
        keys = _byte_level(normalizers, steps, model.flag("ignore_merges"), usual_pre)
        keys["merges"] = [" ".join(pair) for pair in pairs]
    elif model.flag("byte_fallback"):
        keys = _sentencepiece(normalizers, steps)
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(pairs)))}
        keys["scores"] = {i: -float(ranks.get(token, len(pairs))) for token, i in ids.items()}
        is_byte = regex.compile(r"<0x[0-9A-F]{2}>").fullmatch
        keys["token_type"] = {i: TokenType.BYTE.value for token, i in ids.items() if is_byte(token)}
    else:
        raise UnsupportedError("its BPE has no tokens for bytes")
    added = {Settings(token).key("id", int): token for token in file.items("added_tokens", dict)}
    return keys | {
        "tokens": {i: token for token, i in ids.items()},
        "added": added,
        "first": _first_token(file),
    }


def _steps(file: Settings, key: str, listed_as: str) -> list[Values]:
    step = file.key(key, dict, {})
    return Settings(step).items(listed_as, dict) if step.get("type") == "Sequence" else [step] * bool(step)


def _first_token(file: Settings) -> str | None:
    """Give the token that goes before every text, if any."""
    for step in _steps(file, "post_processor", "processors"):
        for first in Settings(step).items("single", dict)[:1]:
            return Settings(Settings(first).key("SpecialToken", dict, {})).key("id", str, None)
    return None


def _byte_level(normalizers: list[Values], steps: list[Values], whole_words: bool, usual_pre: str) -> Values:
    """Give llama.cpp's name for the rule and, where that does not say it all, the rule itself."""
    if normalizers and (len(normalizers) > 1 or normalizers[0].get("type") not in NORMAL_FORMS):
        raise UnsupportedError(f"it has the normalizer {normalizers!s:.100}")
    end = next(i for i, step in enumerate(steps) if step.get("type") == "ByteLevel") + 1
    patterns, of_bytes = ([x for x in map(_pattern, some) if x] for some in (steps[:end], steps[end:]))
    keys = {"model": "gpt2", "normal_form": normalizers[0]["type"] if normalizers else None}
    spelled = tuple(GPT2 if each + r"|\s+" == GPT2 else each for each in patterns)  # they cut alike
    for name in () if of_bytes else (usual_pre, *PRE_TOKENIZERS):
        if (
            name != "default"
            and (rule := PRE_TOKENIZERS[name]).patterns == spelled
            and rule.whole_words == whole_words
        ):
            return keys | {"pre": name}
    return keys | {
        "pre": usual_pre,
        "patterns": patterns,
        "byte_patterns": of_bytes or None,
        "whole_words": whole_words,
    }


def _pattern(step: Values) -> str | None:
    """Give the pattern whose matches a step cuts out."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return GPT2 if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": single}:
            return r"\p{N}" if single else r"\p{N}+"
        case {"type": "Punctuation", "behavior": "Isolated" | "Contiguous" as behavior}:
            return _PUNCTUATION + "+" * (behavior == "Contiguous")
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return pattern  # as tiktoken's are converted, which leave no gaps to remove
    raise UnsupportedError(f"it has the pre-tokenizer {step!s:.100}")


def _sentencepiece(normalizers: list[Values], steps: list[Values]) -> Values:
    match steps:
        case [] if normalizers in (list(_SPACE_MARKERS), list(_SPACE_MARKERS[1:])):
            prefix = len(normalizers) == 2
        case [{"type": "Metaspace", "replacement": marker} as step] if marker == SPACE and not normalizers:
            prefix = step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
        case _:
            raise UnsupportedError(f"it prepares text by {normalizers + steps!s:.100}")
    return {"model": "llama", "pre": "default", "add_space_prefix": prefix}
