"""Ops that make a tensor from nothing."""

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave import dims
from opweave.devices import CPU, DeviceRef
from opweave.dialect import graph, ops, promotion, scalar, structure, twins
from opweave.dialect.definition import composite, primitive, wrapper
from opweave.dialect.elementwise import Reader
from opweave.dialect.graph import Op, producer, scope
from opweave.dialect.parameters import DimParameter, normalize_axis
from opweave.dialect.scalar import Index, Scalar
from opweave.dialect.types import Shape, TensorType
from opweave.dialect.value import Value
from opweave.dims import DimLike
from opweave.dtypes import FLOATS, NUMBERS, DType, as_dtype, integer_range
from opweave.errors import ArgumentError, DTypeError, TraceError
from opweave.runtime.array import Buffer, to_numpy

__all__ = [
    "constant", "constant_external", "constant_op", "empty", "full", "hann_window", "iota",
    "iota_op", "range", "shape_to_tensor", "size", "size_op", "splat_value", "zeros_like",
]  # fmt: skip

INLINE_ELEMENTS = 8  # A captured array with more becomes a weight, unless it has structure.


def _placed(device: Any) -> DeviceRef:
    return scope.device if device is None else DeviceRef.from_device(device)


@primitive(name="constant")
def constant_op(value: np.ndarray, device: DeviceRef = CPU) -> TensorType:
    """A tensor whose elements are in the IR."""
    return TensorType(value.dtype, value.shape, device)


@constant_op.element
def _(op: Op, at: Index, read: Reader) -> Scalar:
    """Only for one element: the planner keeps larger constants in memory."""
    bits = op.value.reshape(1).view(f"u{op.value.itemsize}").item()
    return Scalar.make("constant", op.result.dtype, detail=bits)


def _literal(value: Any, dtype: DType | None) -> Any:
    """A Python number or a nested list as an array."""
    try:
        natural = to_numpy(value)
    except ArgumentError:
        raise
    except ValueError:
        raise ArgumentError("the rows of a constant must all have one length") from None
    if natural.dtype.kind not in "biuf" and not (dtype and isinstance(value, int)):
        raise DTypeError(f"cannot make a constant of {value!r:.60}")
    if dtype is None:
        return natural.astype(np.float32) if natural.dtype.kind == "f" else natural
    if not dtype.is_float() or (natural.dtype.kind != "f" and dtype is DType.float16):
        natural = np.array(value, object)  # A list that mixes signs and 2**63 is otherwise f64.
        low, high = integer_range(dtype)
        for number in natural.flat:
            if not low <= number <= high or number != int(number):
                raise DTypeError(f"{number} does not fit {dtype}")
    with np.errstate(over="ignore"):
        return (natural.astype(float) if dtype.is_float() else natural).astype(dtype.to_numpy())


