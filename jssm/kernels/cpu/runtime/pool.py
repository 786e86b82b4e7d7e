"""Sharing a kernel's tasks between the calling thread and helpers borrowed from XLA's thread pool.

Waking a thread takes longer than most kernels of a decode step, so a helper lingers after a job, watching a
board for the next. The caller never waits for a helper to arrive: it takes whatever tasks are left, so a
busy pool costs only time. One job runs at once, and other callers help with it until their turn.

Memory would idle between jobs. So the board remembers which stream of weights or state followed which, and
a lingering helper fetches the start of its share of the next.
"""

from jssm.kernels.cpu.runtime.board import (
    AWAKE,
    EPOCH,
    FRAME,
    INSIDE,
    LAST,
    LINE,
    MAX_THREADS,
    NEXT,
    NEXT_BYTES,
    OWNED,
    SEATS,
    SHARES,
    STREAMS,
    SUCCESSORS,
    TAKEN,
    TASK,
)
from jssm.kernels.cpu.runtime.memory import atomic, atomic_peek, fetch, invoke, peek, poke, relax
from jssm.kernels.cpu.simd.compiler import inlined

LINGER = 4000  # spins: longer than the gaps in a decode step, yet short, since XLA may want the thread back
AHEAD, BURST = 1 << 19, 1024  # bytes that a helper fetches early, and between looks at the board


@inlined
def _work(board: int, seat: int) -> None:
    """Do one's own share in order, which keeps the prefetchers ahead, then what others have left."""
    task, frame, seats = peek(board, TASK), peek(board, FRAME), peek(board, SEATS)
    for i in range(seats):
        share = SHARES + LINE * ((seat + i) % seats)
        end = peek(board, share + 1)
        while atomic_peek(board, share) < end:
            index = atomic("add", board, share, 1)
            if index < end:
                invoke(task, frame, index)


@inlined
def _join(board: int, done: int, seat: int) -> int:
    """Help with the open job, unless its epoch is `done`. Gives the last epoch helped with."""
    epoch = atomic_peek(board, EPOCH)
    if epoch == done or epoch % 2 == 0:
        return done
    atomic("add", board, INSIDE, 1)
    if atomic_peek(board, EPOCH) == epoch:  # its owner now waits for us before it reuses the board
        _work(board, seat)
    atomic("add", board, INSIDE, -1)
    return epoch


@inlined
def _take_seat(board: int) -> int:
    """Take the first free seat after the caller's. A helper keeps it, so it reads what it has fetched."""
    seat = 1
    while atomic("xchg", board, TAKEN + seat, 1):
        seat = seat % (MAX_THREADS - 1) + 1
    return seat


def linger(board: int) -> int:
    """Help with jobs until none comes for a while. Whoever starts one adds it to AWAKE."""
    seat = _take_seat(board)
    done = spins = stream = ahead = end = 0
    while spins < LINGER:
        before, done = done, _join(board, done, seat)
        spins = spins + 1 if done == before else 0
        if done != before and peek(board, NEXT) != stream:  # a race here only wastes the fetches
            stream, size = peek(board, NEXT), peek(board, NEXT_BYTES)
            share = size // max(peek(board, SEATS), 1)
            ahead = stream + seat * share
            end = min(ahead + min(share, AHEAD), stream + size)
        if ahead < end:
            fetch(ahead, BURST)
            ahead += BURST
        else:
            relax(spins)
    atomic("xchg", board, TAKEN + seat, 0)
    return atomic("add", board, AWAKE, -1)


@inlined
def _foresee(board: int, stream: int, size: int) -> None:
    before, after = SUCCESSORS + 2 * peek(board, LAST), SUCCESSORS + 2 * (stream % STREAMS)
    poke(board, before, stream)
    poke(board, before + 1, size)
    poke(board, LAST, stream % STREAMS)
    poke(board, NEXT, peek(board, after))
    poke(board, NEXT_BYTES, peek(board, after + 1))


@inlined
def run(board: int, task: int, frame: int, tasks: int, seats: int, stream: int, size: int) -> None:
    """Call task(frame, i) for each i below `tasks`. In order, they read the `size` bytes at `stream`."""
    done = spins = 0
    while atomic_peek(board, OWNED) or atomic("xchg", board, OWNED, 1):
        done, spins = _join(board, done, 0), spins + 1
        relax(spins)
    if size:
        _foresee(board, stream, size)
    poke(board, TASK, task)
    poke(board, FRAME, frame)
    poke(board, SEATS, seats)
    for seat in range(seats):
        poke(board, SHARES + LINE * seat, tasks * seat // seats)
        poke(board, SHARES + LINE * seat + 1, tasks * (seat + 1) // seats)
    atomic("add", board, EPOCH, 1)
    _work(board, 0)
    atomic("add", board, EPOCH, 1)
    while atomic_peek(board, INSIDE):
        spins += 1
        relax(spins)
    atomic("xchg", board, OWNED, 0)
