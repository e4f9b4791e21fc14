"""A pass's options: from the words of a command line to the types of its parameters."""

import inspect
import shlex
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

from opweave.errors import ArgumentError

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def _converted(text: str, hint: Any) -> Any:
    """Raises `ValueError` with what was expected. Without a hint that it knows, it keeps text."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _converted(text, arguments[0])
    if origin in (Sequence, list, tuple):
        items = [_converted(item, arguments[0]) for item in text.split(",") if text]
        return items if origin is list else tuple(items)
    if origin is Literal or hint is bool:
        choices = _BOOLEANS if hint is bool else {str(choice): choice for choice in arguments}
        if text not in choices:
            raise ValueError("true or false" if hint is bool else " or ".join(choices))
        return choices[text]
    try:
        return hint(text) if hint in (int, float) else text
    except ValueError:
        raise ValueError("an integer" if hint is int else "a number") from None


def option_names(run: Callable[..., Any]) -> list[str]:
    options = list(inspect.signature(run).parameters.values())[1:]
    return [p.name for p in options if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def parse_options(name: str, run: Callable[..., Any], text: str) -> dict[str, Any]:
    """`key=value key=value`, of which the first may be a bare value for the first option."""
    names, given = option_names(run), dict[str, Any]()
    try:
        for position, word in enumerate(shlex.split(text)):
            key, equals, value = word.partition("=")
            if not equals and (position or not names):
                raise ValueError(f"expected key=value, not {word!r}")
            given[key.replace("-", "_") if equals else names[0]] = value if equals else word
        inspect.signature(run).bind(None, **given)
    except (ValueError, TypeError) as error:
        takes = f"its options are {', '.join(names)}" if names else "it has no options"
        raise ArgumentError(f"--{name}: {error}; {takes}") from None
    for key, hint in inspect.get_annotations(run).items():
        if key in given:
            hint = eval(hint, inspect.unwrap(run).__globals__) if isinstance(hint, str) else hint
            try:
                given[key] = _converted(given[key], hint)
            except ValueError as error:
                raise ArgumentError(f"--{name}: {key} is {error}, not {given[key]!r}") from None
    return given
