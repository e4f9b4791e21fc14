"""Turns a crash in native code into a diagnostic.

MLIR aborts or faults on some misuse, such as a pass that erases an op that is still used. No
handler can recover from that, so the work is done in a child process.
"""

import contextlib
import mmap
import os
import signal
import sys
from collections.abc import Callable

_ANNOUNCEMENT_BYTES = 8192


def supervised(work: Callable[[Callable[[str], None]], int]) -> int:
    """The exit status of `work`, which announces what to say if it crashes in its next step."""
    if not hasattr(os, "fork"):
        return work(lambda text: None)
    latest = mmap.mmap(-1, _ANNOUNCEMENT_BYTES)

    def announce(text: str) -> None:
        latest[:] = os.fsencode(text)[: len(latest)].ljust(len(latest), b"\0")

    announce("opt-tool: error: crashed while starting")
    _flush()
    if child := os.fork():
        return _wait(child, lambda: os.fsdecode(latest[:].rstrip(b"\0")))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = 1
    try:
        status = work(announce)
    except Exception as error:
        print(f"opt-tool: error: {type(error).__name__}: {error}", file=sys.stderr)
    finally:
        _flush()
        os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # The reader of a pipe may have left.
            stream.flush()


def _wait(child: int, last_words: Callable[[], str]) -> int:
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = [signal.signal(stop, lambda number, _: os.kill(child, number)) for stop in stops]
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for stop, handler in zip(stops, before, strict=True):
        signal.signal(stop, handler)
    if status >= 0:
        return status
    if -status in stops:
        return 128 - status
    print(f"{last_words()} ({signal.strsignal(-status)})", file=sys.stderr)
    return 1
