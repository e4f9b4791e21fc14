"""C's fmod, exact for all finite operands."""

from __future__ import annotations

import math

from opweave.dialect.core.scalar import Scalar, apply, fma, rarely, select
from opweave.lowering.math.floats import copysign, exact_product, format_of, split


def _centred(x: Scalar, modulus: Scalar) -> Scalar:
    """x minus the nearest multiple of `modulus`. Exact while a float can hold the quotient."""
    return fma(apply("math.roundeven", x / modulus), -modulus, x)


def _nonnegative(residue: Scalar, modulus: Scalar) -> Scalar:
    return select(residue < 0.0, residue + modulus, residue)


def _distant_remainder(a: Scalar, b: Scalar) -> Scalar:
    """a mod b for finite a >= b > 0, in steps that grow with the logarithm of the exponent gap.

    In units of the last place the significands are integers, and the remainder is that of
    significand * 2^gap. The power comes from squaring and doubling, modulo b's significand.
    """
    form = format_of(a)
    (significand, a_exponent), (modulus, b_exponent) = split(a, 1.0), split(b, 1.0)
    gap = a_exponent - b_exponent
    unit = modulus * 2.0**form.fraction_bits

    def multiply(u: Scalar, v: Scalar) -> Scalar:
        product, error = exact_product(u, v)
        return _centred(product, unit) + error

    # The leading bits of the gap give a power that is small enough to start from.
    widest_gap = 2 * form.bias + form.fraction_bits
    steps = (widest_gap // form.fraction_bits).bit_length()
    power = form.power_of_two((gap >> steps) + form.bias)
    for bit in reversed(range(steps)):
        square = multiply(power, power)
        power = _centred(select((gap & (1 << bit)).eq(0), square, square + square), unit)
    residue = multiply(_centred(significand * 2.0**form.fraction_bits, unit), power)
    return _nonnegative(residue, unit) * form.epsilon * (b / modulus)


def fmod(x: Scalar, y: Scalar) -> Scalar:
    a, b = abs(x), abs(y)
    near = select(a < b, a, _nonnegative(_centred(a, b), b))
    # `near` is already NaN for an infinite a or a zero b.
    distant = (a / b > 2.0 ** format_of(x).fraction_bits) & (a < math.inf) & (b > 0.0)
    return copysign(rarely(distant, _distant_remainder(a, b), near), x)
