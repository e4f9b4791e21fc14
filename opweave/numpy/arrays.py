"""The array type. It holds finished elements, or inside a graph a traced value.

Contents never change. An assignment gives the array new ones, and passes them on to the arrays
that NumPy would have sharing its memory.
"""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from opweave.dialect.core.graph import scope
from opweave.dsl import Dim, Value, ops
from opweave.errors import ArgumentError, DeviceError, DTypeError, TraceError
from opweave.runtime.gpu.dlpack import export_from_host

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
Function: TypeAlias = Callable[..., "ndarray"]
FUNCTIONS: dict[str, Function] = {}  # They are written in terms of arrays, so the package fills it.
_UFUNC_NAMES = {"absolute": "abs", "conjugate": "conj", "true_divide": "divide"}


def is_tracing() -> bool:
    return bool(scope.blocks)


def check_device(device: Any) -> None:
    if device is not None and str(device) not in ("cpu", "cpu:0"):
        raise DeviceError(
            f"arrays live on the cpu, not on {device!r}", "To compute on a GPU, use jit(device=)."
        )


def _method(name: str) -> Function:
    def method(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if out is not None:  # NumPy's own functions pass None.
            raise ArgumentError(f"{name} takes no out", "Assign its result: out[...] = ...")
        return FUNCTIONS[name](*args, **kwargs)

    return method


def _attribute(name: str) -> ndarray:
    return cast("ndarray", property(_method(name)))


def _unary(name: str) -> Function:
    return lambda x: _like_python(FUNCTIONS[name](x), x, x)


def _binary(name: str, swap: bool = False) -> Function:
    def method(x: ndarray, y: Any) -> Any:
        if type(y) is not ndarray and not isinstance(y, _OPERANDS) and not hasattr(y, "__array__"):
            return NotImplemented
        result = FUNCTIONS[name](y, x) if swap else FUNCTIONS[name](x, y)
        return _like_python(result, x, y) if x._is_weak else result

    return method


def _like_python(result: ndarray, x: Any, y: Any) -> ndarray:
    """An operator makes another Python number of two."""
    if x._is_weak and (
        y._is_weak if type(y) is ndarray else type(y) in (bool, int, float, complex)
    ):
        result._is_weak = True
    return result


def _in_place(name: str) -> Function:
    plain = _binary(name)

    def method(x: ndarray, y: Any) -> Any:
        result = plain(x, y)
        if result is NotImplemented or not x.ndim:  # As one of NumPy's scalars, it is not changed.
            return result
        if not np.can_cast(result.dtype, x.dtype, "same_kind"):
            raise DTypeError(f"cannot cast the result of {name} from {result.dtype} to {x.dtype}")
        x[...] = result
        return x

    return method


def _operators(name: str) -> tuple[Function, Function, Function]:
    return _binary(name), _binary(name, swap=True), _in_place(name)


class _Origin(NamedTuple):
    base: ndarray
    read: Callable[[ndarray], ndarray]
    written: Callable[[ndarray, ndarray], ndarray]  # The base, with the view's part replaced.


class ndarray:  # noqa: N801
    """An array with NumPy's meanings. `asarray` makes one."""

    _data: Any  # A row-major NumPy array, or a `Value`.
    _is_weak = False  # Whether it stands for a Python number, in a function that is traced.
    _is_dense = True  # Whether NumPy would have it in one piece, which a reshape can share.
    _block: Any = None  # What was being traced when it was made.
    _origin: _Origin | None = None
    _views: weakref.WeakValueDictionary[int, ndarray] | None = None

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self._data.shape)

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def size(self) -> Any:
        return math.prod(self._data.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        data: Value | np.ndarray[Any, Any] = self._data
        return data.dtype.to_numpy() if isinstance(data, Value) else data.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    device = "cpu"
    T, mT = _attribute("transpose"), _attribute("matrix_transpose")  # noqa: N815
    real, imag = _attribute("real"), _attribute("imag")
    at = property(_method("_at"))

    def _traced(self) -> Value:
        return self._data if type(self._data) is Value else ops.constant(self._data)

    def _contents(self) -> np.ndarray[Any, Any]:
        if type(self._data) is Value:
            raise TraceError(
                f"an array of shape {self.shape} has no contents while its function is traced",
                "Use cond, while_loop or where, or make the argument static.",
            )
        return cast("np.ndarray[Any, Any]", self._data)

    def _viewing(
        self,
        base: ndarray,
        read: Callable[[ndarray], ndarray],
        written: Callable[[ndarray, ndarray], ndarray],
        is_dense: bool = False,
    ) -> ndarray:
        self._origin, self._is_dense = _Origin(base, read, written), is_dense and base._is_dense
        if base._views is None:
            base._views = weakref.WeakValueDictionary()
        base._views[id(self)] = self
        return self

    def _assign(self, contents: ndarray) -> None:
        if origin := self._origin:
            return origin.base._assign(origin.written(origin.base, contents))
        if self._block is not (scope.blocks[-1] if scope.blocks else None):
            raise TraceError(
                "a traced function cannot assign to an array that was made outside it",
                "Return x.at[index].set(value), or assign to x.copy().",
            )
        self._refresh(contents)

    def _refresh(self, contents: ndarray) -> None:
        self._data = contents._data
        for view in [*self._views.values()] if self._views else ():
            assert view._origin is not None
            view._refresh(view._origin.read(self))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *API_VERSIONS):
            raise ArgumentError(f"version {api_version!r} of the array API is not supported")
        return sys.modules[__name__.rpartition(".")[0]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        view = self._contents().view()
        view.flags.writeable = False  # Other arrays may have the same contents.
        return np.array(view, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """`array + ours` is ours. What only NumPy has, NumPy does."""
        ours = FUNCTIONS.get(_UFUNC_NAMES.get(ufunc.__name__, ufunc.__name__))
        if ours and method == "__call__" and not options:
            return ours(*inputs)
        if any(type(x) is ndarray for x in options.get("out", ())):
            return NotImplemented
        plain = (np.asarray(x) if type(x) is ndarray else x for x in inputs)
        return getattr(ufunc, method)(*plain, **options)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return export_from_host(self._contents(), copy=copy, **options)

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return self._contents().__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return FUNCTIONS["asarray"], (self._contents(),)

    def __deepcopy__(self, memo: Any = None) -> ndarray:
        return wrap(self._data)

    __copy__ = __deepcopy__

    def to_device(self, device: Any, /, *, stream: Any = None) -> ndarray:
        check_device(device)
        return self

    def block_until_ready(self) -> ndarray:
        """As in JAX. Every op has finished by the time that it returns."""
        return self

    def item(self, *index: Any) -> Any:
        return self._contents().item(*index)

    def tolist(self) -> Any:
        return self._contents().tolist()

    def reshape(self, *shape: Any, **options: Any) -> ndarray:
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> ndarray:
        is_listed = len(axes) == 1 and not isinstance(axes[0], int)
        return FUNCTIONS["transpose"](self, axes[0] if is_listed else axes or None)

    def flatten(self, order: str = "C") -> ndarray:
        return wrap(self.ravel(order)._data)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **options: Any) -> None:
        self._assign(FUNCTIONS["sort"](self, axis, **options))

    def __repr__(self) -> str:
        if type(self._data) is Value:
            return f"Traced(shape={self.shape}, dtype={self.dtype})"
        elements = np.array2string(self._data, separator=", ", prefix="Array(")
        return f"Array({elements}, dtype={self.dtype})"

    def __str__(self) -> str:
        return repr(self) if type(self._data) is Value else str(self._data)

    def __format__(self, spec: str) -> str:
        return format(self._contents(), spec) if spec else str(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __bool__(self, /) -> bool:
        return bool(self._contents())

    def __int__(self, /) -> int:
        return int(self._contents())

    def __float__(self, /) -> float:
        return float(self._contents())

    def __complex__(self, /) -> complex:
        return complex(self._contents())

    def __index__(self, /) -> int:
        return operator.index(self._contents())

    def __round__(self, digits: int | None = None) -> Any:
        return round(float(self)) if digits is None else self.round(digits)

    def __getitem__(self, key: Any, /) -> ndarray:
        return FUNCTIONS["_getitem"](self, key)

    def __setitem__(self, key: Any, value: Any, /) -> None:
        self._assign(self.at[key].set(value))

    __hash__ = None  # type: ignore[assignment]
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __divmod__, __rdivmod__ = _method("divmod"), _binary("divmod", swap=True)
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")

    all, any, max, min = map(_method, ("all", "any", "max", "min"))
    sum, prod, mean, std, var = map(_method, ("sum", "prod", "mean", "std", "var"))
    argmax, argmin, argsort = map(_method, ("argmax", "argmin", "argsort"))
    cumsum, cumprod, clip, round = map(_method, ("cumsum", "cumprod", "clip", "round"))
    astype, copy, conj, conjugate = map(_method, ("astype", "copy", "conj", "conj"))
    ravel, squeeze, swapaxes, repeat = map(_method, ("ravel", "squeeze", "swapaxes", "repeat"))
    diagonal, trace, dot, take = map(_method, ("diagonal", "trace", "dot", "take"))
    nonzero, searchsorted = map(_method, ("nonzero", "searchsorted"))


_OPERANDS = (int, float, complex, list, tuple, range, Dim)


def wrap(data: Any) -> ndarray:
    """An array of a row-major NumPy array, which nobody else may change, or of a traced value."""
    made = ndarray()
    made._data = data
    if scope.blocks:
        made._block = scope.blocks[-1]
    return made
