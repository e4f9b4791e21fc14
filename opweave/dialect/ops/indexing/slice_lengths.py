"""Finds the distance between two traced positions, as in `x[i : i + 2]`, while tracing."""

import operator
from collections.abc import Callable

from opweave import dims
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.patterns import splat_value
from opweave.dialect.ops.math.arithmetic import add, cast, mul, negate, sub
from opweave.dialect.ops.shape.literals import size_op
from opweave.dialect.ops.shape.views import reshape_op, transfer_to
from opweave.dims import Size
from opweave.errors import ShapeError

_DEEPEST = 16  # Beyond it, a value is taken as it is.


def span(start: Value, stop: Value) -> Size | None:
    """`stop - start`, if only sizes are left of it and no integer on the way wraps."""
    unknowns: dict[object, Size] = {}
    arithmetic: dict[object, Callable[..., Size]] = {
        add: operator.add,
        sub: operator.sub,
        mul: operator.mul,
        negate: operator.neg,
    }
    known: dict[Value, Size] = {}

    def polynomial(x: Value, depth: int) -> Size:
        if x not in known:
            known[x] = expanded(x, depth)
        return known[x]

    def expanded(x: Value, depth: int) -> Size:
        op, key = x.op, (id(x),)
        if op and depth < _DEEPEST and not op.regions and not op.effects:
            if op.definition is size_op:
                return op.dim  # type: ignore[no-any-return]
            if x.dtype.is_integral() and (number := splat_value(x)) is not None:
                return int(number)
            parts = [polynomial(y, depth + 1) for y in op.operands]
            if x.dtype.is_integral() and all(y.dtype.is_integral() for y in op.operands):
                if op.definition in arithmetic:
                    return arithmetic[op.definition](*parts)
                if op.definition in (cast, transfer_to, reshape_op):
                    return parts[0]
            # So that `starts[k]` is the same each time that it is written.
            key = (op.key(), *parts, [*map(id, op.results)].index(id(x)))  # type: ignore[assignment]
        return unknowns.setdefault(key, dims.Atom.intern(f"?{len(unknowns)}").dim)

    try:
        distance = polynomial(stop, 0) - polynomial(start, 0)
    except ShapeError:  # It has too many terms.
        return None
    return distance if all(isinstance(a, dims.Symbol) for a in dims.leaves(distance)) else None
