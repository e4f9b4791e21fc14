"""From what users pass to arrays, dtypes, shapes and axes. Errors are in NumPy's terms."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opweave.dsl import Dim, DType, Value, ops
from opweave.errors import ArgumentError, AxisError, DTypeError, OverflowingError, ShapeError
from opweave.numpy.arrays import FUNCTIONS, ndarray, wrap
from opweave.numpy.eager import Names
from opweave.runtime.memory.array import row_major, to_numpy

NumpyDType: TypeAlias = np.dtype[Any]
Axes: TypeAlias = int | Sequence[int] | None

NUMBERS = {kind: np.dtype(kind) for kind in (bool, int, float, complex)}
BOOL, INT, FLOAT, COMPLEX = NUMBERS.values()
_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "V": 2, "c": 3}  # NumPy's kind of bfloat16 is V.


def as_dtype(dtype: Any) -> NumpyDType:
    """NumPy's own object for a dtype that graphs can have."""
    if isinstance(dtype, DType):
        return dtype.to_numpy()
    return DType.from_numpy(DType.bfloat16.to_numpy() if dtype == "bfloat16" else dtype).to_numpy()


def is_inexact(dtype: NumpyDType) -> bool:
    return _RANKS[dtype.kind] >= 2


def as_inexact(dtype: NumpyDType) -> NumpyDType:
    """That of a mean or a quotient."""
    return dtype if is_inexact(dtype) else FLOAT


def real_dtype(dtype: NumpyDType) -> NumpyDType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def converted(x: Value, dtype: NumpyDType) -> Value:
    """As NumPy converts: a complex number loses its imaginary part."""
    wanted = DType.from_numpy(dtype)
    x = ops.real(x) if dtype.kind not in "bc" else x
    return x if x.dtype is wanted else ops.cast(x, wanted)


def _of_value(value: Value) -> ndarray:
    value = ops.buffer_load(value) if value.is_buffer else value
    if not value.is_weak:
        return wrap(value)
    made = wrap(ops.cast(value, DType.float64 if value.dtype.is_float() else value.dtype))
    made._is_weak = True
    return made


def _is_traced(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return not {*map(type, x)} <= NUMBERS.keys() and any(map(_is_traced, x))
    return isinstance(x._data if type(x) is ndarray else x, Value | Dim)


def operand(x: Any, dtype: NumpyDType | None = None) -> ndarray:
    """`x` as an array that may share its memory. `dtype` is for what is made of Python numbers."""
    if type(x) is ndarray:
        return x
    if isinstance(x, Value | Dim):
        return _of_value(Dim.trace(x) if isinstance(x, Dim) else x)
    if _is_traced(x):
        return FUNCTIONS["stack"]([operand(item, dtype) for item in x])
    try:
        if type(x) in NUMBERS:
            return wrap(np.array(x, dtype or NUMBERS[type(x)]))
        is_listed = isinstance(x, list | tuple | range)
        return wrap(row_major(np.array(x, dtype) if is_listed else to_numpy(x)))
    except OverflowError as error:
        raise OverflowingError(str(error)) from None
    except (ArgumentError, DTypeError):
        raise
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"cannot make an array of this {type(x).__name__}: {error}") from None


def is_weak(x: Any) -> bool:
    """Whether it is a Python number, which takes the dtype of the arrays that it meets."""
    return x._is_weak if type(x) is ndarray else type(x) in NUMBERS


@functools.lru_cache(maxsize=1024)
def _promoted(strong: tuple[NumpyDType, ...], weak: tuple[NumpyDType, ...]) -> NumpyDType:
    try:
        found = functools.reduce(np.promote_types, strong or weak)
    except TypeError:
        raise DTypeError(f"{' and '.join(map(str, strong))} have no common dtype") from None
    for number in weak:
        if _RANKS[number.kind] > _RANKS[found.kind]:
            is_narrow = number.kind == "c" and is_inexact(found) and found.itemsize < 8
            found = np.dtype(np.complex64) if is_narrow else number
    return as_dtype(found)


def common_dtype(items: Iterable[Any]) -> NumpyDType:
    """Of arrays and Python numbers, by NumPy 2's rules."""
    strong, weak = list[NumpyDType](), list[NumpyDType]()
    for x in items:
        if type(x) is ndarray:
            (weak if x._is_weak else strong).append(x.dtype)
        else:
            weak.append(NUMBERS[type(x)])
    return _promoted(tuple(strong), tuple(weak))


def operands(items: Iterable[Any]) -> list[Any]:
    """Arrays, but for the Python numbers."""
    return [x if type(x) is ndarray or type(x) in NUMBERS else operand(x) for x in items]


def fitted(x: Any, dtype: NumpyDType) -> ndarray:
    """A Python number in `dtype`, which it must fit. An array is left as it is."""
    if type(x) is not ndarray:
        return operand(x, dtype)
    if x._is_weak and x.dtype == INT != dtype and dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
        ops.check(
            (x._data >= low) & (x._data <= high), f"a Python integer is out of bounds for {dtype}"
        )
    return x


def _size(size: Any) -> Any:
    try:
        return size if isinstance(size, Dim) else operator.index(size)
    except TypeError as error:
        raise error if hasattr(error, "source") else DTypeError(str(error)) from None


def as_sizes(shape: Any) -> tuple[Any, ...]:
    """Of an integer or several."""
    is_one = not isinstance(shape, Iterable) or getattr(shape, "ndim", 1) == 0
    return (_size(shape),) if is_one else tuple(map(_size, shape))


def as_shape(shape: Any) -> tuple[Any, ...]:
    sizes = as_sizes(shape)
    if any(type(size) is int and size < 0 for size in sizes):
        raise ShapeError("negative dimensions are not allowed")
    return sizes


def as_axis(axis: Any, rank: int) -> int:
    if not -rank <= (axis := _size(axis)) < rank:
        raise AxisError(f"axis {axis} is out of bounds for array of dimension {rank}")
    return int(axis % rank)


def as_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """None stands for all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple([as_axis(axis, rank) for axis in as_sizes(axes)])
    if len(set(found)) < len(found):
        raise ShapeError(f"duplicate value in 'axis': {axes}")
    return found


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The key that indexes one axis."""
    return (*[slice(None)] * axis, index)


def differ(a: Any, b: Any) -> bool:
    """Whether two sizes are known to. Symbolic ones are left to the graph."""
    return type(a) is int and type(b) is int and a != b


def broadcast_shapes(*shapes: Any) -> tuple[Any, ...]:
    """The shape that arrays of these shapes broadcast to."""
    shapes = tuple(shape if type(shape) is tuple else as_shape(shape) for shape in shapes)
    found: list[Any] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(found) - len(shape)):
            if found[axis] == 1:
                found[axis] = size
            elif size != 1 and differ(size, found[axis]):
                listed = " ".join(map(str, shapes))
                raise ShapeError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(found)


def broadcast_axes(*arrays: ndarray, cores: Sequence[str] = ()) -> Names:
    """For `run`: the axes of operands that broadcast, but for last ones that `cores` spell."""
    cores = cores or [""] * len(arrays)
    shapes = [x.shape[: x.ndim - len(core)] for x, core in zip(arrays, cores, strict=True)]
    whole = broadcast_shapes(*shapes)
    return [
        [
            *(
                1 if size != whole[i] else f"axis{i}"
                for i, size in enumerate(shape, len(whole) - len(shape))
            ),
            *core,
        ]
        for shape, core in zip(shapes, cores, strict=True)
    ]
