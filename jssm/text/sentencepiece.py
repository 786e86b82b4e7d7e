"""`llama`: SentencePiece's BPE, which merges by each token's score."""

import heapq

from gguf import TokenType

from jssm.text.vocabulary import Defaults, Vocabulary, by_words

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def merge_scores(vocabulary: Vocabulary) -> dict[str, float]:
    scores = vocabulary.per_token("scores", float, 0.0)
    if len({s for s, kind in zip(scores, vocabulary.types, strict=True) if kind == TokenType.NORMAL}) == 1:
        # Converting a tokenizer.json loses the scores. SentencePiece numbers tokens in their order.
        scores = [-i for i in range(len(scores))]
    return dict(zip(vocabulary.tokens, scores, strict=True))


class SentencePiece:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._scores = vocabulary, merge_scores(vocabulary)
        self._encode = by_words(vocabulary.tokens, self._merge)

    @staticmethod
    def defaults(vocabulary: Vocabulary) -> Defaults:
        return Defaults(bos=1, eos=2, add_bos=True, space_prefix=True)

    @staticmethod
    def spell(token: str, kind: int) -> bytes:
        return b"" if kind == TokenType.UNUSED else token.replace(SPACE, " ").encode(errors="surrogateescape")

    def encode(self, text: str) -> list[int]:
        return self._encode(text.replace(" ", SPACE))

    def _merge(self, text: str) -> list[int]:
        """Join the neighbours that make the best token, the leftmost on ties, until none do."""
        end_of = {i: i + 1 for i in range(len(text))}  # of each piece, by its start
        start_of = {i + 1: i for i in range(len(text))}  # by its end
        candidates: list[tuple[float, int, int, int]] = []

        def consider(middle: int) -> None:
            if middle in start_of and middle in end_of:
                start, end = start_of[middle], end_of[middle]
                if (score := self._scores.get(text[start:end])) is not None:
                    heapq.heappush(candidates, (-score, start, middle, end))

        for middle in range(1, len(text)):
            consider(middle)
        while candidates:
            _, start, middle, end = heapq.heappop(candidates)
            if end_of.get(start) == middle and end_of[middle] == end:
                del end_of[middle], start_of[middle]
                end_of[start], start_of[end] = end, start
                consider(start)
                consider(end)

        ids, pieces = self._vocabulary.ids, (text[start:end] for start, end in end_of.items())
        return [
            i
            for piece in pieces
            for i in ([ids[piece]] if piece in ids else self._vocabulary.byte_ids(piece))
        ]
