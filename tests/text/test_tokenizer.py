import pytest
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

import jssm
from jssm.architectures.synthetic import byte_pair_keys
from jssm.formats.reader import Metadata
from jssm.text import StreamDecoder, Tokenizer
from jssm.text.byte_pairs import ALPHABET, PATTERNS

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def scored(kind, scores, **keys):
    tokens = ["<unk>", "<s>", "</s>", *BYTES, *scores]
    types = [
        TokenType.UNKNOWN,
        *[TokenType.CONTROL] * 2,
        *[TokenType.BYTE] * 256,
        *[TokenType.NORMAL] * len(scores),
    ]
    keys |= {"model": kind, "tokens": tokens, "token_type": list(map(int, types))}
    keys["scores"] = [0.0] * 259 + list(scores.values())
    return Tokenizer(Metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items()})), tokens


def byte_pairs(merges=(), extra=(), **keys):
    values = byte_pair_keys(list(merges)) | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    for token, kind in extra:
        values["tokenizer.ggml.tokens"].append(token)
        values["tokenizer.ggml.token_type"].append(int(kind))
    return Tokenizer(Metadata(values))


def spelled(tokenizer, text, **options):
    return [tokenizer.decode([token]) for token in tokenizer.encode(text, **options)]


WORDS = {
    "gpt-2": "He|'|S| 12345|!!|\n|camelCase|'s",
    "refact": "He|'|S| |1|2|3|4|5|!!|\n|camelCase|'s",
    "falcon": "He|'|S| |123|45|!!|\n|camelCase|'|s",
    "default": "He|'|S| |123|45|!!|\n|camelCase|'|s",
    "dbrx": "He|'S| |123|45|!!\n|camelCase|'s",
    "tekken": "He|'S| |1|2|3|4|5|!!\n|camel|Case|'s",
}
LIKE = {"mpt": "gpt-2", "olmo": "gpt-2", "pixtral": "tekken"} | dict.fromkeys(
    ["llama-bpe", "falcon3", "falcon-h1"], "dbrx"
)


@pytest.mark.parametrize("pre", PATTERNS)
def test_where_each_pre_tokenizer_cuts(pre):
    words = WORDS[LIKE.get(pre, pre)].split("|")
    text = "".join(ALPHABET[byte] for byte in "".join(words).encode())
    stretches = [text[i:j] for j in range(len(text) + 1) for i in range(j - 1)]
    merges = [f"{stretch[:k]} {stretch[k:]}" for stretch in stretches for k in range(1, len(stretch))]
    assert spelled(byte_pairs(dict.fromkeys(merges), pre=pre), "".join(words)) == words


@pytest.mark.parametrize(
    ("pre", "pieces"), [("dbrx", ["a", "b", "c"]), ("llama-bpe", ["abc"]), ("tekken", ["abc"])]
)
def test_some_take_a_whole_word_without_merging(pre, pieces):
    assert spelled(byte_pairs(extra=[("abc", TokenType.NORMAL)], pre=pre), "abc") == pieces


def test_special_tokens():
    extra = [
        ("  ", TokenType.USER_DEFINED),
        ("   ", TokenType.USER_DEFINED),
        ("<|im_end|>", TokenType.USER_DEFINED),
    ]
    tokenizer = byte_pairs(extra=extra)
    assert spelled(tokenizer, "a     b") == ["a", "   ", "  ", "b"]
    assert tokenizer.encode("<|im_end|>", parse_special=True) == [259]
    assert len(tokenizer.encode("<|im_end|>")) == 10
    assert tokenizer.end_ids == {0, 259}


def test_sentencepiece_merges_the_best_pair_first_and_the_leftmost_on_ties():
    tokenizer, tokens = scored("llama", {"▁": -9.0, "a": -9.0, "b": -9.0, "aa": -2.0, "ab": -1.0, "▁b": -3.0})
    ids = tokenizer.encode("aaaab bé")
    assert [tokens[i] for i in ids] == ["<s>", "▁", "aa", "a", "ab", "▁b", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "aaaab bé"


def test_unigram_takes_the_best_sum_and_the_longest_on_ties():
    tokenizer, tokens = scored(
        "plamo2", {"=": -1.0, "==": -1.0, "ab": -1.0, "c": -5.0, "a": -1.0, "bc": -2.0}, eos_token_id=1
    )
    assert [tokens[i] for i in tokenizer.encode("===abc?")] == ["==", "=", "a", "bc", "<0x3F>"]
    assert tokenizer.end_ids == {1}


@settings(max_examples=100)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufeff▁\ufffd")))
def test_streaming_never_splits_a_character(text):
    for tokenizer in (
        byte_pairs(),
        scored("llama", {"▁": 0.0}, add_space_prefix=False)[0],
        scored("plamo2", {})[0],
    ):
        decoder = StreamDecoder(tokenizer)
        assert [part for i in tokenizer.encode(text, add_bos=False) if (part := decoder.feed([i]))] == list(
            text
        )


def test_a_million_spaces():
    assert len(byte_pairs().encode(" " * 10**6 + "a")) == 10**6 + 1


def test_what_cannot_be_used_is_named():
    with pytest.raises(jssm.ModelError, match=r"tokenizer\.ggml\.pre is 'qwen2'"):
        byte_pairs(pre="qwen2")
    with pytest.raises(jssm.ModelError, match=r"tokenizer\.ggml\.model is 'bert'"):
        byte_pairs(model="bert")
    with pytest.raises(ValueError, match="token id -1 is outside"):
        byte_pairs().decode([-1])
