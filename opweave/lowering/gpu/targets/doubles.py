"""IEEE 754 arithmetic on the bits of f64 values, for GPUs that have none: Apple's, and phones'.

Rotary angles, Fourier transforms and Python floats need it in graphs that are otherwise f32. Every
result is correctly rounded.
"""

import operator
from collections.abc import Callable
from typing import Any

from opweave.lowering.codegen.builder import Reg
from opweave.lowering.math.floats import DOUBLE, SINGLE, Format

SIGN, INFINITY, NAN = -(2**63), 0x7FF << 52, 0xFFF << 51
_MINUS_ONE, _WHOLE = 0xBFF << 52, (1023 + 52) << 52  # From the second on, all are integers.


def _where(condition: Reg, yes: Any, no: Any) -> Reg:
    return condition.code.select(condition, yes, no)


def _bit(condition: Reg) -> Reg:
    return condition.to("i64", "arith.extui")


def _clamp(x: Reg, most: int) -> Reg:
    clamped: Reg = x.code.minimum(x.code.maximum(x, 0), most)
    return clamped


def _size(x: Reg) -> Reg:
    return x & ~SIGN


def _is_nan(x: Reg) -> Reg:
    return _size(x) > INFINITY


def _is_special(x: Reg) -> Reg:
    return _size(x) >= INFINITY


def _leading_zeros(x: Reg) -> Reg:
    """At most 63."""
    high, low = (part.to("i32", "arith.trunci") for part in (x >> 32, x))
    count = x.code.apply("math.ctlz", _where(high.eq(0), low | 1, high))
    return count.to("i64", "arith.extui") + _where(high.eq(0), 32, 0)


def _shifted(x: Reg, count: Reg) -> Reg:
    """To the right. The lowest bit says whether anything was lost."""
    kept = x >> (count := _clamp(count, 63))
    return kept | _bit((kept << count).ne(x))


def _fields(size: Reg, kind: Format = DOUBLE) -> tuple[Reg, Reg]:
    """Digits, and the power of two that they are multiplied by."""
    field = size.code.maximum(size >> kind.fraction_bits, 1)
    return size - (field - 1 << kind.fraction_bits), field - (kind.bias + kind.fraction_bits)


def _unpack(size: Reg) -> tuple[Reg, Reg]:
    """`_fields`, with the top digit at bit 52. The power of zero is below all others."""
    digits, power = _fields(size)
    shift = _leading_zeros(digits) - 11
    return digits << shift, _where(digits.eq(0), -5000, power - shift)


def _round(digits: Reg, power: Reg, kind: Format = DOUBLE) -> Reg:
    """The size nearest to `digits * 2 ** power`."""
    zeros, dropped = _leading_zeros(digits), 63 - kind.fraction_bits
    field = power - zeros + (63 + kind.bias)
    aligned = _shifted(digits << zeros, 1 - field)
    kept = aligned >> dropped
    goes_up = (aligned & 2**dropped - 1) + (kept & 1) > 2 ** (dropped - 1)
    size = (_clamp(field - 1, 2 * kind.bias) << kind.fraction_bits) + kept + _bit(goes_up)
    return _where(digits.eq(0), 0, _where(field > 2 * kind.bias, kind.infinity, size))


def add(a: Reg, b: Reg) -> Reg:
    swaps, differ = _size(a) < _size(b), (a ^ b) < 0
    large, small = _where(swaps, b, a), _where(swaps, a, b)
    (x, power), (y, lower) = _fields(_size(large)), _fields(_size(small))
    y = _shifted(y << 9, power - lower)
    digits = (x << 9) + _where(differ, 0 - y, y)
    finite = _round(digits, power - 9) | _where(digits.eq(0), a & b, large) & SIGN
    return _where(_is_special(large), _where(_is_special(small) & differ, NAN, large), finite)


