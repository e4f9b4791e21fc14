"""Divides vectors of integers, for which CPUs have no instruction, as f64s where that is exact."""

from opweave.lowering.codegen.builder import Reg
from opweave.lowering.cpu.codegen.code import Code
from opweave.runtime.cpu.machine import Machine

DIVISIONS = ("arith.divsi", "arith.remsi")
EXACT = 2**51  # Below it, no quotient is near enough to an integer to be rounded to it.


def divide(code: Code, machine: Machine, name: str, a: Reg, b: Reg, is_fixed: bool) -> Reg:
    """LLVM does well enough with a fixed divisor of 32 bits, for which it multiplies."""

    def by_floats() -> Reg:
        ratio = code.apply("arith.divf", *(x.to("f64", "arith.sitofp") for x in (a, b)))
        quotient = ratio.to(a.element, "arith.fptosi")
        return quotient if name == "arith.divsi" else a - quotient * b

    if a.element == "i32" and not is_fixed:
        return by_floats()
    if a.element != "i64" or not machine.has_masks:
        return code.apply(name, a, b)
    result = code.variable(0, "i64", max(a.lanes, b.lanes))
    with code.when(code.any_lane((a >= EXACT) | (a <= -EXACT))) as otherwise:
        result.set(code.apply(name, a, b))
    with otherwise():
        result.set(by_floats())
    return result.get()
