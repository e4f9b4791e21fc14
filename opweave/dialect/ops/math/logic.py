"""Comparisons, selection, and logical and bitwise ops."""

import math
from typing import Any

from opweave.dialect.core.definition import wrapper
from opweave.dialect.core.elementwise import elementwise
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.promotion import for_comparison
from opweave.dialect.core.scalar import FALSE, TRUE, Scalar, select
from opweave.dtypes import BOOLS, INTEGERS, NUMBERS, REALS, DType
from opweave.errors import DTypeError

__all__ = [
    "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "equal", "greater", "greater_equal", "is_inf", "is_nan", "isfinite", "le",
    "logical_and", "logical_not", "logical_or", "logical_xor", "lt", "not_equal", "where",
]  # fmt: skip


@elementwise(REALS, prepare=for_comparison, commutes=True)
def equal(lhs: Scalar, rhs: Scalar) -> Scalar:
    """Whether each pair of elements is equal. NaN equals nothing."""
    return lhs.eq(rhs)


@elementwise(REALS, prepare=for_comparison, commutes=True)
def not_equal(lhs: Scalar, rhs: Scalar) -> Scalar:
    """Whether each pair of elements differs."""
    return lhs.ne(rhs)


@elementwise(REALS, prepare=for_comparison)
def greater(lhs: Scalar, rhs: Scalar) -> Scalar:
    """Whether `lhs > rhs`, for each pair of elements."""
    return lhs > rhs


@elementwise(REALS, prepare=for_comparison)
def greater_equal(lhs: Scalar, rhs: Scalar) -> Scalar:
    """Whether `lhs >= rhs`, for each pair of elements."""
    return lhs >= rhs


@wrapper
def lt(lhs: Any, rhs: Any) -> Value:
    """Whether `lhs < rhs`, for each pair of elements."""
    return greater(rhs, lhs)


@wrapper
def le(lhs: Any, rhs: Any) -> Value:
    """Whether `lhs <= rhs`, for each pair of elements."""
    return greater_equal(rhs, lhs)


@elementwise(REALS)
def isfinite(x: Scalar) -> Scalar:
    """Whether each element is neither infinite nor NaN."""
    return abs(x) < math.inf if x.dtype.is_float() else TRUE


@elementwise(NUMBERS)
def is_nan(x: Scalar) -> Scalar:
    """Whether each element is NaN."""
    return x.ne(x)


@elementwise(NUMBERS)
def is_inf(x: Scalar) -> Scalar:
    """Whether each element is infinite."""
    return abs(x).eq(math.inf) if x.dtype.is_float() else FALSE


@elementwise(REALS, exact=True, select=True)
def where(condition: Scalar, x: Scalar, y: Scalar) -> Scalar:
    """`x` where `condition` is true, and `y` elsewhere."""
    if condition.dtype is not DType.bool:
        raise DTypeError(f"the condition must hold booleans, not {condition.dtype}")
    return select(condition, x, y)


where.derivative(1)(lambda d, condition, x, y, out: where(condition, d, 0))
where.derivative(2)(lambda d, condition, x, y, out: where(condition, 0, d))


@elementwise(BOOLS)
def logical_not(x: Scalar) -> Scalar:
    """The negation of each boolean."""
    return ~x


@elementwise(BOOLS, commutes=True)
def logical_and(lhs: Scalar, rhs: Scalar) -> Scalar:
    """Whether both booleans are true."""
    return lhs & rhs


@elementwise(BOOLS, commutes=True)
def logical_or(lhs: Scalar, rhs: Scalar) -> Scalar:
    """Whether either boolean is true."""
    return lhs | rhs


@elementwise(BOOLS, commutes=True)
def logical_xor(lhs: Scalar, rhs: Scalar) -> Scalar:
    """Whether exactly one boolean is true."""
    return lhs ^ rhs


@elementwise(INTEGERS | BOOLS)
def bitwise_not(x: Scalar) -> Scalar:
    """Each integer with every bit flipped."""
    return ~x


@elementwise(INTEGERS | BOOLS, commutes=True)
def bitwise_and(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The bits that both integers have."""
    return lhs & rhs


@elementwise(INTEGERS | BOOLS, commutes=True)
def bitwise_or(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The bits that either integer has."""
    return lhs | rhs


@elementwise(INTEGERS | BOOLS, commutes=True)
def bitwise_xor(lhs: Scalar, rhs: Scalar) -> Scalar:
    """The bits that exactly one integer has."""
    return lhs ^ rhs


def _in_range(count: Scalar) -> Scalar:
    return (count >= 0) & (count < count.dtype.bits)


@elementwise(INTEGERS)
def bitwise_left_shift(lhs: Scalar, rhs: Scalar) -> Scalar:
    """`lhs << rhs`. A count that is negative, or the width or more, shifts every bit out."""
    return select(_in_range(rhs), lhs << rhs, 0)


@elementwise(INTEGERS)
def bitwise_right_shift(lhs: Scalar, rhs: Scalar) -> Scalar:
    """`lhs >> rhs`, keeping the sign of a signed type. Counts are as for the left shift."""
    emptied = lhs >> (lhs.dtype.bits - 1) if lhs.dtype.is_signed_integral() else 0
    return select(_in_range(rhs), lhs >> rhs, emptied)
