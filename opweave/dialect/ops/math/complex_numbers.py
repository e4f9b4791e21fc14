"""Complex numbers from their parts and back, and their arithmetic.

No kernel sees one: the pass `split-complex` applies the rules here. Derivatives follow JAX, so a
VJP is a plain transpose, with no conjugation.
"""

from collections.abc import Callable
from typing import Any

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import primitive, wrapper
from opweave.dialect.core.elementwise import promote_and_broadcast
from opweave.dialect.core.graph import producer
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.patterns import splat_value
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.math import arithmetic, logic
from opweave.dialect.ops.math.arithmetic import convert
from opweave.dialect.ops.math.elementary import atan2, hypot
from opweave.dialect.ops.math.logic import is_inf, is_nan, isfinite, where
from opweave.dtypes import COMPLEX, DType, complex_dtype, real_dtype
from opweave.errors import DTypeError

__all__ = [
    "angle", "complex", "complex_op", "complex_product", "conj", "imag", "imag_op", "real",
    "real_op",
]  # fmt: skip


@primitive(name="complex")
def complex_op(real: Value, imag: Value) -> TensorType:
    """Complex numbers with these parts."""
    promotion.check_dtype(real, [DType.float32, DType.float64], "a part")
    if real.type != imag.type:
        raise DTypeError(f"needs parts of one type, not {real.type} and {imag.type}")
    return real.tensor_type.cast(complex_dtype(real.dtype))


def _part_type(z: Value) -> TensorType:
    promotion.check_dtype(z, COMPLEX)
    return z.tensor_type.cast(real_dtype(z.dtype))


@primitive(name="real")
def real_op(z: Value) -> TensorType:
    """The real part of each complex number."""
    return _part_type(z)


@primitive(name="imag")
def imag_op(z: Value) -> TensorType:
    """The imaginary part of each complex number."""
    return _part_type(z)


complex_op.transpose(lambda op, g: [real(g), -imag(g)])
real_op.transpose(lambda op, g: [complex_op(g, promotion.dense(None, g))])
imag_op.transpose(lambda op, g: [complex_op(promotion.dense(None, g), -g)])
for _op in (complex_op, real_op, imag_op):
    _op.batch(lambda op, *operands: op.again(*operands))


@wrapper
def complex(real: Any, imag: Any) -> Value:
    """`real + imag * 1j`, for two f32 or two f64 tensors, which broadcast."""
    parts = promote_and_broadcast(real, imag)
    are_numbers = all(x.twin for x in parts)
    return complex_op(*(convert(x, DType.float64) if are_numbers else x for x in parts))


@wrapper
def real(x: Any) -> Value:
    """The real part of each element."""
    z = promotion.as_value(x)
    made = producer(z, complex_op)
    return made.operands[0] if made else real_op(z) if z.dtype.is_complex() else z


@wrapper
def imag(x: Any) -> Value:
    """The imaginary part of each element, which for a real tensor is 0."""
    z = promotion.as_value(x)
    if made := producer(z, complex_op):
        return made.operands[1]
    return imag_op(z) if z.dtype.is_complex() else promotion.dense(None, z)


@wrapper
def conj(x: Any) -> Value:
    """The complex conjugate of each element. A real tensor is its own."""
    z = promotion.as_value(x)
    return complex_op(real(z), -imag(z)) if z.dtype.is_complex() else z


@wrapper
def angle(x: Any) -> Value:
    """The angle of each element from the positive real axis, from -pi to pi."""
    return atan2(imag(x), real(x))


def by_parts(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *zs: complex_op(function(*map(real, zs)), function(*map(imag, zs)))


def complex_product(times: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """Any product, from that of real tensors. A side that was real costs two of those, not four."""
    (p, q), (r, s) = (real(a), imag(a)), (real(b), imag(b))
    if splat_value(q) == 0:
        return complex_op(times(p, r), times(p, s))
    if splat_value(s) == 0:
        return complex_op(times(p, r), times(q, r))
    return complex_op(times(p, r) - times(q, s), times(p, s) + times(q, r))


for _each in (arithmetic.add, arithmetic.sub, arithmetic.negate, arithmetic.stop_gradient):
    _each.on_complex(by_parts(_each))
arithmetic.round.on_complex(by_parts(arithmetic.round))
arithmetic.mul.on_complex(lambda a, b: complex_product(arithmetic.mul, a, b))
where.on_complex(lambda condition, a, b: by_parts(lambda p, q: where(condition, p, q))(a, b))


@arithmetic.div.on_complex
def _(a: Value, b: Value) -> Value:
    """Smith's method, which squares nothing and so does not overflow on the way."""
    (p, q), (r, s) = (real(a), imag(a)), (real(b), imag(b))
    if splat_value(s) == 0:
        return complex_op(p / r, q / r)
    is_flat = abs(r) >= abs(s)
    large, small = where(is_flat, r, s), where(is_flat, s, r)
    ratio = where(large == 0, 0, small / large)
    p, q, size = where(is_flat, p, q), where(is_flat, q, p), large + small * ratio
    turned = (q - p * ratio) / size
    return complex_op((p + q * ratio) / size, where(is_flat, turned, -turned))


def _magnitude(z: Value) -> Value:
    """Its derivative at 0 is 0, as for a real number."""
    is_zero = z == 0
    return where(is_zero, 0, hypot(where(is_zero, 1, real(z)), imag(z)))


def _direction(z: Value) -> Value:
    is_large = abs(real(z)) > 1  # The magnitude itself may overflow.
    x, y = (where(is_large, part / 2, part) for part in (where(z == 0, 1, real(z)), imag(z)))
    return where(z == 0, 0, complex_op(x / hypot(x, y), y / hypot(x, y)))


def _converted(x: Value, dtype: DType) -> Value:
    if dtype is DType.bool:
        return x != 0
    if not dtype.is_complex():
        raise DTypeError(
            f"{dtype} has no place for the imaginary part of {x.type}", "Take ops.real of it."
        )
    first = convert(real(x), real_dtype(dtype))
    is_real = not x.dtype.is_complex()
    return complex_op(first, imag(first) if is_real else convert(imag(x), first.dtype))


_NOT_HOLOMORPHIC: dict[Any, Callable[..., Value]] = {
    arithmetic.abs: _magnitude,
    arithmetic.sign: _direction,
    arithmetic.cast: _converted,
    logic.equal: lambda a, b: (real(a) == real(b)) & (imag(a) == imag(b)),
    logic.not_equal: lambda a, b: (real(a) != real(b)) | (imag(a) != imag(b)),
    is_nan: lambda z: is_nan(real(z)) | is_nan(imag(z)),
    is_inf: lambda z: is_inf(real(z)) | is_inf(imag(z)),
    isfinite: lambda z: isfinite(real(z)) & isfinite(imag(z)),
}
for _each, _rule in _NOT_HOLOMORPHIC.items():
    _each.on_complex(_rule, holomorphic=False)
