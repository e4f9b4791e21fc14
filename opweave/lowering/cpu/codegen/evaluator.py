"""Evaluates scalars at a point of the loops, a vector at a time, with masks and gathers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Computed, Loop, Memory, Scalar
from opweave.dims import Atom, Clamp, Quotient, Size
from opweave.dtypes import DType
from opweave.kernel.loops import stride
from opweave.lowering.codegen.arithmetic import register_type
from opweave.lowering.codegen.builder import Reg, Word, total
from opweave.lowering.codegen.evaluator import BaseEvaluator, terms_of
from opweave.lowering.cpu.codegen.code import Code
from opweave.lowering.cpu.codegen.dots import dot
from opweave.runtime.cpu.machine import Machine

_TRUNCATED = ("i8", "i16", "i32")  # How narrow integers, booleans, f16 and bf16 are stored.


@dataclass(frozen=True)
class Place:
    """Where a tensor is. A temporary has one `offset`, in the loops, for all its accesses."""

    pointer: Reg
    element: str
    offset: Size | None = None
    is_input: bool = False
    padded: bool = False  # Whether whole vectors may be accessed, beyond the last lane.
    spare: Reg | None = None  # If it may be empty, what a load reads where its guard is false.


@dataclass(frozen=True)
class Lanes:
    loop: Loop | None = None
    width: int = 0
    mask: Reg | None = None


class Evaluator(BaseEvaluator[Code]):
    """`values` holds the sizes and the loop indices. The vector loop's is its first lane's."""

    def __init__(
        self,
        code: Code,
        values: Mapping[Atom, Word],
        places: Mapping[Memory | Scalar, Place] | None = None,
        lanes: Lanes = Lanes(),
        held: Mapping[Memory, Reg] | None = None,
        machine: Machine | None = None,
    ) -> None:
        super().__init__(code)
        self.values, self.places, self.lanes, self.machine = values, places or {}, lanes, machine
        self.held = dict(held or {})  # Temporaries that are in registers.

    def _moves(self, size: Size) -> bool:
        return self.lanes.loop in scalar.loops_in(size)

    def _terms(self, size: Size, by_lane: bool) -> list[Word]:
        return terms_of(size, lambda atom: self._atom(atom, by_lane))

    def index(self, size: Size, by_lane: bool = False) -> Word:
        """The value for the first lane or, `by_lane`, a vector if the lanes differ."""
        return size if isinstance(size, int) else total(self._terms(size, by_lane))

    def _atom(self, atom: Atom, by_lane: bool) -> Word:
        if isinstance(atom, Computed):
            return self.scalar(atom.scalar)
        if isinstance(atom, Clamp | Quotient):
            return self.compound(atom, lambda size: self.index(size, by_lane), "i64")  # type: ignore[no-any-return]
        if by_lane and atom is self.lanes.loop:
            return self.code.lane_numbers("i64", self.lanes.width) + self.values[atom]
        return self.values[atom]

    def position(self, size: Size) -> Reg:
        return self.code.word(self.index(size, by_lane=True))

    def lanes_of(self, node: Scalar) -> int:
        return self.lanes.width if self.lanes.loop in node.loops else 0

    def compute(self, node: Scalar) -> Reg:
        code = self.code
        if node.op.startswith("dot"):
            assert self.machine is not None
            so_far, unsigned, signed = self.operands(node)
            return dot(code, self.machine, so_far, unsigned, signed, node.op.endswith("small"))
        is_test = node.op == "nonnegative" and self.lanes.loop
        step = stride(node.indices[0], self.lanes.loop) if is_test else None
        if not isinstance(step, int) or not 0 < abs(step) < 2**20:
            return super().compute(node)
        # Lanes are close together, so the comparison fits in 32 bits.
        first = code.word(code.maximum(code.minimum(self.index(node.indices[0]), 2**30), -(2**30)))
        return code.lane_numbers("i32", self.lanes.width, -step) <= first.to("i32", "arith.trunci")

    def pointer(self, place: Place, offset: Size) -> Reg:
        """The address of the first lane, or of each if they are not consecutive."""
        by_lane = self.lanes.loop is not None and stride(offset, self.lanes.loop) not in (0, 1)
        terms, pointer = self._terms(offset, by_lane), place.pointer
        deepest = max((t.scope.depth for t in terms if isinstance(t, Reg)), default=0)
        outer = [t for t in terms if isinstance(t, Reg) and t.scope.depth < deepest and not t.lanes]
        inner = [t for t in terms if isinstance(t, Reg) and (t.scope.depth == deepest or t.lanes)]
        fixed = [t for t in terms if isinstance(t, int)]
        for part in (outer + fixed, inner) if by_lane else (outer, inner, fixed):
            pointer = self.code.offset(pointer, total(part), place.element)
        return pointer

    def read(self, place: Place, offset: Size, guard: Reg | None = None) -> Reg:
        code, pointer = self.code, self.pointer(place, offset)
        if not self._moves(offset):
            if guard:
                is_needed = code.any_lane(self._masked(guard))
                pointer = code.select(is_needed, pointer, place.spare or place.pointer)
            return code.load(pointer, place.element, constant=place.is_input)
        mask = self._masked(guard) if guard else None if place.padded else self.lanes.mask
        mask = mask and code.spread(mask, self.lanes.width)
        if mask and guard and self.machine and self.machine.lanes == 8:
            # For AVX2, LLVM 22 may load a whole register once it finds all its lanes masked off.
            mask = code.opaque(mask)
        return code.load(pointer, place.element, self.lanes.width, mask, constant=place.is_input)

    def _masked(self, guard: Reg) -> Reg:
        return guard & self.lanes.mask if self.lanes.mask else guard

    def load(self, node: Scalar) -> Reg:
        if node.detail in self.held:
            return self.held[node.detail]
        place = self.places.get(node) or self.places[node.detail]  # A load may have been staged.
        offset = node.indices[0] if place.offset is None else place.offset
        value = self.read(place, offset, self.known[node.args[0]] if node.args else None)
        if node.dtype is DType.bool:
            return value.ne(0)
        return value.to(register_type(node.dtype), "arith.truncf")  # Long sums are kept in f64.

    def write(self, place: Place, offset: Size, value: Reg) -> None:
        value = value.to(place.element, "arith.extui" if value.element == "i1" else "arith.extf")
        if self._moves(offset):
            mask = None if place.padded else self.lanes.mask
            if mask and self.machine and self.machine.has_masks and place.element in _TRUNCATED:
                # LLVM 22 makes a scalar store of one with a single lane, and if the value was
                # truncated from wider integers it stores the wide one, over what comes next.
                mask = self.code.opaque(mask)
            self.code.store(
                self.code.spread(value, self.lanes.width), self.pointer(place, offset), mask
            )
        else:
            self.code.store(value, self.pointer(place, offset))

    def fails(self, holds: Scalar) -> Reg:
        """Whether a check fails in any lane."""
        return self.code.any_lane(self._masked(~self.scalar(holds)))
