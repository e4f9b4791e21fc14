"""Finds an expression in the IR, whatever broadcasts and constants tracing has put into it."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from opweave.dialect import ops
from opweave.dialect.core import graph, promotion
from opweave.dialect.core.definition import Definition
from opweave.dialect.core.elementwise import Elementwise
from opweave.dialect.core.graph import producer
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.patterns import Pattern
from opweave.dialect.core.types import Shape
from opweave.errors import ArgumentError, ShapeError

# For each placeholder, an attribute or a value, with the shape that the value is broadcast to.
Bindings: TypeAlias = dict[Pattern, tuple[Any, Shape | None]]
Wanted: TypeAlias = tuple[Any, Any, Shape | None]  # A part of a pattern, what is there, its shape.


@functools.lru_cache(maxsize=256)
def _build(expression: Callable[..., Any]) -> tuple[Pattern, list[Pattern]]:
    placeholders = [Pattern() for _ in inspect.signature(expression).parameters]
    with graph.changed(in_pattern=True):
        pattern = expression(*placeholders)
    if not isinstance(pattern, Pattern):
        raise ArgumentError(f"a pattern is an expression of ops, unlike {pattern!r}")
    return pattern, placeholders


def unbroadcast(x: Any) -> Any:
    while isinstance(x, Value) and (op := producer(x, ops.broadcast_op)):
        x = op.operands[0]
    return x


def _all(wanted: Sequence[Wanted], found: Bindings) -> Iterator[Bindings]:
    if not wanted:
        yield found
    for more in _one(*wanted[0], found) if wanted else ():
        yield from _all(wanted[1:], more)


def _one(part: Any, x: Any, shape: Shape | None, found: Bindings) -> Iterator[Bindings]:
    if not isinstance(part, Pattern):
        if _is_constant(x, part) if isinstance(x, Value) else repr(x) == repr(part):
            yield found
    elif part.definition is None:
        shape = x.shape if shape is None and isinstance(x, Value) else shape
        before, its_shape = found.get(part, (x, shape))
        is_same = unbroadcast(before) is unbroadcast(x) if isinstance(x, Value) else before == x
        if is_same and its_shape == shape:
            yield {part: (x, shape)} | found
    elif isinstance(x, Value):
        op = (x if shape is None else unbroadcast(x)).op
        if op and op.definition is part.definition and len(op.results) == 1:
            yield from _arguments(
                part, op, x.shape if shape is None and _spans(part) else shape, found
            )


def _spans(part: Any) -> bool:
    """Whether it has a placeholder under elementwise ops alone, which then gives it its shape."""
    if not isinstance(part, Pattern) or part.definition is None:
        return isinstance(part, Pattern)
    assert isinstance(part.definition, Definition)
    operands = (part.arguments[parameter.name] for parameter in part.definition.operands)
    return isinstance(part.definition, Elementwise) and any(map(_spans, operands))


def _is_constant(x: Value, number: Any) -> bool:
    """A float is rounded as it would have been, had it been written beside this tensor."""
    if number is None or (held := ops.splat_value(x)) is None:
        return False
    with np.errstate(over="ignore"):
        rounded = np.array(number, x.dtype.to_numpy()).item() if x.dtype.is_float() else number
    return bool(held == rounded)


def _arguments(part: Pattern, op: Op, shape: Shape | None, found: Bindings) -> Iterator[Bindings]:
    definition, operands, attributes = op.definition, list[Any](), list[Wanted]()
    assert isinstance(definition, Definition)
    for parameter in definition.operands:
        given = part.arguments[parameter.name]
        operands += given if parameter.many else [given] * (given is not None)
    for parameter in definition.attributes:
        given, rank = part.arguments[parameter.name], op.operands[0].rank if op.operands else 0
        try:
            given = given if isinstance(given, Pattern) else parameter.convert(given, rank)
        except ShapeError:  # It names an axis that this operand lacks.
            return
        attributes.append((given, op.attrs[parameter.name], None))
    # Only an op on single elements gives the same before a broadcast as after it.
    inner = shape if isinstance(definition, Elementwise) else None
    for order in [op.operands, op.operands[::-1]][: 1 + definition.commutes]:
        if len(order) == len(operands):
            pairs = [(a, b, inner) for a, b in zip(operands, order, strict=True)]
            yield from _all([*attributes, *pairs], found)


def match(value: Value, expression: Callable[..., Any]) -> list[Any] | None:
    """The arguments for which `expression` gives `value`, or None if it is written otherwise.

    A number in the expression matches a constant of any shape and dtype that holds it, and the
    operands of `+` or `*` match in either order. An argument may also stand for an attribute.
    """
    pattern, placeholders = _build(expression)
    found = next(_one(pattern, value, None, {}), None)
    if found is None:
        return None
    pairs = (found.get(placeholder, (None, None)) for placeholder in placeholders)
    return [x if shape is None else promotion.conform(x, shape) for x, shape in pairs]
