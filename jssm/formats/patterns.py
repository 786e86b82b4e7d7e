"""Regular expressions that come from files, which must not be able to take all the time or memory."""

import contextlib
import math
import os
from collections.abc import Iterator

import regex

from jssm.errors import ModelError

LONGEST, MOST_REPEATS, SECONDS = 2048, 1 << 12, 5


def compile_pattern(pattern: str) -> regex.Pattern[str]:
    """Compile a pattern. Counted repeats are unrolled, and may be nested, so their product is limited."""
    counts = regex.findall(r"\{([\s\d]*\d)", pattern[:LONGEST])
    repeats = math.prod(max(int("".join(count.split())), 1) for count in counts)
    if len(pattern) > LONGEST or repeats > MOST_REPEATS:
        raise ModelError(f"the pattern {pattern!r:.60} is too long, or repeats too often")
    try:
        return regex.compile(pattern)
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise ModelError(f"the pattern {pattern!r:.60} is no regular expression: {error!s:.100}") from None


@contextlib.contextmanager
def time_limit(text: str) -> Iterator[float]:
    """Give the `timeout` for matching this text, which is many times what a sound pattern takes."""
    try:
        yield (SECONDS + len(text) / 1e5) * (os.cpu_count() or 1)  # it counts the time of all our threads
    except TimeoutError:
        raise ModelError("a pattern in the model's files takes too long to match, and was stopped") from None
