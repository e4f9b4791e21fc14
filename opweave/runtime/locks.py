"""Locks that a forked child never finds held by one of the threads that it lacks."""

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
# Any thread that collects a library takes llvmlite's lock. A fork takes these from last to first.
for _lock in (llvm.ffi.lib._lock._lock, _compiler):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
