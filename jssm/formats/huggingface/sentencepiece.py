"""Reading SentencePiece's `tokenizer.model`, which is one protocol buffer."""

import collections
import struct
from typing import Any

from gguf import TokenType

from jssm.formats.gguf.reader import within_limit

# The numbers of fields in sentencepiece_model.proto.
PIECES, TRAINER, NORMALIZER = 1, 2, 3
TEXT, SCORE, TYPE = 1, 2, 3
MODEL_TYPE, BPE, UNKNOWN_ID, BOS_ID, EOS_ID = 3, 2, 40, 41, 42
CHARACTER_MAP, ADDS_PREFIX, SQUEEZES_SPACES = 2, 3, 4


def read_sentencepiece(data: bytes) -> dict[str, Any] | None:
    """Give GGUF's keys, or None unless it is BPE on text as it stands. A damaged file raises ValueError."""
    model = _fields(data)
    pieces = [_fields(piece) for piece in _all(model, PIECES, bytes)]
    if not pieces or TRAINER not in model or NORMALIZER not in model:
        raise ValueError("it is cut short")
    trainer, normalizer = (_fields(_last(model, part, b"")) for part in (TRAINER, NORMALIZER))
    changes_text = _last(normalizer, CHARACTER_MAP, b"") or _last(normalizer, SQUEEZES_SPACES, 1)
    if _last(trainer, MODEL_TYPE, 1) != BPE or changes_text:
        return None
    roles = {"unknown": (UNKNOWN_ID, 0), "bos": (BOS_ID, 1), "eos": (EOS_ID, 2)}
    ids = {f"{role}_token_id": _last(trainer, *field) for role, field in roles.items()}
    return {
        "model": "llama",
        "tokens": [_last(piece, TEXT, b"").decode() for piece in pieces],
        "scores": [_last(piece, SCORE, 0.0) for piece in pieces],
        "token_type": [TokenType(_last(piece, TYPE, 1)).value for piece in pieces],
        "add_space_prefix": bool(_last(normalizer, ADDS_PREFIX, 1)),
    } | {key: token for key, token in ids.items() if token < len(pieces)}


def _fields(data: bytes) -> dict[int, list[Any]]:
    """Give the values of each field of a message: integers, floats, or bytes."""
    fields: dict[int, list[Any]] = collections.defaultdict(list)
    at = 0
    while at < len(data):
        tag, at = _integer(data, at)
        number, kind = divmod(tag, 8)
        value: Any
        if kind == 0:
            value, at = _integer(data, at)
        else:
            size, at = _integer(data, at) if kind == 2 else ({1: 8, 5: 4}.get(kind, len(data)), at)
            if len(value := data[at : (at := at + size)]) < size:
                raise ValueError("it is cut short")
        fields[number].append(struct.unpack("<f", value)[0] if kind == 5 else value)
        within_limit(len(fields[number]), "items in lists")
    return fields


def _integer(data: bytes, at: int) -> tuple[int, int]:
    """Read seven bits from each byte, lowest first. Give the number and where it ends."""
    value = 0
    for i, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * i
        if byte < 128:
            return value, at + i + 1
    raise ValueError("a number has no end")


def _all(fields: dict[int, list[Any]], number: int, kind: type) -> list[Any]:
    if not all(type(value) is kind for value in fields.get(number, ())):
        raise ValueError(f"field {number} has the wrong type")
    return fields.get(number, [])


def _last[T](fields: dict[int, list[Any]], number: int, default: T) -> T:
    return [default, *_all(fields, number, type(default))][-1]
