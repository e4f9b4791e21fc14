"""Ops on each element, under PyTorch's promotion rules."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import inductor_prims

from opweave.dsl import DType, Value, ops
from opweave.dtypes import extremes
from opweave.frontends.pytorch.lowerings.registry import LOWERINGS, Call, aten, lowers, prims
from opweave.frontends.pytorch.lowerings.scalars import fitting, is_one
from opweave.frontends.pytorch.lowerings.shaping import as_dtype, fixed, pulled_back, wide, widened
from opweave.frontends.pytorch.reports import UnsupportedError
from opweave.frontends.shared.shapes import aligned

# Whether `clamp` takes a bound past the end of an integer dtype, where it can have no effect.
_IGNORES_LOOSE_BOUNDS = torch.__version__ >= (2, 15)

Formula = Callable[..., Value]


def operands(call: Call, dtype: DType, *values: Any) -> list[Value]:
    shape = call.shape
    return [aligned(as_dtype(x, dtype), shape) for x in values]


def promoted(call: Call, *values: Any) -> list[Value]:
    """The operands, rounded to the result's dtype, in the dtype that it is computed in."""
    return [*map(widened, operands(call, call.dtype, *values))]


def _with_factor(call: Call, a: Any, b: Any) -> list[Value]:
    """As `promoted`, but a single number that multiplies or divides a half is not rounded."""
    is_single = not isinstance(b, Value) or math.prod(b.shape) == 1
    return [
        *promoted(call, a),
        *(operands(call, wide(call.dtype), b) if is_single else promoted(call, b)),
    ]


def _divided(call: Call, pair: list[Value], divisor: Any) -> tuple[Value, Value]:
    """Raises if an integer is divided by zero. `divisor` is the second before it wrapped."""
    a, b = pair
    is_safe = isinstance(divisor, int) and divisor % 2**b.dtype.bits != 0
    if not (b.dtype.is_inexact() or is_safe):
        is_empty = ops.equal(math.prod(call.shape), 0)
        ops.check((b != 0) | is_empty, "ZeroDivisionError: an integer was divided by zero")
    return a, b


def _in_result_dtype(formula: Formula, arity: int) -> Formula:
    """The first `arity` arguments are operands, and the rest are parameters."""

    def lowering(call: Call, *args: Any, **options: Any) -> Value:
        fixed(*args[arity:], *options.values())
        return formula(*promoted(call, *args[:arity]), *args[arity:], **options)

    return lowering


def _in_common_dtype(formula: Formula) -> Formula:
    return lambda call, a, b: formula(*operands(call, call.common_dtype(0, 1), a, b))


def _on_truth(formula: Formula) -> Formula:
    return lambda call, *args: formula(*operands(call, DType.bool, *args))


def _on_numbers(formula: Formula) -> Formula:
    """A boolean counts as 0 or 1."""
    return lambda x: formula(ops.cast(x, DType.uint8) if x.dtype is DType.bool else x)


def _truncated_quotient(a: Value, b: Value) -> Value:
    return ops.trunc(a / b) if a.dtype.is_float() else (a - ops.fmod(a, b)) // b


def _ignoring_nan(choose: Formula) -> Formula:
    return lambda a, b: ops.where(a != a, b, ops.where(b != b, a, choose(a, b)))


def _sign_bit(x: Value) -> Value:
    return (x < 0) | (1 / x < 0) if x.dtype.is_float() else _on_numbers(lambda n: n < 0)(x)


def _sign(x: Value) -> Value:
    return ops.where(x != x, 0, ops.sign(x))


