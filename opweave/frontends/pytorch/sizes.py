"""PyTorch's symbolic numbers: as dims or scalars while tracing, and as numbers during a call."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from opweave.dsl import Dim, DType, Value, ops
from opweave.frontends.pytorch.reports import UnsupportedError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Size = int | Dim


def symbols_in(example: Any) -> set[Any]:
    """The symbols in a number, or in the shapes of some tensors."""
    if isinstance(example, SYMBOLIC):
        return set(example.node.expr.free_symbols)
    parts = example.shape if isinstance(example, torch.Tensor) else example
    return set().union(*map(symbols_in, parts)) if isinstance(parts, list | tuple) else set()


def _itself(number: Any) -> Any:
    return number


def _as_integer(truth: Any) -> Any:
    return torch.sym_ite(truth, 1, 0)


def bindings(example: Any) -> Iterator[tuple[Any, Callable[[Any], Any]]]:
    """The symbols that a real value like `example` tells, each with the way to read it."""
    if isinstance(example, SYMBOLIC):
        expression = example.node.expr
        if expression.is_Symbol:
            yield expression, _itself
        elif isinstance(expression, sympy.Eq) and expression.lhs.is_Symbol and expression.rhs == 1:
            # How PyTorch spells a boolean that comes from data.
            yield expression.lhs, _as_integer
    elif isinstance(example, torch.Tensor) and example.layout is torch.strided:
        for method in ("size", "stride"):
            for axis, number in enumerate(getattr(example, method)()):
                if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol:
                    yield number.node.expr, operator.methodcaller(method, axis)


@dataclass(frozen=True)
class Formula:
    """A symbolic number, apart from the trace that made it."""

    expression: Any
    kind: type


def formula_of(number: Any) -> Any:
    return Formula(number.node.expr, number.node.pytype) if isinstance(number, SYMBOLIC) else number


def evaluate(number: Any, known: Mapping[Any, Any]) -> Any:
    """A formula's value during a call."""
    if not isinstance(number, Formula):
        return number
    if number.expression in known:
        return known[number.expression]
    return number.kind(sympy_interp(PythonReferenceAnalysis, known, number.expression))


def _wide(x: Any) -> Value:
    return ops.cast(x, DType.float64)


def _whole(rounding: Callable[[Value], Value]) -> Callable[[Any], Value]:
    return lambda x: ops.cast(rounding(_wide(x)), DType.int64)


def maximum(a: Any, b: Any) -> Any:
    """The larger of two numbers, which is a size if both are."""
    if isinstance(a, Value) or isinstance(b, Value):
        return ops.max(a, b)
    if isinstance(a, float) or isinstance(b, float):
        return ops.max(_wide(a), _wide(b))
    return b + (Dim(f"max({excess}, 0)") if isinstance(excess := a - b, Dim) else max(excess, 0))


def _power(base: Any, exponent: Any) -> Any:
    is_product = isinstance(exponent, int) and exponent >= 0
    return math.prod([base] * exponent) if is_product else _wide(base) ** exponent


def _dividing(divide: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Python raises where `ops` gives 0 or an infinity."""

    def checked(a: Any, b: Any) -> Any:
        if isinstance(quotient := divide(a, b), Value) and isinstance(b, Value | Dim):
            ops.check(ops.not_equal(b, 0), "ZeroDivisionError: a number was divided by zero")
        return quotient

    return checked


def _piecewise(*pieces: tuple[Any, Any]) -> Any:
    *earlier, (result, _) = pieces
    for value, condition in reversed(earlier):
        result = ops.where(condition, value, result)
    return result


def _folded(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(combine, terms)


# By the name of the sympy class.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    "Max": _folded(maximum),
    "Min": _folded(lambda a, b: a - maximum(a - b, 0)),
    "And": _folded(operator.and_),
    "Or": _folded(operator.or_),
    "Not": operator.invert,
    "Abs": lambda x: maximum(x, -x),
    "Piecewise": _piecewise,
    "ExprCondPair": lambda value, condition: (value, condition),
    "BitwiseFn_bitwise_and": ops.bitwise_and,
    "BitwiseFn_bitwise_or": ops.bitwise_or,
    "Identity": lambda x: x,
    "Pow": _power,
    "PowByNatural": operator.pow,
    "FloatPow": _power,
    "FloorDiv": _dividing(operator.floordiv),
    "CleanDiv": operator.floordiv,
    "Mod": _dividing(operator.mod),
    "PythonMod": _dividing(operator.mod),
    "IntTrueDiv": _dividing(lambda a, b: _wide(a) / _wide(b)),
    "FloatTrueDiv": _dividing(lambda a, b: _wide(a) / _wide(b)),
    "ToFloat": _wide,
    "TruncToFloat": lambda x: ops.trunc(_wide(x)),
    "TruncToInt": _whole(ops.trunc),
    "FloorToInt": _whole(ops.floor),
    "CeilToInt": _whole(lambda x: -ops.floor(-x)),
    "RoundToInt": _whole(ops.round),
    "Equality": ops.equal,
    "Unequality": ops.not_equal,
    "StrictGreaterThan": operator.gt,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "LessThan": operator.le,
    **{
        f"OpaqueUnaryFn_{name}": functools.partial(lambda op, x: op(_wide(x)), getattr(ops, name))
        for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")
    },
}


class Sizes:
    """Traces symbolic numbers. A symbol is the dim of its name, unless it is among `scalars`."""

    def __init__(self, scalars: Mapping[Any, Value | Size]) -> None:
        self.scalars = dict(scalars)
        self._named: dict[Any, Dim] = {}

    def number(self, number: Any) -> Any:
        """A Python number, a dim, or else a rank-0 value."""
        return self.expression(number.node.expr) if isinstance(number, SYMBOLIC) else number

    def size(self, size: Any) -> Size:
        """A number that is the length of an axis. One that is computed becomes a new dim."""
        if isinstance(size, int):
            return size
        if (expression := size.node.expr) in self._named:
            return self._named[expression]
        if not isinstance(found := self.expression(expression), Value):
            return found  # type: ignore[no-any-return]
        dim: Dim = Dim(f"computed{len(self._named)}")
        self._named[expression] = dim
        ops.range(0, found, out_dim=dim)
        return dim

    def expression(self, expression: Any) -> Any:
        """As `number`, of a sympy expression."""
        if expression.is_Symbol:
            return self.scalars[expression] if expression in self.scalars else Dim(expression.name)
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
            raise UnsupportedError(f"the size expression {expression} has no lowering")
        return function(*map(self.expression, expression.args))
