"""How scalar types, constants and comparisons are spelled in MLIR, where integers have no sign."""

import functools
from typing import Any

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.dtypes import DType

PREDICATES = {
    "arith.cmpi": ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"],
    "arith.cmpf": "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true".split(),
}


def signless(dtype: DType) -> DType:
    return DType(f"i{dtype.bits}") if dtype.is_unsigned_integral() else dtype


def spelling(dtype: DType) -> str:
    return "i1" if dtype is DType.bool else signless(dtype).value


@functools.lru_cache(maxsize=4096)
def constant_attribute(bits: int, type_: str) -> Any:
    """A constant by its bits, so that every NaN and -0.0 survives."""
    if type_ == "i1":
        return ir.BoolAttr.get(bool(bits))
    return ir.Attribute.parse(f"0x{bits:X} : {type_}")


def predicate_attribute(op: str, name: str) -> Any:
    return mlir.integer(PREDICATES[op].index(name))
