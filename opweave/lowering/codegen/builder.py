"""A builder of low-level functions in `scf`, `arith` and `vector` ops, for every back end.

A pure op is placed as far out of the open loops as its operands allow, and is made only once.
Python integers are i64 constants that fold. Mutable variables are stack slots, which LLVM turns
into registers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.dialect.text.scalars import constant_attribute, predicate_attribute

POINTER = "!llvm.ptr"
Word: TypeAlias = "Reg | int"


def vector_of(element: str, lanes: int) -> str:
    return f"vector<{lanes}x{element}>" if lanes else element


def bytes_of(element: str) -> int:
    return 8 if element == POINTER else int(element[1:]) // 8


def intrinsic_attributes(name: str, operands: Sequence[Reg]) -> dict[str, Any]:
    """Those of an `llvm.call_intrinsic` without operand bundles."""
    return {
        "intrin": ir.StringAttr.get(name),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
    }


@dataclass(eq=False)
class _Scope:
    block: Any
    where: Any  # The end of the block, or while an inner scope is open, just before it.
    depth: int
    floor: int  # The depth that ops cannot be lifted beyond, because this code may not run.
    is_open: bool = True


def _arithmetic(name: str, swap: bool = False) -> Callable[[Reg, Word], Reg]:
    def method(self: Reg, other: Word) -> Reg:
        if isinstance(other, int) and not swap and other == _NEUTRAL.get(name):
            return self
        a, b = self, self.code.like(other, self)
        return self.code.apply(f"arith.{name}", *((b, a) if swap else (a, b)))

    return method


def _comparison(name: str) -> Callable[[Reg, Word], Reg]:
    return lambda self, other: self.code.compare(
        "arith.cmpi", name, self, self.code.like(other, self)
    )


_NEUTRAL = {"addi": 0, "subi": 0, "muli": 1, "divui": 1, "shrui": 0}


class Reg:
    """An SSA value. The operators are for integers; `//` and `%` are unsigned."""

    __slots__ = ("code", "element", "handle", "lanes", "scope")

    def __init__(self, code: Builder, handle: Any, element: str, lanes: int, scope: _Scope) -> None:
        self.code, self.handle, self.scope = code, handle, scope
        self.element, self.lanes = element, lanes  # No lanes means a scalar.

    __add__ = __radd__ = _arithmetic("addi")
    __mul__ = __rmul__ = _arithmetic("muli")
    __sub__, __rsub__ = _arithmetic("subi"), _arithmetic("subi", True)
    __floordiv__, __rfloordiv__ = _arithmetic("divui"), _arithmetic("divui", True)
    __mod__, __rmod__ = _arithmetic("remui"), _arithmetic("remui", True)
    __and__, __or__, __xor__ = _arithmetic("andi"), _arithmetic("ori"), _arithmetic("xori")
    __lshift__, __rlshift__ = _arithmetic("shli"), _arithmetic("shli", True)
    __rshift__ = _arithmetic("shrui")
    __lt__, __le__ = _comparison("slt"), _comparison("sle")
    __gt__, __ge__ = _comparison("sgt"), _comparison("sge")
    eq, ne = _comparison("eq"), _comparison("ne")

    def __invert__(self) -> Reg:
        return self ^ -1

    def to(self, element: str, how: str) -> Reg:
        """Converted by the op `how`, such as `arith.extui`."""
        return self if element == self.element else self.code.pure(how, element, self.lanes, [self])


def _element_of(*words: Word) -> str:
    return next((x.element for x in words if isinstance(x, Reg)), "i64")


@dataclass
class Variable:
    code: Builder
    slot: Reg
    element: str
    lanes: int

    def get(self) -> Reg:
        return self.code.effect("llvm.load", [self.slot], self.element, self.lanes)

    def set(self, value: Word) -> None:
        full = self.code.spread(self.code.word(value, self.element), self.lanes)
        self.code.effect("llvm.store", [full, self.slot])


class Builder:
    """Fills the entry block of one function."""

    def __init__(self, block: Any, lift: bool = True) -> None:
        self.lift = lift
        self.scopes = [_Scope(block, ir.InsertionPoint(block), 0, 0)]
        self.args = [Reg(self, a, str(a.type), 0, self.scopes[0]) for a in block.arguments]
        self._made: dict[Any, Reg] = {}
        self._operands: list[Sequence[Reg]] = []  # Keeps the ids in those keys taken.

    def _create(
        self,
        scope: _Scope,
        name: str,
        operands: Sequence[Reg],
        element: str,
        lanes: int,
        attributes: dict[str, Any],
    ) -> Any:
        types = [mlir.type_(vector_of(element, lanes))] if element else []
        op = ir.Operation.create(
            name, types, [x.handle for x in operands], attributes, ip=scope.where
        )
        return Reg(self, op.result, element, lanes, scope) if element else None

    def effect(
        self,
        name: str,
        operands: Sequence[Reg],
        element: str = "",
        lanes: int = 0,
        **attributes: Any,
    ) -> Reg:
        """An op that stays where it is written."""
        made: Reg = self._create(self.scopes[-1], name, operands, element, lanes, attributes)
        return made

    def pure(
        self, name: str, element: str, lanes: int, operands: Sequence[Reg], **attributes: Any
    ) -> Reg:
        key = (name, element, lanes, *map(id, operands), *attributes.values())
        made = self._made.get(key)
        if made is None or not made.scope.is_open:
            depth = (
                max(self.scopes[-1].floor, *(x.scope.depth for x in operands)) if operands else 0
            )
            made = self._create(self.scopes[depth], name, operands, element, lanes, attributes)
            self._made[key] = made
            self._operands.append(operands)
        return made

    def constant(self, bits: int, element: str = "i64", lanes: int = 0) -> Reg:
        """An integer, or a float given by its bits."""
        if element == POINTER:
            return self.pure("llvm.mlir.zero", POINTER, 0, [])
        value = constant_attribute(bits % 2 ** int(element[1:]), element)
        if lanes:
            value = ir.DenseElementsAttr.get_splat(mlir.type_(vector_of(element, lanes)), value)
        return self.pure("arith.constant", element, lanes, [], value=value)

    def word(self, value: Word, element: str = "i64") -> Reg:
        return self.constant(value, element) if isinstance(value, int) else value

    def like(self, value: Word, model: Reg) -> Reg:
        return self.constant(value, model.element, model.lanes) if isinstance(value, int) else value

    def spread(self, value: Reg, lanes: int) -> Reg:
        return (
            value
            if value.lanes == lanes
            else self.pure("vector.broadcast", value.element, lanes, [value])
        )

    def apply(self, name: str, *operands: Reg, element: str = "", **attributes: Any) -> Reg:
        """An op on each lane. Scalar operands are spread over the lanes of the others."""
        lanes = max(x.lanes for x in operands)
        spread = [self.spread(x, lanes) for x in operands]
        return self.pure(name, element or operands[-1].element, lanes, spread, **attributes)

    def compare(self, name: str, predicate: str, a: Reg, b: Reg) -> Reg:
        return self.apply(name, a, b, element="i1", predicate=predicate_attribute(name, predicate))

    def select(self, condition: Reg, yes: Word, no: Word) -> Reg:
        element = _element_of(yes, no)
        return self.apply(
            "arith.select", condition, self.word(yes, element), self.word(no, element)
        )

    def minimum(self, a: Word, b: Word) -> Any:
        return self._extreme(min, "arith.minsi", a, b)

    def maximum(self, a: Word, b: Word) -> Any:
        return self._extreme(max, "arith.maxsi", a, b)

    def _extreme(self, fold: Callable[[int, int], int], name: str, a: Word, b: Word) -> Word:
        if isinstance(a, int) and isinstance(b, int):
            return fold(a, b)
        return self.apply(name, *(self.word(x, _element_of(a, b)) for x in (a, b)))

    def shuffle(self, a: Reg, b: Reg, picks: Sequence[int]) -> Reg:
        return self.pure(
            "vector.shuffle",
            a.element,
            len(picks),
            [a, b],
            mask=ir.DenseI64ArrayAttr.get(list(picks)),
        )

    def lane(self, vector: Reg, number: int) -> Reg:
        position = ir.DenseI64ArrayAttr.get([number])
        return self.pure("vector.extract", vector.element, 0, [vector], static_position=position)

    def stack(self, count: Word, element: str = "i64", alignment: int = 8) -> Reg:
        """Memory that lasts until the function returns."""
        attributes = {"elem_type": mlir.attribute(element), "alignment": mlir.integer(alignment)}
        scope = self.scopes[0 if isinstance(count, int) else -1]
        slot: Reg = self._create(scope, "llvm.alloca", [self.word(count)], POINTER, 0, attributes)
        if isinstance(count, int):  # Only slots in the entry block become registers.
            first = self.scopes[0].block.operations[0]
            one = self._create(
                scope, "arith.constant", [], "i64", 0, {"value": mlir.integer(count)}
            )
            slot.handle.owner.operands[0] = one.handle
            one.handle.owner.move_before(first)
            slot.handle.owner.move_after(one.handle.owner)
        return slot

    def variable(self, initial: Word, element: str = "i64", lanes: int = 0) -> Variable:
        if isinstance(initial, Reg):
            element, lanes = initial.element, lanes or initial.lanes
        made = Variable(self, self.stack(1, vector_of(element, lanes)), element, lanes)
        made.set(initial)
        return made

    @contextmanager
    def _inside(
        self, op: Any, region: int, arguments: Sequence[str], conditional: bool
    ) -> Iterator[list[Reg]]:
        outer, block = (
            self.scopes[-1],
            op.regions[region].blocks.append(*map(mlir.type_, arguments)),
        )
        depth = len(self.scopes)
        scope = _Scope(
            block,
            ir.InsertionPoint(block),
            depth,
            depth if conditional or not self.lift else outer.floor,
        )
        end, outer.where = outer.where, ir.InsertionPoint(op)
        self.scopes.append(scope)
        yield [Reg(self, a, t, 0, scope) for a, t in zip(block.arguments, arguments, strict=True)]
        if op.name != "scf.while" or region:
            self.effect("scf.yield", [])
        self.scopes.pop().is_open, outer.where = False, end

    def _with_regions(self, name: str, operands: Sequence[Reg], regions: int) -> Any:
        handles = [x.handle for x in operands]
        return ir.Operation.create(name, [], handles, regions=regions, ip=self.scopes[-1].where)

    @contextmanager
    def loop(self, start: Word, stop: Word, step: Word = 1, lift: bool = True) -> Iterator[Any]:
        """`for i in range(start, stop, step)`. A single known trip needs no loop."""
        known = [x for x in (start, stop, step) if isinstance(x, int)]
        if len(known) == 3 and len(range(*known)) == 1:
            yield start
            return
        element = _element_of(start, stop)
        op = self._with_regions("scf.for", [self.word(x, element) for x in (start, stop, step)], 1)
        with self._inside(op, 0, [element], conditional=not lift) as (index,):
            yield index

    @contextmanager
    def when(self, condition: Reg | bool) -> Iterator[Callable[[], Any]]:
        """Runs the block if `condition` holds. It gives a context for the `else`."""
        op = self._with_regions("scf.if", [self.word(condition, "i1")], 2)
        with self._inside(op, 0, [], conditional=True):
            yield functools.partial(self._inside, op, 1, [], True)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Reg]) -> Iterator[None]:
        op = self._with_regions("scf.while", [], 2)
        with self._inside(op, 0, [], conditional=True):
            self.effect("scf.condition", [condition()])
        with self._inside(op, 1, [], conditional=True):
            yield


def total(words: Sequence[Word]) -> Any:
    """A sum that adds the values of outer loops first, so that their part is lifted."""
    by_depth = sorted(words, key=lambda w: w.scope.depth if isinstance(w, Reg) else 99)
    return functools.reduce(operator.add, by_depth, 0)
