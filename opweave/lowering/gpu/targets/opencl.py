"""Kernels for OpenCL 1.2, which may reach only the buffers that are their arguments."""

from collections.abc import Iterable, Sequence
from typing import Any

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.lowering.codegen.builder import Reg, Word
from opweave.lowering.gpu.targets import opencl_c
from opweave.lowering.gpu.targets.code import Place
from opweave.lowering.gpu.targets.pointers import GLOBAL, MONOTONIC, PointerCode
from opweave.runtime.gpu.target import OFFSET_BITS, WIDEST, Target


class OpenClCode(PointerCode):
    def __init__(self, module: Any, name: str, threads: int, target: Target) -> None:
        super().__init__(module, name, threads, target, ["i64"] * 3)
        record, status, turn = self.args
        self.parameters = [self.located(record), self.located(status), turn]

    @staticmethod
    def images(module: Any, target: Target) -> Iterable[bytes]:
        return [opencl_c.source(unit).encode() for unit in module.body.operations]

    def located(self, address: Reg) -> Reg:
        """Adds an argument for the address's buffer."""
        entry = self.scopes[0]
        handle = entry.block.add_argument(mlir.type_(GLOBAL), self.function.location)
        kind = ir.FunctionType.get([x.type for x in entry.block.arguments], [])
        self.function.attributes["function_type"] = ir.TypeAttr.get(kind)
        start = Reg(self, handle, GLOBAL, 0, entry).to("i64", "llvm.ptrtoint")
        return start + (address & (1 << OFFSET_BITS) - 1)

    def guarded(self, place: Place, guard: Reg) -> Place:
        """The record is read instead. Another thread may be writing the tensor's first element."""
        if place.is_shared:
            return place
        return Place(self.select(guard, place.start, self.parameters[0] & -WIDEST), place.element)

    def _shared(self, element: str, count: int, start: int) -> Reg:
        kind = f"memref<{count}x{element}, #gpu.address_space<workgroup>>"
        attributes = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, 0])}
        made: Reg = self._create(self.scopes[0], "memref.alloca", [], kind, 0, attributes)
        return made

    def _slot(self, place: Place, index: Word) -> list[Reg]:
        return [place.start, self.word(index, "i32").to("index", "arith.index_cast")]

    def load(self, place: Place, index: Word, fixed: int = 0, count: int = 1) -> list[Reg]:
        if not place.is_shared:
            return super().load(place, index, fixed, count)
        slots = (self._slot(place, index + (fixed + i)) for i in range(count))
        return [self.effect("memref.load", slot, place.element) for slot in slots]

    def store(self, place: Place, index: Word, fixed: int, values: Sequence[Reg]) -> None:
        if not place.is_shared:
            return super().store(place, index, fixed, values)
        for i, value in enumerate(values):
            self.effect("memref.store", [value, *self._slot(place, index + (fixed + i))])

    def has_atomic(self, how: str, element: str) -> bool:
        return how in ("arith.addi", "arith.maxsi") and element in ("i32", "i64")

    def compare_exchange(self, address: Reg, expected: Reg, new: Reg) -> Reg:
        orders = dict.fromkeys(("success_ordering", "failure_ordering"), mlir.integer(MONOTONIC))
        pair = f"!llvm.struct<({new.element}, i1)>"
        made = self.effect("llvm.cmpxchg", [self.pointer(address), expected, new], pair, **orders)
        return self.field(made, 0, new.element)
