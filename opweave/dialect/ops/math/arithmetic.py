"""Arithmetic, rounding and conversion of each element."""

import builtins
from typing import Any

from opweave.dialect.core import promotion, scalar
from opweave.dialect.core.elementwise import elementwise, promote_and_broadcast
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.patterns import splat_value
from opweave.dialect.core.scalar import Scalar, apply, select
from opweave.dialect.ops.math.elementary import log
from opweave.dialect.ops.math.logic import where
from opweave.dtypes import FLOATS, NUMBERS, REALS, DType, compute_dtype
from opweave.errors import DTypeError

__all__ = [
    "abs", "add", "bitcast", "cast", "ceil", "convert", "copysign", "div", "floor", "floor_divide",
    "fma", "fmod", "maximum", "minimum", "mod", "mul", "negate", "pow", "round", "sign",
    "stop_gradient", "sub", "trunc", "widen",
]  # fmt: skip


@elementwise(REALS, commutes=True)
def add(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The sum of each pair of elements. Integers wrap."""
    return lhs | rhs if lhs.dtype is DType.bool else lhs + rhs


@add.derivative(0, 1)
def _(d: Value, lhs: Value, rhs: Value, out: Value) -> Value:
    return d


@elementwise(NUMBERS)
def sub(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The difference of each pair of elements."""
    return lhs - rhs


sub.derivative(0)(lambda d, lhs, rhs, out: d)
sub.derivative(1)(lambda d, lhs, rhs, out: -d)


@elementwise(REALS, commutes=True)
def mul(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The product of each pair of elements."""
    return lhs & rhs if lhs.dtype is DType.bool else lhs * rhs


mul.derivative(0)(lambda d, lhs, rhs, out: d * rhs)
mul.derivative(1)(lambda d, lhs, rhs, out: d * lhs)


@elementwise(FLOATS)
def fma(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    """`a * b + c`, rounded once."""
    return scalar.fma(a, b, c)


fma.derivative(0)(lambda d, a, b, c, out: d * b)
fma.derivative(1)(lambda d, a, b, c, out: d * a)
fma.derivative(2)(lambda d, a, b, c, out: d)


@elementwise(FLOATS)
def copysign(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The magnitude of `lhs` with the sign of `rhs`."""
    return apply("math.copysign", lhs, rhs)


def _as_floats(*operands: Any) -> list[Value]:
    values = promote_and_broadcast(*operands)
    return [x if x.dtype.is_inexact() else cast(x, DType.float64) for x in values]


@elementwise(FLOATS, prepare=_as_floats)
def div(lhs: Scalar, rhs: Scalar) -> Scalar:
    """True division. Two integer operands give f64."""
    return lhs / rhs


div.derivative(0)(lambda d, lhs, rhs, out: d / rhs)
div.derivative(1)(lambda d, lhs, rhs, out: -d * out / rhs)


def _floor_divmod(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """Python's `divmod` of integers, giving zeros for a zero divisor."""
    signed = a.dtype.is_signed_integral()
    # The lowest integer divided by -1 traps as a division by zero does.
    special = b.eq(0) | b.eq(-1) if signed else b.eq(0)
    safe = select(special, 1, b)
    whole, rest = a // safe, a % safe
    if signed:
        wrong_sign = rest.ne(0) & ((rest < 0) ^ (b < 0))
        whole = select(b.eq(-1), -a, select(wrong_sign, whole - 1, whole))
        rest = select(wrong_sign, rest + b, rest)
    return select(b.eq(0), 0, whole), rest


@elementwise(NUMBERS)
def mod(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The remainder, with the divisor's sign. An integer remainder by zero is 0."""
    if lhs.dtype.is_integral():
        return _floor_divmod(lhs, rhs)[1]
    rest = apply("arith.remf", lhs, rhs)
    moved = select((rest < 0) ^ (rhs < 0), rest + rhs, rest)
    return select(rest.eq(0), apply("math.copysign", rest, rhs), moved)


mod.derivative(0)(lambda d, lhs, rhs, out: d)


@mod.derivative(1)
def _(d: Value, lhs: Value, rhs: Value, out: Value) -> Value:
    return -d * floor_divide(lhs, rhs)


@elementwise(NUMBERS)
def fmod(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The remainder, with the dividend's sign. An integer remainder by zero is 0."""
    if lhs.dtype.is_float():
        return apply("arith.remf", lhs, rhs)
    traps = rhs.eq(0) | rhs.eq(-1) if lhs.dtype.is_signed_integral() else rhs.eq(0)
    return lhs % select(traps, 1, rhs)


fmod.derivative(0)(lambda d, lhs, rhs, out: d)


@elementwise(NUMBERS)
def floor_divide(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The quotient rounded down, as `//` gives it. An integer division by zero is 0."""
    if lhs.dtype.is_integral():
        return _floor_divmod(lhs, rhs)[0]
    # Going through the exact remainder keeps 1.0 // 0.1 at 9, where floor(1.0 / 0.1) is 10.
    rest = apply("arith.remf", lhs, rhs)
    whole = apply("math.roundeven", (lhs - rest) / rhs)
    whole = select(rest.ne(0) & ((rest < 0) ^ (rhs < 0)), whole - 1, whole)
    return select(
        rhs.eq(0), lhs / rhs, select(whole.eq(0), apply("math.copysign", whole, lhs / rhs), whole)
    )


@elementwise(NUMBERS)
def pow(lhs: Scalar, rhs: Scalar) -> Scalar:
    """`lhs` to the power `rhs`. Integers wrap, and a negative power of one truncates."""
    known = rhs.value
    if known in (1, 2, 3):  # At most two roundings, which is within the bound of any power.
        return lhs if known == 1 else lhs * lhs if known == 2 else lhs * lhs * lhs
    if lhs.dtype.is_float():
        return apply("math.powf", lhs, rhs)
    result, square = lhs.like(1), lhs
    for bit in range(lhs.dtype.bits if known is None or known < 0 else known.bit_length()):
        result, square = select(((rhs >> bit) & 1).ne(0), result * square, result), square * square
    if lhs.dtype.is_signed_integral():
        return select((rhs < 0) & builtins.abs(lhs).ne(1), 0, result)
    return result


@pow.derivative(0)
def _(d: Value, lhs: Value, rhs: Value, out: Value) -> Value:
    if (known := splat_value(rhs)) is not None:
        return d * (known * lhs ** (known - 1)) if known else promotion.dense(None, d)
    # The exponent is replaced where it is 0, so that 0 ** -1 cannot make a NaN.
    return d * (rhs * lhs ** where(rhs == 0, 1, rhs - 1))


@pow.derivative(1)
def _(d: Value, lhs: Value, rhs: Value, out: Value) -> Value:
    return d * where(lhs == 0, 0, out * log(where(lhs == 0, 1, lhs)))


@elementwise(NUMBERS)
def negate(x: Scalar) -> Scalar:
    """Each element with its sign flipped."""
    return -x


negate.derivative()(lambda d, x, out: -d)


@elementwise(NUMBERS)
def abs(x: Scalar) -> Scalar:
    """The absolute value of each element."""
    return builtins.abs(x)


@abs.derivative()
def _(d: Value, x: Value, out: Value) -> Value:
    return d * sign(x)


@elementwise(NUMBERS)
def sign(x: Scalar) -> Scalar:
    """-1, 0 or 1 for each element, and NaN for NaN."""
    return select(x > 0, 1, select(x < 0, -1, x))


copysign.derivative()(lambda d, lhs, rhs, out: d * sign(lhs) * sign(out))


@elementwise(REALS, commutes=True)
def maximum(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The larger of each pair of elements. NaN wins."""
    return scalar.maximum(lhs, rhs)


@elementwise(REALS, commutes=True)
def minimum(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The smaller of each pair of elements. NaN wins."""
    return scalar.minimum(lhs, rhs)


def _share(d: Value, own: Value, other: Value, out: Value) -> Value:
    """Tied operands get half each."""
    return where(own == other, d * 0.5, where(other == out, 0, d))


for _choice in (maximum, minimum):
    _choice.derivative(0)(_share)
    _choice.derivative(1)(lambda d, lhs, rhs, out: _share(d, rhs, lhs, out))


@elementwise(NUMBERS)
def floor(x: Scalar) -> Scalar:
    """Each element rounded down."""
    return apply("math.floor", x) if x.dtype.is_float() else x


@elementwise(NUMBERS)
def ceil(x: Scalar) -> Scalar:
    """Each element rounded up."""
    return -apply("math.floor", -x) if x.dtype.is_float() else x


@elementwise(NUMBERS)
def trunc(x: Scalar) -> Scalar:
    """Each element rounded toward zero."""
    return apply("math.trunc", x) if x.dtype.is_float() else x


@elementwise(NUMBERS)
def round(x: Scalar) -> Scalar:
    """Each element rounded to the nearest integer. Halves round to even."""
    return apply("math.roundeven", x) if x.dtype.is_float() else x


fmod.derivative(1)(lambda d, lhs, rhs, out: -d * round((lhs - out) / rhs))


@elementwise(REALS, exact=True, prepare=lambda x: [promotion.as_value(x)])
def cast(x: Scalar, dtype: DType) -> Scalar:
    """Each element converted. Floats truncate and saturate to integers, and NaN gives 0.

    A complex number converts only to another one, or to a boolean.
    """
    if dtype.is_complex():
        raise DTypeError(f"{dtype} is made with ow.complex")
    return x.cast(dtype)


cast.derivative()(lambda d, x, out, dtype: d)


def convert(x: Value, dtype: DType) -> Value:
    """`cast`, or `x` itself if it has that dtype."""
    return x if x.dtype is dtype else cast(x, dtype)


def widen(x: Value) -> Value:
    """`x` in the dtype that ops compute in: f32 for f16 and bf16."""
    return convert(x, compute_dtype(x.dtype))


@elementwise(NUMBERS, exact=True)
def bitcast(x: Scalar, dtype: DType) -> Scalar:
    """The bits of each element, read as another dtype of the same width."""
    if dtype.bits != x.dtype.bits or dtype not in NUMBERS:
        raise DTypeError(f"cannot read the bits of {x.dtype} as {dtype}")
    return x.bitcast(dtype)


@elementwise(REALS, exact=True, keeps_splats=True)
def stop_gradient(x: Scalar) -> Scalar:
    """`x`, as a constant for every derivative."""
    return x
