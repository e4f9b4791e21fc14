"""From what users pass to operands: Python scalars, arrays, common dtypes and broadcasting."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from opweave import dims, dtypes, trees
from opweave.devices import DeviceRef
from opweave.dialect.core import graph, python_floats
from opweave.dialect.core.nodes import Block, Twin, Value, library
from opweave.dialect.core.types import BufferType, Shape, TensorType
from opweave.dims import Dim, Size
from opweave.dtypes import DType
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.runtime.call.convention import is_python_scalar

Result = TypeVar("Result")

_SCALARS = (bool, int, float, complex, np.number, np.bool_)


def is_weak(x: Any) -> bool:
    """Whether `x` is a scalar that takes the dtype of the tensors it meets."""
    return x.is_weak if isinstance(x, Value) else isinstance(x, (*_SCALARS, Dim))


def weaken(wide: Value) -> Value:
    """A weak scalar from a fresh f64, i64 or bool. Used alone, an f64 one is an f32."""
    narrow = python_floats.narrowed(wide) if wide.dtype.is_float() else wide
    narrow.is_weak = True
    return narrow


Dim.trace = lambda dim: weaken(library.size(dim))


def _natural_dtype(x: Any) -> DType:
    """The dtype that holds a weak scalar exactly."""
    if isinstance(x, Value):
        return DType.float64 if x.twin else x.dtype
    if isinstance(x, bool | np.bool_):
        return DType.bool
    if isinstance(x, complex | np.complexfloating):
        return DType.complex128
    return DType.int64 if isinstance(x, int | np.integer | Dim) else DType.float64


def as_value(x: Any, dtype: DType | None = None) -> Value:
    """`x` as a traced value. `dtype` is for what is made of Python numbers, and so has none."""
    if isinstance(x, Dim):
        x = Dim.trace(x)
    if isinstance(x, Value):
        if not x.is_weak:
            return python_floats.wide(x) if dtype is DType.float64 else x
        if dtype is None:
            return moved(x, graph.scope.device)
        _check_kind(x, dtype)
        return fitted(x, dtype)
    if isinstance(x, np.generic) and dtype is None:
        return library.constant(np.asarray(x))
    if isinstance(x, _SCALARS):
        if dtype:
            _check_kind(x, dtype)
        return library.constant(x, dtype)
    if hasattr(x, "_traced"):
        return x._traced()  # type: ignore[no-any-return]
    if isinstance(x, list | tuple):
        return library.constant(x, dtype)
    if hasattr(x, "__array__") or hasattr(x, "__dlpack__"):
        return library.constant(x)
    raise ArgumentError(f"expected a tensor, an array or a number, got {x!r}")


def as_values(nest: Any) -> Any:
    return trees.map_leaves(as_value, nest)


def fitted(x: Value, dtype: DType) -> Value:
    """A traced Python number in `dtype`. As for a literal, it is an error if it does not fit."""
    number = moved(python_floats.wide(x), graph.scope.device)
    if limits := _limits(number.dtype, dtype):
        low, high = limits
        if (size := x.op) and size.definition.name == "size":
            message = f"the size {size.dim} does not fit {dtype}"
            library.require(size.dim - low, message, "dtype")
            library.require(high - size.dim, message, "dtype")
        else:
            plain = library.reshape(number, [])
            fits = (plain >= low) & (plain <= high)
            if number.dtype.is_float():
                fits &= (plain == library.trunc(plain)) & (plain < float(high + 1))
            library.check_op(fits, f"a Python number does not fit {dtype}", "dtype")
    return library.convert(number, dtype)


def _limits(source: DType, dtype: DType) -> tuple[int, int] | None:
    """The range to check, unless every number fits. Floats round to floats."""
    if source in (dtype, DType.bool) or (source.is_inexact() and dtype.is_inexact()):
        return None
    low, high = dtypes.integer_range(dtype)
    if source.is_float():
        return low, high
    return None if low < -(2**63) else (low, min(high, 2**63 - 1))


def as_number(x: Any, dtype: DType) -> Value:
    """`as_value`, for a Python number that is still to meet a tensor."""
    value = as_value(x, dtype)
    if dtype is DType.float32 and (is_weak(x) or isinstance(x, list | tuple)):
        given = x if is_weak(x) else np.array(x, float)
        value.twin = Twin(lambda: as_value(given, DType.float64))
    return value


def in_place_of(x: Any, model: Value | TensorType | BufferType) -> Value:
    """What a branch or a loop's body returned, where a value like `model` is expected."""
    is_number = isinstance(model, Value) and model.twin
    value = (as_number if is_number else as_value)(x, model.dtype)
    fits = value.rank == model.rank and all(map(same_size, value.shape, model.shape))
    return conform(value, model.shape) if fits else value


