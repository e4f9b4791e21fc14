"""Reads a function of linalg ops as a kernel.

`_Reader` counts on the forms that the writer gives, so any other text is checked first.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opweave import dims
from opweave.dialect import convert, scalar
from opweave.dialect.mlir import ir
from opweave.dialect.scalar import Loop, Memory, Scalar
from opweave.dialect.types import TensorType
from opweave.dims import Size
from opweave.lowering.linalg import digests, edited, forms, scalars
from opweave.lowering.linalg.writer import write_kernel
from opweave.passes.kernel import Band, Kernel, Stage, offset_of

_PROMISES = ("nonpositive", "small")
_INDEX_OPS: dict[str, Callable[[Size, Size], Size]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.floordivsi": dims.quotient,
    "arith.maxsi": dims.maximum,
}


def _memory(value: Any) -> Memory:
    type_ = TensorType.from_mlir(value.type)
    return Memory(type_.dtype, type_.shape)


def _constant(op: Any) -> Scalar:
    dtype, attribute = scalars.dtype_of(op.result.type), op.attributes["value"]
    if dtype.is_float() and np.isnan(attribute.value):  # Only its spelling has a NaN's bits.
        return Scalar.make("constant", dtype, detail=int(str(attribute).split()[0], 16))
    return scalar.constant(attribute.value, dtype)


class _Reader:
    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}  # Each MLIR value as a memory, a scalar or an index.
        self.initial: dict[Any, Scalar] = {}
        self.stages: dict[Any, Stage] = {}
        self.loops: dict[int, Loop] = {}

    def read(self, block: Any, loops: list[Loop], checks: list[tuple[Scalar, int]]) -> list[Any]:
        """Reads the ops of a block, and returns its terminator's operands."""
        *ops, last = (op.operation for op in block.operations)
        for op in ops:
            if op.name == "cf.assert":
                checks.append((self.values[op.operands[0]], int(op.attributes["msg"].value)))
            elif op.name == "linalg.generic":
                self._generic(op)
            elif op.name.startswith("ow.kernel_") and op.name != "ow.kernel_dot":
                self._serial(op)
            elif op.name == "tensor.splat":
                self.initial[op.result] = self.values[op.operands[0]]
            elif op.name != "tensor.empty":
                self.values[op.result] = self._scalar(op, loops)
        return list(last.operands)

    def _scalar(self, op: Any, loops: list[Loop]) -> Any:
        name, args = op.name, [self.values[operand] for operand in op.operands]
        if isinstance(op.result.type, ir.IndexType):
            if name == "linalg.index":
                return loops[op.attributes["dim"].value].dim
            if name == "arith.constant":
                return op.attributes["value"].value
            return scalar.as_index(*args) if name == "arith.index_cast" else _INDEX_OPS[name](*args)
        if name == "arith.constant":
            return _constant(op)
        if name == "arith.index_cast":
            return scalar.index(*args)
        if name == "tensor.extract":
            return scalar.load(args[0], args[1:])
        if name == "scf.if":
            load = self.values[self.read(op.regions[0].blocks[0], loops, [])[0]]
            return scalar.load(load.detail, load.indices, args[0]) if load.op == "load" else load
        predicate = None
        if name in scalars.PREDICATES:
            predicate = scalars.PREDICATES[name][op.attributes["predicate"].value]
            if not isinstance(args[0], Scalar):
                return scalar.nonnegative(args[0] - args[1])
        name += "".join(f" {word}" for word in _PROMISES if f"ow.{word}" in op.attributes)
        name = "rarely" if "ow.rarely" in op.attributes else name
        return Scalar.make(name, scalars.dtype_of(op.result.type), args, predicate)

    def _generic(self, op: Any) -> None:
        operands, block = list(op.operands), op.regions[0].blocks[0]
        maps = [
            [
                ir.AffineDimExpr(e).position if isinstance(e, ir.AffineDimExpr) else None
                for e in m.value.results
            ]
            for m in op.attributes["indexing_maps"]
        ]
        shapes = [_memory(operand).shape for operand in operands]
        extents = {
            d: n
            for axes, shape in zip(maps, shapes, strict=True)
            for d, n in zip(axes, shape, strict=True)
        }
        numbers = list(op.attributes["ow.loops"])
        loops = [Loop.new(number, extents[d]) for d, number in enumerate(numbers)]
        self.loops |= {loop.number: loop for loop in loops}
        arguments, count = list(block.arguments), len(operands) - len(op.results)
        for operand, axes, argument in zip(operands[:count], maps, arguments, strict=False):
            if operand in self.values:
                at = [0 if d is None else loops[d].dim for d in axes]
                self.values[argument] = scalar.load(self.values[operand], at)
        initial = self.initial.get(operands[-1])
        self.values[arguments[-1]] = initial
        checks: list[tuple[Scalar, int]] = []
        values = [self.values[x] for x in self.read(block, loops, checks)]
        outer = tuple(loops[d] for d in maps[-1] if d is not None)
        offset = scalar.as_index(values[1]) if len(values) > 1 else offset_of(outer)
        result = op.results[0]
        stage = Stage("map", _memory(result), tuple(loops), offset, values[0], checks=tuple(checks))
        if inner := tuple(loop for loop in loops if loop not in outer):
            combine, value = values[0].op, values[0].args[1]
            stage = replace(
                stage, kind="reduce", inner=inner, combine=combine, initial=initial, value=value
            )
        self.stages[result], self.values[result] = stage, stage.target

    def _serial(self, op: Any) -> None:
        kind = op.name.removeprefix("ow.kernel_")
        stage = self.stages.pop(op.operands[kind == "scatter"])
        options = {name: convert.decode(op.attributes[name]) for name in op.attributes}
        inner = tuple(stage.loops[d] for d in options.pop("along"))
        stage = replace(stage, kind=kind, inner=inner, target=_memory(op.result), **options)
        self.stages[op.result], self.values[op.result] = stage, stage.target


