"""The words of memory through which Python, the handler and the pool's threads work together."""

MAX_THREADS = 256

# The open job. Words that different threads write lie two cache lines apart.
LINE = 16
EPOCH, TASK, FRAME, SEATS, LAST, NEXT, NEXT_BYTES = range(7)  # the epoch is odd while a job is open
OWNED, INSIDE, AWAKE, SHARES = (LINE * i for i in range(1, 5))
TAKEN = SHARES + LINE * MAX_THREADS  # a share is its next task and its end
SUCCESSORS = TAKEN + MAX_THREADS  # a word says whether a helper has each seat
STREAMS = 16381  # a prime: successors are filed by address
HELPER = SUCCESSORS + 2 * STREAMS  # a successor is its address and its size

# After the helper's address: a message, the most threads, and a hash table of (digest, address) pairs.
MESSAGE, THREADS, KERNELS = range(HELPER + 1, HELPER + 4)
CELLS = 1 << 14
COMPILING, FAILED = 0, -1  # in place of an address
WORDS = KERNELS + 2 * CELLS