def beside_wide(x: Any, model: Value) -> Value:
    """`x`, such as a derivative of `model`, in the dtype of `twins.wide(model)`."""
    value = as_value(x, DType.float64 if model.twin else model.dtype)
    return (
        library.cast(value, DType.float64) if model.twin and value.dtype is model.dtype else value
    )


def as_argument(x: Any) -> Value:
    """`x` as a subgraph sees it: a Python number is traced, and stays weak."""
    return weaken(library.constant(x, _natural_dtype(x))) if is_python_scalar(x) else as_value(x)


def _check_kind(x: Any, dtype: DType) -> None:
    natural = _natural_dtype(x)
    if natural.is_inexact() > dtype.is_inexact() or natural.is_complex() > dtype.is_complex():
        kind = "float" if natural.is_float() else "complex number"
        raise DTypeError(
            f"the {kind} {x} does not fit a tensor of {dtype}", "Convert the tensor with ops.cast."
        )


def promote(*operands: Any) -> list[Value]:
    """The operands with one dtype, on the device of those that have one."""
    values = [x if is_weak(x) or isinstance(x, list | tuple) else None for x in operands]
    placed = next((x for x in operands if isinstance(x, Value) and not is_weak(x)), None)
    with graph.changed(device=graph.scope.device if placed is None else placed.device):
        strong = {i: as_value(x) for i, x in enumerate(operands) if values[i] is None}
        if strong:
            dtype = functools.reduce(dtypes.promote, (x.tensor.dtype for x in strong.values()))
            if dtype is DType.bool and any(
                is_weak(x) and _natural_dtype(x) is DType.int64 for x in operands
            ):
                dtype = DType.int64  # True + 1 is 2.
            if dtype.is_float() and any(
                is_weak(x) and _natural_dtype(x).is_complex() for x in operands
            ):
                are_numbers = all(x.twin for x in strong.values())
                dtype = DType.complex128 if are_numbers else dtypes.complex_dtype(dtype)
        else:
            found = {as_value(x).dtype for x in operands}
            dtype = max(found, key=lambda d: (d.is_inexact(), d.bits), default=DType.float32)
        convert = as_number if all(x.twin for x in strong.values()) else as_value
        return [
            library.convert(strong[i], dtype) if i in strong else convert(x, dtype)
            for i, x in enumerate(operands)
        ]


def moved(x: Value, device: DeviceRef) -> Value:
    """`transfer_to`, or `x` itself if it is on that device."""
    return x if x.device == device else library.transfer_weakly(x, device)


def for_comparison(*operands: Any) -> list[Value]:
    """As for arithmetic, but a run-time integer is not wrapped into a narrower tensor's dtype."""
    if any(
        isinstance(x, Value | Dim) and is_weak(x) and _natural_dtype(x) is DType.int64
        for x in operands
    ):
        values = [x if is_weak(x) else as_value(x) for x in operands]
        operands = tuple(
            library.cast(x, DType.int64)
            if not is_weak(x) and x.dtype.is_integral() and x.dtype.bits < 64
            else x
            for x in values
        )
    return broadcast(*promote(*operands))


def widened(operands: Sequence[Any], least: DType) -> list[Value] | None:
    """If every operand is a weak scalar, all of them at full precision, and at least `least`."""
    if not all(map(is_weak, operands)) or all(isinstance(x, _SCALARS) for x in operands):
        return None
    dtype = max(least, *map(_natural_dtype, operands), key=lambda d: (d.is_inexact(), d.bits))
    wide = [as_value(x, dtype) for x in operands]
    # An i64 scalar is its own wide form, and would be taken for weak again.
    return [library.reshape(x, []) if x.is_weak else x for x in wide]


