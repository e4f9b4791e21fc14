"""sin, cos and acos."""

from __future__ import annotations

import math

from opweave.dialect.scalar import Scalar, apply, fma, rarely, select
from opweave.lowering.elementary.coefficients import ASIN, COS, SIN
from opweave.lowering.elementary.floats import copysign, format_of, polynomial
from opweave.lowering.elementary.quadrants import large_exponent, reduce_large, reduce_ordinary


def _flip_sign(x: Scalar, word: Scalar) -> Scalar:
    """-x where the top bit of `word` is set."""
    return (x.bitcast(word.dtype) ^ (word & (1 << (x.dtype.bits - 1)))).bitcast(x.dtype)


def _shifted_sine(a: Scalar, quarter_turns: int) -> Scalar:
    """sin(a + quarter_turns pi / 2) for a >= 0."""

    def evaluate(r: Scalar, q: Scalar) -> Scalar:
        q = q + quarter_turns if quarter_turns else q
        z = r * r
        sine = fma(r * z, polynomial(z, SIN[a.dtype]), r)
        cosine = polynomial(z, (1.0, *COS[a.dtype]))
        return _flip_sign(select((q & 1).eq(0), sine, cosine), q << (a.dtype.bits - 2))

    large = a >= 2.0 ** large_exponent(a)
    return rarely(large, evaluate(*reduce_large(a)), evaluate(*reduce_ordinary(a)))


def sin(x: Scalar) -> Scalar:
    return _flip_sign(_shifted_sine(abs(x), 0), x.bitcast(format_of(x).unsigned))


def cos(x: Scalar) -> Scalar:
    return _shifted_sine(abs(x), 1)


def acos(x: Scalar) -> Scalar:
    # Towards the ends, where the slope is unbounded, acos(a) = 2 asin(sqrt((1 - a) / 2)).
    a = abs(x)
    outer = a > 0.5
    z = select(outer, fma(a, -0.5, 0.5), x * x)
    s = copysign(select(outer, apply("math.sqrt", z), a), x)
    arcsine = fma(s * z, polynomial(z, ASIN[x.dtype]), s)
    end = select(x < 0.0, x.like(math.pi), 0.0)
    return select(outer, fma(arcsine, 2.0, end), math.pi / 2 - arcsine)
