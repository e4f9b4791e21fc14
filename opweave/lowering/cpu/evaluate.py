"""Evaluates scalar expressions and indices at a point of the loops, a vector at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass

from opweave import dims
from opweave.dialect import scalar
from opweave.dialect.scalar import Computed, Loop, Memory, Scalar
from opweave.dims import Atom, Clamp, Quotient, Size
from opweave.dtypes import DType
from opweave.lowering.arithmetic import floor_divide, from_half, register_type, to_half
from opweave.lowering.builder import Reg, Word, total
from opweave.lowering.cpu.code import Code
from opweave.lowering.cpu.dots import dot
from opweave.lowering.loops import stride
from opweave.runtime.machine import Machine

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


class Evaluator:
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
        self.machine = machine
        self.code, self.values, self.places, self.lanes = code, values, places or {}, lanes
        self.held = dict(held or {})  # Temporaries that are in registers.
        self.known: dict[Scalar, Reg] = {}

    def _moves(self, size: Size) -> bool:
        return self.lanes.loop in scalar.loops_in(size)

    def _terms(self, size: Size, by_lane: bool) -> list[Word]:
        return [
            functools.reduce(
                operator.mul, [self._atom(atom, by_lane) for atom in monomial], coefficient
            )
            for monomial, coefficient in dims.ordered_terms(size)
        ]

    def index(self, size: Size, by_lane: bool = False) -> Word:
        """The value for the first lane or, `by_lane`, a vector if the lanes differ."""
        return size if isinstance(size, int) else total(self._terms(size, by_lane))

    def _atom(self, atom: Atom, by_lane: bool) -> Word:
        code = self.code
        if isinstance(atom, Computed):
            return self.scalar(atom.scalar)
        if isinstance(atom, Clamp):
            return code.maximum(self.index(atom.value, by_lane), 0)  # type: ignore[no-any-return]
        if isinstance(atom, Quotient):
            dividend, divisor = (
                self.index(atom.dividend, by_lane),
                code.maximum(self.index(atom.divisor), 1),
            )
            if atom.nonnegative or (isinstance(dividend, int) and isinstance(divisor, int)):
                return dividend // divisor  # type: ignore[no-any-return]
            return floor_divide(code.word(dividend), divisor)
        if by_lane and atom is self.lanes.loop:
            return code.lane_numbers("i64", self.lanes.width) + self.values[atom]
        return self.values[atom]

    def scalar(self, root: Scalar) -> Reg:
        def eager(node: Scalar) -> tuple[Scalar, ...]:
            return (
                ()
                if node in self.known
                else node.args[::2]
                if node.op == "rarely"
                else node.children
            )

        for node in scalar.walk([root], eager):
            if node not in self.known:
                self.known[node] = self._node(node)
        return self.known[root]

    def _node(self, node: Scalar) -> Reg:
        code, element = self.code, register_type(node.dtype)
        if node.op == "constant":
            return code.constant(node.detail, element)
        if node.op == "index":
            return code.word(self.index(node.indices[0], by_lane=True))
        if node.op == "nonnegative":
            return self._nonnegative(node.indices[0])
        if node.op == "load":
            return self._load(node)
        if node.op == "rarely":
            return self._rarely(*node.args)
        lanes = max(self.known[arg].lanes for arg in node.args)
        args = [
            code.constant(arg.detail, register_type(arg.dtype), lanes)
            if arg.op == "constant"
            else self.known[arg]
            for arg in node.args
        ]
        if node.op.startswith("ow.kernel_dot"):
            assert self.machine is not None
            total_, unsigned, signed = args
            return dot(code, self.machine, total_, unsigned, signed, node.op.endswith("small"))
        if node.detail:
            return code.compare(node.op, node.detail, *args)
        if node.op == "arith.extf" and node.args[0].dtype.is_half():
            return from_half(args[0], node.args[0].dtype)
        if node.op == "arith.truncf" and node.dtype.is_half():
            return to_half(args[0], node.dtype)
        if node.op == "arith.bitcast":
            return args[0].to(element, node.op)
        return code.apply(node.op, *args, element=element)

    def _nonnegative(self, size: Size) -> Reg:
        code, step = self.code, stride(size, self.lanes.loop) if self.lanes.loop else 0
        if not isinstance(step, int) or not 0 < abs(step) < 2**20:
            return code.word(self.index(size, by_lane=True)) >= 0
        # Lanes are close together, so the comparison fits in 32 bits.
        first = code.word(code.maximum(code.minimum(self.index(size), 2**30), -(2**30)))
        return code.lane_numbers("i32", self.lanes.width, -step) <= first.to("i32", "arith.trunci")

    def _rarely(self, condition: Scalar, slow: Scalar, fast: Scalar) -> Reg:
        code, needed, usual = self.code, self.known[condition], self.known[fast]
        result = code.variable(
            usual, lanes=self.lanes.width if self.lanes.loop in slow.loops | condition.loops else 0
        )
        with code.when(code.any_lane(needed)):
            outside = dict(self.known)
            result.set(code.select(needed, self.scalar(slow), usual))
            self.known = outside
        return result.get()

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

    def _load(self, node: Scalar) -> Reg:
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
