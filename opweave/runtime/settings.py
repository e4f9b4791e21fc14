"""Reads environment variables as people write them, in a shell, a Dockerfile or a `.env` file."""

import functools
import os
from pathlib import Path

from opweave.errors import ArgumentError

_SWITCHES = dict.fromkeys(["1", "true", "yes", "y", "on"], True)
_SWITCHES |= dict.fromkeys(["0", "false", "no", "n", "off", "none"], False)


def text(name: str) -> str:
    """A value without the spaces and quotes around it. It is empty if the variable is unset."""
    value = os.environ.get(name, "").strip()
    return value[1:-1].strip() if value[:1] + value[1:][-1:] in ('""', "''") else value


def switch(name: str) -> bool:
    """It is off unless it is set."""
    value = text(name) or "0"
    if value.lower() not in _SWITCHES:
        raise ArgumentError(f"{name} must be 0 or 1, true or false, or on or off, not {value!r}")
    return _SWITCHES[value.lower()]


def count(name: str, most: int) -> int | None:
    if not (value := text(name)):
        return None
    if not value.isdecimal() or len(value) > 20 or not 1 <= int(value) <= most:
        raise ArgumentError(f"{name} must be from 1 to {most}, not {value!r}")
    return int(value)


def folder(name: str, default: str) -> Path | None:
    """An absolute path, or None if the variable says "off". With "on", it is the default."""
    value = text(name)
    is_on = _SWITCHES.get(value.lower() or "on")
    if is_on is False:
        return None
    path = os.path.expanduser(os.path.expandvars(default.strip() if is_on else value))
    if path.startswith(("~", "$")):
        unknown = "user" if path.startswith("~") else "variable"
        raise ArgumentError(f"the folder for {name}, {path!r}, starts with an unknown {unknown}")
    return _anchored(path)


@functools.cache
def _anchored(path: str) -> Path:
    """A relative path stays where it was first read, wherever the process goes later."""
    return Path(path).absolute()
