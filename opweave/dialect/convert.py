"""Between MLIR and Python's view of it."""

import enum
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave.devices import DeviceRef
from opweave.dialect import foreign, mlir, types
from opweave.dialect.definition import DEFINITIONS, Definition
from opweave.dialect.graph import Block, Function, Op, WeightSource
from opweave.dialect.mlir import ir
from opweave.dialect.types import BufferType, TensorType
from opweave.dialect.value import Value
from opweave.dims import Dim
from opweave.dtypes import DType
from opweave.errors import ArgumentError, DTypeError, IRError, OpweaveError, ShapeError, Source

MOST_CONSTANT_ELEMENTS = 2**26


def encode(value: Any) -> Any:
    """An op's parameter as an MLIR attribute."""
    if value is None:
        return ir.UnitAttr.get()
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, enum.Enum):
        return encode(value.value)
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise ArgumentError(f"an op's integer parameter must fit in 64 bits, unlike {value}")
        if value >= 2**63:
            return mlir.attribute(f"{value} : ui64")
        return mlir.integer(value)
    if isinstance(value, float):
        return ir.FloatAttr.get(mlir.type_("f64"), value)
    if isinstance(value, str | Dim | DeviceRef):
        return ir.StringAttr.get(str(value))
    if isinstance(value, TensorType | BufferType):
        return ir.TypeAttr.get(types.to_mlir(value))
    if isinstance(value, np.ndarray):
        type_ = TensorType(value.dtype, value.shape)
        if type_.dtype is DType.bool:
            return ir.DenseElementsAttr.get([*map(encode, value.ravel().tolist())], type_.to_mlir())
        return ir.DenseElementsAttr.get(
            np.frombuffer(value.tobytes(), np.uint8), type=type_.to_mlir()
        )
    if all(type(item) is int and -(2**63) <= item < 2**63 for item in value):
        return ir.DenseI64ArrayAttr.get(list(value))
    return ir.ArrayAttr.get([encode(item) for item in value])


@functools.lru_cache(maxsize=4096)
def decode(attribute: Any) -> Any:
    if isinstance(attribute, ir.UnitAttr):
        return None
    if isinstance(attribute, ir.TypeAttr):
        return types.from_mlir(attribute.value)
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(decode, attribute))
    if isinstance(attribute, ir.DenseElementsAttr):
        return _decode_elements(attribute)
    plain = ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr | ir.FlatSymbolRefAttr
    if isinstance(attribute, plain):
        return attribute.value
    raise ArgumentError(f"no ow op takes an attribute like {attribute}")


def _decoded(attributes: Any, name: str) -> Any:
    try:
        return decode(attributes[name])
    except OpweaveError:
        raise
    except TypeError:  # The bindings have no class for some attributes, such as `array<ui8: 1>`.
        raise ArgumentError(f"{name} is an attribute of a kind that no ow op takes") from None


def _decode_elements(attribute: Any) -> Any:
    type_ = TensorType.from_mlir(attribute.type)
    if type_.num_elements() > MOST_CONSTANT_ELEMENTS:  # One number can stand for any count.
        raise ShapeError(
            f"a constant may have {MOST_CONSTANT_ELEMENTS:,} elements at most, unlike {type_}",
            "Broadcast a smaller one, or make it a weight.",
        )
    if type_.dtype is DType.bool and attribute.is_splat:
        return np.full(type_.shape.static_dims, attribute.get_splat_value().value)
    if type_.dtype in (DType.bool, DType.bfloat16) or not type_.size:  # These have no buffer.
        elements = (
            [attribute[i] for i in range(len(attribute))] if type_.dtype is DType.bool else []
        )
        if type_.dtype is DType.bfloat16:
            return _decode_bfloat16(attribute, type_)
        return np.array(elements, type_.dtype.to_numpy()).reshape(type_.shape.static_dims)
    return np.array(attribute).astype(type_.dtype.to_numpy()).reshape(type_.shape.static_dims)


def _decode_bfloat16(attribute: Any, type_: TensorType) -> Any:
    """The bindings cannot read bf16 elements, but the folder can turn them into their bits."""
    bits = type_.cast(DType.int16).to_mlir()
    module = ir.Module.create()
    with ir.InsertionPoint(mlir.create_function(module, "bits", [], [bits])):
        floats = ir.Operation.create("arith.constant", [attribute.type], [], {"value": attribute})
        cast = ir.Operation.create("arith.bitcast", [bits], floats.results)
        ir.Operation.create("func.return", [], cast.results)
    mlir.run_pipeline(module, "builtin.module(canonicalize)")
    folded = module.body.operations[0].regions[0].blocks[0].operations[0].attributes["value"]
    return _decode_elements(folded).view(type_.dtype.to_numpy())


@functools.lru_cache(maxsize=4096)
def to_location(source: Source | None) -> Any:
    if source is None:
        return ir.Location.unknown()
    if source.others:
        return ir.Location.fused([*map(to_location, (source._replace(others=()), *source.others))])
    line = ir.Location.file(source.file.encode(errors="replace").decode(), source.line, 0)
    return ir.Location.name(source.function, line) if source.function else line


