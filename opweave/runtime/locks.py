"""Locks that a forked child never finds held by one of the threads that it lacks."""

import concurrent.futures.thread
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

_compiler = threading.RLock()


@contextmanager
def compiling() -> Iterator[None]:
    """Held to compile or link, since threads share MLIR's context. A fork waits for its turn."""
    with _compiler:
        yield


class ForgottenOnFork:
    """A re-entrant lock around the user's code, which a fork cannot wait for."""

    def __init__(self) -> None:
        self.held = threading.RLock()
        _forgotten.add(self)


_forgotten: weakref.WeakSet[ForgottenOnFork] = weakref.WeakSet()


def _forget() -> None:
    for lock in _forgotten:
        lock.held = threading.RLock()


os.register_at_fork(after_in_child=_forget)
# A fork takes locks from the last that was registered to the first. A compile needs the lock of
# thread pools, so that is registered already, and llvmlite's, which a collection can take too.
_REGISTERED_FIRST = concurrent.futures.thread
for _lock in (llvm.ffi.lib._lock._lock, _compiler):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
