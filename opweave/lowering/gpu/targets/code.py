"""One `gpu.func` under construction. The APIs differ in how they reach memory."""

import abc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, overload

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.dialect.text.scalars import PREDICATES
from opweave.dtypes import DType
from opweave.lowering.codegen.arithmetic import Arithmetic
from opweave.lowering.codegen.builder import Reg, Word, bytes_of
from opweave.lowering.gpu.targets import doubles
from opweave.runtime.gpu.target import WIDEST, Target


@dataclass(frozen=True, eq=False)
class Place:
    """An array: at an i64 address in the device's memory, or in the workgroup's."""

    start: Reg
    element: str
    is_shared: bool = False


@overload
def resize(value: Reg, element: str) -> Reg: ...
@overload
def resize(value: Word, element: str) -> Word: ...
def resize(value: Word, element: str) -> Word:
    """A signed integer in another width."""
    if isinstance(value, int):
        return value
    grows = int(element[1:]) > int(value.element[1:])
    return value.to(element, "arith.extsi" if grows else "arith.trunci")


def bits_of(value: Reg) -> Reg:
    return value.to(f"i{value.element[1:]}", "arith.bitcast")


class Code(Arithmetic, abc.ABC):
    """A function in a `gpu.module` of its own. It takes three i64 `parameters`."""

    parameters: list[Reg]

    def __init__(
        self, module: Any, name: str, threads: int, target: Target, inputs: Sequence[str]
    ) -> None:
        mlir.load_gpu_dialects()
        self.target, self.threads, self.shared_bytes = target, threads, 0
        symbol, types = ir.StringAttr.get(name), [*map(mlir.type_, inputs)]
        self.unit = ir.Operation.create(
            "gpu.module",
            attributes={"sym_name": symbol},
            regions=1,
            ip=ir.InsertionPoint(module.body),
        )
        attributes = {
            "sym_name": symbol,
            "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
            "kernel": ir.UnitAttr.get(),
            "known_block_size": ir.DenseI32ArrayAttr.get([threads, 1, 1]),
        }
        where = ir.InsertionPoint(self.unit.regions[0].blocks.append())
        self.function = ir.Operation.create("gpu.func", attributes=attributes, regions=1, ip=where)
        super().__init__(self.function.regions[0].blocks.append(*types))

    @staticmethod
    @abc.abstractmethod
    def images(module: Any, target: Target) -> Iterable[bytes]:
        """What the driver loads for each `gpu.module`. Another thread may draw them."""

    def carrier(self, kind: str) -> str:
        """A type as the device has it. Without f64, such values travel as their bits."""
        return kind if self.target.has_doubles else kind.replace("f64", "i64")

    def _create(self, scope: Any, name: str, operands: Sequence[Reg], *rest: Any) -> Any:
        if made := super()._create(scope, name, operands, self.carrier(rest[0]), *rest[1:]):
            made.element = rest[0]
        return made

    def stack(self, count: Word, element: str = "i64", alignment: int = 8) -> Reg:
        return super().stack(count, self.carrier(element), alignment)

    def constant(self, bits: int, element: str = "i64", lanes: int = 0) -> Reg:
        return super().constant(bits, self.carrier(element), lanes).to(element, "arith.bitcast")

    def pure(
        self, name: str, element: str, lanes: int, operands: Sequence[Reg], **attributes: Any
    ) -> Reg:
        if not self.target.has_doubles and "f64" in (element, *(x.element for x in operands)):
            if name == "arith.bitcast":
                return Reg(self, operands[0].handle, element, lanes, operands[0].scope)
            words = [bits_of(x) if x.element == "f64" else x for x in operands]
            if name == "arith.cmpf":
                return doubles.compare(PREDICATES[name][attributes["predicate"].value], *words)
            if name in doubles.OPS:
                found = resize(doubles.OPS[name](*words), f"i{element[1:]}")
                return found.to(element, "arith.bitcast")
        return super().pure(name, element, lanes, operands, **attributes)

    def located(self, address: Reg) -> Reg:
        """Where an address that the runtime gave out is, for this function."""
        return address

    def guarded(self, place: Place, guard: Reg) -> Place:
        """Where to read, if the value is used only while `guard` holds and the index is else 0."""
        return place

    def favour_registers(self) -> None:
        """Lets the driver run fewer workgroups at once, if that saves it from spilling."""

    def finish(self) -> None:
        self.effect("gpu.return", [])

    def position(self, name: str) -> Reg:
        """`thread_id`, `block_id` or `grid_dim`."""
        found = self.pure(f"gpu.{name}", "index", 0, [], dimension=mlir.attribute("#gpu<dim x>"))
        return found.to("i32", "arith.index_cast")

    def barrier(self) -> None:
        self.effect("gpu.barrier", [])

    def exchange(self, value: Reg, distance: int) -> Reg:
        """The value of the thread of this subgroup whose number differs by the bits `distance`."""
        if value.element in ("i64", "f64"):
            bits = bits_of(value)
            low, high = (
                self.exchange(resize(part, "i32"), distance).to("i64", "arith.extui")
                for part in (bits, bits >> 32)
            )
            return (low | (high << 32)).to(value.element, "arith.bitcast")
        if value.element not in ("i32", "f32"):
            return resize(self.exchange(resize(value, "i32"), distance), value.element)
        operands = [value, *(self.constant(x, "i32") for x in (distance, self.target.subgroup))]
        op = ir.Operation.create(
            "gpu.shuffle",
            [mlir.type_(value.element), mlir.type_("i1")],
            [x.handle for x in operands],
            {"mode": mlir.attribute("#gpu<shuffle_mode xor>")},
            ip=self.scopes[-1].where,
        )
        return Reg(self, op.results[0], value.element, 0, self.scopes[-1])

    def address(self, place: Place, index: Word, fixed: int = 0) -> Reg:
        """Of an element in the device's memory. `fixed` comes last, to join the instruction."""
        size = bytes_of(place.element)
        return place.start + resize(index, "i64") * size + fixed * size

    def load(self, place: Place, index: Word, fixed: int = 0, count: int = 1) -> list[Reg]:
        """`count` elements from `index + fixed`, which is a multiple of `count`."""
        word, lanes, packed = _words(place.element, count)
        loaded = self._load(place, index, fixed, word, lanes)
        words = [self.lane(loaded, i) for i in range(lanes)] if lanes else [loaded]
        if packed == 1:
            return words
        shifts = [8 * bytes_of(place.element) * i for i in range(packed)]
        return [resize(x >> shift, place.element) for x in words for shift in shifts]

    def store(self, place: Place, index: Word, fixed: int, values: Sequence[Reg]) -> None:
        word, lanes, packed = _words(place.element, len(values))
        words = [x.to(word, "arith.extui") for x in values[::packed]]
        for i in range(1, packed):
            shift = 8 * bytes_of(place.element) * i
            parts = (x.to(word, "arith.extui") << shift for x in values[i::packed])
            words = [x | part for x, part in zip(words, parts, strict=True)]
        whole = self.pure("vector.from_elements", word, lanes, words) if lanes else words[0]
        self._store(place, index, fixed, whole)

    def shared(self, element: str, count: int, alignment: int = WIDEST) -> Place:
        """An array that the workgroup shares."""
        start = -(-self.shared_bytes // alignment) * alignment
        self.shared_bytes = start + count * bytes_of(element)
        return Place(self._shared(self.carrier(element), count, start), element, is_shared=True)

    # Drivers may flush f16's subnormals and round toward zero, so these convert by hand.
    def from_half(self, bits: Reg, dtype: DType) -> Reg:
        if dtype is DType.bfloat16:
            return super().from_half(bits, dtype)
        wide = bits.to("i32", "arith.extui")
        size, unit = wide & 0x7FFF, self.constant(0x33800000, "f32")  # 2 ** -24
        tiny = bits_of(self.apply("arith.mulf", size.to("f32", "arith.sitofp"), unit))
        bias = self.select(size >= 0x7C00, self.constant(224 << 23, "i32"), 112 << 23)
        found = self.select(size < 0x400, tiny, (size << 13) + bias)
        return (found | ((wide & 0x8000) << 16)).to("f32", "arith.bitcast")

    def to_half(self, x: Reg, dtype: DType) -> Reg:
        if dtype is DType.bfloat16:
            return super().to_half(x, dtype)
        size, half = bits_of(x) & 0x7FFFFFFF, 0x3F000000  # Adding 0.5 rounds to units of 2 ** -24.
        tiny = self.apply("arith.addf", size.to("f32", "arith.bitcast"), self.constant(half, "f32"))
        normal = (size - (112 << 23) + ((size >> 13) & 1) + 0xFFF) >> 13
        found = self.select(size < 113 << 23, bits_of(tiny) - half, self.minimum(normal, 0x7C00))
        found = self.select(size > 0x7F800000, 0x7E00, found)
        return resize(found | ((bits_of(x) >> 16) & 0x8000), "i16")

    @abc.abstractmethod
    def has_atomic(self, how: str, element: str) -> bool: ...

    @abc.abstractmethod
    def atomic(self, how: str, address: Reg, value: Reg) -> None:
        """Combines `value` into memory by `arith.addf`, `arith.addi` or `arith.maxsi`."""

    @abc.abstractmethod
    def compare_exchange(self, address: Reg, expected: Reg, new: Reg) -> Reg:
        """Stores `new` if the word holds `expected`, and gives what it held."""

    @abc.abstractmethod
    def _shared(self, element: str, count: int, start: int) -> Reg: ...

    @abc.abstractmethod
    def _load(self, place: Place, index: Word, fixed: int, word: str, lanes: int) -> Reg: ...

    @abc.abstractmethod
    def _store(self, place: Place, index: Word, fixed: int, value: Reg) -> None: ...


def _words(element: str, count: int) -> tuple[str, int, int]:
    """How an access travels: its words' type, their lanes, and the elements in each."""
    size = bytes_of(element)
    packed = min(count, max(4 // size, 1))
    lanes = count // packed
    return f"i{8 * size * packed}" if packed > 1 else element, lanes * (lanes > 1), packed
