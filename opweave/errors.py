"""The exceptions that users see. Each also subclasses the fitting built-in."""

import contextlib
import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

import optree

# Frames of ours, and of the libraries that call back into us.
_NOT_THE_USERS = (
    *(os.path.dirname(path) + os.sep for path in (__file__, optree.__file__)),
    contextlib.__file__,
)
# Models of ours count as programs, so that their cached code does not depend on who calls them.
_MODELS = os.path.join(os.path.dirname(__file__), "frontends", "gguf", "")


class Source(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int
    function: str = ""
    others: tuple["Source", ...] = ()  # For a kernel, the lines of the other ops in it.

    @property
    def lines(self) -> tuple["Source", ...]:
        return self._replace(others=()), *self.others

    @property
    def text(self) -> str:
        """The line itself. A bare name is from a saved file, and any file here may have it."""
        is_ours = os.sep in self.file or self.file.startswith("<")
        return linecache.getline(self.file, self.line).strip() if is_ours else ""

    def __str__(self) -> str:
        place = f"  {self.file}:{self.line}" + (f", in {self.function}" if self.function else "")
        return f"{place}\n    {self.text}" if self.text else place


def user_source() -> Source | None:
    """The innermost running line outside opweave."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        if frame.f_code.co_filename.startswith(_MODELS):
            break
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else None


class OpweaveError(Exception):
    """What went wrong, where in the user's program, and what to do about it."""

    def __init__(self, message: str, hint: str = "", source: Source | None = None) -> None:
        super().__init__(message)
        self.message, self.hint = message, hint
        self.source = source or user_source()
        self.op = ""

    def __str__(self) -> str:
        headline = f"{self.op}: {self.message}" if self.op else self.message
        return "\n".join(filter(None, [headline, str(self.source or ""), self.hint]))


class ShapeError(OpweaveError, ValueError):
    """Shapes, ranks or axes do not fit."""


class DTypeError(OpweaveError, TypeError):
    """An op does not take this dtype, or two dtypes have no common one."""


class ArgumentError(OpweaveError, ValueError, TypeError):
    """An argument has the wrong kind or value, or there are too few or too many."""


class BoundsError(OpweaveError, IndexError):
    """An index is out of range."""


class AxisError(ShapeError, IndexError):
    """An axis is out of range. As NumPy's, it is both a `ValueError` and an `IndexError`."""


class OverflowingError(DTypeError, OverflowError):
    """A Python integer does not fit the dtype that it meets."""


class CheckError(OpweaveError, RuntimeError):
    """A check in an imported program failed, where its own framework raises too."""


class NaNError(OpweaveError, FloatingPointError):
    """An op made a NaN under `dsl.debug_nans`."""


class TraceError(OpweaveError, TypeError):
    """A traced value was used as if it had contents, or outside its trace."""


class DeviceError(OpweaveError, ValueError):
    """A device is unknown or unusable, or one op mixes several."""


class CollectiveError(OpweaveError, RuntimeError):
    """The ranks of an MPI job are out of step, or the job does not fit the program."""


class DerivativeError(OpweaveError, TypeError):
    """A function cannot be differentiated or batched as asked."""


class IRError(OpweaveError, ValueError):
    """MLIR text is malformed or ill-typed. The message holds its location."""


class LoadError(OpweaveError, ValueError):
    """A file is damaged, is of another kind or version, or has no code that can run here."""


# What a compiled graph may raise, by the name that its IR and its plan use.
FAILURES: dict[str, type[OpweaveError]] = {
    "shape": ShapeError,
    "bounds": BoundsError,
    "dtype": DTypeError,
    "check": CheckError,
    "nan": NaNError,
    "collective": CollectiveError,
}
