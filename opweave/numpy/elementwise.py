"""Functions of each element. Operands are promoted and broadcast as in NumPy 2."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.dsl import DType, Value, ops
from opweave.errors import DTypeError, ShapeError
from opweave.numpy.arguments import (
    BOOL,
    FLOAT,
    INT,
    NumpyDType,
    as_inexact,
    broadcast_axes,
    common_dtype,
    converted,
    fitted,
    is_inexact,
    operand,
    operands,
)  # fmt: skip
from opweave.numpy.arrays import Function, ndarray
from opweave.numpy.data_types import cast, finfo
from opweave.numpy.eager import as_one_op, run

Rule = Callable[[NumpyDType], NumpyDType]  # The dtype to compute in, for the operands' common one.


def _same(dtype: NumpyDType) -> NumpyDType:
    return dtype


def _float(dtype: NumpyDType) -> NumpyDType:
    return dtype if is_inexact(dtype) else np.promote_types(dtype, np.float16)


def _number(dtype: NumpyDType) -> NumpyDType:
    return np.dtype(np.int8) if dtype == BOOL else dtype


def _bool(dtype: NumpyDType) -> NumpyDType:
    return BOOL


def ufunc(
    name: str, compute: Callable[..., Value], rule: Rule = _same, kinds: str = "biufVc"
) -> Function:
    """A function of arrays that applies `compute`, for the `kinds` of dtype that it takes."""

    def function(*args: Any) -> ndarray:
        given = operands(args)
        common = common_dtype(given)
        if common.kind not in kinds:
            raise DTypeError(f"ufunc {name!r} not supported for the input type {common}")
        dtype = rule(common)
        arrays = [fitted(x, common if dtype == BOOL else dtype) for x in given]
        return run(
            lambda *values: compute(*[converted(x, dtype) for x in values]),
            *arrays,
            axes=lambda: broadcast_axes(*arrays),
        )

    return function


def _named(function: Function, name: str) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"NumPy's `{name}` of each element."
    return function


def unary(
    name: str, compute: Callable[..., Value], rule: Rule = _same, kinds: str = "biufVc"
) -> Function:
    function = ufunc(name, compute, rule, kinds)
    return as_one_op(_named(lambda x, /: function(x), name))


def binary(
    name: str, compute: Callable[..., Value], rule: Rule = _same, kinds: str = "biufVc"
) -> Function:
    function = ufunc(name, compute, rule, kinds)
    return as_one_op(_named(lambda x1, x2, /: function(x1, x2), name), 2)


def _comparison(name: str, compute: Callable[..., Value], kinds: str = "biufV") -> Function:
    """Integers compare by their values, also where no dtype holds both."""
    plain = ufunc(name, compute, kinds=kinds)

    def across_signs(a: Value, b: Value) -> Value:
        is_negative = (a < 0) | (b < 0)
        wide = compute(*(ops.cast(x, DType.float64) for x in (a, b)))
        return ops.where(is_negative, wide, compute(*(ops.cast(x, DType.uint64) for x in (a, b))))

    def compare(x1: Any, x2: Any, /) -> Any:
        a, b = operands((x1, x2))
        if (common := common_dtype((a, b))).kind in "iu":
            a, b = (_exactly(x, common) for x in (a, b))
        if type(a) is type(b) is ndarray and a.dtype.kind + b.dtype.kind in ("iu", "ui"):
            return run(across_signs, a, b, axes=lambda: broadcast_axes(a, b))
        return plain(a, b)

    return as_one_op(_named(compare, name), 2)


def _exactly(x: Any, dtype: NumpyDType) -> Any:
    if type(x) is ndarray:
        return positive(x) if x._is_weak else x
    if type(x) is not int or np.iinfo(dtype).min <= x <= np.iinfo(dtype).max:
        return x
    return operand(
        x, INT if -(2**63) <= x < 2**63 else np.dtype(np.uint64) if 0 < x < 2**64 else FLOAT
    )


def _logaddexp(a: Value, b: Value) -> Value:
    """Each side of a tie has the same formula, so derivatives of every order hold there."""
    high, low = ops.where(a > b, a, b), ops.where(a > b, b, a)
    is_settled = ops.is_inf(high) & (high == low)
    return high + ops.log1p(ops.exp(ops.where(is_settled, 0, low) - ops.where(is_settled, 0, high)))


def _nextafter(a: Value, b: Value) -> Value:
    bits = ops.bitcast(ops.stop_gradient(a), DType(f"i{a.dtype.bits}"))
    moved = ops.bitcast(ops.where((a == 0) | ((b > a) == (a > 0)), bits + 1, bits - 1), a.dtype)
    moved = ops.copysign(moved, ops.where(a == 0, b, a))
    return ops.where(ops.is_nan(a) | ops.is_nan(b), math.nan, ops.where(a == b, b, moved))


def _sinc(x: Value) -> Value:
    angle = math.pi * ops.where(x == 0, 1, x)
    return ops.where(x == 0, 1 - (math.pi * x) ** 2 / 6, ops.sin(angle) / angle)


def _power(a: Value, b: Value) -> Value:
    if b.dtype.is_signed_integral():
        ops.check(b >= 0, "integers to negative integer powers are not allowed")
    return ops.pow(a, b)


def _for_numbers(compute: Callable[..., Value]) -> Callable[..., Value]:
    """A boolean is its own."""
    return lambda x: x if x.dtype is DType.bool else compute(x)


REAL, SIGNED, WHOLE = "biufV", "iufVc", "biu"

abs = unary("abs", _for_numbers(ops.abs))
acos, acosh = unary("acos", ops.acos, _float), unary("acosh", ops.acosh, _float)
asin, asinh = unary("asin", ops.asin, _float), unary("asinh", ops.asinh, _float)
atan, atanh = unary("atan", ops.atan, _float), unary("atanh", ops.atanh, _float)
cos, cosh = unary("cos", ops.cos, _float), unary("cosh", ops.cosh, _float)
sin, sinh = unary("sin", ops.sin, _float), unary("sinh", ops.sinh, _float)
tan, tanh = unary("tan", ops.tan, _float), unary("tanh", ops.tanh, _float)
exp, exp2 = unary("exp", ops.exp, _float), unary("exp2", ops.exp2, _float)
expm1, log1p = unary("expm1", ops.expm1, _float), unary("log1p", ops.log1p, _float)
log, log2 = unary("log", ops.log, _float), unary("log2", ops.log2, _float)
log10, sinc = unary("log10", ops.log10, _float), unary("sinc", _sinc, as_inexact)
sqrt, cbrt = unary("sqrt", ops.sqrt, _float), unary("cbrt", ops.cbrt, _float, REAL)
ceil = unary("ceil", _for_numbers(ops.ceil), kinds=REAL)
floor = unary("floor", _for_numbers(ops.floor), kinds=REAL)
trunc = unary("trunc", _for_numbers(ops.trunc), kinds=REAL)
rint, fabs = unary("rint", ops.round, _float), unary("fabs", ops.abs, _float, REAL)
negative = unary("negative", ops.negate, kinds=SIGNED)
positive = unary("positive", lambda x: x, kinds=SIGNED)
sign, square = (
    unary("sign", lambda x: ops.sign(x) + 0, kinds=SIGNED),
    unary("square", ops.square, _number),
)
reciprocal = unary("reciprocal", lambda x: ops.cast(1 / x, x.dtype), _number)
conj, real, imag = unary("conj", ops.conj), unary("real", ops.real), unary("imag", ops.imag)
isfinite, isinf = unary("isfinite", ops.isfinite), unary("isinf", ops.is_inf, _number)
isnan = unary("isnan", ops.is_nan, _number)
isposinf = unary("isposinf", lambda x: x == math.inf, _float, REAL)
isneginf = unary("isneginf", lambda x: x == -math.inf, _float, REAL)
signbit = unary("signbit", lambda x: ops.copysign(1, x) < 0, _float, REAL)
deg2rad = unary("deg2rad", lambda x: x * (math.pi / 180), _float, REAL)
rad2deg = unary("rad2deg", lambda x: x * (180 / math.pi), _float, REAL)
logical_not = unary("logical_not", ops.logical_not, _bool)
bitwise_invert = unary("bitwise_invert", ops.bitwise_not, kinds=WHOLE)

add, multiply = binary("add", ops.add), binary("multiply", ops.mul)
subtract, divide = binary("subtract", ops.sub, kinds=SIGNED), binary("divide", ops.div, as_inexact)
floor_divide = binary("floor_divide", ops.floor_divide, _number, REAL)
remainder, fmod = (
    binary("remainder", ops.mod, _number, REAL),
    binary("fmod", ops.fmod, _number, REAL),
)
maximum, minimum = (
    binary("maximum", ops.maximum, kinds=REAL),
    binary("minimum", ops.minimum, kinds=REAL),
)
fmax = binary("fmax", lambda a, b: ops.where((a >= b) | (b != b), a, b), kinds=REAL)
fmin = binary("fmin", lambda a, b: ops.where((a <= b) | (b != b), a, b), kinds=REAL)
atan2, hypot = binary("atan2", ops.atan2, _float, REAL), binary("hypot", ops.hypot, _float, REAL)
copysign = binary("copysign", ops.copysign, _float, REAL)
nextafter = binary("nextafter", _nextafter, _float, REAL)
logaddexp = binary("logaddexp", _logaddexp, _float, REAL)
logaddexp2 = binary(
    "logaddexp2",
    lambda a, b: _logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    _float,
    REAL,
)
heaviside = binary(
    "heaviside", lambda x, h: ops.where(x == 0, h, (ops.sign(x) + 1) / 2), _float, REAL
)
float_power = binary("float_power", ops.pow, lambda dtype: np.promote_types(dtype, FLOAT))
logical_and = binary("logical_and", ops.logical_and, _bool)
logical_or = binary("logical_or", ops.logical_or, _bool)
logical_xor = binary("logical_xor", ops.logical_xor, _bool)
bitwise_and = binary("bitwise_and", ops.bitwise_and, kinds=WHOLE)
bitwise_or = binary("bitwise_or", ops.bitwise_or, kinds=WHOLE)
bitwise_xor = binary("bitwise_xor", ops.bitwise_xor, kinds=WHOLE)
bitwise_left_shift = binary("bitwise_left_shift", ops.bitwise_left_shift, _number, WHOLE)
bitwise_right_shift = binary("bitwise_right_shift", ops.bitwise_right_shift, _number, WHOLE)
equal, not_equal = (
    _comparison("equal", ops.equal, REAL + "c"),
    _comparison("not_equal", ops.not_equal, REAL + "c"),
)
less, less_equal = _comparison("less", ops.lt), _comparison("less_equal", ops.le)
greater, greater_equal = _comparison("greater", ops.greater), _comparison("greater_equal", ops.ge)

_any_power, _clamped = ufunc("pow", _power, _number), ufunc("clip", ops.clamp, kinds="iufV")
_SMALL_POWERS = {n: ufunc("pow", lambda x, n=n: x**n, _number) for n in (1, 2, 3)}


def pow(x1: Any, x2: Any, /) -> ndarray:
    """`x1 ** x2`. An integer has no negative powers."""
    a, b = operands((x1, x2))
    dtype = common_dtype((a, b))
    if type(b) is int and b < 0 and not is_inexact(dtype):
        if type(a) is ndarray and not a._is_weak:
            raise ShapeError("integers to negative integer powers are not allowed")
        b = float(b)
    if type(b) in (int, float) and b in _SMALL_POWERS:  # A graph multiplies for these.
        return _SMALL_POWERS[b](cast(a, dtype))
    return _any_power(a, b)


def divmod(x1: Any, x2: Any, /) -> tuple[ndarray, ndarray]:
    return floor_divide(x1, x2), remainder(x1, x2)


def modf(x: Any, /) -> tuple[ndarray, ndarray]:
    whole = trunc(x := cast(x, _float(operand(x).dtype)))
    return copysign(where(isinf(x), 0, x - whole), x), whole


def ldexp(x1: Any, x2: Any, /) -> ndarray:
    a, b = cast(x1, _float(operand(x1).dtype)), operand(x2)
    return run(ops.ldexp, a, b, axes=lambda: broadcast_axes(a, b))


def angle(z: Any, deg: bool = False) -> ndarray:
    turn = atan2(imag(z), real(z))
    return rad2deg(turn) if deg else turn


def round(x: Any, /, decimals: int = 0) -> ndarray:
    """To the nearest multiple of `10 ** -decimals`. Halves go to the even one."""
    if not is_inexact((x := operand(x)).dtype):
        return cast(round(cast(x, FLOAT), decimals), x.dtype) if decimals < 0 else x.copy()
    scale = 10.0 ** builtins.abs(decimals)
    return (
        rint(x * scale) / scale
        if decimals > 0
        else rint(x / scale) * scale
        if decimals
        else rint(x)
    )


def where(condition: Any, x1: Any = None, x2: Any = None, /) -> ndarray:
    """`x1` where `condition` holds and `x2` elsewhere. Alone, it gives `nonzero(condition)`."""
    mask = operand(condition)
    if x1 is None and x2 is None:
        return mask.nonzero()
    dtype = common_dtype(choices := operands((x1, x2)))
    a, b = (fitted(x, dtype) for x in choices)
    return run(
        lambda mask, a, b: ops.where(
            converted(mask, BOOL), converted(a, dtype), converted(b, dtype)
        ),
        *(mask, a, b),
        axes=lambda: broadcast_axes(mask, a, b),
    )


def clip(
    x: Any, /, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None
) -> ndarray:
    """Each element raised to `min` and then lowered to `max`."""
    x, low, high = operand(x), a_min if min is None else min, a_max if max is None else max
    if x.dtype.kind in "iu":  # A bound beyond the dtype's own does nothing.
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    if low is not None and high is not None:
        return _clamped(x, low, high)
    return x.copy() if low is high else minimum(x, high) if low is None else maximum(x, low)


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> ndarray:
    a, b = (cast(x, as_inexact(common_dtype(operands((a, b))))) for x in (a, b))
    is_finite = isfinite(a) & isfinite(b)
    distance = abs(where(is_finite, a, 0) - where(is_finite, b, 0))
    is_close: ndarray = (a == b) | (
        is_finite & (distance <= atol + rtol * abs(where(is_finite, b, 0)))
    )
    return is_close | (isnan(a) & isnan(b)) if equal_nan else is_close


def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> ndarray:
    if not is_inexact((x := operand(x)).dtype):
        return operand(x).copy()
    if x.dtype.kind == "c":
        re, im = (nan_to_num(part, copy, nan, posinf, neginf) for part in (real(x), imag(x)))
        return re + 1j * im
    largest = finfo(x).max
    found = where(isposinf(x), largest if posinf is None else posinf, where(isnan(x), nan, x))
    found = cast(where(isneginf(x), -largest if neginf is None else neginf, found), x.dtype)
    if not copy:
        x[...] = found
    return found


def select(condlist: Any, choicelist: Any, default: Any = 0) -> ndarray:
    """For each element, the choice of the first condition that holds."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ShapeError("list of cases must be same length as list of conditions, and not empty")
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = where(condition, choice, default)
    return operand(default)


absolute, conjugate, power, mod, true_divide, around = abs, conj, pow, remainder, divide, round
arccos, arccosh, arcsin, arcsinh = acos, acosh, asin, asinh
arctan, arctan2, arctanh, radians, degrees, fix = atan, atan2, atanh, deg2rad, rad2deg, trunc
invert = bitwise_not = bitwise_invert
left_shift, right_shift = bitwise_left_shift, bitwise_right_shift

__all__ = [
    name
    for name, x in dict(globals()).items()
    if getattr(x, "__module__", "") == __name__
    and name[0] != "_"
    and name not in ("ufunc", "unary", "binary")
]
