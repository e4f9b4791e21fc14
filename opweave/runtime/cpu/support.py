"""Loads the native code that all programs share, once for each process."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from opweave.runtime.abi import POOL_WORDS
from opweave.runtime.cpu.machine import Library
from opweave.runtime.cpu.threads import start_workers

_EXPORTS = [
    "call", "callback", "collective", "heap", "mpi", "poll", "pool", "release", "reserve", "run",
    "transpose1", "transpose2", "transpose4", "transpose8", "worker",
]  # fmt: skip
_loading = threading.Lock()
_loaded: list[Library] = []


def load_support(image: Callable[[], bytes]) -> Library:
    with _loading:
        if not _loaded:
            library = Library([image()], [f"opweave_{name}" for name in _EXPORTS])
            # Workers and live results use this code until the process is gone.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
            _loaded.append(library)
            _restart()
        return _loaded[0]


@functools.cache
def pool_state() -> Any:
    """The words of `abi.Pool`, once a program for the CPU has been loaded."""
    return (ctypes.c_int64 * POOL_WORDS).from_address(_loaded[0].addresses["opweave_pool"])


def _restart() -> None:
    """A forked child has none of its parent's threads, and must not wait for their locks."""
    for library in _loaded:
        ctypes.c_int64.from_address(library.addresses["opweave_heap"]).value = 0
        start_workers(library.addresses["opweave_pool"], library.addresses["opweave_worker"])


os.register_at_fork(after_in_child=_restart)
