"""Gathering a checkpoint's tokenizer files into the keys that a GGUF file would have."""

import json
from typing import Any, NamedTuple

from gguf import TokenType

from jssm.errors import ModelError
from jssm.formats.gguf.reader import LIMITS, Metadata, blaming
from jssm.formats.huggingface.families import FAMILIES
from jssm.formats.huggingface.sentencepiece import read_sentencepiece
from jssm.formats.huggingface.settings import Settings, as_float32, read_json, read_limited, read_small_file
from jssm.formats.sources import Folder
from jssm.text.huggingface.tokenizer_json import UnsupportedError, Values, read_tokenizer_json

ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
"""GGUF's names for special tokens, and transformers'."""

VOCABULARIES = "tokenizer.json", "tokenizer.model", "tokenizer.jsonl"
TEMPLATE, GENERATION = "chat_template.jinja", "generation_config.json"
TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
MOST_TOKENS = LIMITS["items in lists"] // 4  # each is in four lists


def read_vocabulary(folder: Folder, size: int = 0) -> Values:
    """Give the `tokenizer.*` keys, padded to a model's `size`. Without a tokenizer, `absent` says why."""
    config = read_json(folder, "config.json", optional=True)
    with blaming(f"{folder.name}/config.json"):
        size = size or Settings(config).size("vocab_size", 0, least=0)
    family = FAMILIES.get(str(config.get("model_type")))
    if not (file := next((name for name in VOCABULARIES if name in folder.files), None)):
        return _absent(f"the checkpoint has none of {', '.join(VOCABULARIES)}")
    with blaming(path := folder.fetch(file)):
        try:
            keys = _read(file, read_small_file(path), family.pre_tokenizer if family else "default")
        except UnsupportedError as error:
            return _absent(f"jssm cannot use {file}, since {error}")
    about = _read_tokenizer_config(folder)
    with blaming(path):
        keys |= _lists(keys, about.added | keys.pop("added"), size)

    first, generation = keys.pop("first"), read_json(folder, GENERATION, optional=True)
    spellings = about.spellings | {"bos": about.spellings["bos"] or first}
    keys |= _special_ids(keys, spellings, config, [each.get("eos_token_id") for each in (config, generation)])
    usually_adds_bos = first is not None or file == "tokenizer.model"
    keys["add_bos_token"] = usually_adds_bos if about.add_bos is None else about.add_bos
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Metadata({}).updated(values | {"tokenizer.chat_template": about.template}).values


class _TokenizerConfig(NamedTuple):
    added: dict[int, Any]
    spellings: dict[str, str | None]  # by role
    add_bos: bool | None
    template: str | None


def _read_tokenizer_config(folder: Folder) -> _TokenizerConfig:
    older, newer = (read_json(folder, file, optional=True) for file in (SPECIAL_TOKENS, TOKENIZER_CONFIG))
    template = None
    if TEMPLATE in folder.files:
        with blaming(path := folder.fetch(TEMPLATE)):
            template = read_limited(path).decode("utf-8-sig")
    with blaming(f"{folder.name}/{TOKENIZER_CONFIG}"):
        settings = Settings(older | Settings(newer).keys)
        return _TokenizerConfig(
            added={int(i): token for i, token in settings.key("added_tokens_decoder", dict, {}).items()},
            spellings={role: _spelling(settings, f"{name}_token") for role, name in ROLES.items()},
            add_bos=settings.key("add_bos_token", bool, None),
            template=template or _template(settings),
        )


def _absent(reason: str) -> Values:
    return {"tokenizer.ggml.model": "none", "tokenizer.ggml.absent": reason}


def _read(file: str, contents: bytes, usual_pre: str) -> Values:
    """Give a vocabulary's keys, in which the lists for each token are dicts from ids."""
    if file == "tokenizer.json":
        if not isinstance(values := json.loads(contents), dict):
            raise ValueError("it is not a JSON object")
        return read_tokenizer_json(values, usual_pre)
    if not (keys := read_sentencepiece(contents) if file == "tokenizer.model" else _read_plamo(contents)):
        raise UnsupportedError("it is not BPE, or it normalizes text")
    lists = {key: dict(enumerate(value)) for key, value in keys.items() if isinstance(value, list)}
    return keys | lists | {"pre": "default", "added": {}, "first": None}


