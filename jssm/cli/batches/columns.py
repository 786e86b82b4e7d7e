"""A row of a batch, and which of its fields are the prompt, settings, or only along for the ride."""

import dataclasses
import difflib
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

Fields = dict[str, Any]

OTHER_TOOLS_NAMES = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_gen_toks"), "max_new_tokens"),
    **dict.fromkeys(("max_length", "n_predict", "num_predict"), "max_new_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_strings", "until"), "stop"),
    **dict.fromkeys(("min_tokens", "min_length"), "min_new_tokens"),
    "repeat_penalty": "repetition_penalty",
    **dict.fromkeys(("num_return_sequences", "samples"), "n"),
    **dict.fromkeys(("temp", "do_sample"), "temperature"),
}


@dataclasses.dataclass(frozen=True)
class Row:
    number: int  # from 1: the line where it starts, or its place in an array or a Parquet file
    fields: Fields
    error: str | None = None  # why it cannot be read
    line: tuple[bool, str] | None = None  # whether it is a line of JSON, and its text; None if it is no line


OPENAI_FIELDS = "custom_id", "method", "url", "body"


class OpenAIRow(NamedTuple):
    """A line of OpenAI's batch file."""

    custom_id: Any
    method: Any
    url: Any
    body: Any
    strays: list[str]  # the names of any other fields


@dataclasses.dataclass(frozen=True)
class Columns:
    prompts: tuple[str, ...]  # a row has one of these; plain text is the first
    settings: tuple[str, ...]
    openai_defaults: Fields | None = (
        None  # the settings that an `OpenAIRow` starts from; None if none is taken
    )

    @property
    def prompt_is_named(self) -> bool:
        """Say whether the user chose the prompt's column."""
        return len(self.prompts) == 1

    def known_as(self, heading: str) -> str:
        """Give a table's heading as the name that it stands for, however it is cased and spaced."""
        bare = _bare(heading)
        return next(
            (name for name in (*self.prompts, *self.settings, "id") if _bare(name) == bare), heading.strip()
        )

    def require_no_near_miss(self, names: Iterable[str]) -> None:
        """A misspelt setting must not pass for data."""
        for name in names:
            if name not in self.prompts and (meant := _near_miss(name, self.settings)):
                raise ValueError(
                    f"there is no setting {name!r}: write {meant!r}, or if it is data, name it otherwise"
                )

    def split(self, fields: Fields) -> tuple[Any, Fields]:
        """Give the prompt and the settings. A null is as if absent."""
        if self._is_openai(fields):
            strays = [name for name in fields if name not in OPENAI_FIELDS]
            row = OpenAIRow._make([*map(fields.get, OPENAI_FIELDS), strays])
            return row, dict(self.openai_defaults or {})
        if len(found := [name for name in self.prompts if fields.get(name) is not None]) != 1:
            filled = found or [name for name in fields if fields[name] is not None]
            has = f"{', '.join(map(repr, filled)) or 'no field':.400}"
            if self.prompt_is_named:
                raise ValueError(f"the row has nothing in {self.prompts[0]!r}: it has {has}")
            raise ValueError(
                f"a row needs exactly one of {', '.join(map(repr, self.prompts))}, and this one has "
                f"{has}: --column names the one to use"
            )
        self.require_no_near_miss(fields)
        prompt = fields[found[0]]
        if found[0] in ("tokens", "messages") and not isinstance(prompt, list):
            raise ValueError(f'"{found[0]}" must be a list, not {prompt!r:.40}')
        return prompt, {name: fields[name] for name in self.settings if fields.get(name) is not None}

    def _is_openai(self, fields: Fields) -> bool:
        """A table of web pages may have a url and a body too, but it has a column for the prompt."""
        has_its_fields = len(fields.keys() & OPENAI_FIELDS) > 2
        return self.openai_defaults is not None and has_its_fields and fields.keys().isdisjoint(self.prompts)

    def others(self, fields: Fields) -> Fields:
        if self._is_openai(fields):
            return {"custom_id": fields.get("custom_id")}
        return {
            name: fields[name] for name in fields if name not in self.prompts and name not in self.settings
        }


def _bare(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


@functools.lru_cache(maxsize=1024)
def _near_miss(name: str, settings: tuple[str, ...]) -> str | None:
    if name in settings:
        return None
    close = difflib.get_close_matches(_bare(name), settings, n=1, cutoff=0.8)
    return next((each for each in (OTHER_TOOLS_NAMES.get(_bare(name)), *close) if each in settings), None)
