"""A report as one HTML page that needs no other file."""

import base64
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import SupportsInt

import jinja2
import numpy as np

from jssm.analysis.report import figures
from jssm.text import StreamDecoder, Tokenizer

UNFINISHED = "·"
"""The label of a token that holds only the first bytes of a character."""


def render(arrays: Mapping[str, np.ndarray], tokenizer: Tokenizer, model_name: str) -> str:
    decoder, tokens = StreamDecoder(tokenizer), arrays["tokens"].tolist()
    texts = [decoder.feed([token], final=i == len(tokens) - 1) for i, token in enumerate(tokens)]
    guesses = [[_label(_alone(tokenizer, token)) for token in row] for row in arrays["lens_tokens"]]
    drawn = figures.draw(arrays, list(map(_label, texts)), guesses)

    # The tokens of one character are shaded as one.
    ends = [i + 1 for i, text in enumerate(texts) if text]
    spans = [
        (texts[end - 1], float(arrays["attribution"][start:end].sum()))
        for start, end in itertools.pairwise([0, *ends])
    ]
    reach = max([1e-12, *(abs(value) for _, value in spans)])

    template = jinja2.Template((Path(__file__).parent / "page.html").read_text("utf-8"), autoescape=True)
    return template.render(
        arrays=arrays,
        model_name=model_name,
        figures={name: base64.b64encode(svg).decode() for name, svg in drawn.items()},
        spans=[
            (_visible(text).replace("↵", "↵\n"), value, 0.75 * abs(value) / reach) for text, value in spans
        ],
        reach=reach,
        target=_visible(_alone(tokenizer, arrays["target"])),
    )


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    return start.startswith(b"<!doctype html>") and b"<title>State dynamics of " in start


def _alone(tokenizer: Tokenizer, token: SupportsInt) -> str:
    return StreamDecoder(tokenizer).feed([int(token)], final=True)


def _label(text: str) -> str:
    return _visible(text.strip(" ") or "␣" * len(text)) or UNFINISHED


def _visible(text: str) -> str:
    text = text.replace("\n", "↵")
    return "".join(
        each if each.isprintable() or each in "\u3000\u200d" else ascii(each)[1:-1] for each in text
    )
