"""The body of a loop nest, computed at all its points at once.

A scalar of the body becomes a tensor with an axis for each loop, of size 1 if the scalar does not
depend on that loop. An index stays a polynomial for as long as it can, so that the accesses which
use it become views.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from opweave import dims
from opweave.dialect import ops
from opweave.dialect.core import promotion
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.scalar import Loop, loops_in
from opweave.dialect.mlir import ir
from opweave.dims import Atom, Clamp, Quotient, Size

Item: TypeAlias = Value | Size  # What a value of MLIR is read as.


def _is_divisor(size: Size) -> bool:
    return size != 0 and not loops_in(size) and dims.is_nonnegative(size)


def _floor_divide(a: Size, b: Size) -> Size | None:
    return dims.quotient(a, b) if _is_divisor(b) else None


def _remainder(a: Size, b: Size) -> Size | None:
    return a - dims.quotient(a, b) * b if _is_divisor(b) else None


# For polynomials, where None means that the result is none, and then for tensors.
_OPERATIONS: dict[str, tuple[Callable[[Size, Size], Size | None], Callable[..., Value]]] = {
    "add": (operator.add, ops.add),
    "sub": (operator.sub, ops.sub),
    "mul": (operator.mul, ops.mul),
    "floor_divide": (_floor_divide, ops.floor_divide),
    "mod": (_remainder, ops.mod),
    "max": (dims.maximum, ops.maximum),
    "min": (dims.minimum, ops.minimum),
}


@dataclass(frozen=True)
class Lanes:
    """The points of some loops. Outside any body there are no loops, and so one point."""

    loops: tuple[Loop, ...] = ()
    mask: Value | None = None  # The points at which the code runs, under a branch.

    @classmethod
    def over(cls, extents: Sequence[Size]) -> Self:
        return cls(tuple(Loop.new(number, extent) for number, extent in enumerate(extents)))

    @property
    def shape(self) -> list[Size]:
        return [loop.extent for loop in self.loops]

    @property
    def index(self) -> list[Size]:
        return [0 if loop.extent == 1 else loop.dim for loop in self.loops]

    def where(self, condition: Value) -> Self:
        return replace(self, mask=condition if self.mask is None else self.mask & condition)

    def tensor(self, item: Item) -> Value:
        if isinstance(item, Value):
            return item
        if not loops_in(item):
            return ops.size(item)
        terms = (
            functools.reduce(ops.mul, map(self._atom, atoms), ops.size(scale))
            for atoms, scale in dims.ordered_terms(item)
        )
        return functools.reduce(ops.add, terms)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Loop):
            shape = [loop.extent if loop is atom else 1 for loop in self.loops]
            return ops.iota(shape, self.loops.index(atom))
        if isinstance(atom, Quotient) and atom.varies:
            return self.tensor(atom.dividend) // ops.maximum(self.tensor(atom.divisor), 1)
        if isinstance(atom, Clamp) and atom.varies:
            return ops.maximum(self.tensor(atom.value), 0)
        return ops.size(atom.dim)

    def spread(self, item: Item) -> Value:
        """With an element for every point."""
        return promotion.conform(self.tensor(item), self.shape)

    def compute(self, name: str, a: Item, b: Item) -> Item:
        """Arithmetic on two indices."""
        symbolic, traced = _OPERATIONS[name]
        found = None if isinstance(a, Value) or isinstance(b, Value) else symbolic(a, b)
        return traced(self.tensor(a), self.tensor(b)) if found is None else found

    def ceil_divide(self, a: Item, b: Item) -> Item:
        return self.compute("sub", 0, self.compute("floor_divide", self.compute("sub", 0, a), b))

    def apply(self, affine_map: Any, operands: Sequence[Item]) -> list[Item]:
        """The results of an affine map, for its dimensions and then its symbols."""
        names = {
            ir.AffineAddExpr: "add",
            ir.AffineMulExpr: "mul",
            ir.AffineModExpr: "mod",
            ir.AffineFloorDivExpr: "floor_divide",
        }

        def value(expression: Any) -> Item:
            if isinstance(expression, ir.AffineConstantExpr):
                return int(expression.value)
            if isinstance(expression, ir.AffineDimExpr):
                return operands[int(expression.position)]
            if isinstance(expression, ir.AffineSymbolExpr):
                return operands[int(affine_map.n_dims + expression.position)]
            a, b = value(expression.lhs), value(expression.rhs)
            name = names.get(type(expression))
            return self.compute(name, a, b) if name else self.ceil_divide(a, b)

        return [*map(value, affine_map.results)]
