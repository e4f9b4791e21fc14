"""The layouts that Python and the generated support code agree on. Every field is a 64-bit word.

An entry point is `i64 entry(void **arguments, void **weights, i64 *sizes, i64 *results, callback)`.
`sizes` has a word for each of `Plan.sizes`. For each result, `results` gets its address and then
its shape. The entry point returns 0, or one more than the position of a failure, or a status below.
"""

import enum

OUT_OF_MEMORY = -1
CALLBACK_RAISED = -2
LOOP_CUT_SHORT = -3  # By a GPU's driver.

MOST_THREADS = 256
LINE_WORDS = 8  # Words that different threads write are a cache line apart.


class Pool(enum.IntEnum):
    """The thread pool's state. `WORKERS` is followed by one line for each thread."""

    THREADS, SPINS, ACQUIRE, RELEASE = range(4)
    BUSY = 8
    KERNEL, ARGS, TASKS, SHARE, SCRATCH, SCRATCH_BYTES = range(16, 22)
    FINISHED = 24
    WORKERS = 32


class Worker(enum.IntEnum):
    UNCLAIMED, ASLEEP, LOCK = range(3)


POOL_WORDS = Pool.WORKERS + MOST_THREADS * LINE_WORDS


class Call(enum.IntEnum):
    """The head of the table that describes an entry point to the native call path.

    Each input follows as its `Input` kind, dtype, rank and sizes, where `-1 - i` stands for
    `sizes[i]`. Then each result follows as its dtype and rank.
    """

    ENTRY, WEIGHTS, CALLBACK, ON_FAILURE, CALLS = range(5)
    INPUTS, SIZES, RESULTS, RESULT_WORDS, BARE, HAS_BUFFERS = range(5, 11)
    NDARRAY, ARRAY, BUFFER, NEW_ARRAY, SET_BASE, NONE, TRUE = range(11, 18)
    END = 18


class Input(enum.IntEnum):
    """A Python scalar has its type in place of a dtype."""

    TENSOR, BUFFER, FLOAT, INT, BOOL = range(5)


def entry_symbol(name: str) -> str:
    return _symbol("entry", name)


def kernel_symbol(name: str) -> str:
    return _symbol("kernel", name)


def _symbol(prefix: str, name: str) -> str:
    """Keeps a user's name from being that of a library function, or anything but letters."""
    return (
        f"{prefix}_{name if name.isascii() and name.isidentifier() else '0' + name.encode().hex()}"
    )
