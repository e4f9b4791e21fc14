"""Loops and branches, with the signatures of `jax.lax`. Outside `jit` each is compiled itself."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave import trees
from opweave.dsl import Value, ops
from opweave.dsl.transforms.staging import anywhere
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.numpy.arguments import (
    BOOL,
    common_dtype,
    differ,
    fitted,
    is_weak,
    operand,
    operands,
)
from opweave.numpy.arrays import is_tracing, wrap
from opweave.numpy.data_types import cast
from opweave.numpy.transforms import as_arrays, as_values

__all__ = ["cond", "fori_loop", "scan", "switch", "while_loop"]

Function = Callable[..., Any]


def _staged(function: Function, *args: Any) -> Any:
    """Calls it as part of the graph that is being traced, or else as a graph of its own."""
    if is_tracing():
        return function(*args)
    return as_arrays(
        anywhere(lambda *args: as_values(function(*as_arrays(args))), lambda *args: None)(*args)
    )


class _UnsettledError(Exception):
    """A Python number has turned out to need another dtype, so the trace starts again."""


class _Slots:
    """Values that must have one type each, wherever they come from.

    A Python number among them takes the dtype of the arrays that take its place.
    """

    def __init__(self, what: str, first: Any = ...) -> None:
        self.what, self.tree, self.models = what, None, list[Any]()
        if first is not ...:
            self._start(first)

    def _start(self, nest: Any) -> None:
        leaves, self.tree = trees.flatten(nest)
        self.models = operands(leaves)

    def values(self, nest: Any) -> list[Value]:
        if self.tree is None:
            self._start(nest)
        leaves, tree = trees.flatten(nest)
        if not trees.interchangeable(tree, self.tree):
            raise ArgumentError(
                f"{self.what} must keep one structure, but has {self.tree} and {tree}"
            )
        pairs = list(zip(self.models, operands(leaves), strict=True))
        settled = [self._settled(model, x) for model, x in pairs]
        if any(new is not old for new, old in zip(settled, self.models, strict=True)):
            self.models = settled
            raise _UnsettledError
        return [
            cast(fitted(x, dtype := operand(model).dtype), dtype)._traced() for model, x in pairs
        ]

    def _settled(self, model: Any, x: Any) -> Any:
        old, new, dtype = operand(model), operand(x), common_dtype((model, x))
        if is_weak(model) and (dtype != old.dtype or not is_weak(x)):
            model = wrap(np.zeros((), dtype))
            model._is_weak = is_weak(x)
            old = model
        if dtype != old.dtype or (new.dtype != dtype and not is_weak(x)):
            raise DTypeError(
                f"{self.what} must keep its dtypes, but has {old.dtype} and {new.dtype}"
            )
        if old.ndim != new.ndim or any(map(differ, old.shape, new.shape)):
            raise ShapeError(
                f"{self.what} must keep its shapes, but has {old.shape} and {new.shape}"
            )
        return model

    def arrays(self, values: Sequence[Value]) -> Any:
        arrays = [*map(wrap, values)]
        for x, model in zip(arrays, self.models, strict=True):
            x._is_weak = is_weak(model)
        return self.tree.unflatten(arrays)  # type: ignore[attr-defined]


def _until_settled(attempt: Callable[[], Any]) -> Any:
    while True:
        with contextlib.suppress(_UnsettledError):
            return attempt()


def _truth(x: Any) -> Value:
    if (x := operand(x)).ndim:
        raise ShapeError(f"a predicate must be a scalar, not an array of shape {x.shape}")
    return cast(x, BOOL)._traced()


def cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """`true_fun(*operands)` if `pred` is true, and otherwise `false_fun(*operands)`."""

    def traced(pred: Any, operands: Any) -> Any:
        slots = _Slots("the result of the branches")
        branches = [
            lambda f=f: slots.values(f(*as_arrays(operands))) for f in (true_fun, false_fun)
        ]
        return slots.arrays(_until_settled(lambda: ops.cond(_truth(pred), None, *branches)))

    return _staged(traced, pred, operands)


def switch(index: Any, branches: Sequence[Function], *operands: Any) -> Any:
    """`branches[index](*operands)`. An index out of range takes the nearest branch."""
    if not branches:
        raise ArgumentError("switch needs at least one branch")
    if len(branches) == 1:
        return branches[0](*operands)
    middle = len(branches) // 2
    return cond(
        operand(index) < middle,
        lambda index, *xs: switch(index, branches[:middle], *xs),
        lambda index, *xs: switch(index - middle, branches[middle:], *xs),
        index,
        *operands,
    )


def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """Replaces the value by `body_fun(value)` while `cond_fun(value)` is true."""

    def traced(first: Any) -> Any:
        slots = _Slots("the state of a loop", first)
        return slots.arrays(
            _until_settled(
                lambda: ops.while_loop(
                    slots.values(first),
                    lambda *state: _truth(cond_fun(slots.arrays(state))),
                    lambda *state: slots.values(body_fun(slots.arrays(state))),
                )
            )
        )

    return _staged(traced, init_val)


def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` over the first axis of `xs`. `unroll` has no effect."""

    def traced(first: Any, xs: Any) -> Any:
        slots = _Slots("the carry of a scan", first)

        def step(carry: Sequence[Value], x: Any) -> Any:
            result = f(slots.arrays(carry), as_arrays(x))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ArgumentError("scan: the function must return a pair, (carry, y)")
            return slots.values(result[0]), as_values(result[1])

        last, ys = _until_settled(
            lambda: ops.scan(step, slots.values(first), as_values(xs), length, reverse)
        )
        return slots.arrays(last), as_arrays(ys)

    last, ys = _staged(traced, init, xs)
    return last, ys


def fori_loop(
    lower: Any, upper: Any, body_fun: Function, init_val: Any, *, unroll: Any = None
) -> Any:
    """`value = body_fun(i, value)` for each `i` in `range(lower, upper)`."""

    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        return state[0] + 1, body_fun(*state)

    if type(lower) is type(upper) is int:  # A known count lets a derivative tape it in one pass.
        return scan(
            lambda state, _: (step(state), None), (lower, init_val), length=max(upper - lower, 0)
        )[0][1]
    return while_loop(lambda state: state[0] < upper, step, (lower, init_val))[1]
