"""Drafts for speculative decoding, looked up in a sequence's own text.

Checking several tokens reads the weights once. Each token is still drawn with its own key from its own
logits, so the drafts decide only how far one pass gets.
"""

from collections.abc import Iterable

WIDTH = 8
"""Tokens in a pass that checks a draft."""

MATCHES = 12, 6, 3, 2
"""How many of the last tokens to look for, in order of trust."""

TRUSTED, MEMORY = 0.85, 0.8
"""Drafts are checked while this share of recent guesses was right, with older ones fading at this rate."""


class Lookup:
    """Guesses that the text goes on as it did before. It keeps score even while no draft is checked."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._tokens: list[int] = []
        self._follows: dict[int, int] = {}  # the hash of some tokens -> where they last ended
        self._source: int | None = None  # of the next guess
        self.confidence = 0.0
        self.extend(prompt)
        self.confidence = 0.6

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            right = self._source is not None and self._tokens[self._source] == token
            self.confidence = MEMORY * self.confidence + (1 - MEMORY) * right
            self._tokens.append(token)
            keys = [hash(tuple(self._tokens[-size:])) for size in MATCHES]
            found = next((self._follows[key] for key in keys if key in self._follows), None)
            self._source = self._source + 1 if right and self._source is not None else found
            self._follows.update(dict.fromkeys(keys, len(self._tokens)))

    @property
    def is_trusted(self) -> bool:
        return self.confidence >= TRUSTED

    def draft(self, most: int) -> list[int]:
        """Guess the next tokens, or none if they are not worth checking."""
        if self._source is None or not self.is_trusted:
            return []
        period = self._tokens[self._source : self._source + WIDTH]
        return (period * WIDTH)[: min(most, WIDTH - 1)]
