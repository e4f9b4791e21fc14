"""How dtypes travel in registers, and the arithmetic that every back end writes the same way."""

from opweave.dialect import mlir
from opweave.dialect.text.scalars import spelling
from opweave.dtypes import DType
from opweave.lowering.codegen.builder import Builder, Reg


def register_type(dtype: DType) -> str:
    """Halves are only ever moved or converted, so they travel as their bits."""
    return "i16" if dtype.is_half() else spelling(dtype)


def memory_type(dtype: DType) -> str:
    return "i8" if dtype is DType.bool else register_type(dtype)


def combine(how: str, total: Reg, value: Reg) -> Reg:
    """One step of a reduction."""
    code = total.code
    if how not in ("arith.maximumf", "arith.minimumf"):
        return code.apply(how, total, value)
    # The op itself also orders -0.0 and 0.0, which costs several more instructions.
    keeps = code.compare("arith.cmpf", "ogt" if how == "arith.maximumf" else "olt", total, value)
    return code.select(
        code.compare("arith.cmpf", "uno", total, total), total, code.select(keeps, total, value)
    )


def floor_divide(dividend: Reg, divisor: Reg | int) -> Reg:
    """For a positive divisor. Rounding down is ~(~a // b) for a negative a."""
    flip = (dividend < 0).to(dividend.element, "arith.extsi")
    return ((flip ^ dividend) // divisor) ^ flip


class Arithmetic(Builder):
    """A function that computes with floats. A target overrides what it does otherwise."""

    def from_half(self, bits: Reg, dtype: DType) -> Reg:
        if dtype is DType.float16:
            return bits.to("f16", "arith.bitcast").to("f32", "arith.extf")
        return (bits.to("i32", "arith.extui") << 16).to("f32", "arith.bitcast")

    def to_half(self, x: Reg, dtype: DType) -> Reg:
        if dtype is DType.float16:
            return x.to("f16", "arith.truncf").to("i16", "arith.bitcast")
        bits = x.to("i32", "arith.bitcast")
        rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
        is_nan = self.compare("arith.cmpf", "uno", x, x)
        return self.select(is_nan, (bits >> 16) | 0x40, rounded).to("i16", "arith.trunci")

    def multiply_add(self, a: Reg, b: Reg, total: Reg) -> Reg:
        """A step of a sum of products, which may round once or twice."""
        return self.apply("math.fma", a, b, total) if total.element[0] == "f" else a * b + total

    def math(self, name: str, *operands: Reg) -> Reg:
        """An op of the `math` dialect, with its exact meaning."""
        return self.apply(name, *operands)

    def any_lane(self, mask: Reg) -> Reg:
        if not mask.lanes:
            return mask
        kind = mlir.attribute("#vector.kind<or>")
        return self.pure("vector.reduction", "i1", 0, [mask], kind=kind)
