"""The language of Python kernels: a scalar function of indices, traced at every index at once.

An index is an `iota` along an axis of its own, so a "scalar" is a tensor with an axis for each
index that it depends on. A reduction's indices go on the left, where broadcasting lines them up
with everything computed outside it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from opweave import dims, size_questions
from opweave.dialect.core import graph, promotion
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.definition import wrapper
from opweave.dialect.core.graph import producer
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.types import Shape, TensorType
from opweave.dialect.ops.indexing.gathers import as_positions, take
from opweave.dialect.ops.math.arithmetic import maximum, minimum
from opweave.dialect.ops.math.logic import logical_and, where
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.reduce.reductions import reduce_max, reduce_min
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.views import broadcast_op, permute, reshape
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.errors import ArgumentError, DTypeError, ShapeError, TraceError

__all__ = ["max_over", "min_over", "sum_over"]


class _Reduced(NamedTuple):
    reduce: Callable[..., Value]
    terms: Value
    axes: int  # How many, from the left.


class _Domain:
    """The indices in scope."""

    def __init__(self) -> None:
        self.indices: list[Value] = []  # One for each axis, leftmost first.
        self.reductions: dict[Value, _Reduced] = {}

    @property
    def shape(self) -> Shape:
        return Shape(index.shape[0] for index in self.indices)

    @contextmanager
    def extended(self, sizes: Sequence[Size]) -> Iterator[list[Value]]:
        outer = self.indices
        try:
            for size in reversed(sizes):
                self.indices = [iota([size, *[1] * len(self.indices)], 0), *self.indices]
            yield self.indices[: len(sizes)]
        finally:
            self.indices = outer

    def axis_of(self, index: Any) -> int | None:
        return next((axis for axis, own in enumerate(self.indices) if own is index), None)

    def element(self, x: Any, what: str, dtype: DType | None = None) -> Value:
        """`x` as a value that has one element at each point of the domain."""
        if isinstance(x, Operand | tuple | list) or x is None:
            raise ArgumentError(f"{what} must be one element, such as x[i, j], not {x!r}")
        value = promotion.as_value(x, dtype)
        pairs = zip(reversed(value.shape), reversed(self.shape), strict=False)
        if value.rank > len(self.indices) or any(size not in (1, own) for size, own in pairs):
            raise ShapeError(
                f"{what} must be one element, but is {value.type}",
                "Use only loads, elementwise ops and reductions, and each index in its own scope.",
            )
        return value


class _Tracing(threading.local):
    domain: _Domain | None = None


_tracing = _Tracing()


def _domain() -> _Domain:
    if _tracing.domain is None:
        raise TraceError("this can be used only in the body of a kernel")
    return _tracing.domain


class Position(tuple[Value, ...]):
    """The indices of the element to compute, with the `shape` of the whole result."""

    shape: Shape


class Operand:
    """A kernel's input. Indexing it loads one element."""

    __array_ufunc__ = None

    def __init__(self, tensor: Value) -> None:
        self._tensor = tensor
        self.shape, self.dtype, self.rank = tensor.shape, tensor.dtype, tensor.rank

    def __repr__(self) -> str:
        return f"the whole operand {self._tensor.type}"

    def _traced(self, *others: Any) -> NoReturn:
        raise ArgumentError(
            f"a kernel cannot compute with {self}", "Load an element, as in x[i, j] or x[()]."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _traced
    __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __iter__ = _traced

    def __getitem__(self, index: Any) -> Value:
        """The element at one index for each axis. A negative index counts from the end."""
        given = index if isinstance(index, tuple) else (index,)
        walked = self._walked(given)
        return self._take(self._positions(given)) if walked is None else walked

    def get(self, *index: Any, default: Any = 0) -> Value:
        """The element at `index`, or `default` where that is negative or past the end."""
        positions = self._positions(index)
        fallback = _domain().element(default, "the default", self.dtype)
        if 0 in self.shape or not positions:
            return fallback if positions else self._tensor
        pairs = list(zip(positions, self.shape, strict=True))
        inside = functools.reduce(logical_and, [(i >= 0) & (i < size) for i, size in pairs])
        nearest = [maximum(minimum(i, size - 1), 0) for i, size in pairs]
        return where(inside, self._take(nearest), fallback)

    def _positions(self, index: Sequence[Any]) -> list[Value]:
        if len(index) != self.rank or any(isinstance(i, slice) or i is ... for i in index):
            raise ShapeError(f"a load from {self._tensor.type} takes {self.rank} integer indices")
        return [as_positions(_domain().element(i, "an index")) for i in index]

    def _take(self, positions: Sequence[Value]) -> Value:
        return take(self._tensor, promotion.broadcast(*positions))

    def _walked(self, index: Sequence[Any]) -> Value | None:
        """The load as a view, if each axis is walked whole by an index of its own.

        A view needs no check, lets the operand's producer fuse, and has a sum as its derivative.
        """
        domain = _domain()
        axes = [axis for axis in map(domain.axis_of, index) if axis is not None]
        if len(set(axes)) < len(index) or self.shape != [domain.shape[axis] for axis in axes]:
            return None
        ordered = permute(self._tensor, sorted(range(self.rank), key=axes.__getitem__))
        return reshape(ordered, [n if i in axes else 1 for i, n in enumerate(domain.shape)])


def _reduce(reduce: Callable[..., Value], size: Any, term: Callable[..., Any]) -> Value:
    domain, listed = _domain(), size if isinstance(size, tuple | list) else [size]
    if any(isinstance(extent, Value) for extent in listed):
        raise TraceError(
            "the size of a reduction cannot depend on an index or an element",
            "Reduce over the largest size, and leave terms out with ops.where.",
        )
    if not callable(term):
        raise ArgumentError(f"the term must be a function of the new indices, not {term!r}")
    sizes = [dims.maximum(dims.as_size(extent), 0) for extent in listed]
    with domain.extended(sizes) as indices:
        terms, rank, nested = domain.element(term(*indices), "the term"), len(domain.indices), 0
    if (inner := domain.reductions.get(terms)) and inner.reduce is reduce:
        if inner.terms.rank == rank + inner.axes:  # One reduction, with no partial results.
            terms, nested = inner.terms, inner.axes
    padded = [1] * (nested + rank - terms.rank) + [*terms.shape]
    count = nested + len(sizes)
    terms = promotion.conform(terms, [*padded[:nested], *sizes, *padded[count:]])
    result = reshape(reduce(terms, tuple(range(count))), padded[count:])
    domain.reductions[result] = _Reduced(reduce, terms, count)
    return result


@wrapper
def sum_over(size: Any, term: Callable[..., Any]) -> Value:
    """In a kernel, the sum of `term(k)` for `k` in `range(size)`. A tuple gives several indices."""
    return _reduce(reductions.sum, size, term)


@wrapper
def max_over(size: Any, term: Callable[..., Any]) -> Value:
    """In a kernel, the largest `term(k)` for `k` in `range(size)`. NaN wins."""
    return _reduce(reduce_max, size, term)


@wrapper
def min_over(size: Any, term: Callable[..., Any]) -> Value:
    """In a kernel, the smallest `term(k)` for `k` in `range(size)`. NaN wins."""
    return _reduce(reduce_min, size, term)


class _Reloader(Cloner):
    """Loads again at each index that repeats a load, since fusion would store the repeated one."""

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.definition is broadcast_op:
            return [self._spread(operands[0], op.result.shape)]
        return self.copy(op, operands)

    def _spread(self, x: Value, shape: Shape) -> Value:
        if not (load := producer(x, take)):
            return promotion.conform(x, shape)
        source, *indices = load.operands
        return take(source, [self._spread(i, shape) for i in indices])


def evaluate(
    name: str, body: Callable[..., Any], tensors: Sequence[Value], types: Sequence[TensorType]
) -> list[Value]:
    """The tensors of `types` that hold `body(position, *operands)` at each position."""
    if len({type_.shape for type_ in types}) != 1:
        raise ShapeError(f"the kernel {name} needs results of one shape, not {list(types)}")
    outer, _tracing.domain = _tracing.domain, _Domain()
    try:
        with size_questions.tracing():
            block = graph.build([], lambda: _results(name, body, tensors, types))
    finally:
        _tracing.domain = outer
    return _Reloader().inline(block)


def _results(
    name: str, body: Callable[..., Any], tensors: Sequence[Value], types: Sequence[TensorType]
) -> list[Value]:
    domain, results = _domain(), []
    with domain.extended(types[0].shape) as indices:
        position = Position(indices)
        position.shape = domain.shape
        returned = body(position, *map(Operand, tensors))
        listed = returned if isinstance(returned, tuple | list) else [returned]
        if len(listed) != len(types):
            raise ArgumentError(f"{name} returns {len(listed)} results, not {len(types)}")
        for x, type_ in zip(listed, types, strict=True):
            value = domain.element(x, f"the result of {name}", type_.dtype)
            if value.dtype is not type_.dtype:
                raise DTypeError(
                    f"{name} returns {value.dtype} for a result of type {type_}",
                    "Convert it with ops.cast.",
                )
            results.append(promotion.conform(value, type_.shape))
    return results