@wrapper
def constant(value: Any, dtype: DType | None = None, device: DeviceRef | None = None) -> Value:
    """A tensor from a number, a nested list or an array.

    Without `dtype`, Python floats give f32 and integers i64. A large array becomes a weight.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(value, Value):
        raise TraceError(f"a traced {value.type} is not a constant", "Use it as it is.")
    if isinstance(value, Buffer):  # As a constant, it would silently miss every later store.
        raise ArgumentError(
            "a graph cannot capture a dsl.Buffer",
            "Pass it as an argument. To freeze what it holds now, capture np.array(buffer).",
        )
    with graph.changed(device=_placed(device)):
        if isinstance(value, np.generic) and dtype:
            value = value.item()
        if hasattr(value, "__array__") or hasattr(value, "__dlpack__"):
            made = _captured(value)
        else:
            made = _captured(_literal(value, dtype), is_literal=True)
            if dtype is None and made.dtype.is_float():
                exact = _literal(value, DType.float64)
                made.twin = twins.Twin(lambda: _captured(exact, is_literal=True))
        return ops.convert(made, dtype or made.dtype)


def _captured(owner: Any, is_literal: bool = False) -> Value:
    recorder = scope.recorder
    if (is_literal or isinstance(owner, np.generic)) and owner.size <= INLINE_ELEMENTS:
        recorder = None
    weight = recorder and recorder.take(owner)
    array = weight.array if weight else to_numpy(owner)
    dtype = DType.from_numpy(array.dtype)
    if array.ndim and recorder and recorder.is_named(owner):
        return recorder.weight(weight, owner)  # type: ignore[no-any-return]
    if array.size > INLINE_ELEMENTS or (array.ndim and not array.size):
        notes = weight.notes if weight else {}  # The array may have been edited since it was seen.
        if "structure" not in notes:
            notes["structure"] = structure.recognize(array)
        if notes["structure"]:
            return notes["structure"]()  # type: ignore[no-any-return]
        if recorder:
            return recorder.weight(weight, owner)  # type: ignore[no-any-return]
    return constant_op.emit(
        (), {"value": np.array(array, dtype.to_numpy()), "device": scope.device}
    )[0]


@wrapper
def constant_external(name: str, type: TensorType) -> Value:
    """The weight called `name`, which `dsl.graph(weights=...)` supplies."""
    if not isinstance(name, str) or not isinstance(type, TensorType) or not type.is_static:
        raise ArgumentError(f"expected a name and a static TensorType, got {name!r} and {type!r}")
    graph.current_block()
    return scope.recorder.external(name, type._placed(scope.device))  # type: ignore[no-any-return]


def splat_value(x: Value) -> Any:
    """The number in every element of `x`, if it is a constant that has just one."""
    while op := producer(x, ops.broadcast_op, ops.reshape_op, ops.permute, ops.stop_gradient):
        x = op.operands[0]
    op = producer(x, constant_op)
    return op.value.item() if op and op.value.size == 1 else None


def full(shape: Sequence[DimLike], value: Any, dtype: DType | None = None) -> Value:
    """A tensor with `value`, which may be traced, in every element. Its dtype is `constant`'s."""
    if not isinstance(value, Value | dims.Dim):
        return promotion.conform(constant(value, dtype), Shape(shape))
    fill = promotion.as_value(value)
    if dtype is not None:
        fill = (promotion.fitted if promotion.is_weak(value) else ops.cast)(fill, as_dtype(dtype))
    promotion.check_rank(fill, 0, "the value")
    return ops.broadcast_to(fill, shape)


def zeros_like(x: Any, dtype: DType | None = None) -> Value:
    """Zeros with the shape, the device and by default the dtype of `x`."""
    x = promotion.as_value(x)
    with graph.changed(device=x.device):
        return full(x.shape, 0, dtype or x.dtype)


@primitive()
def empty(type: TensorType) -> TensorType:
    """A tensor with any contents, for a later op to overwrite."""
    return type


@primitive(name="iota")
def iota_op(shape: Shape, axis: int, device: DeviceRef = CPU) -> TensorType:
    """Each element's own position along `axis`, as i64."""
    normalize_axis(axis, len(shape))
    return TensorType(DType.int64, shape, device)


iota_op.element(lambda op, at, read: scalar.index(at[op.axis]))


def iota(shape: Sequence[DimLike], axis: int) -> Value:
    """Each element's own position along `axis`, as i64. It costs no memory."""
    return iota_op(shape, normalize_axis(axis, len(shape)), scope.device)  # type: ignore[no-any-return]


@primitive(name="size")
def size_op(dim: DimParameter, device: DeviceRef = CPU) -> TensorType:
    """The value of a dim, as a rank-0 i64."""
    return TensorType(DType.int64, [], device)


size_op.element(lambda op, at, read: scalar.index(op.dim))


def size(dim: DimLike) -> Value:
    """The value of a dim, as a rank-0 i64."""
    dim = dims.as_size(dim)
    return constant(dim, DType.int64) if isinstance(dim, int) else size_op(dim, scope.device)


@composite()
def shape_to_tensor(shape: Shape) -> Value:
    """The sizes in `shape`, as a rank-1 i64 tensor."""
    position, sizes = iota([len(shape)], 0), full([len(shape)], 0, DType.int64)
    for axis, dim in enumerate(shape):
        sizes = ops.where(position == axis, size(dim), sizes)
    return sizes


@composite(name="range")
def _range(start: Value, step: Value, length: DimParameter) -> Value:
    """`length` numbers, from `start` and `step` apart."""
    wide = DType.float64 if start.dtype.is_float() else DType.int64
    return ops.convert(start, wide) + ops.convert(iota([length], 0), wide) * ops.convert(step, wide)


