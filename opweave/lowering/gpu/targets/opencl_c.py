"""From the `gpu` dialect to OpenCL C, which every driver takes. Not all take SPIR-V.

Integers are unsigned, since signed ones must not overflow in C. An op that needs a sign
reinterprets its operands.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.dialect.text.locations import refusal
from opweave.dialect.text.scalars import PREDICATES
from opweave.lowering.gpu.targets.pointers import ATOMICS, GLOBAL

_TYPES = {
    "i1": "bool",
    "i8": "uchar",
    "i16": "ushort",
    "i32": "uint",
    "i64": "ulong",
    "index": "uint",
    "f32": "float",
    "f64": "double",
    GLOBAL: "global void*",
}
_OPERATORS = {
    "addf": "+", "subf": "-", "mulf": "*", "divf": "/", "addi": "+", "subi": "-", "divui": "/",
    "remui": "%", "andi": "&", "ori": "|", "xori": "^", "shli": "<<", "shrui": ">>",
}  # fmt: skip
_CASTS = "extf extui fptoui index_cast trunci truncf uitofp".split()
# `a`, `b` and `c` are the operands, `sa` and `sb` their signed values, and `type` is the result's.
_EXPRESSIONS = {
    **{f"arith.{name}": f"{{a}} {sign} {{b}}" for name, sign in _OPERATORS.items()},
    **{f"arith.{name}": "({type}){a}" for name in _CASTS},
    **{f"math.{name}": f"{name}({{a}})" for name in ("ceil", "floor", "sqrt", "trunc")},
    "arith.muli": "1u * {a} * {b}",  # Or two ushorts would be multiplied as ints.
    "arith.divsi": "{sa} / {sb}",
    "arith.remsi": "{sa} % {sb}",
    "arith.shrsi": "{sa} >> {b}",
    "arith.maxsi": "{sa} > {sb} ? {a} : {b}",
    "arith.minsi": "{sa} < {sb} ? {a} : {b}",
    "arith.maxui": "{a} > {b} ? {a} : {b}",
    "arith.minui": "{a} < {b} ? {a} : {b}",
    "arith.maximumf": "(isnan({a}) | ({a} > {b}) | (({a} == {b}) & signbit({b}))) ? {a} : {b}",
    "arith.minimumf": "(isnan({a}) | ({a} < {b}) | (({a} == {b}) & signbit({a}))) ? {a} : {b}",
    "arith.negf": "-{a}",
    "arith.select": "{a} ? {b} : {c}",
    "arith.extsi": "({type}){sa}",
    "arith.sitofp": "({type}){sa}",
    "arith.fptosi": "({signed}){a}",
    "arith.bitcast": "as_{type}({a})",
    "math.absf": "fabs({a})",
    "math.copysign": "copysign({a}, {b})",
    "math.ctlz": "clz({a})",
    "math.ctpop": "popcount({a})",
    "math.fma": "fma({a}, {b}, {c})",
    "math.roundeven": "rint({a})",
    "gpu.thread_id": "get_local_id(0)",
    "gpu.block_id": "get_group_id(0)",
    "gpu.grid_dim": "get_num_groups(0)",
    "llvm.extractvalue": "{a}",  # Only the old value of a compare-exchange is kept.
    "llvm.inttoptr": "({type})(uintptr_t){a}",
    "llvm.ptrtoint": "(uintptr_t){a}",
    "memref.load": "{a}[{b}]",
}
_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_EXTENSIONS = {
    "cl_khr_fp64": "double",
    "cl_khr_int64_base_atomics": "atom_",
    "cl_khr_int64_extended_atomics": "atom_max",
}


def _type(value: Any) -> str:
    """Of a value, or of the elements of an array or of the first field of a structure."""
    if (text := str(value.type)) in _TYPES:
        return _TYPES[text]
    found = re.search(r"(?:vector<(\d+)x)?([if]\d+)", text)
    assert found, text
    return _TYPES[found[2]] + (found[1] or "")


def _number(attribute: Any, kind: str) -> str:
    if kind in ("float", "double"):
        if (text := str(attribute).split()[0]).startswith("0x"):  # As infinities and NaNs are.
            return f"as_{kind}({text}{'u' if kind == 'float' else 'ul'})"
        return re.sub("0+p", "0p", attribute.value.hex()) + "f" * (kind == "float")
    return f"{int(attribute.value) % 2**64}ul" if kind == "ulong" else str(int(attribute.value))


class _Writer:
    def __init__(self) -> None:
        self.names: dict[Any, str] = {}
        self.accessed: set[str] = set()  # The types that the device's memory is reached as.

    def declared(self, value: Any, kind: str = "") -> str:
        self.names[value] = f"v{len(self.names)}"
        return f"{kind or _type(value)} {self.names[value]}"

    def signed(self, value: Any) -> str:
        kind, name = _type(value), self.names[value]
        return f"-{name}" if kind == "bool" else f"as_{kind.removeprefix('u')}({name})"

    def element(self, pointer: Any, value: Any) -> str:
        """What a pointer leads to. Without an address space, it is a variable."""
        if str(pointer.type) != GLOBAL:
            return self.names[pointer]
        self.accessed.add(kind := _type(value))
        return f"*(global any_{kind}*){self.names[pointer]}"

    def block(self, block: Any) -> Iterator[str]:
        for op in block.operations:
            yield from (f"  {line}" for line in self.statements(op.operation))

    def statements(self, op: Any) -> Iterator[str]:
        args, bodies = [self.names[x] for x in op.operands], [x for r in op.regions for x in r]
        match op.name:
            case "scf.for":
                start = f"{self.declared(index := bodies[0].arguments[0])} = {args[0]}"
                test = f"{self.signed(index)} < {self.signed(op.operands[1])}"
                yield f"for ({start}; {test}; {self.names[index]} += {args[2]}) {{"
                yield from self.block(bodies[0])
            case "scf.if":
                for head, body in zip((f"if ({args[0]}) {{", "} else {"), bodies, strict=False):
                    yield from (head, *(lines := [*self.block(body)]))
                    # Without it, PoCL can let one thread's last branch decide for all the others.
                    yield from [f"  {_BARRIER}"] * any(_BARRIER in line for line in lines)
            case "scf.while":
                yield "while (true) {"
                yield from (line for body in bodies for line in self.block(body))
            case "scf.condition":
                yield f"if (!{args[0]}) break;"
            case "gpu.barrier":
                yield _BARRIER
            case "llvm.alloca":
                yield f"{self.declared(op.result, _TYPES[str(op.attributes['elem_type'])])};"
            case "memref.alloca":
                array = f"{self.declared(op.result)}[{op.result.type.shape[0]}]"
                yield f"local {array} __attribute__((aligned(16)));"
            case "llvm.store":
                yield f"{self.element(op.operands[1], op.operands[0])} = {args[0]};"
            case "memref.store":
                yield f"{args[1]}[{args[2]}] = {args[0]};"
            case name if name not in ("scf.yield", "gpu.return"):
                value = self.expression(op, args)
                is_bit = _type(op.result) == "bool" and name[-1] == "i" and "cmp" not in name
                yield f"{self.declared(op.result)} = {f'({value}) & 1' if is_bit else value};"
        if bodies:
            yield "}"

    def expression(self, op: Any, args: Sequence[str]) -> str:
        if op.name in _EXPRESSIONS:
            template, kind = _EXPRESSIONS[op.name], _type(op.result)
            words = dict(zip("abc", args, strict=False))
            if "{sa}" in template:
                words |= dict(zip(("sa", "sb"), map(self.signed, op.operands), strict=False))
            return template.format(type=kind, signed=kind.removeprefix("u"), **words)
        match op.name:
            case "arith.constant":
                return _number(op.attributes["value"], _type(op.result))
            case "arith.cmpi" | "arith.cmpf":
                return self.comparison(op, *args)
            case "llvm.load":
                return self.element(op.operands[0], op.result)
            case "vector.extract":
                return f"{args[0]}.s{op.attributes['static_position'][0]}"
            case "vector.from_elements":
                return f"({_type(op.result)})({', '.join(args)})"
            case "llvm.atomicrmw" | "llvm.cmpxchg":
                how = "cmpxchg"
                if op.name == "llvm.atomicrmw":
                    how = "add" if op.attributes["bin_op"].value == ATOMICS["arith.addi"] else "max"
                kind = _type(op.result).removeprefix("u")
                values = ", ".join(map(self.signed, [*op.operands][1:]))
                function = f"{'atom' if kind == 'long' else 'atomic'}_{how}"
                return f"{function}((volatile global {kind}*){args[0]}, {values})"
        raise refusal(op, f"to-opencl cannot convert {op.name}")

    def comparison(self, op: Any, a: str, b: str) -> str:
        name: str = PREDICATES[op.name][op.attributes["predicate"].value]
        unordered = f"isunordered({a}, {b})"
        if name in ("uno", "ord"):
            return "!" * (name == "ord") + unordered
        if name[0] == "s":
            a, b = map(self.signed, op.operands)
        holds = f"{a} {_RELATIONS[name[-2:]]} {b}"
        if op.name == "arith.cmpi" or (name[0] == "o") != name.endswith("ne"):
            return holds
        return f"({holds}) & !{unordered}" if name == "one" else f"({holds}) | {unordered}"


def source(unit: Any) -> str:
    """The program for a `gpu.module` of one function."""
    (function,) = unit.regions[0].blocks[0].operations
    writer, body = _Writer(), function.regions[0].blocks[0]
    threads = function.attributes["known_block_size"][0]
    name, arguments = function.attributes["sym_name"].value, map(writer.declared, body.arguments)
    text = "\n".join(
        [
            f"__attribute__((reqd_work_group_size({threads}, 1, 1)))",
            f"kernel void {name}({', '.join(arguments)}) {{",
            *writer.block(body),
            "}\n",
        ]
    )
    head = ["#pragma OPENCL FP_CONTRACT OFF"]
    head += [f"#pragma OPENCL EXTENSION {x} : enable" for x, y in _EXTENSIONS.items() if y in text]
    # Narrow elements are also moved several to a word.
    head += [f"typedef {x} __attribute__((may_alias)) any_{x};" for x in sorted(writer.accessed)]
    return "\n".join([*head, text])


def to_opencl(module: Any) -> None:
    """Replaces the body of each `gpu.module` by the lines of its source."""
    mlir.context().get_dialect_descriptor("emitc")
    for unit in (op for op in module.body.operations if op.operation.name == "gpu.module"):
        lines, body = source(unit).splitlines(), unit.regions[0].blocks[0]
        body.operations[0].erase()
        for line in lines:
            text = {"value": ir.StringAttr.get(line)}
            ir.Operation.create("emitc.verbatim", attributes=text, ip=ir.InsertionPoint(body))
