"""A function for a CPU: memory, masks, atomics and calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.lowering.codegen.arithmetic import Arithmetic
from opweave.lowering.codegen.builder import POINTER, Reg, Word, intrinsic_attributes, vector_of

# The alignment of tensors. Those that are mapped from a safetensors file may start at any byte.
_ANYWHERE = 1
LINE = 64  # Bytes in a cache line.
SPARE_BYTES = 256  # As many as the widest vector of a sweep has.
_REQUEST_MATRIX_UNIT = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
_SEQUENTIAL = 7  # LLVM's strongest memory ordering.


class Code(Arithmetic):
    """One function under construction. Addresses are pointers, and sizes i64."""

    def __init__(
        self, module: Any, name: str, inputs: Sequence[str], output: str = "", lift: bool = True
    ) -> None:
        self.module, self.output = module, output
        self._known_counts: dict[Reg | None, int] = {}  # Of the masks that are constants.
        outputs = [mlir.type_(output)] if output else []
        super().__init__(
            mlir.create_function(module, name, [*map(mlir.type_, inputs)], outputs), lift
        )

    def finish(self, result: Word | None = None) -> None:
        self.effect("func.return", [] if result is None else [self.word(result, self.output)])

    def numbers(self, element: str, numbers: Sequence[int]) -> Reg:
        text = f"dense<{list(numbers)}> : {vector_of(element, len(numbers))}"
        return self.pure("arith.constant", element, len(numbers), [], value=mlir.attribute(text))

    def lane_numbers(self, element: str, lanes: int) -> Reg:
        return self.numbers(element, range(lanes))

    def bits_of(self, mask: Reg) -> Reg:
        """An i64 with a bit for each lane."""
        return self.pure("llvm.bitcast", f"i{mask.lanes}", 0, [mask]).to("i64", "arith.extui")

    def count_bits(self, how: str, word: Reg) -> Reg:
        """`"ctpop"` for the ones, and `"ctlz"` or `"cttz"` for the leading or trailing zeros."""
        return self.apply(f"math.{how}", word)

    def first_lanes(self, count: Word, lanes: int) -> Reg:
        """A mask of the first `count` lanes, where `count` is at least 0."""
        limit = self.word(self.minimum(count, lanes)).to("i32", "arith.trunci")
        mask = self.lane_numbers("i32", lanes) < limit
        if isinstance(count, int) and 0 < count < lanes:
            self._known_counts[mask] = count
        return mask

    def opaque(self, mask: Reg) -> Reg:
        """The same mask, but LLVM cannot tell that it is a constant."""
        nothing = {"asm_string": ir.StringAttr.get(""), "constraints": ir.StringAttr.get("=r,0")}
        zero = self.pure("llvm.inline_asm", "i32", 0, [self.constant(0, "i32")], **nothing)
        return mask ^ (self.lane_numbers("i32", mask.lanes) < zero)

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
        lanes = lanes or pointer.lanes
        name, operands, attributes = "llvm.load", [pointer], {"alignment": mlir.integer(_ANYWHERE)}
        if mask or pointer.lanes:
            name = "llvm.intr.masked.gather" if pointer.lanes else "llvm.intr.masked.load"
            operands += [mask or self.constant(1, "i1", lanes), self.constant(0, element, lanes)]
            attributes = {"alignment": mlir.integer(_ANYWHERE, 32)}
        if constant:
            return self.pure(name, element, lanes, operands, **attributes)
        return self.effect(name, operands, element, lanes, **attributes)

    def store(self, value: Word, pointer: Reg, mask: Reg | None = None) -> None:
        value, count = self.word(value), self._known_counts.get(mask)
        if count and not pointer.lanes and (count < 8 or count.bit_count() <= 2):
            # A few plain stores are faster than a masked one, and later loads need not wait.
            value, mask = self.shuffle(value, value, range(count)), None
        if mask or pointer.lanes:
            name = "llvm.intr.masked.scatter" if pointer.lanes else "llvm.intr.masked.store"
            everywhere = mask or self.constant(1, "i1", value.lanes)
            self.effect(name, [value, pointer, everywhere], alignment=mlir.integer(_ANYWHERE, 32))
        else:
            self.effect("llvm.store", [value, pointer], alignment=mlir.integer(_ANYWHERE))

    def store_in_order(self, value: Reg, pointer: Reg, lanes: int) -> None:
        """So many lanes at a time. LLVM would choose another order, which misleads prefetchers."""
        for first in range(0, value.lanes, lanes := min(lanes, value.lanes)):
            if first:
                self.assembly("")
            part = self.shuffle(value, value, range(first, first + lanes))
            self.store(part, self.offset(pointer, first, value.element))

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

    @functools.cached_property
    def parts_of_dots(self) -> dict[Any, Any]:
        """For the result of each dot product, the narrower sums that it was made of."""
        return {}

    def prefetch(self, pointer: Reg, length: int, level: int, ahead: Word = 0) -> None:
        """Starts to bring `length` bytes, `ahead` bytes on, into the level 1 or level 2 cache."""
        options = {"cache": 1, "hint": 4 - level, "rw": 0}
        attributes = {name: mlir.integer(value, 32) for name, value in options.items()}
        for line in range(0, length, LINE):
            at = self.offset(pointer, ahead + line, "i8")
            self.effect("llvm.intr.prefetch", [at], **attributes)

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

    def intrinsic(self, name: str, *operands: Reg) -> None:
        self.effect("llvm.call_intrinsic", operands, **intrinsic_attributes(name, operands))

    def computed(self, intrinsic: str, element: str, lanes: int, *operands: Reg) -> Reg:
        """The result of an intrinsic that has no effects."""
        attributes = intrinsic_attributes(intrinsic, operands)
        return self.pure("llvm.call_intrinsic", element, lanes, operands, **attributes)

    def _inline(
        self, text: str, rules: Sequence[str], *args: Word, returns: str = "", lanes: int = 0
    ) -> Reg:
        return self.effect(
            "llvm.inline_asm",
            [*map(self.word, args)],
            returns,
            lanes,
            asm_string=ir.StringAttr.get(text),
            constraints=ir.StringAttr.get(",".join(rules)),
            has_side_effects=ir.UnitAttr.get(),
        )

    def clobber(self, registers: Sequence[str]) -> None:
        """Emits nothing, but tells LLVM that no value survives in these registers."""
        self._inline("", [f"~{{{name}}}" for name in registers])

    def pinned(self, x: Reg) -> Reg:
        """`x`, in one x86 register. LLVM computes the values that are pinned in this order."""
        return self._inline("", ["=v", "0"], x, returns=x.element, lanes=x.lanes)

    def assembly(self, text: str, *args: Word) -> None:
        """Instructions that may read and write memory. They find `args` in `$0`, `$1` and so on."""
        self._inline(text, [*["r"] * len(args), "~{memory}"], *args)

    def request_matrix_unit(self) -> Reg:
        """Whether Linux lets this process use AMX. Asking again is quick."""
        rules = ["={rax}", "0", "{rdi}", "{rsi}", "~{rcx}", "~{r11}", "~{memory}"]
        return self._inline("syscall", rules, *_REQUEST_MATRIX_UNIT, returns="i64").eq(0)

    def function_address(self, name: str, inputs: Sequence[str], output: str = "") -> Reg:
        self._declare(name, inputs, output)
        signature = f"({', '.join(inputs)}) -> ({output})"
        function = self.pure(
            "func.constant", signature, 0, [], value=ir.FlatSymbolRefAttr.get(name)
        )
        return self.pure("builtin.unrealized_conversion_cast", POINTER, 0, [function])

    @functools.cached_property
    def zeros(self) -> Reg:
        """`SPARE_BYTES` of them, which a load reads where its guard is false."""
        return self.table(bytes(SPARE_BYTES))

    @functools.cached_property
    def sink(self) -> Reg:
        """A word for lanes that are masked off to be stored in."""
        return self.stack(1)

    def table(self, contents: bytes) -> Reg:
        return self.global_data(f"opweave_table_{xxhash.xxh3_64_hexdigest(contents)}", contents)

    def look_up(self, table: Reg, number: Word, element: str) -> Reg:
        """Not by a subclass's `load`, since a table is no tensor."""
        return Code.load(self, self.offset(table, number, element), element, constant=True)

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


TO_LLVM = (
    "builtin.module(convert-scf-to-cf,convert-vector-to-llvm,convert-to-llvm,"
    "reconcile-unrealized-casts)"
)


def llvm_ir(module: Any) -> str:
    mlir.run_pipeline(module, TO_LLVM, verify=False)
    return mlir.to_llvm_ir(module)