_ELEMENTARY = """
    acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2 rsqrt sin sinh
    sqrt tan tanh
"""
_SAME_NAME = f"""
    {_ELEMENTARY} digamma erf erfc erfinv i0 lgamma relu silu elu gelu hardsigmoid hardswish
    leaky_relu mish softplus ceil floor trunc
"""
_UNARY: dict[Any, Formula] = {
    **{getattr(aten, name): getattr(ops, name) for name in _SAME_NAME.split()},
    aten.neg: ops.negate,
    aten.reciprocal: lambda x: 1 / x,
    aten.round.default: ops.round,
    aten.sigmoid: lambda x: 1 / (1 + ops.exp(-x)) if x.dtype.is_complex() else ops.sigmoid(x),
    aten.sign: _on_numbers(_sign),
    aten.sgn: _on_numbers(lambda x: ops.sign(x) if x.dtype.is_complex() else _sign(x)),
    aten.bitwise_not: lambda x: ~x,
}
_BINARY: dict[Any, Formula] = {
    aten.atan2: ops.atan2,
    aten.bitwise_and: lambda a, b: a & b,
    aten.bitwise_or: lambda a, b: a | b,
    aten.bitwise_xor: lambda a, b: a ^ b,
    aten.bitwise_left_shift: ops.bitwise_left_shift,
    aten.bitwise_right_shift: ops.bitwise_right_shift,
    aten.__lshift__: ops.bitwise_left_shift,
    aten.__rshift__: ops.bitwise_right_shift,
    aten.copysign: lambda a, b: ops.where(_sign_bit(b), -ops.abs(a), ops.abs(a)),
    aten.fmax: _ignoring_nan(ops.max),
    aten.fmin: _ignoring_nan(ops.min),
    aten.gelu_backward: ops.gelu_backward,
    aten.silu_backward: ops.silu_backward,
    aten.hypot: ops.hypot,
    aten.maximum: ops.max,
    aten.minimum: ops.min,
    aten.xlogy: ops.xlogy,
    prims.add: ops.add,
    prims.mul: ops.mul,
    prims.sub: ops.sub,
}
_COMPARISONS: dict[Any, Formula] = {
    aten.eq: ops.equal,
    aten.ne: ops.not_equal,
    aten.gt: ops.greater,
    aten.ge: ops.greater_equal,
    aten.lt: lambda a, b: a < b,
    aten.le: lambda a, b: a <= b,
}
_LOGICAL: dict[Any, Formula] = {
    aten.logical_and: ops.logical_and,
    aten.logical_not: ops.logical_not,
    aten.logical_or: ops.logical_or,
    aten.logical_xor: ops.logical_xor,
}
_TAKE_COMPLEX = {
    *(getattr(aten, name) for name in _ELEMENTARY.split()),
    *(aten.neg, aten.reciprocal, aten.sigmoid, aten.sgn, aten.eq, aten.ne),
    *(prims.add, prims.mul, prims.sub),
    *_LOGICAL,
}

for _table, _adapt in (
    (_UNARY, lambda formula: _in_result_dtype(formula, 1)),
    (_BINARY, lambda formula: _in_result_dtype(formula, 2)),
    (_COMPARISONS, _in_common_dtype),
    (_LOGICAL, _on_truth),
):
    for _op, _formula in _table.items():
        lowers(_op, takes_complex=_op in _TAKE_COMPLEX)(_adapt(_formula))

# PyTorch turns arithmetic on Python floats into ops after it has expanded these.
lowers(aten.square.default, takes_complex=True)(_in_result_dtype(lambda x: x * x, 1))
for _op in (aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor):
    LOWERINGS[_op] = LOWERINGS[_op.Tensor]

lowers(aten.abs, takes_complex=True)(lambda call, x: _on_numbers(ops.abs)(widened(x)))
lowers(aten.isnan, takes_complex=True)(lambda call, x: x != x)
lowers(aten.isinf, takes_complex=True)(lambda call, x: _on_numbers(ops.is_inf)(x))
lowers(aten.signbit)(lambda call, x: _sign_bit(x))


@lowers(aten.add, takes_complex=True)
def _add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = promoted(call, a, b)
    return ops.add(a, b if is_one(alpha) else b * widened(call.stored(alpha)))


@lowers(aten.sub, takes_complex=True)
def _sub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    return ops.sub(*promoted(call, a, b)) if is_one(alpha) else _add(call, a, b, -alpha)


lowers(aten.mul, takes_complex=True)(lambda call, a, b: ops.mul(*_with_factor(call, a, b)))
lowers(aten.rsub, takes_complex=True)(lambda call, a, b, alpha=1: _sub(call, b, a, alpha))


