"""Taking items from an iterable as they are needed, without letting a slow one hold up the work in hand."""

import contextvars
import queue
import threading
import time
from collections.abc import Iterable
from typing import Any

READ_AHEAD = 256
"""Items that a thread holds ready."""

PATIENCE = 0.05
"""Seconds that an idle engine waits for more items, once it has one."""

NOTHING: Any = object()


class Intake[T]:
    """Reads in the caller's thread. If the iterable raises, it ends there, and `error` has the exception."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = iter(items)
        self.has_ended = False
        self.error: BaseException | None = None

    def take(self, is_idle: bool) -> T:
        """Give the next item, or NOTHING if there is none for now."""
        try:
            return next(self._items)
        except Exception as error:
            return self._end(error)

    def close(self) -> None:
        self.has_ended = True

    def _end(self, error: BaseException) -> T:
        self.has_ended, self.error = True, None if isinstance(error, StopIteration) else error
        return NOTHING


class ThreadedIntake[T](Intake[T]):
    """Reads in a thread of its own, and waits for an item only if the engine has nothing else to do."""

    def __init__(self, items: Iterable[T]) -> None:
        super().__init__(items)
        self._ready: queue.Queue[tuple[T, BaseException | None]] = queue.Queue(READ_AHEAD)
        self._deadline = 0.0
        threading.Thread(target=contextvars.copy_context().run, args=[self._read], daemon=True).start()

    def take(self, is_idle: bool) -> T:
        try:
            item, error = self._ready.get(
                timeout=None if is_idle else max(self._deadline - time.monotonic(), 0)
            )
        except queue.Empty:
            return NOTHING
        if is_idle:
            self._deadline = time.monotonic() + PATIENCE
        return self._end(error) if error else item

    def close(self) -> None:
        super().close()
        while not self._ready.empty():  # the thread may be waiting for room
            self._ready.get()

    def _read(self) -> None:
        try:
            while not self.has_ended:
                self._ready.put((next(self._items), None))
        except BaseException as error:
            self._ready.put((NOTHING, error))
