"""Memory accesses through the `llvm` dialect's pointers, which CUDA and OpenCL share."""

from typing import Any

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.lowering.codegen.builder import Reg, Word, bytes_of
from opweave.lowering.gpu.targets.code import Code, Place

GLOBAL, SHARED = "!llvm.ptr<1>", "!llvm.ptr<3>"
ATOMICS = {"arith.addi": 1, "arith.maxsi": 7, "arith.addf": 11}  # LLVM's `AtomicBinOp`.
MONOTONIC = 2  # LLVM's `AtomicOrdering`.


class PointerCode(Code):
    """An i64 is an address in the device's memory, and an i32 one in the workgroup's."""

    def pointer(self, address: Reg) -> Reg:
        return address.to(SHARED if address.element == "i32" else GLOBAL, "llvm.inttoptr")

    def _load(self, place: Place, index: Word, fixed: int, word: str, lanes: int) -> Reg:
        pointer = self.pointer(self.address(place, index, fixed))
        return self.effect("llvm.load", [pointer], word, lanes, **_aligned(word, lanes))

    def _store(self, place: Place, index: Word, fixed: int, value: Reg) -> None:
        pointer = self.pointer(self.address(place, index, fixed))
        self.effect("llvm.store", [value, pointer], **_aligned(value.element, value.lanes))

    def atomic(self, how: str, address: Reg, value: Reg) -> None:
        self.effect(
            "llvm.atomicrmw",
            [self.pointer(address), value],
            value.element,
            bin_op=mlir.integer(ATOMICS[how]),
            ordering=mlir.integer(MONOTONIC),
            syncscope=ir.StringAttr.get("device"),
        )

    def field(self, struct: Reg, number: int, element: str) -> Reg:
        position = ir.DenseI64ArrayAttr.get([number])
        return self.effect("llvm.extractvalue", [struct], element, position=position)


def _aligned(word: str, lanes: int) -> dict[str, Any]:
    """Left unsaid, an i64 is taken to be aligned to 4 bytes, and is moved in halves."""
    return {"alignment": mlir.integer(bytes_of(word) * max(lanes, 1))}
