"""Messages about a place in a file, and how MLIR's and Python's failures become them."""

import re
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opweave import errors
from opweave.dialect import mlir
from opweave.dialect.text.locations import Place, place_of

TOOL = Place("opt-tool")


@dataclass(frozen=True)
class Diagnostic:
    place: Place
    message: str
    severity: str = "error"

    def __str__(self) -> str:
        return f"{self.place}: {self.severity}: {self.message}"


class DiagnosedError(Exception):
    """A fault that is ready to be shown."""

    def __init__(self, message: str, place: Place = TOOL) -> None:
        self.diagnostic = Diagnostic(place, message)
        super().__init__(str(self.diagnostic))


def has_errors(found: Collection[Diagnostic]) -> bool:
    return any(diagnostic.severity == "error" for diagnostic in found)


@contextmanager
def collected(default: Place) -> Iterator[list[Diagnostic]]:
    """Gathers all that MLIR reports meanwhile, the errors that it also raises included."""
    found: list[Diagnostic] = []

    def record(reported: Any) -> bool:
        for item in (reported, *reported.notes):
            if not item.message.startswith("see current operation"):
                place = place_of(item.location, default)
                found.append(Diagnostic(place, item.message, item.severity.name.lower()))
        return True

    context = mlir.context()
    before, context.emit_error_diagnostics = context.emit_error_diagnostics, True
    try:
        with context.attach_diagnostic_handler(record):
            yield found
    finally:
        context.emit_error_diagnostics = before


def from_exception(
    error: BaseException, doing: str, default: Place, users_files: Collection[str] = ()
) -> Diagnostic:
    """An exception, placed at the op that it blames, in the user's pass, or at `default`."""
    if isinstance(error, DiagnosedError):
        return error.diagnostic
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in users_files]
    place = Place(frames[-1].filename, frames[-1].lineno or 0) if frames else default
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return Diagnostic(Place(error.filename, error.lineno), f"SyntaxError: {error.msg}")
    if not isinstance(error, errors.OpweaveError):
        return Diagnostic(place, f"{doing} failed with {type(error).__name__}: {error}")
    if placed := re.match(r"(.*?):(\d+):(\d+): error: (.*)", error.message, re.DOTALL):
        return Diagnostic(Place(placed[1], int(placed[2]), int(placed[3])), placed[4])
    # An error that blames no op has the line that started this tool as its source.
    if error.source and error.source != errors.user_source():
        place = Place(error.source.file, error.source.line)
    headline = f"{error.op}: {error.message}" if error.op else error.message
    return Diagnostic(place, f"{headline}\n{error.hint}".strip())