@lowers(aten.div, aten.true_divide.Tensor, takes_complex=True)
def _div(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc" and call.dtype.is_half():  # Eager mode rounds the quotient first.
        return ops.trunc(as_dtype(_div(call, a, b), call.dtype))
    divide: Any = {None: ops.div, "floor": ops.floor_divide, "trunc": _truncated_quotient}
    return divide[rounding_mode](*_divided(call, _with_factor(call, a, b), b))  # type: ignore[no-any-return]


lowers(aten.floor_divide)(lambda call, a, b: _div(call, a, b, "floor"))
lowers(aten.remainder)(lambda call, a, b: ops.mod(*_divided(call, promoted(call, a, b), b)))
lowers(aten.fmod)(lambda call, a, b: ops.fmod(*_divided(call, promoted(call, a, b), b)))
lowers(prims.div, takes_complex=True)(
    lambda call, a, b: _div(call, a, b, None if call.dtype.is_inexact() else "trunc")
)

# PyTorch takes these powers as roots and reciprocals, which differ at -0.0 and at -inf.
_POWERS: dict[float, Formula] = {
    0.5: ops.sqrt,
    -0.5: ops.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@lowers(aten.pow, takes_complex=True)
def _pow(call: Call, base: Any, exponent: Any) -> Value:
    if isinstance(exponent, int | float) and call.dtype.is_inexact() and exponent in _POWERS:
        return _POWERS[exponent](call.computed(base))
    if call.node.target is aten.pow.Tensor_Scalar and not call.dtype.is_inexact():
        if not isinstance(exponent, int) or exponent < 0:
            message = "integers to negative integer powers are not allowed"
            ops.check(as_dtype(exponent, DType.int64) >= 0, message)
    if call.node.target is aten.pow.Tensor_Scalar and call.dtype is not DType.float32:
        exponent = call.stored(exponent)
    if call.dtype is DType.bool:
        return ops.pow(*operands(call, DType.uint8, base, exponent))
    return ops.pow(*promoted(call, base, exponent))


def _bound(call: Call, bound: Any, limit: Any) -> Value:
    if not (_IGNORES_LOOSE_BOUNDS and call.dtype.is_integral() and call.dtype.bits < 64):
        return call.stored(bound)
    low, high = extremes(call.dtype)
    held = limit(fitting(bound, DType.int64), low if limit is ops.max else high)
    ops.check((held >= low) & (held <= high), f"a bound is outside the range of {call.dtype}")
    return ops.cast(held, call.dtype)


@lowers(aten.clamp, aten.clamp_min)
def _clamp(call: Call, x: Value, min: Any = None, max: Any = None) -> Value:
    x, takes_tensors = call.computed(x), call.node.target._overloadname == "Tensor"
    for bound, limit in ((min, ops.max), (max, ops.min)):
        if bound is not None:
            x = limit(*promoted(call, x, bound if takes_tensors else _bound(call, bound, limit)))
    return x


lowers(aten.clamp_max)(lambda call, x, max: _clamp(call, x, None, max))


@lowers(aten.hardtanh)
def _hardtanh(call: Call, x: Value, min_val: Any = -1, max_val: Any = 1) -> Value:
    if call.dtype.is_float():
        return _clamp(call, x, min_val, max_val)
    low, high = (fitting(bound, DType.int64) for bound in (min_val, max_val))
    if call.dtype is DType.uint8 and not _IGNORES_LOOSE_BOUNDS:
        ops.check((low >= 0) & (high >= 0), "hardtanh of an unsigned type takes no negative limit")
    return _clamp(call, x, low, high)


@lowers(aten.threshold)
def _threshold(call: Call, x: Value, threshold: Any, value: Any) -> Value:
    return ops.where(widened(x) <= call.factor(threshold), call.stored(value), x)


@lowers(
    inductor_prims.fma, takes_complex=True
)  # Dynamo writes an optimiser's updates with it, for any backend.
def _fma(call: Call, *operands: Any) -> Value:
    a, b, c = (call.computed(x) for x in operands)
    return aligned(a, call.shape) * aligned(b, call.shape) + aligned(c, call.shape)


@lowers(aten.addcmul, takes_complex=True)
def _add_product(call: Call, x: Value, a: Value, b: Value, value: Any = 1) -> Value:
    x, a, b = promoted(call, x, a, b)
    return ops.add(x, call.scaled(a, value) * b)


@lowers(aten.where.self, takes_complex=True)
def _where(call: Call, condition: Value, a: Any, b: Any) -> Value:
    return ops.where(*operands(call, DType.bool, condition), *operands(call, call.dtype, a, b))


lowers(aten.masked_fill, takes_complex=True)(
    lambda call, x, mask, value: _where(call, mask, call.stored(value), x)
)


@lowers(aten.round.decimals)
def _round(call: Call, x: Value, decimals: int) -> Value:
    x, scale = call.computed(x), 10.0 ** abs(decimals)
    return ops.round(x * scale) / scale if decimals >= 0 else ops.round(x / scale) * scale


@lowers(aten.threshold_backward)
def _threshold_backward(call: Call, g: Value, x: Value, threshold: Any) -> Value:
    g, x = promoted(call, g, x)
    return ops.where(x <= call.factor(threshold), 0, g)


@lowers(aten.special_erfcx)
def _scaled_erfc(call: Call, x: Value) -> Value:
    """Past 25, where `erfc` nears the end of f64, four terms of its series are exact enough."""
    x = as_dtype(x, DType.float64)
    t = 0.5 / (x * x)
    series = (1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t)))) / (x * math.sqrt(math.pi))
    return ops.where(x > 25, series, ops.exp(x * x) * ops.erfc(x))


def _slope(function: Formula, x: Value) -> Value:
    return pulled_back(function, ops.ones_like(x), x)[0]


lowers(aten.special_i1)(lambda call, x: _slope(ops.i0, call.computed(x)))


@lowers(aten.polygamma)
def _polygamma(call: Call, order: int, x: Value) -> Value:
    if fixed(order) > 1:
        raise UnsupportedError("it has no lowering for an order above 1")
    return _slope(ops.digamma, call.computed(x)) if order else ops.digamma(call.computed(x))
