"""Takes the author's folders out of what is shipped. A file's name, line and function stay."""

import dataclasses
import re
from typing import Any, TypeVar

from opweave.errors import Source
from opweave.runtime.plan import Failure, mapped

Part = TypeVar("Part")

# As a traceback quotes a file, and as other messages give the absolute path of a Python one.
_QUOTED = re.compile(r'(?<=File ")[^"\n]*/(?=[^"\n]*", line \d)')
_ABSOLUTE = re.compile(r"(?<![\w./~)\]])/(?!\s)(?:[^/\n]+?/)+?(?=[^/\n]+\.py\b)")


def from_message(message: str) -> str:
    return _ABSOLUTE.sub("", _QUOTED.sub("", message))


def from_source(source: Source) -> Source:
    """Its file is a bare name, which `Source` never looks up. `<stdin>` would be another's."""
    name = re.split(r"[/\\]", source.file)[-1].strip("<>")
    others = tuple(map(from_source, source.others))
    return Source(name, source.line, from_message(source.function), others)


def from_plans(part: Part) -> Part:
    """A `Program`, or any part of one."""

    def clean(found: Any) -> Any:
        if isinstance(found, Failure):
            return dataclasses.replace(found, message=from_message(found.message))
        return from_source(found) if isinstance(found, Source) else found

    return mapped(part, clean)
