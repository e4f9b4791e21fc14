"""Evaluates ops at a symbolic index, through their element rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.scalar import TRUE, Index, Scalar
from opweave.dims import Size
from opweave.dtypes import DType


@dataclass(frozen=True)
class IndexCheck:
    holds: Scalar
    op: Op
    message: str


class Elements:
    """Gives the `Scalar` for an element of a value. Subclasses say how the rest are loaded."""

    def __init__(self, is_inlined: Callable[[Value], bool]) -> None:
        self.is_inlined = is_inlined
        self.checks: list[IndexCheck] = []
        self.guard = TRUE
        self.in_index = False  # Whether the element at hand decides where memory is accessed.
        self.op: Op | None = None
        self._known: dict[Any, Scalar] = {}

    def load(self, value: Value, at: Index) -> Scalar:
        raise NotImplementedError

    def __call__(self, value: Value, at: Index, guard: Scalar = TRUE) -> Scalar:
        outer, self.guard = self.guard, self.guard & guard
        key = (id(value), tuple(at), self.guard, self.in_index)
        if key not in self._known:
            if self.guard is scalar.FALSE or 0 in value.shape:
                self._known[key] = scalar.constant(0, value.dtype)
            elif value.op and self.is_inlined(value):
                self._known[key] = self.compute(value.op, at)
            else:
                self._known[key] = self.load(value, at)
        self.guard = outer
        return self._known[key]

    def compute(self, op: Op, at: Index, rule: Callable[..., Any] | None = None) -> Any:
        outer, self.op = self.op, op
        rule = rule or op.definition.element_rule
        assert rule is not None
        result = rule(op, at, self)
        self.op = outer
        return result

    def _index(self, value: Value, at: Index, size: Size, guard: Scalar) -> Scalar:
        """An index element, counted from the front."""
        outer, self.guard, self.in_index = (self.guard, self.in_index), guard, True
        position = self(value, at)
        self.guard, self.in_index = outer
        return scalar.select(position < 0, position + scalar.index(size), position)

    def _check(self, holds: Scalar, message: str) -> None:
        assert self.op is not None
        if holds is not TRUE and all(check.holds is not holds for check in self.checks):
            self.checks.append(IndexCheck(holds, self.op, message))

    def start(self, value: Value, size: Size, extent: Size, step: int) -> Size:
        # Not guarded and not clamped: a kernel does nothing if a check without loops fails.
        first, reach = self._index(value, (), size, TRUE), (extent - 1) * abs(step)
        low, high = (0, size - 1 - reach) if step > 0 else (reach, size - 1)
        inside = (first >= scalar.index(low)) & (first <= scalar.index(high))
        what = "an index" if extent == 1 else f"a slice of length {extent}"
        self._check(
            inside | scalar.nonnegative(-extent),
            f"{what} is out of range for an axis of size {size}",
        )
        return scalar.as_index(first)

    def position(self, value: Value, at: Index, size: Size) -> Size:
        position = self._index(value, at, size, self.guard)
        known = scalar.as_index(position)
        if dims.is_nonnegative(known) and dims.is_nonnegative(size - 1 - known):
            return known
        inside = position.bitcast(DType.uint64) < scalar.index(size).bitcast(DType.uint64)
        holds = inside | ~self.guard
        if not holds.loops:  # It is checked ahead of the loops, which may not run at all.
            holds |= scalar.nonnegative(-value.type.size)
        self._check(holds, f"an index is out of range for an axis of size {size}")
        return scalar.as_index(scalar.select(inside, position, 0))
