"""The associative operations by which reductions, scans and scatters combine elements."""

import enum

from opweave.dtypes import COMPLEX, INTEGERS, NUMBERS, DType, extremes


class Combiner(enum.Enum):
    """Each is also commutative, so a schedule may combine elements in any order."""

    ADD = "add"
    MUL = "mul"
    MAX = "max"
    MIN = "min"
    AND = "and"
    OR = "or"
    XOR = "xor"

    @property
    def dtypes(self) -> frozenset[DType]:
        if self is Combiner.ADD:
            return NUMBERS | COMPLEX
        return INTEGERS if self in (Combiner.AND, Combiner.OR, Combiner.XOR) else NUMBERS

    def neutral(self, dtype: DType) -> float:
        """The value that changes nothing, which is also the combination of no elements."""
        if self is Combiner.AND:
            return -1 if dtype.is_signed_integral() else extremes(dtype)[1]
        if self in (Combiner.MAX, Combiner.MIN):
            return extremes(dtype)[self is Combiner.MIN]
        return int(self is Combiner.MUL)

    def instruction(self, dtype: DType) -> str:
        """The `arith` op that does it. For floats, NaN wins a maximum or a minimum."""
        if self not in (Combiner.MAX, Combiner.MIN):
            return f"arith.{self.value}{'f' if dtype.is_float() else 'i'}"
        if dtype is DType.bool:
            return "arith.ori" if self is Combiner.MAX else "arith.andi"
        kind = "imumf" if dtype.is_float() else "si" if dtype.is_signed_integral() else "ui"
        return f"arith.{self.value}{kind}"
