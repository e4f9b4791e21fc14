"""The grammar of type strings (`f32[batch, 768]`) and of the dim expressions inside them."""

import functools
from typing import Any

from opweave.errors import ArgumentError

MAX_LENGTH = 2000

_GRAMMAR = r"""
type: NAME "[" (dim ("," dim)* ","?)? "]"
?dim: term
    | dim "+" term -> add
    | dim "-" term -> subtract
?term: factor
    | term "*" factor -> multiply
    | term "//" factor -> divide
?factor: /[0-9]+/ -> number
    | NAME -> name
    | "max(" dim "," dim ")" -> maximum
    | "(-" /[0-9]+/ ")" -> negative
    | "(" dim ")"
NAME: /(?!max\(|[0-9])(\w|[^\x00-\x7f\s])+/
%ignore /\s+/
"""


@functools.cache
def _parser() -> Any:
    import lark  # Imported on first use: most programs never parse a type.

    return lark.Lark(_GRAMMAR, start=["type", "dim"], parser="lalr")


@functools.lru_cache(maxsize=4096)
def parse(text: str, start: str) -> Any:
    """The syntax tree of a `"type"` or a `"dim"`."""
    import lark

    if len(text) > MAX_LENGTH:
        raise ArgumentError(f"a {start} string may have at most {MAX_LENGTH} characters")
    try:
        return _parser().parse(text, start=start)
    except lark.UnexpectedInput as error:
        example = "f32[batch, 768]" if start == "type" else "seq + 1"
        raise ArgumentError(
            f"cannot read the {start} {text!r} at column {error.column}",
            f"A {start} looks like {example!r}.",
        ) from None
