"""Packing examples into rows of one length, and drawing batches of them. B is rows, and T their length."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from jaxtyping import Bool, Int

from jssm.tuning.examples import Example


class Batch(NamedTuple):
    tokens: Int[np.ndarray, "B T"]
    targets: Int[np.ndarray, "B T"]
    counted: Bool[np.ndarray, "B T"]
    segment_ids: Int[np.ndarray, "B T"]
    lengths: Int[np.ndarray, " B"]


class Batches:
    """Examples in rows of `length` tokens, `size` rows at a time. No example is cut."""

    def __init__(self, examples: Sequence[Example], length: int, size: int) -> None:
        self.length, self.size, self.rows = length, size, _packed(examples, length)

    def __len__(self) -> int:
        return -(-len(self.rows) // self.size)

    def __iter__(self) -> Iterator[Batch]:
        return (self._batch(self.rows[i : i + self.size]) for i in range(0, len(self.rows), self.size))

    def summary(self) -> str:
        examples = [example for row in self.rows for example in row]
        tokens = sum(len(example.tokens) for example in examples)
        counted = sum(int(example.counted.sum()) for example in examples)
        return f"{len(examples):,} documents of {tokens:,} tokens, {counted:,} of which count in the loss"

    def drawn(self, seed: int, step: int) -> Batch:
        """Give a step's batch. Each epoch has an order of its own, which depends only on the seed."""
        epoch, index = divmod(step, len(self))
        chosen = _order(seed, epoch, len(self.rows))[index * self.size : (index + 1) * self.size]
        return self._batch([self.rows[i] for i in chosen])

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for batch in self:
            digest.update(b"".join(array.tobytes() for array in batch))
        return digest.hexdigest()

    def _batch(self, rows: Sequence[Sequence[Example]]) -> Batch:
        tokens, targets, ids = np.zeros((3, self.size, self.length), np.int32)
        counted, lengths = np.zeros(tokens.shape, bool), np.zeros(self.size, np.int32)
        for row, examples in enumerate(rows):
            for number, example in enumerate(examples):
                span = row, slice(lengths[row], lengths[row] + len(example.tokens) - 1)
                tokens[span], targets[span] = example.tokens[:-1], example.tokens[1:]
                counted[span], ids[span] = example.counted[1:], number
                lengths[row] = span[1].stop
        return Batch(tokens, targets, counted, ids, lengths)


def _packed(examples: Sequence[Example], length: int) -> list[list[Example]]:
    """Best fit, longest first: each example joins the fullest row that has room for it."""
    rows: list[list[Example]] = []
    rooms: list[tuple[int, int]] = []  # the free tokens of each open row, and its number; in order
    for example in sorted(examples, key=lambda each: -len(each.tokens)):
        needed = len(example.tokens) - 1
        fit = bisect.bisect_left(rooms, (needed, 0))
        room, row = rooms.pop(fit) if fit < len(rooms) else (length, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(example)
        if room > needed:
            bisect.insort(rooms, (room - needed, row))
    return rows


@functools.lru_cache(maxsize=1)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