def same_size(a: Size, b: Size) -> bool:
    """Whether two dims are equal unless a slice ran out; `conform` checks that at run time."""
    return a == b or dims.unclamped(a) == dims.unclamped(b)


def assuming_long_axes(
    op: Callable[..., Result], args: Sequence[Any], kwargs: dict[str, Any]
) -> Result:
    """Calls `op`. If shapes do not fit, tries again as if no slice had run past its axis.

    `x[:3]` of a symbolic axis has `min(n, 3)` elements. Where 3 are needed, that is checked at run
    time rather than refused.
    """
    try:
        return op(*args, **kwargs)
    except ShapeError:
        leaves, tree = trees.flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Value) and not x.is_buffer]
        short = dict.fromkeys(str(n) for x in tensors for n in x.shape if dims.unclamped(n) != n)
        if not short:
            raise

    def call(assumed: Collection[str]) -> Result:
        def settled(x: Any) -> Any:
            if not isinstance(x, Value) or x.is_buffer:
                return x
            shape = [dims.unclamped(n) if str(n) in assumed else n for n in x.shape]
            return x if x.shape == shape else library.rebind_op(x, shape)

        args, kwargs = tree.unflatten([*map(settled, leaves)])
        return op(*args, **kwargs)

    # Only what the op needs is assumed. A user's function is not traced again to find that out.
    needed = {*short}
    for size in () if any(map(callable, leaves)) else short:
        with suppress(ShapeError), graph.inside(Block()):  # Its ops are thrown away.
            if fewer := needed - {size}:
                call(fewer)
                needed = fewer
    return call(needed)


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        for other in others:
            if not same_size(first, other):
                symbolic = isinstance(first, Dim) or isinstance(other, Dim)
                raise ShapeError(
                    f"cannot broadcast {' with '.join(str(Shape(shape)) for shape in shapes)}",
                    f"The sizes {first} and {other} differ, and neither is 1."
                    + " If they are always equal, say so with ops.rebind." * symbolic,
                )
        result.append(first)
    return Shape(reversed(result))


def conform(x: Value, shape: Sequence[Size]) -> Value:
    """`x` broadcast to `shape`."""
    if x.shape == shape:
        return x
    aligned = zip(x.shape, shape[len(shape) - x.rank :], strict=False)
    matched = [want if have != 1 and same_size(have, want) else have for have, want in aligned]
    if len(matched) == x.rank and x.shape != matched:
        x = library.rebind(x, matched)
    return x if x.shape == shape else library.broadcast_to(x, shape)


def broadcast(*values: Value) -> list[Value]:
    if all(value.shape == values[0].shape for value in values):
        return list(values)
    shape = broadcast_shapes(*(value.shape for value in values))
    return [conform(value, shape) for value in values]


def dense(tangent: Value | None, like: Value) -> Value:
    """A tangent as a real value, even if it is zero."""
    return library.zeros_like(like) if tangent is None else tangent


_KINDS = {
    dtypes.FLOATS: "floats",
    dtypes.INTEGERS: "integers",
    dtypes.NUMBERS: "real numbers",
    dtypes.REALS: "real numbers",
    dtypes.NUMBERS | dtypes.COMPLEX: "numbers",
    dtypes.FLOATS | dtypes.COMPLEX: "floats or complex numbers",
    dtypes.COMPLEX: "complex numbers",
    dtypes.BOOLS: "booleans",
}


def check_dtype(x: Value | TensorType, allowed: Collection[DType], what: str = "") -> None:
    if x.dtype not in allowed:
        kinds = _KINDS.get(frozenset(allowed)) or " or ".join(sorted(map(str, allowed)))
        kinds = kinds if x.dtype.is_complex() else kinds.removeprefix("real ")
        hint = (
            "Take ops.real or ops.abs of it."
            if x.dtype.is_complex()
            else "Convert it with ops.cast."
        )
        raise DTypeError(f"{what or 'the operand'} must hold {kinds}, not {x.dtype}", hint)


def check_storable(x: Value, source: Value) -> None:
    if source.dtype is not x.dtype:
        raise DTypeError(f"cannot store {source.type} in {x.type}", "Convert it with ops.cast.")


def check_rank(x: Value, rank: int, what: str = "") -> None:
    if x.rank != rank:
        raise ShapeError(f"{what or 'the operand'} must have rank {rank}, but is {x.type}")