def to_source(location: Any) -> Source | None:
    if isinstance(location, ir.NameLoc) and (line := to_source(location.child_loc)):
        return line._replace(function=location.name_str)
    if isinstance(location, ir.FusedLoc):
        found = [source for source in map(to_source, location.locations) if source]
        return found[0]._replace(others=tuple(found[1:])) if found else None
    if isinstance(location, ir.FileLineColLoc):
        return Source(location.filename, location.start_line)
    return None


def write_function(module: Any, function: Function) -> Any:
    """Appends `function` to an MLIR module, and returns its op."""
    attributes = {}
    if function.weights:
        described = [dict[str, Any]()] * len(function.inputs) + [*map(_describe, function.weights)]
        attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(d) for d in described])
    body = function.body
    entry = mlir.create_function(
        module, function.name, _types(body.args), _types(body.outputs), **attributes
    )
    _write_block(body, entry, {}, "func.return")
    return entry.owner


def _describe(weight: WeightSource) -> dict[str, Any]:
    if weight.prepared_by is None:
        return {"ow.weight": encode(weight.names[0])}
    function = ir.FlatSymbolRefAttr.get(weight.prepared_by)
    return {"ow.prepared_by": function, "ow.weights": encode(weight.names)}


def _types(values: Sequence[Value]) -> list[Any]:
    return [types.to_mlir(value.type) for value in values]


def _write_block(block: Block, target: Any, handles: dict[Value, Any], terminator: str) -> None:
    handles.update(zip(block.args, target.arguments, strict=True))
    where = ir.InsertionPoint(target)
    for op in block.ops:
        attributes = {
            p.name: encode(value)
            for p in op.definition.attributes
            if (value := op.attrs[p.name]) is not p.default
            and (p.default is inspect.Parameter.empty or repr(value) != repr(p.default))
        }
        made = ir.Operation.create(
            f"ow.{op.definition.name}",
            _types(op.results),
            [handles[value] for value in op.operands],
            attributes,
            regions=len(op.regions),
            loc=to_location(op.source),
            ip=where,
        )
        for index, region in enumerate(op.regions):
            inner = made.regions[index].blocks.append(*_types(region.args))
            _write_block(region, inner, handles, "ow.yield")
        handles.update(zip(op.results, made.results, strict=True))
    ir.Operation.create(terminator, [], [handles[value] for value in block.outputs], ip=where)


@mlir.active()
def write_module(functions: Sequence[Function]) -> Any:
    module = ir.Module.create()
    for function in functions:
        write_function(module, function)
    return module


class ForeignOpError(IRError):
    """A function holds an op from another dialect, so it is not for the `ow` passes."""


def _foreign(op: Any, reason: str) -> ForeignOpError:
    """It blames an op of another dialect inside `op`, or else `op` itself for `reason`."""
    found = foreign.culprit(op)
    if found != op.operation:
        reason = f"{found.name} is not an ow op, and opweave compiles no other dialect"
    return ForeignOpError(foreign.placed(found, reason))


def is_kernel(op: Any) -> bool:
    return "ow.kernel" in op.attributes


def read_attributes(
    definition: Definition[Any], op: Any, operands: Sequence[Value]
) -> dict[str, Any]:
    found = op.attributes
    given = {p.name: _decoded(found, p.name) for p in definition.attributes if p.name in found}
    return definition.convert(given, operands)


def read_function(op: Any) -> Function:
    """The view of a verified `func.func`."""
    if op.operation.name != "func.func" or len(op.regions[0].blocks) != 1:
        raise _foreign(
            op, f"expected a function with a body of one block, not this {op.operation.name}"
        )
    try:
        body = _read_block(op.regions[0].blocks[0], {})
    except (ForeignOpError, DTypeError, ShapeError) as error:
        # Only arguments get this far with a type that is not ours.
        raise _foreign(op, error.message) from None
    described = op.attributes["arg_attrs"] if "arg_attrs" in op.attributes else []
    weights: dict[Value, WeightSource] = {}
    for argument, found in zip(body.args, described, strict=False):
        if "ow.weight" in found:
            weights[argument] = WeightSource((str(_decoded(found, "ow.weight")),))
        elif "ow.prepared_by" in found and "ow.weights" in found:
            weights[argument] = WeightSource(
                _decoded(found, "ow.weights"), _decoded(found, "ow.prepared_by")
            )
    body.args = [argument for argument in body.args if argument not in weights] + list(weights)
    return Function(op.attributes["sym_name"].value, body, list(weights.values()))


def _read_block(source: Any, values: dict[Any, Value]) -> Block:
    ops = [op.operation for op in source.operations]
    for op in ops:
        if not op.name.startswith("ow.") and op.name != "func.return":
            raise ForeignOpError(f"{op.name} is not an ow op")
    block = Block([types.from_mlir(argument.type) for argument in source.arguments])
    values.update(zip(source.arguments, block.args, strict=True))
    for op in ops[:-1]:
        if (definition := DEFINITIONS.get(op.name[3:])) is None:
            raise IRError(foreign.placed(op, f"{op.name} is allowed only in a kernel"))
        operands = [values[operand] for operand in op.operands]
        regions = [_read_block(region.blocks[0], values) for region in op.regions]
        results = list(op.results)
        made = Op(
            definition,
            operands,
            read_attributes(definition, op, operands),
            regions,
            [types.from_mlir(result.type) for result in results],
            to_source(op.location),
            block,
        )
        values.update(zip(results, made.results, strict=True))
    block.outputs = [values[operand] for operand in ops[-1].operands]
    return block
