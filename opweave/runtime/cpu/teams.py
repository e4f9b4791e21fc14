"""Runs kernels on the OpenMP threads of a framework, in place of the pool's own.

Both kinds spin for a while after their work, so they would take cores from each other.
"""

import ctypes
import os
from typing import Any

from opweave.runtime import settings
from opweave.runtime.abi import MOST_THREADS, Pool
from opweave.runtime.cpu.support import pool_state
from opweave.runtime.cpu.threads import thread_count
from opweave.runtime.cpython import address_of


class Team:
    """The OpenMP that the shared library at `path` is linked to."""

    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)
        self._functions = [*map(address_of, (library.GOMP_parallel, library.omp_get_thread_num))]
        self._process = os.getpid()  # A forked child would wait for threads that it does not have.
        self._is_count_chosen = bool(settings.count("OPWEAVE_NUM_THREADS", MOST_THREADS))

    def call(self, size: int, function: Any, *args: Any) -> Any:
        """`function(*args)`, whose kernels use `size` threads of the team if the pool allows."""
        fits = size == thread_count() or (size < thread_count() and not self._is_count_chosen)
        if not (fits and self._process == os.getpid()):
            return function(*args)
        state = pool_state()
        state[Pool.START_TEAM], state[Pool.TEAM_MEMBER] = self._functions
        state[Pool.TEAM_SIZE] = size
        try:
            return function(*args)
        finally:
            state[Pool.TEAM_SIZE] = 0
