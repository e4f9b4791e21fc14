"""How many threads to use, and starting the pool's workers."""

import ctypes
import functools
import math
import os
from pathlib import Path

from opweave.runtime import settings
from opweave.runtime.abi import LINE_WORDS, MOST_THREADS, POOL_WORDS, Pool, Worker
from opweave.runtime.cpython import address_of, python_function

_LOCAL_RANKS = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")  # Set by MPICH and by Open MPI.
SPINS = 20_000  # A few hundred microseconds: longer than Python takes between two calls.


def _quota() -> float:
    """The CPUs that the process's cgroup may use."""
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (root / files[0]).exists():
            limit, period = " ".join((root / name).read_text() for name in files).split()
            return int(limit) / int(period) if limit.isdigit() else math.inf
    return math.inf


@functools.cache
def thread_count() -> int:
    if chosen := settings.count("OPWEAVE_NUM_THREADS", MOST_THREADS):
        return chosen
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # The ranks of an MPI job that are on this machine share it.
    ranks = max(settings.count(name, 2**31) or 1 for name in _LOCAL_RANKS)
    share = math.ceil(min(os.cpu_count() or 1, _quota())) // ranks
    return max(min(cpus, share, MOST_THREADS), 1)


def start_workers(pool: int, worker: int) -> None:
    """Resets the pool's state and starts its threads, which never touch Python and never end."""
    pointer = ctypes.c_void_p
    ctypes.memset(pool, 0, 8 * POOL_WORDS)
    state = (ctypes.c_int64 * POOL_WORDS).from_address(pool)
    state[Pool.THREADS], state[Pool.SPINS] = thread_count(), SPINS
    state[Pool.ACQUIRE] = address_of(ctypes.pythonapi.PyThread_acquire_lock)
    state[Pool.RELEASE] = address_of(ctypes.pythonapi.PyThread_release_lock)
    for thread in range(1, thread_count()):
        lock = python_function("PyThread_allocate_lock", pointer)()
        python_function("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 1)
        state[Pool.WORKERS + thread * LINE_WORDS + Worker.LOCK] = lock
        python_function("PyThread_start_new_thread", ctypes.c_ulong, pointer, pointer)(
            worker, thread
        )