def _product(a: Reg, b: Reg) -> tuple[Reg, Reg, Reg]:
    """The high and the low word of 126 bits, and the power of two of the high one."""
    (x, p), (y, q) = _unpack(_size(a)), _unpack(_size(b))
    (x1, x0), (y1, y0) = ((z >> 22, z << 10 & 2**32 - 1) for z in (x, y))
    middle = x1 * y0 + x0 * y1 + (x0 * y0 >> 32)
    return x1 * y1 + (middle >> 32), (x << 10) * (y << 10), p + q + 44


def _special_product(a: Reg, b: Reg) -> Reg:
    """Its size, if a factor is not finite."""
    return _where(_is_nan(a) | _is_nan(b) | _size(a).eq(0) | _size(b).eq(0), NAN, INFINITY)


def multiply(a: Reg, b: Reg) -> Reg:
    high, low, power = _product(a, b)
    finite = _round(high | _bit(low.ne(0)), power)
    return _where(_is_special(a) | _is_special(b), _special_product(a, b), finite) | (a ^ b) & SIGN


def _negated(condition: Reg, high: Reg, low: Reg) -> tuple[Reg, Reg]:
    return _where(condition, ~high + _bit(low.eq(0)), high), _where(condition, 0 - low, low)


def _shifted_pair(high: Reg, low: Reg, count: Reg) -> tuple[Reg, Reg]:
    near = _clamp(count, 63)
    lower = _where(count < 64, high << 1 << 63 - near | _shifted(low, near), _bit(low.ne(0)))
    return high >> near, lower | _where(count < 64, 0, _shifted(high, count - 64))


def fma(a: Reg, b: Reg, c: Reg) -> Reg:
    (high, low, own), (term, other) = _product(a, b), _unpack(_size(c))
    power, sign = a.code.maximum(own, other - 9), (a ^ b) & SIGN
    # The one with the lower power is shifted down to the other, and takes the relative sign.
    leads, pairs = own >= other - 9, [(high, term << 9), (low, 0)]
    x1, x0 = (_where(leads, *pair) for pair in pairs)
    y1, y0 = (_where(leads, *reversed(pair)) for pair in pairs)
    y1, y0 = _shifted_pair(y1, y0, 2 * power - own - (other - 9))
    y1, y0 = _negated((sign ^ c) < 0, y1, y0)
    high = x1 + y1 + _bit((x0 + y0 ^ SIGN) < (x0 ^ SIGN))
    turns = high < 0
    high, low = _negated(turns, high, x0 + y0)
    zeros = _leading_zeros(high)
    digits = _where(high.eq(0), low, high << zeros | _shifted(low, 64 - zeros))
    size = _round(digits, power - _where(high.eq(0), 64, zeros))
    finite = size | _where(
        digits.eq(0), sign & c, _where(leads, sign, c & SIGN) ^ _bit(turns) << 63
    )
    special = _where(_is_nan(c) | c.eq(sign ^ SIGN | INFINITY), NAN, _special_product(a, b) | sign)
    return _where(_is_special(a) | _is_special(b), special, _where(_is_special(c), c, finite))


def divide(a: Reg, b: Reg) -> Reg:
    (rest, p), (divisor, q) = _unpack(_size(a)), _unpack(_size(b))
    divisor, digits = divisor | 2**52, a.code.constant(0)
    for _ in range(5):
        found = (rest << 11) // divisor
        digits, rest = (digits << 11) + found, (rest << 11) - found * divisor
    size = _round(digits << 1 | _bit(rest.ne(0)), p - q - 56)
    is_infinite, is_zero = _is_special(a) | _size(b).eq(0), _is_special(b) | _size(a).eq(0)
    size = _where(is_infinite, INFINITY, _where(is_zero, 0, size))
    return _where(_is_nan(a) | _is_nan(b) | is_infinite & is_zero, NAN, size | (a ^ b) & SIGN)


def sqrt(x: Reg) -> Reg:
    code, (digits, power) = x.code, _unpack(_size(x))
    waiting, root, rest = (
        code.variable(digits << 10 + (power & 1)),
        code.variable(0),
        code.variable(0),
    )
    with code.loop(0, 56):
        left, trial = rest.get() << 2 | waiting.get() >> 62, root.get() << 2 | 1
        waiting.set(waiting.get() << 2)
        rest.set(_where(left >= trial, left - trial, left))
        root.set(root.get() << 1 | _bit(left >= trial))
    half = code.apply("arith.shrsi", power, code.constant(1))
    size = _round(root.get() << 1 | _bit(rest.get().ne(0)), half - 30)
    return _where(_size(x).eq(0), x, _where(x < 0, NAN, _where(_is_special(x), x, size)))


