"""Kernels for Vulkan: their memory accesses, and arithmetic that its drivers leave loose."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.lowering.codegen.builder import Reg, Variable, Word, bytes_of, vector_of
from opweave.lowering.gpu.targets import spirv
from opweave.lowering.gpu.targets.code import Code, Place, bits_of, resize
from opweave.runtime.gpu.target import Target

_PUSH_CONSTANTS = 7  # MLIR's number for this storage class.
_ATOMICS = {
    "arith.addi": "spirv.AtomicIAdd",
    "arith.maxsi": "spirv.AtomicSMax",
    "arith.addf": "spirv.EXT.AtomicFAdd",
}
_ARITHMETIC = {
    "i8": "shaderInt8",
    "i16": "shaderInt16",
    "f16": "shaderFloat16",
    "f64": "shaderFloat64",
}
_STORAGE = {"i8": "storageBuffer8BitAccess", "i16": "storageBuffer16BitAccess"}


class _Variable(Variable):
    def get(self) -> Reg:
        return self.code.effect("spirv.Load", [self.slot], self.element)

    def set(self, value: Word) -> None:
        self.code.effect("spirv.Store", [self.slot, self.code.word(value, self.element)])


class VulkanCode(Code):
    """Tensors are reached by address, so no limit on bindings applies to them."""

    def __init__(self, module: Any, name: str, threads: int, target: Target) -> None:
        super().__init__(module, name, threads, target, [f"memref<3xi64, {_PUSH_CONSTANTS}>"])
        self.needs: set[str] = set()
        self._elements: set[str] = set()
        self._constants: set[Reg] = set()  # What the driver can compute while it compiles.
        numbers = (self.constant(i, "i32").to("index", "arith.index_cast") for i in range(3))
        self.parameters = [self.effect("memref.load", [self.args[0], i], "i64") for i in numbers]

    @staticmethod
    def images(module: Any, target: Target) -> Iterable[bytes]:
        spirv.to_spirv(module)
        return spirv.to_binaries(module)

    def _create(self, scope: Any, name: str, operands: Sequence[Reg], *rest: Any) -> Any:
        self._elements.add(self.carrier(rest[0]))
        return super()._create(scope, name, operands, *rest)

    def pure(
        self, name: str, element: str, lanes: int, operands: Sequence[Reg], **attributes: Any
    ) -> Reg:
        if name == "arith.extsi" and (operands[0].element, element) == ("i32", "i64"):
            # Mesa 22.3 miscompiles the comparison of such a result with a constant.
            return (operands[0] ^ 2**31).to("i64", "arith.extui") - 2**31
        if name == "arith.remsi":
            # MLIR lowers it by way of absolute values, and the lowest integer has none.
            return operands[0] - self.apply("arith.divsi", *operands) * operands[1]
        made = super().pure(name, element, lanes, operands, **attributes)
        if not (self.target.cuts_loops and self._constants.issuperset(operands)):
            return made
        if element in ("f32", "f64") and not lanes and (operands or _is_zero(attributes)):
            # Mesa's software driver folds x * 0, 0 / x and x / 0 whatever x is, so it must not
            # know that this is 0. No launch has 2 ** 62 rounds.
            bits = super().pure("arith.bitcast", f"i{element[1:]}", 0, [made])
            return (bits | resize(self.parameters[2] >> 62, bits.element)).to(
                element, "arith.bitcast"
            )
        self._constants.add(made)
        return made

    def address(self, place: Place, index: Word, fixed: int = 0) -> Reg:
        if isinstance(index, Reg) and index.element == "i32":  # It is never compared.
            index = super().pure("arith.extsi", "i64", 0, [index])
        return super().address(place, index, fixed)

    def finish(self) -> None:
        super().finish()
        self.needs |= {_ARITHMETIC[x] for x in self._elements & _ARITHMETIC.keys()}
        spirv.describe(self.unit, self.function, self.threads, self.needs, self.target)

    def variable(self, initial: Word, element: str = "i64", lanes: int = 0) -> Variable:
        element = initial.element if isinstance(initial, Reg) else element
        attributes = {"storage_class": mlir.attribute("#spirv.storage_class<Function>")}
        pointer, entry = f"!spirv.ptr<{element}, Function>", self.scopes[0]
        slot = self._create(entry, "spirv.Variable", [], pointer, 0, attributes)
        slot.handle.owner.move_before(entry.block.operations[0])
        made = _Variable(self, slot, element, 0)
        made.set(initial)
        return made

    def exchange(self, value: Reg, distance: int) -> Reg:
        self.needs.add(spirv.SHUFFLES)
        return super().exchange(value, distance)

    def _shared(self, element: str, count: int, start: int) -> Reg:
        name, stored = f"shared_{start}", _stored(element)
        kind = f"!spirv.ptr<!spirv.array<{count} x {stored}>, Workgroup>"
        attributes = {"sym_name": ir.StringAttr.get(name), "type": mlir.attribute(kind)}
        where = ir.InsertionPoint(self.function)
        ir.Operation.create("spirv.GlobalVariable", attributes=attributes, ip=where)
        self.shared_bytes = start + count * bytes_of(stored)
        return self.pure(
            "spirv.mlir.addressof", kind, 0, [], variable=ir.FlatSymbolRefAttr.get(name)
        )

    def slot(self, place: Place, index: Word) -> Reg:
        """A pointer to an element in shared memory."""
        kind = f"!spirv.ptr<{_stored(place.element)}, Workgroup>"
        return self.effect("spirv.AccessChain", [place.start, self.word(index, "i32")], kind)

    def load(self, place: Place, index: Word, fixed: int = 0, count: int = 1) -> list[Reg]:
        if not place.is_shared:
            loaded = super().load(place, index, fixed, count)
            # SPIRV-Cross would move a load by address to where it is used, even past a store.
            return [self.variable(x).get() if self.target.becomes_metal else x for x in loaded]
        slots = [self.slot(place, index + (fixed + i)) for i in range(count)]
        found = [self.effect("spirv.Load", [slot], _stored(place.element)) for slot in slots]
        return [x.to(place.element, "arith.trunci") for x in found]

    def store(self, place: Place, index: Word, fixed: int, values: Sequence[Reg]) -> None:
        if not place.is_shared:
            return super().store(place, index, fixed, values)
        for i, value in enumerate(values):
            stored = value.to(_stored(place.element), "arith.extui")
            self.effect("spirv.Store", [self.slot(place, index + (fixed + i)), stored])

    def _pointer(self, address: Reg, word: str, lanes: int = 0) -> Reg:
        self.needs |= {_STORAGE[word]} if word in _STORAGE else set()
        kind = f"!spirv.ptr<{vector_of(word, lanes)}, PhysicalStorageBuffer>"
        return self.effect("spirv.ConvertUToPtr", [address], kind)

    def _load(self, place: Place, index: Word, fixed: int, word: str, lanes: int) -> Reg:
        pointer = self._pointer(self.address(place, index, fixed), word, lanes)
        return self.effect("spirv.Load", [pointer], word, lanes, **_aligned(word, lanes))

    def _store(self, place: Place, index: Word, fixed: int, value: Reg) -> None:
        pointer = self._pointer(self.address(place, index, fixed), value.element, value.lanes)
        self.effect("spirv.Store", [pointer, value], **_aligned(value.element, value.lanes))

    def has_atomic(self, how: str, element: str) -> bool:
        has_floats = "shaderBufferFloat32AtomicAdd" in self.target.features
        return how in _ATOMICS and (element in ("i32", "i64") or (element == "f32" and has_floats))

    def _atomic(self, name: str, address: Reg, values: Sequence[Reg], *semantics: str) -> Reg:
        element = values[0].element
        self.needs |= {
            "i32": set(),
            "i64": {"shaderBufferInt64Atomics"},
            "f32": {"shaderBufferFloat32AtomicAdd"},
        }[element]
        attributes = dict.fromkeys(semantics, mlir.attribute("#spirv.memory_semantics<None>"))
        attributes["memory_scope"] = mlir.attribute("#spirv.scope<Device>")
        pointer = self._pointer(address, element)
        if self.target.becomes_metal:  # It takes an atomic only on a member of a variable's block.
            block = f"!spirv.ptr<!spirv.struct<({element} [0]), Block>, PhysicalStorageBuffer>"
            whole = self.variable(self.effect("spirv.ConvertUToPtr", [address], block))
            whole.slot.handle.owner.attributes["aliased_pointer"] = ir.UnitAttr.get()
            first = self.effect("spirv.Constant", [], "i32", value=mlir.integer(0, 32))
            pointer = self.effect("spirv.AccessChain", [whole.get(), first], pointer.element)
        return self.effect(name, [pointer, *values], element, **attributes)

    def atomic(self, how: str, address: Reg, value: Reg) -> None:
        self._atomic(_ATOMICS[how], address, [value], "semantics")

    def compare_exchange(self, address: Reg, expected: Reg, new: Reg) -> Reg:
        semantics = "equal_semantics", "unequal_semantics"
        return self._atomic("spirv.AtomicCompareExchange", address, [new, expected], *semantics)

    def math(self, name: str, *operands: Reg) -> Reg:
        x = operands[0]
        if self.carrier(x.element) != x.element:
            return self.apply(name, *operands)
        if name == "math.copysign":
            # Not as `(a & ~sign) | (b & sign)`: on AVX-512, Mesa 22.3 can invert the second mask.
            sign, bits = 1 << int(x.element[1:]) - 1, bits_of(x)
            differs = (bits ^ bits_of(operands[1])) < 0
            return self.select(differs, bits ^ sign, bits).to(x.element, "arith.bitcast")
        if name == "math.trunc":
            return self.math(
                "math.copysign", self.apply("math.floor", self.apply("math.absf", x)), x
            )
        if name == "math.roundeven" and x.element == "f64":
            # Mesa 22.3 leaves an f64 above 2 ** 24 as it is. From 2 ** 52 on, all are integers.
            size, limit = self.apply("math.absf", x), self.constant((1023 + 52) << 52, "f64")
            rounded = self.apply("arith.subf", self.apply("arith.addf", size, limit), limit)
            is_small = self.compare("arith.cmpf", "olt", size, limit)
            return self.math("math.copysign", self.select(is_small, rounded, size), x)
        if name == "math.fma" and not self.target.fuses_fma:
            return self._exact_fma(*operands)
        return self.apply(name, *operands)

    def _exact_fma(self, a: Reg, b: Reg, c: Reg) -> Reg:
        """Elementary functions rely on the low bits of a product."""
        if a.element == "f32" and self.target.has_doubles:
            a, b, c = (x.to("f64", "arith.extf") for x in (a, b, c))
            return self.apply("arith.addf", self.apply("arith.mulf", a, b), c).to(
                "f32", "arith.truncf"
            )
        add, subtract, multiply = (
            functools.partial(self.apply, f"arith.{name}f") for name in ("add", "sub", "mul")
        )

        def halves(x: Reg) -> tuple[Reg, Reg]:
            high = (bits_of(x) & -(2 ** (12 if x.element == "f32" else 27))).to(
                x.element, "arith.bitcast"
            )
            return high, subtract(x, high)

        # Dekker's product and Knuth's sum each give their own rounding error.
        product = multiply(a, b)
        error = self.apply("arith.negf", product)
        for x, y in itertools.product(halves(a), halves(b)):
            error = add(error, multiply(x, y))
        rounded = add(product, c)
        taken = subtract(rounded, product)
        error = add(add(subtract(product, subtract(rounded, taken)), subtract(c, taken)), error)
        is_exact = self.compare("arith.cmpf", "ueq", error, self.constant(0, a.element))
        return self.select(is_exact, rounded, add(rounded, error))


def _is_zero(attributes: Mapping[str, Any]) -> bool:
    return "value" in attributes and ir.FloatAttr(attributes["value"]).value == 0


def _stored(element: str) -> str:
    """Not every driver can keep narrow integers in shared memory."""
    return "i32" if element in ("i8", "i16") else element


def _aligned(word: str, lanes: int) -> dict[str, Any]:
    return {
        "memory_access": mlir.attribute("#spirv.memory_access<Aligned>"),
        "alignment": mlir.integer(bytes_of(word) * max(lanes, 1), 32),
    }
