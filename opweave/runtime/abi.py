"""The layouts that Python and the generated support code agree on. Every field is a 64-bit word.

An entry point is `i64 entry(void **arguments, void **weights, i64 *sizes, i64 *results, caller)`.
`sizes` has a word for each of `Plan.sizes`. For each result, `results` gets its address and then
its shape. The entry point returns 0, or one more than the position of a failure, or a status below.
"""

import enum

from opweave.dims import Size, product
from opweave.runtime.plan import Collective

OUT_OF_MEMORY = -1
PYTHON_RAISED = -2  # In a host function or a signal handler.
LOOP_CUT_SHORT = -3  # By a GPU's driver.

MOST_THREADS = 256
LINE_WORDS = 8  # Words that different threads write are a cache line apart.


class Pool(enum.IntEnum):
    """The thread pool's state. `WORKERS` is followed by one line for each thread."""

    THREADS, SPINS, ACQUIRE, RELEASE = range(4)
    # OpenMP's `GOMP_parallel` and `omp_get_thread_num`, and how many of its threads to use, or 0.
    START_TEAM, TEAM_MEMBER, TEAM_SIZE = range(4, 7)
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


class Caller(enum.IntEnum):
    """What one call needs to get back into Python. Without Python, it is never read."""

    THREAD, CALLBACK, DUE = range(3)


class Input(enum.IntEnum):
    """A Python scalar has its type in place of a dtype."""

    TENSOR, BUFFER, FLOAT, INT, BOOL = range(5)


class Mpi(enum.IntEnum):
    """The table `opweave_mpi`: functions and handles of the MPI library that this process loaded.

    `i64 opweave_collective(kind, element, count, bytes, signature, source, target)` reads it, and
    returns 0, `RANKS_DIFFER` or `RANK_ENDED`.
    """

    ALLREDUCE, ALLGATHER, REDUCE_SCATTER, BROADCAST, REDUCE = range(5)
    COMMUNICATOR, SUM, MAX = range(5, 8)
    U8, U16, U32, U64, F32, F64 = range(8, 14)
    FAILED_CALLS = 14


RANKS_DIFFER, RANK_ENDED = 1, 2
COLLECTIVES = ("allreduce", "allgather", "reducescatter", "broadcast", "reduce")
MPI_FUNCTIONS = {
    Mpi.ALLREDUCE: "MPI_Allreduce",
    Mpi.ALLGATHER: "MPI_Allgather",
    Mpi.REDUCE_SCATTER: "MPI_Reduce_scatter_block",
    Mpi.BROADCAST: "MPI_Bcast",
    Mpi.REDUCE: "MPI_Reduce",
}


def collective_arguments(step: Collective) -> list[Size]:
    """Those of `opweave_collective`, but for the two addresses. Unsigned sums wrap as ours do."""
    dtype, count = step.part.dtype, product(step.part.shape)
    element = Mpi[
        f"{'F' if dtype.is_float() and dtype.bits > 16 else 'U'}{8 * dtype.size_in_bytes}"
    ]
    return [
        COLLECTIVES.index(step.kind),
        int(element),
        count,
        count * dtype.size_in_bytes,
        step.signature,
    ]


def entry_symbol(name: str) -> str:
    return _symbol("entry", name)


def kernel_symbol(name: str) -> str:
    return _symbol("kernel", name)


def _symbol(prefix: str, name: str) -> str:
    """Keeps a user's name from being that of a library function, or anything but letters."""
    return (
        f"{prefix}_{name if name.isascii() and name.isidentifier() else '0' + name.encode().hex()}"
    )
