"""Holding Ctrl-C back until the engine's books are in order."""

import contextlib
import signal
import threading
from collections.abc import Iterator

DEFERRED = signal.SIGINT, signal.SIGTERM


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Run Python's handlers for these signals at the end, since they may raise between any two lines."""
    is_main = threading.current_thread() is threading.main_thread()  # handlers run only there
    handlers = {each: own for each in DEFERRED if is_main and callable(own := signal.getsignal(each))}
    arrived: list[int] = []
    try:
        for each in handlers:
            signal.signal(each, lambda number, _: arrived.append(number))
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        for number in arrived:
            signal.raise_signal(number)
