"""Who is comparing two sizes: the user's program, or the compiler.

While a function is traced, its `n == 3` asks about the sizes of a call. The compiler's own asks
whether two sizes are spelled alike, as every dict and tuple of sizes does. Both hold the same
objects, so only the calling code tells them apart.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

_LIBRARIES = sys.stdlib_module_names | {"optree"}  # They compare on behalf of their callers.

is_tracing = ContextVar("is_tracing", default=False)


@contextmanager
def tracing() -> Iterator[None]:
    """A context in which a user's function runs on traced values."""
    token = is_tracing.set(True)
    try:
        yield
    finally:
        is_tracing.reset(token)


def user_asks() -> bool:
    """Whether the operator that calls this was used by a program that is being traced."""
    frame: FrameType | None = sys._getframe(2) if is_tracing.get() else None
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if (package, frame.f_code.co_name) == ("weakref", "remove"):
            return False  # The collector calls it, on top of whatever code is running.
        if package not in _LIBRARIES:
            return bool(package != "opweave")
        frame = frame.f_back
    return False