@wrapper
def range(
    start: Any,
    stop: Any,
    step: Any = 1,
    out_dim: DimLike | None = None,
    *,
    dtype: DType = DType.int64,
    device: DeviceRef | None = None,
) -> Value:
    """The numbers from `start` up to but without `stop`, `step` apart.

    Bounds that are traced values need `out_dim`, which names or states the length.
    """
    promotion.check_dtype(TensorType(dtype := as_dtype(dtype), []), NUMBERS, "the result")
    wide = DType.float64 if dtype.is_float() else DType.int64
    bounds = [dims.as_size(x) if isinstance(x, str) else x for x in (start, stop, step)]
    length = _range_length(*bounds)
    if length is None and out_dim is None:
        raise ArgumentError("bounds that are traced values need out_dim, to name the length")
    with graph.changed(device=_placed(device)):
        start, stop, step = (ops.convert(promotion.as_value(x, wide), wide) for x in bounds)
        for bound in (start, stop, step):
            promotion.check_rank(bound, 0, "a bound")
        wanted = length if out_dim is None else dims.as_size(out_dim)
        assert wanted is not None
        message = f"out_dim is {wanted}, which is not the length of the range"
        if length is not None and (wanted == length or not dims.symbol_name(wanted)):
            ops.require_equal(length, wanted, message)
        else:
            ops.check_op(step != 0, "the step of a range cannot be 0")
            count = ops.cast(ops.maximum(-((start - stop) // step), 0), DType.int64)
            ops.bind_dim(count if length is None else size(length), wanted, message)
        _check_range_fits(bounds, wanted, dtype)
        return ops.convert(_range(start, step, wanted), dtype)


def _check_range_fits(bounds: Sequence[Any], length: dims.Size, dtype: DType) -> None:
    """Raises unless the first and the last number of a range of integers fit `dtype`."""
    start, _, step = bounds
    low, high = integer_range(dtype)
    if dtype is DType.int64 or low < -(2**63):
        return
    message, high = f"the range does not fit {dtype}", min(high, 2**63 - 1)
    if all(isinstance(x, int | np.integer | dims.Dim) for x in (start, step)):
        for end in map(dims.as_size, (start, start + (length - 1) * step)):
            ops.require(end - low, message, "dtype", unless_zero=length)
            ops.require(high - end, message, "dtype", unless_zero=length)
    elif dtype.is_integral():
        first, by = (ops.cast(x, DType.int64) for x in (start, step))
        ends = ops.stack([first, first + by * (length - 1)])
        fits = ops.all_true((ends >= low) & (ends <= high))
        ops.check_op(fits | (size(length) == 0), message, "dtype")


def _range_length(start: Any, stop: Any, step: Any) -> dims.Size | None:
    if not all(isinstance(x, int | float | np.number | dims.Dim) for x in (start, stop, step)):
        return None
    if step == 0:
        raise ArgumentError("the step of a range cannot be 0")
    if all(isinstance(x, int | np.integer | dims.Dim) for x in (start, stop, step)):
        if isinstance(step, dims.Dim):
            return None
        return dims.maximum(-((dims.as_size(start) - dims.as_size(stop)) // int(step)), 0)
    if any(isinstance(x, dims.Dim) for x in (start, stop, step)):
        return None
    if not math.isfinite(count := (stop - start) / step):
        raise ArgumentError(f"a range from {start} to {stop} by {step} has no end")
    return builtins.max(math.ceil(count), 0)


@composite(name="hann_window")
def _hann_window(length: DimParameter, periodic: bool, dtype: DType, device: DeviceRef) -> Value:
    """A Hann window."""
    promotion.check_dtype(TensorType(dtype, [length]), FLOATS, "the window")
    with graph.changed(device=device):
        period = ops.cast(size(length if periodic else length - 1), DType.float64)
        wave = ops.sin(ops.cast(iota([length], 0), DType.float64) * math.pi / period)
        return ops.convert(ops.where(size(length) == 1, 1.0, wave * wave), dtype)


@wrapper
def hann_window(
    window_length: DimLike,
    device: DeviceRef | None = None,
    periodic: bool = True,
    dtype: DType = DType.float32,
) -> Value:
    """A Hann window. A periodic one is the symmetric one of `window_length + 1`, less its end."""
    return _hann_window(window_length, periodic, dtype, _placed(device))
