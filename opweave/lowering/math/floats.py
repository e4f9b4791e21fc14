"""The layout of f32 and f64, and the small steps that the expansions share."""

from __future__ import annotations

from dataclasses import dataclass

from opweave.dialect.core.scalar import Scalar, apply, constant, fma, select
from opweave.dtypes import DType


@dataclass(frozen=True)
class Format:
    """A binary floating-point format, with the integer types of its width."""

    dtype: DType
    signed: DType
    unsigned: DType
    fraction_bits: int
    bias: int

    @property
    def epsilon(self) -> float:
        return 2.0**-self.fraction_bits

    @property
    def rounder(self) -> float:
        """Adding this rounds a number to an integer, which lands in the sum's lowest bits."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def infinity(self) -> int:
        """Its bits."""
        return 2 * self.bias + 1 << self.fraction_bits

    def bits_of(self, value: float) -> int:
        return int(constant(value, self.dtype).detail)

    def power_of_two(self, biased: Scalar) -> Scalar:
        """The float whose sign and exponent fields are the lowest bits of an integer."""
        return (biased << self.fraction_bits).bitcast(self.dtype)


SINGLE = Format(DType.float32, DType.int32, DType.uint32, 23, 127)
DOUBLE = Format(DType.float64, DType.int64, DType.uint64, 52, 1023)
_FORMATS = {form.dtype: form for form in (SINGLE, DOUBLE)}


def format_of(x: Scalar) -> Format:
    return _FORMATS[x.dtype]


def clamp(x: Scalar, low: float | None = None, high: float | None = None) -> Scalar:
    """Keeps NaN, and is one instruction per bound."""
    x = x if low is None else select(x < low, low, x)
    return x if high is None else select(x > high, high, x)


def copysign(magnitude: Scalar, sign: Scalar) -> Scalar:
    return apply("math.copysign", magnitude, sign)


def exact_product(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The rounded product, and what the rounding lost."""
    product = a * b
    return product, fma(a, b, -product)


def split_normal(x: Scalar, low: float) -> tuple[Scalar, Scalar]:
    """(m, n) with x = m 2^n, low <= m < 2 low and n of integer type, for a positive normal x."""
    form = format_of(x)
    bits = x.bitcast(form.signed)
    n = (bits - form.bits_of(low)) >> form.fraction_bits
    return (bits - (n << form.fraction_bits)).bitcast(x.dtype), n


def split(x: Scalar, low: float) -> tuple[Scalar, Scalar]:
    """`split_normal` for subnormals too."""
    form = format_of(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    m, n = split_normal(select(subnormal, x * 2.0**form.fraction_bits, x), low)
    return m, select(subnormal, n - form.fraction_bits, n)


def small_to_float(n: Scalar, dtype: DType) -> Scalar:
    """Converts by way of i32, because AVX2 has no vector conversion from i64."""
    return n.convert(DType.int32).convert(dtype)
