"""Writes a function of launches in upstream dialects alone, for another MLIR compiler."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from opweave import dims
from opweave.dialect import mlir
from opweave.dialect.core import scalar
from opweave.dialect.core.graph import Function
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.dialect.core.scalar import Loop, Memory
from opweave.dialect.core.types import TensorType
from opweave.dialect.mlir import create, ir
from opweave.dialect.text.attributes import encode
from opweave.dialect.text.locations import to_location
from opweave.dialect.text.scalars import signless
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.errors import IRError
from opweave.kernel.stages import Kernel, Stage, offset_of
from opweave.lowering.linalg.body import Body, element_type, tensor_type


def _type(x: Value) -> Any:
    return tensor_type(x.dtype, x.shape)


def _public_type(x: Value) -> Any:
    """With its sign, which callers see."""
    element = TensorType(x.dtype, []).to_mlir().element_type
    return ir.RankedTensorType.get(_type(x).shape, element)


def _converted(name: str, handle: Any, type_: Any) -> Any:
    return handle if handle.type == type_ else create(name, type_, [handle])


def _words_kernel(op: Op) -> Kernel:
    """Upstream has no view of bytes as words."""
    source, target = (Memory(x.dtype, x.shape) for x in (op.operands[0], op.result))
    loops = tuple(Loop.new(axis, size) for axis, size in enumerate(target.shape))
    *row, word = (loop.dim for loop in loops)
    parts = (
        (scalar.load(source, [*row, 4 * word + i]).convert(DType.int32) & 255) << 8 * i
        for i in range(4)
    )
    stage = Stage("map", target, loops, offset_of(loops), functools.reduce(operator.or_, parts))
    kernel = Kernel([source], [target], [stage])
    kernel.sizes = kernel.symbols()
    return kernel


class _BlockWriter:
    def __init__(
        self, kernels: dict[str, Kernel], handles: dict[Value, Any], sizes: Mapping[Any, Any]
    ) -> None:
        self.kernels, self.handles, self.sizes = kernels, handles, dict(sizes)

    def index(self, size: Size) -> Any:
        return Body({}, self.sizes).index(size)

    def block(self, block: Block, args: Sequence[Any]) -> list[Any]:
        self.handles.update(zip(block.args, args, strict=True))
        for op in block.ops:
            if (write := getattr(self, f"_write_{op.definition.name}", None)) is None:
                raise IRError(f"ow.{op.definition.name} has no upstream form", source=op.source)
            with to_location(op.source):
                results = write(op, *(self.handles[x] for x in op.operands))
            self.handles.update(zip(op.results, results or (), strict=True))
        return [self.handles[x] for x in block.outputs]

    def _inner(self, block: Block, args: Sequence[Any] = ()) -> list[Any]:
        return _BlockWriter(self.kernels, self.handles, self.sizes).block(block, args)

    def _reshaped(self, handle: Any, shape: Sequence[Size], x: Value) -> Any:
        if tuple(shape) == tuple(x.shape):
            return handle
        if not x.rank:
            first = [handle, *[self.index(0)] * len(shape)]
            element = create("tensor.extract", element_type(x.dtype), first)
            return create("tensor.from_elements", _type(x), [element])
        index = mlir.type_("index")
        sizes = create(
            "tensor.from_elements",
            ir.RankedTensorType.get([x.rank], index),
            [*map(self.index, x.shape)],
        )
        return create("tensor.reshape", _type(x), [handle, sizes])

    def _call(self, op: Op, name: str, operands: Sequence[Any]) -> list[Any]:
        kernel = self.kernels[name]
        types = [tensor_type(x.dtype, x.shape) for x in kernel.outputs]
        args = [*operands, *(self.index(dims.symbol(size)) for size in kernel.sizes)]
        call = ir.Operation.create(
            "func.call", types, args, {"callee": ir.FlatSymbolRefAttr.get(name)}
        )
        shapes = (x.shape for x in kernel.outputs)
        return [*map(self._reshaped, call.results, shapes, op.results)]

    def _write_launch(self, op: Op, *operands: Any) -> list[Any]:
        return self._call(op, op.kernel, operands)

    def _write_as_words(self, op: Op, x: Any) -> list[Any]:
        self.kernels[name := f"as_words.{len(self.kernels)}"] = _words_kernel(op)
        return self._call(op, name, [x])

    def _write_reshape(self, op: Op, x: Any) -> list[Any]:
        return [self._reshaped(x, op.operands[0].shape, op.result)]

    def _write_rebind(self, op: Op, x: Any, *others: Any) -> list[Any]:
        return [_converted("tensor.cast", x, _type(op.result))]

    _write_transfer_to = _write_move = _write_barrier = _write_rebind

    def _write_constant(self, op: Op) -> list[Any]:
        value = op.value.view(signless(op.result.dtype).to_numpy())
        return [create("arith.constant", _type(op.result), value=encode(value))]

    def _write_empty(self, op: Op) -> list[Any]:
        return [
            create(
                "tensor.empty", _type(op.result), Body({}, self.sizes).open_sizes(op.result.shape)
            )
        ]

    def _scalar(self, handle: Any, x: Value) -> Any:
        return create("tensor.extract", element_type(x.dtype), [handle])

    def require(self, size: Size, message: str, unless_zero: Size = 1) -> None:
        is_zero = scalar.nonnegative(unless_zero) & scalar.nonnegative(-unless_zero)
        Body({}, self.sizes).check(scalar.nonnegative(size) | is_zero, message)

    def bind(self, dim: Size, count: Any, message: str) -> None:
        """Gives a new dim its value. Any other must equal it."""
        if (name := dims.symbol_name(dim)) and dims.Symbol.intern(name) not in self.sizes:
            self.sizes[dims.Symbol.intern(name)] = count
            return
        given = dims.Symbol.intern("the given size")
        gap, body = given.dim - dim, Body({}, self.sizes | {given: count})
        body.check(scalar.nonnegative(gap) & scalar.nonnegative(-gap), message)

    def _write_require(self, op: Op) -> None:
        self.require(op.size, op.message, op.unless_zero)

    def _write_check(self, op: Op, holds: Any) -> None:
        ir.Operation.create(
            "cf.assert", [], [self._scalar(holds, op.operands[0])], {"msg": encode(op.message)}
        )

    def _write_bind_dim(self, op: Op, count: Any) -> None:
        index = create(
            "arith.index_cast", mlir.type_("index"), [self._scalar(count, op.operands[0])]
        )
        self.bind(op.dim, index, op.message or f"a size that was computed differs from {op.dim}")

    def _write_cond(self, op: Op, condition: Any) -> list[Any]:
        operands = [self._scalar(condition, op.operands[0])]
        branch = ir.Operation.create("scf.if", [*map(_type, op.results)], operands, regions=2)
        for region, block in zip(branch.regions, op.regions, strict=True):
            with ir.InsertionPoint(region.blocks.append()):
                ir.Operation.create("scf.yield", [], self._inner(block))
        return list(branch.results)

    def _write_while_loop(self, op: Op, *initial: Any) -> list[Any]:
        (test, body), types = op.regions, [x.type for x in initial]
        loop = ir.Operation.create("scf.while", types, list(initial), regions=2)
        with ir.InsertionPoint(before := loop.regions[0].blocks.append(*types)):
            state = list(before.arguments)
            goes_on = self._scalar(self._inner(test, state)[0], test.outputs[0])
            ir.Operation.create("scf.condition", [], [goes_on, *state])
        with ir.InsertionPoint(after := loop.regions[1].blocks.append(*types)):
            ir.Operation.create("scf.yield", [], self._inner(body, list(after.arguments)))
        return list(loop.results)


def write_upstream(module: Any, function: Function, kernels: dict[str, Kernel]) -> Any:
    """Appends a function that has no buffers. It may add to `kernels`."""
    body = function.body
    values = [*body.args, *(x for op in body.walk() for x in op.results)]
    if refused := [x.type for x in values if x.dtype.is_complex()]:
        raise IRError(
            f"@{function.name} passes a {refused[0]} whole, which has no upstream form here",
            "Take and return the real and imaginary parts. Complex numbers in between are fine.",
        )
    names = [{"ml_program.identifier": encode(weight.names[0])} for weight in function.weights]
    described = [*map(ir.DictAttr.get, [{}] * len(function.inputs) + names)]
    marks = {"arg_attrs": ir.ArrayAttr.get(described)} if names else {}
    inputs, outputs = ([*map(_public_type, values)] for values in (body.args, body.outputs))
    entry, writer = (
        mlir.create_function(module, function.name, inputs, outputs, **marks),
        _BlockWriter(kernels, {}, {}),
    )
    with ir.InsertionPoint(entry):
        args = [
            _converted("tensor.bitcast", a, _type(x))
            for a, x in zip(entry.arguments, body.args, strict=True)
        ]
        axes = [
            (a, *axis) for a, x in zip(args, body.args, strict=True) for axis in enumerate(x.shape)
        ]
        for handle, axis, size in sorted(axes, key=lambda found: not dims.symbol_name(found[2])):
            if not isinstance(size, int):
                count = create("tensor.dim", mlir.type_("index"), [handle, writer.index(axis)])
                writer.bind(size, count, f"the arguments do not agree on the size {size}")
        results = zip(writer.block(body, args), outputs, strict=True)
        ir.Operation.create("func.return", [], [_converted("tensor.bitcast", *x) for x in results])
    return entry.owner