def trunc(x: Reg) -> Reg:
    power = (_size(x) >> 52) - 1023
    return x & _where(power < 0, SIGN, -1 << 52 - _clamp(power, 52))


def floor(x: Reg) -> Reg:
    return _where((x < 0) & trunc(x).ne(x), add(trunc(x), x.code.constant(_MINUS_ONE)), trunc(x))


def round_even(x: Reg) -> Reg:
    whole = x.code.constant(_WHOLE)
    return _where(_size(x) < whole, add(add(_size(x), whole), whole ^ SIGN) | x & SIGN, x)


def _extreme(prefers: Callable[[Reg, Reg], Reg]) -> Callable[[Reg, Reg], Reg]:
    def choose(a: Reg, b: Reg) -> Reg:
        x, y = (_where(z < 0, ~_size(z), z) for z in (a, b))
        return _where(_is_nan(a) | ~_is_nan(b) & prefers(x, y), a, b)

    return choose


def compare(predicate: str, a: Reg, b: Reg) -> Reg:
    unordered = _is_nan(a) | _is_nan(b)
    if predicate in ("uno", "ord"):
        return unordered if predicate == "uno" else ~unordered
    x, y = (_where(z < 0, 0 - _size(z), z) for z in (a, b))
    relation = predicate[1:] if predicate[1:] in ("eq", "ne") else f"s{predicate[1:]}"
    holds = a.code.compare("arith.cmpi", relation, x, y)
    return holds | unordered if predicate[0] == "u" else holds & ~unordered


def _converted(size: Reg, source: Format, target: Format) -> Reg:
    special = _bit(size > source.infinity) << target.fraction_bits - 1 | target.infinity
    return _where(size >= source.infinity, special, _round(*_fields(size, source), target))


def _widened(x: Reg) -> Reg:
    bits = x.to("i32", "arith.bitcast").to("i64", "arith.extui")
    return _converted(bits & 2**31 - 1, SINGLE, DOUBLE) | bits >> 31 << 63


def _narrowed(x: Reg) -> Reg:
    return _converted(_size(x), DOUBLE, SINGLE) | x >> 63 << 31


def _from_signed(x: Reg) -> Reg:
    x = x.to("i64", "arith.extsi")
    return _round(_where(x < 0, 0 - x, x), x.code.constant(0)) | x & SIGN


def _to_integer(x: Reg) -> Reg:
    digits, power = _fields(_size(x))
    size = digits << _clamp(power, 63) >> _clamp(0 - power, 63)
    return _where(x < 0, 0 - size, size)


# An f64 comes as its bits. The result's bits are at the low end of an i64.
OPS: dict[str, Callable[..., Reg]] = {
    "arith.addf": add,
    "arith.subf": lambda a, b: add(a, b ^ SIGN),
    "arith.mulf": multiply,
    "arith.divf": divide,
    "arith.negf": lambda x: x ^ SIGN,
    "arith.maximumf": _extreme(operator.gt),
    "arith.minimumf": _extreme(operator.lt),
    "arith.extf": _widened,
    "arith.truncf": _narrowed,
    "arith.sitofp": _from_signed,
    "arith.uitofp": lambda x: _round(x.to("i64", "arith.extui"), x.code.constant(0)),
    "arith.fptosi": _to_integer,
    "arith.fptoui": _to_integer,
    "math.absf": _size,
    "math.ceil": lambda x: floor(x ^ SIGN) ^ SIGN,
    "math.copysign": lambda a, b: _size(a) | b & SIGN,
    "math.floor": floor,
    "math.fma": fma,
    "math.roundeven": round_even,
    "math.sqrt": sqrt,
    "math.trunc": trunc,
}
