"""C's pow."""

from __future__ import annotations

import math

from opweave.dialect.core.scalar import Scalar, apply, fma, select
from opweave.lowering.math.exponential import exp_limit, exp_of_sum, scale
from opweave.lowering.math.floats import clamp, copysign, exact_product
from opweave.lowering.math.logarithm import wide_log


def _positive_power(a: Scalar, y: Scalar) -> Scalar:
    # exp turns the absolute error of y log(a) into a relative one, hence the wide logarithm.
    high, low = wide_log(a)
    product, error = exact_product(y, high)
    limit = exp_limit(a)
    rest = select(abs(product) < limit, fma(y, low, error), 0.0)
    result = scale(*exp_of_sum(clamp(product, -limit, limit), rest))
    return select(a.eq(1.0) | y.eq(0.0), 1.0, result)


def _is_whole(x: Scalar) -> Scalar:
    return apply("math.trunc", x).eq(x)


def powf(x: Scalar, y: Scalar) -> Scalar:
    magnitude = _positive_power(abs(x), y)
    for_whole = select(_is_whole(y * 0.5), magnitude, copysign(magnitude, x))
    for_fraction = select((x < 0.0) & (x > -math.inf), math.nan, magnitude)
    return select(_is_whole(y), for_whole, for_fraction)