def read_kernel(function: Any) -> Kernel:
    """Raises `IRError` at the first op whose meaning it cannot keep."""
    function, reader = function.operation, _Reader()
    if function.name == "func.func" and digests.is_intact(function):
        return _read_kernel(function, reader)
    forms.check_forms(function)
    try:
        kernel = _read_kernel(function, reader)
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        raise forms.refusal(function, getattr(error, "message", repr(error))) from error
    edited.check_indices(function, reader.values)
    # Upstream passes such as cse change the text, but leave the kernel that it was written from.
    copy = write_kernel(ir.Module.create(), function.attributes["sym_name"].value, kernel)
    if digests.stated_digest(copy) == digests.stated_digest(function):
        return kernel
    edited.check_stages(function, kernel, {s.target: x.owner for x, s in reader.stages.items()})
    return edited.without_promises(kernel)


def _read_kernel(function: Any, reader: _Reader) -> Kernel:
    found = {a.name: convert.decode(a.attr) for a in function.attributes["ow.kernel"]}
    block = function.regions[0].blocks[0]
    arguments = list(block.arguments)
    inputs = [_memory(argument) for argument in arguments[: len(arguments) - len(found["sizes"])]]
    reader.values.update(zip(arguments, [*inputs, *map(dims.symbol, found["sizes"])], strict=True))
    outputs = [reader.stages[result].target for result in reader.read(block, [], [])]
    kernel = Kernel(inputs, outputs, list(reader.stages.values()), list(found["sizes"]))
    kernel.shared = tuple(reader.loops[number] for number in found.get("shared", ()))
    kernel.panel = found.get("panel", 0)
    if "band" in found:
        number, *limits = found["band"]
        kernel.band = Band(
            reader.loops[number], *(x if x is None else dims.as_size(x) for x in limits)
        )
    return kernel
