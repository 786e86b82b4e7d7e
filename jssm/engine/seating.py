"""Which row and which pages of the pool each running sequence has."""

import dataclasses
import heapq

import numpy as np

from jssm.kernels.paged_attention import PAGE
from jssm.kernels.pieces import NOBODY

FOLLOWING, OWNER, ORDINAL = range(3)  # a line of the page table


@dataclasses.dataclass(eq=False)
class Seat:
    """Rows and pages are numbered within their replica."""

    replica: int
    row: int
    pages: list[int] = dataclasses.field(default_factory=list)
    skipped: int = 0  # the pages before those, which the window has left behind


class Seating:
    """The lowest free row or page goes first, so that the rest of a pool is never touched."""

    def __init__(self, replicas: int, rows: int, pages: int) -> None:
        self.rows, self.pages = rows, pages
        self.table = np.tile(np.array([0, NOBODY, 0], np.int32), (replicas, pages, 1))
        self._free_rows = [list(range(rows)) for _ in range(replicas)]
        self._free_pages = [list(range(pages)) for _ in range(replicas)]

    def take(self, replica: int, skipped: int = 0) -> Seat:
        return Seat(replica, heapq.heappop(self._free_rows[replica]), skipped=skipped)

    def leave(self, seat: Seat) -> None:
        self._drop(seat, len(seat.pages))
        heapq.heappush(self._free_rows[seat.replica], seat.row)

    def cover(self, seat: Seat, first: int, end: int) -> None:
        """Hold pages for the positions from `first` to `end`, and give up earlier ones."""
        if first // PAGE > seat.skipped:
            self._drop(seat, first // PAGE - seat.skipped)
        while (ordinal := seat.skipped + len(seat.pages)) * PAGE < end:
            page = heapq.heappop(self._free_pages[seat.replica])
            self.table[seat.replica, page] = page, seat.row, ordinal
            self.table[seat.replica, seat.pages[-1:], FOLLOWING] = page
            seat.pages.append(page)

    def row_of(self, seat: Seat) -> int:
        """Give a seat's row in the whole pool."""
        return seat.replica * self.rows + seat.row

    def pages_of(self, seat: Seat) -> list[int]:
        return [seat.replica * self.pages + page for page in seat.pages]

    def take_over(self, old: "Seating", seats: list[Seat]) -> tuple[np.ndarray, np.ndarray]:
        """Move seats here from a pool of another size. Give the old row and page that each new one copies."""
        replicas = np.arange(len(self.table), dtype=np.int32)
        rows, pages = np.repeat(replicas * old.rows, self.rows), np.repeat(replicas * old.pages, self.pages)
        for seat in seats:
            old_row, old_pages = old.row_of(seat), old.pages_of(seat)
            seat.row, seat.pages = self.take(seat.replica).row, []
            self.cover(seat, 0, (seat.skipped + len(old_pages)) * PAGE)
            rows[self.row_of(seat)], pages[self.pages_of(seat)] = old_row, old_pages
        return rows, pages

    def _drop(self, seat: Seat, count: int) -> None:
        for page in seat.pages[:count]:
            self.table[seat.replica, page, OWNER] = NOBODY
            heapq.heappush(self._free_pages[seat.replica], page)
        seat.pages, seat.skipped = seat.pages[count:], seat.skipped + count
