"""One `gpu.func` under construction. The two targets differ in how they reach memory."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.lowering.codegen.arithmetic import Arithmetic
from opweave.lowering.codegen.builder import Reg, Word, bytes_of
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
        return Place(self._shared(element, count, start), element, is_shared=True)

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