def _read_plamo(contents: bytes) -> Values:
    rows = [json.loads(line) for line in contents.splitlines() if line.strip()]
    for number, row in enumerate(rows, 1):
        match row:
            case [str(), int() | float() as score, str(kind), *_] if (
                abs(score) < 1e38 and kind in TokenType.__members__
            ):
                continue
        raise ValueError(f"line {number} is not a token, its score and its type")
    tokens = [row[0] for row in rows]
    return {
        "model": "plamo2",
        "tokens": tokens,
        "scores": [as_float32(row[1]) for row in rows],
        "token_type": [TokenType[row[2]].value for row in rows],
        "eot_token_id": tokens.index("<|plamo:op|>") if "<|plamo:op|>" in tokens else None,
        "add_space_prefix": False,
    }


def _lists(keys: Values, added: dict[int, Any], size: int) -> Values:
    """Put the added tokens among the others, and padding in the gaps."""
    tokens, types = keys["tokens"], keys.get("token_type", {})
    for i, values in added.items():
        if not isinstance(values, dict):
            raise ModelError(f"added token {i} is {values!r:.60}, but a JSON object is needed")
        if i >= size > 0:  # it was added to the tokenizer alone, as a padding token often is
            continue
        token = Settings(values)
        tokens[i] = token.key("content", str)
        if types.get(i) not in (TokenType.UNKNOWN, TokenType.BYTE):
            types[i] = (TokenType.CONTROL if token.flag("special") else TokenType.USER_DEFINED).value
    most = min(size or MOST_TOKENS, MOST_TOKENS)
    if not tokens or min(tokens) < 0 or max(tokens) >= most or size > most:
        limit = f"the {size:,} of vocab_size in config.json" if size == most else f"the limit of {most:,}"
        span = f"{min(tokens, default=0):,} to {max(tokens, default=0):,}"
        raise ModelError(f"its ids go from {span}, and must be within {limit}")
    ids = range(size or max(tokens) + 1)
    lists: Values = {"tokens": [tokens.get(i, f"[PAD{i}]") for i in ids]}
    "".join(lists["tokens"]).encode()  # refuses lone surrogates
    lists["token_type"] = [
        types.get(i, (TokenType.NORMAL if i in tokens else TokenType.UNUSED).value) for i in ids
    ]
    return lists | ({"scores": [keys["scores"].get(i, -1e9) for i in ids]} if "scores" in keys else {})


def _spelling(settings: Settings, key: str) -> str | None:
    value = settings.keys.get(key)
    return Settings(value).key("content", str) if isinstance(value, dict) else settings.key(key, str, None)


def _template(settings: Settings) -> str | None:
    if not isinstance(settings.keys.get("chat_template"), list):
        return settings.key("chat_template", str, None)
    named = [Settings(each) for each in settings.items("chat_template", dict)]
    return next((each.key("template", str) for each in named if each.key("name", str) == "default"), None)


def _special_ids(keys: Values, spellings: dict[str, str | None], config: Values, ends: list[Any]) -> Values:
    """The tokenizer's own word comes first, since configs often keep the ids of their class's defaults."""
    tokens: list[str] = keys["tokens"]

    def valid(*ids: Any) -> list[int]:
        flat = [i for each in ids for i in (each if isinstance(each, list) else [each])]
        return list(dict.fromkeys(i for i in flat if type(i) is int and 0 <= i < len(tokens)))

    found: Values = {}
    for role, name in ROLES.items():
        spelled = tokens.index(spelling) if (spelling := spellings[role]) and spelling in tokens else None
        ids = valid(spelled, keys.get(f"{role}_token_id"), config.get(f"{name}_token_id"))
        found[f"{role}_token_id"] = ids[0] if ids else None
    # Of a config's lone id, only a special token can be meant to end a text.
    others = [
        i for i in valid(*ends) if i != found["eos_token_id"] and keys["token_type"][i] != TokenType.NORMAL
    ]
    others = valid(others, *(each for each in ends if isinstance(each, list)))
    if set(others) - {found["eos_token_id"]}:
        found["eos_token_ids"] = valid(found["eos_token_id"], others)
    return found
