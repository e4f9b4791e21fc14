"""A builder of low-level functions in `scf`, `arith`, `vector` and `llvm` ops.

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
from opweave.lowering.linalg.scalars import constant_attribute, predicate_attribute

POINTER = "!llvm.ptr"
Word: TypeAlias = "Reg | int"

_SEQUENTIAL = 7  # LLVM's strongest memory ordering.


def vector_of(element: str, lanes: int) -> str:
    return f"vector<{lanes}x{element}>" if lanes else element


def bytes_of(element: str) -> int:
    return 8 if element == POINTER else int(element[1:]) // 8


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


_NEUTRAL = {"addi": 0, "subi": 0, "muli": 1, "divui": 1}


class Reg:
    """An SSA value. The operators are for integers; `//` and `%` are unsigned."""

    __slots__ = ("code", "element", "handle", "lanes", "scope")

    def __init__(self, code: Code, handle: Any, element: str, lanes: int, scope: _Scope) -> None:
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


@dataclass
class Variable:
    code: Code
    slot: Reg
    element: str
    lanes: int

    def get(self) -> Reg:
        return self.code.effect("llvm.load", [self.slot], self.element, self.lanes)

    def set(self, value: Word) -> None:
        full = self.code.spread(self.code.word(value, self.element), self.lanes)
        self.code.effect("llvm.store", [full, self.slot])


class Code:
    """One function under construction. Addresses are pointers, and sizes i64."""

    def __init__(
        self, module: Any, name: str, inputs: Sequence[str], output: str = "", lift: bool = True
    ) -> None:
        self.module, self.output, self.lift = module, output, lift
        outputs = [mlir.type_(output)] if output else []
        block = mlir.create_function(module, name, [*map(mlir.type_, inputs)], outputs)
        self.scopes = [_Scope(block, ir.InsertionPoint(block), 0, 0)]
        self.args = [
            Reg(self, a, t, 0, self.scopes[0]) for a, t in zip(block.arguments, inputs, strict=True)
        ]
        self._made: dict[Any, Reg] = {}

    def finish(self, result: Word | None = None) -> None:
        self.effect("func.return", [] if result is None else [self.word(result, self.output)])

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
        return self._create(self.scopes[-1], name, operands, element, lanes, attributes)  # type: ignore[no-any-return]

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
            self._made[id(made), "operands"] = operands  # type: ignore[assignment]  # Keeps their ids taken.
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

    def lane_numbers(self, element: str, lanes: int, step: int = 1) -> Reg:
        numbers = f"dense<{[i * step for i in range(lanes)]}> : {vector_of(element, lanes)}"
        return self.pure("arith.constant", element, lanes, [], value=mlir.attribute(numbers))

    def apply(self, name: str, *operands: Reg, element: str = "", **attributes: Any) -> Reg:
        """An op on each lane. Scalar operands are spread over the lanes of the others."""
        lanes = max(x.lanes for x in operands)
        spread = [self.spread(x, lanes) for x in operands]
        return self.pure(name, element or operands[-1].element, lanes, spread, **attributes)

    def compare(self, name: str, predicate: str, a: Reg, b: Reg) -> Reg:
        return self.apply(name, a, b, element="i1", predicate=predicate_attribute(name, predicate))

    def select(self, condition: Reg, yes: Word, no: Word) -> Reg:
        element = next((x.element for x in (yes, no) if isinstance(x, Reg)), "i64")
        return self.apply(
            "arith.select", condition, self.word(yes, element), self.word(no, element)
        )

    def minimum(self, a: Word, b: Word) -> Any:
        return self._extreme(min, "arith.minsi", a, b)

    def maximum(self, a: Word, b: Word) -> Any:
        return self._extreme(max, "arith.maxsi", a, b)

    def _extreme(self, fold: Callable[[int, int], int], name: str, a: Word, b: Word) -> Word:
        known = isinstance(a, int) and isinstance(b, int)
        return fold(a, b) if known else self.apply(name, self.word(a), self.word(b))  # type: ignore[arg-type]

    def first_lanes(self, count: Word, lanes: int) -> Reg:
        """A mask of the first `count` lanes, where `count` is at least 0."""
        limit = self.word(self.minimum(count, lanes)).to("i32", "arith.trunci")
        return self.lane_numbers("i32", lanes) < limit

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

    def any_lane(self, mask: Reg) -> Reg:
        if not mask.lanes:
            return mask
        return self.pure(
            "vector.reduction", "i1", 0, [mask], kind=mlir.attribute("#vector.kind<or>")
        )

    def fold_lanes(self, vector: Reg, combine: Callable[[Reg, Reg], Reg]) -> Reg:
        """Combines the lanes by halves. There must be a power of two of them."""
        while (half := vector.lanes // 2) > 0:
            low, high = (self.shuffle(vector, vector, range(at, at + half)) for at in (0, half))
            vector = combine(low, high)
        return self.lane(vector, 0) if vector.lanes else vector

    def offset(self, pointer: Reg, count: Word, element: str = "i64") -> Reg:
        """`pointer` moved by `count` elements. A vector of counts gives a vector of pointers."""
        if isinstance(count, int) and count == 0:
            return pointer
        count = self.word(count)
        dynamic = mlir.attribute("array<i32: -2147483648>")
        return self.pure(
            "llvm.getelementptr",
            POINTER,
            count.lanes,
            [pointer, count],
            elem_type=mlir.attribute(element),
            rawConstantIndices=dynamic,
        )

    def load(
        self,
        pointer: Reg,
        element: str = "i64",
        lanes: int = 0,
        mask: Reg | None = None,
        constant: bool = False,
    ) -> Reg:
        """Reads memory; masked lanes read as 0. What is `constant` may be read early, and once."""
        lanes, alignment = lanes or pointer.lanes, bytes_of(element)
        name, operands, attributes = "llvm.load", [pointer], {"alignment": mlir.integer(alignment)}
        if mask or pointer.lanes:
            name = "llvm.intr.masked.gather" if pointer.lanes else "llvm.intr.masked.load"
            operands += [mask or self.constant(1, "i1", lanes), self.constant(0, element, lanes)]
            attributes = {"alignment": mlir.integer(alignment, 32)}
        if constant:
            return self.pure(name, element, lanes, operands, **attributes)
        return self.effect(name, operands, element, lanes, **attributes)

    def store(self, value: Word, pointer: Reg, mask: Reg | None = None) -> None:
        value = self.word(value)
        alignment = bytes_of(value.element)
        if mask or pointer.lanes:
            name = "llvm.intr.masked.scatter" if pointer.lanes else "llvm.intr.masked.store"
            everywhere = mask or self.constant(1, "i1", value.lanes)
            self.effect(name, [value, pointer, everywhere], alignment=mlir.integer(alignment, 32))
        else:
            self.effect("llvm.store", [value, pointer], alignment=mlir.integer(alignment))

    def field(self, record: Reg, word: Word, element: str = "i64") -> Reg:
        """Reads a word of an array of i64s and pointers."""
        return self.load(self.offset(record, word), element)

    def set_field(self, record: Reg, word: Word, value: Word) -> None:
        self.store(value, self.offset(record, word))

    def atomic_load(self, pointer: Reg) -> Reg:
        return self.effect(
            "llvm.load",
            [pointer],
            "i64",
            alignment=mlir.integer(8),
            ordering=mlir.integer(_SEQUENTIAL),
        )

    def atomic(self, how: str, pointer: Reg, value: Word) -> Reg:
        """`"swap"` or `"add"`. Returns the value before."""
        kind, ordering = mlir.integer(["swap", "add"].index(how)), mlir.integer(_SEQUENTIAL)
        return self.effect(
            "llvm.atomicrmw", [pointer, self.word(value)], "i64", bin_op=kind, ordering=ordering
        )

    def compare_and_swap(self, pointer: Reg, expected: Word, value: Word) -> Reg:
        orderings = dict.fromkeys(
            ["success_ordering", "failure_ordering"], mlir.integer(_SEQUENTIAL)
        )
        operands = [pointer, self.word(expected), self.word(value)]
        pair = self.effect("llvm.cmpxchg", operands, "!llvm.struct<(i64, i1)>", **orderings)
        return self.effect(
            "llvm.extractvalue", [pair], "i1", position=mlir.attribute("array<i64: 1>")
        )

    def prefetch(self, pointer: Reg, level: int) -> None:
        """Starts to bring a line into the level 1 or level 2 cache."""
        options = {"cache": 1, "hint": 4 - level, "rw": 0}
        self.effect(
            "llvm.intr.prefetch", [pointer], **{k: mlir.integer(v, 32) for k, v in options.items()}
        )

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

    def _declare(self, name: str, inputs: Sequence[str], output: str) -> None:
        if name not in ir.SymbolTable(self.module.operation):
            signature = ir.FunctionType.get(
                [*map(mlir.type_, inputs)], [mlir.type_(output)] if output else []
            )
            attributes = {
                "sym_name": ir.StringAttr.get(name),
                "function_type": ir.TypeAttr.get(signature),
                "sym_visibility": ir.StringAttr.get("private"),
            }
            ir.Operation.create(
                "func.func",
                attributes=attributes,
                regions=1,
                ip=ir.InsertionPoint(self.module.body),
            )

    def call(self, function: str | Reg, *args: Word, returns: str = "") -> Reg:
        """Calls a function by its name or its address."""
        operands = [*map(self.word, args)]
        if isinstance(function, str):
            self._declare(function, [x.element for x in operands], returns)
            return self.effect(
                "func.call", operands, returns, callee=ir.FlatSymbolRefAttr.get(function)
            )
        sizes = ir.DenseI32ArrayAttr.get([len(operands) + 1, 0])
        return self.effect(
            "llvm.call",
            [function, *operands],
            returns,
            operandSegmentSizes=sizes,
            op_bundle_sizes=mlir.attribute("array<i32>"),
        )

    def intrinsic(self, name: str) -> None:
        sizes = {"operandSegmentSizes": "array<i32: 0, 0>", "op_bundle_sizes": "array<i32>"}
        attributes = {key: mlir.attribute(text) for key, text in sizes.items()}
        self.effect("llvm.call_intrinsic", [], intrin=ir.StringAttr.get(name), **attributes)

    def clobber(self, registers: Sequence[str]) -> None:
        """Emits nothing, but tells LLVM that no value survives in these registers."""
        constraints = ir.StringAttr.get(",".join(f"~{{{name}}}" for name in registers))
        text, unit = ir.StringAttr.get(""), ir.UnitAttr.get()
        self.effect(
            "llvm.inline_asm", [], asm_string=text, constraints=constraints, has_side_effects=unit
        )

    def function_address(self, name: str, inputs: Sequence[str], output: str = "") -> Reg:
        self._declare(name, inputs, output)
        signature = f"({', '.join(inputs)}) -> ({output})"
        function = self.pure(
            "func.constant", signature, 0, [], value=ir.FlatSymbolRefAttr.get(name)
        )
        return self.pure("builtin.unrealized_conversion_cast", POINTER, 0, [function])

    def global_data(self, name: str, contents: bytes, constant: bool = True) -> Reg:
        """The address of data that is defined with the first function to name it."""
        if name not in ir.SymbolTable(self.module.operation):
            attributes = {
                "sym_name": ir.StringAttr.get(name),
                "global_type": mlir.attribute(f"!llvm.array<{len(contents)} x i8>"),
                "linkage": mlir.attribute(
                    f"#llvm.linkage<{'internal' if constant else 'external'}>"
                ),
                "alignment": mlir.integer(64),
                "value": ir.StringAttr.get(contents),
            } | ({"constant": ir.UnitAttr.get()} if constant else {})
            ir.Operation.create(
                "llvm.mlir.global",
                attributes=attributes,
                regions=1,
                ip=ir.InsertionPoint(self.module.body),
            )
        return self.pure(
            "llvm.mlir.addressof", POINTER, 0, [], global_name=ir.FlatSymbolRefAttr.get(name)
        )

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
    def loop(self, start: Word, stop: Word, step: int = 1) -> Iterator[Any]:
        """`for i in range(start, stop, step)`. A single known trip needs no loop."""
        if isinstance(start, int) and isinstance(stop, int) and 0 < stop - start <= step:
            yield start
            return
        op = self._with_regions("scf.for", [*map(self.word, (start, stop, step))], 1)
        with self._inside(op, 0, ["i64"], conditional=False) as (index,):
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
