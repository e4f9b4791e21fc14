"""Runs a function of traced values on arrays: in place in a graph, and otherwise at once.

Outside a graph the function is compiled with every size symbolic, so once for its dtypes and ranks.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias, TypeVar, cast

import numpy as np

from opweave import dsl
from opweave.dialect.core.graph import isolated, scope
from opweave.errors import OpweaveError, user_source
from opweave.numpy.arrays import ndarray, wrap

Result = TypeVar("Result")
Composed = TypeVar("Composed", bound=Callable[..., ndarray])
Names: TypeAlias = Sequence[Sequence[str | int]]  # For each axis of each operand, or else 1.

_SETTINGS = {type(None), bool, int, str}
# Operands broadcast in several ways, so there may be more than one executable for a key.
_COMPILED: dict[Any, dict[Any, dsl.Executable]] = {}
_SERIALS: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


def run(
    function: Callable[..., dsl.Value],
    *operands: ndarray,
    axes: Callable[[], Names] | None = None,
    sizes: Sequence[Any] = (),
) -> ndarray:
    """`function(*operands, *sizes)`. What `function` closes over is compiled in, unlike `sizes`.

    `axes` names the operands' axes where some must be equal, and raises if they are not.
    """
    return wrap(_results(function, operands, axes, sizes))


def run_for_all(
    function: Callable[..., Sequence[dsl.Value]],
    *operands: ndarray,
    axes: Callable[[], Names] | None = None,
) -> tuple[ndarray, ...]:
    """`run`, for several results."""
    return tuple(map(wrap, _results(function, operands, axes, ())))


def _results(
    function: Callable[..., Any],
    operands: Sequence[ndarray],
    axes: Callable[[], Names] | None,
    sizes: Sequence[Any],
) -> Any:
    if scope.blocks:
        if axes:
            axes()
        return function(*[x._traced() for x in operands], *sizes)
    arrays = [x._data for x in operands]
    key: list[Any] = [getattr(function, "__code__", function), scope.finds_nans, len(sizes)]
    for cell in getattr(function, "__closure__", None) or ():
        key.append(cell.cell_contents)
    for x in arrays:
        key += x.dtype, x.ndim
    arrays += sizes
    try:
        known = _COMPILED.setdefault(tuple(key), {})
        for executable in [*known.values()]:
            if (found := executable._direct(*arrays)) is not None:  # type: ignore[misc]
                break
        else:
            found = _executable(known, function, operands, axes, len(sizes))(*arrays)
    except OpweaveError as error:
        error.source = user_source()  # The code knows only the line that first needed it.
        raise
    return [x._data for x in found] if type(found) is tuple else found._data


def _executable(
    known: dict[Any, dsl.Executable],
    function: Callable[..., Any],
    operands: Sequence[ndarray],
    axes: Callable[[], Names] | None,
    size_count: int,
) -> dsl.Executable:
    for x in operands:
        x._contents()
    names = axes() if axes else [own_axes(x, f"x{i}_") for i, x in enumerate(operands)]
    types = tuple(
        dsl.TensorType(x.dtype, [*shape]) for x, shape in zip(operands, names, strict=True)
    )

    def eager(*values: dsl.Value) -> Any:
        sizes = [_as_dim(x, f"size{i}") for i, x in enumerate(values[len(types) :])]
        found = function(*values[: len(types)], *sizes)
        return tuple(found) if isinstance(found, list) else found

    if types not in known:
        known[types] = dsl.graph(eager).compile(*types, *[0] * size_count)
    return known[types]


def as_one_op(function: Composed, count: Literal[1, 2] = 1) -> Composed:
    """Runs it eagerly as one graph, if its first `count` arguments are arrays of one shape.

    That skips its Python. Its other arguments are compiled in, and it must hold for symbolic sizes.
    """
    known: dict[Any, dsl.Executable] = {}

    @functools.wraps(function)
    def eagerly(*args: Any, **options: Any) -> Any:
        arrays = [x._data for x in args[:count] if type(x) is ndarray and has_contents(x)]
        settings = (*args[count:], *options.values())
        if (
            scope.blocks
            or scope.finds_nans
            or len(arrays) < count
            or arrays[0].shape != arrays[-1].shape
            or not _SETTINGS.issuperset(map(type, settings))
            or "initial" in options
        ):
            return function(*args, **options)
        try:
            key = arrays[0].ndim, arrays[0].dtype, arrays[-1].dtype, settings, *options
            if key not in known:
                graph = dsl.graph(
                    lambda *xs: function(*map(wrap, xs), *args[count:], **options)._traced()
                )
                types = (dsl.TensorType(x.dtype, own_axes(x)) for x in args[:count])
                known[key] = graph.compile(*types)
            return wrap(known[key](*arrays)._data)
        except OpweaveError as error:
            error.source = user_source()
            raise

    return cast("Composed", eagerly)


def _as_dim(count: dsl.Value, name: str) -> dsl.Dim:
    return dsl.ops.broadcast_to(False, dsl.ops.reshape(count, [1]), [name]).shape[0]  # type: ignore[return-value]


def own_axes(x: ndarray, stem: str = "axis") -> list[str | int]:
    return [f"{stem}{axis}" for axis in range(x.ndim)]


def concretely(function: Callable[..., Result], *args: Any) -> Result:
    """Calls it eagerly even inside a graph, so that sizes which follow from it are fixed ones."""
    with isolated():
        return function(*args)


def has_contents(x: ndarray) -> bool:
    return type(x._data) is np.ndarray


def new_dim() -> str:
    """A name for a size that depends on data. Each graph counts from 0, for its cache's sake."""
    return f"_found{next(_SERIALS.setdefault(scope.blocks[0], itertools.count()))}"
