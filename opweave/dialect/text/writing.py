"""Writes functions as MLIR. `passes.importing` reads them."""

import inspect
from collections.abc import Sequence
from typing import Any

from opweave.dialect import mlir
from opweave.dialect.core import types
from opweave.dialect.core.definition import DEFINITIONS
from opweave.dialect.core.graph import Function, WeightSource
from opweave.dialect.core.nodes import Block, Value
from opweave.dialect.mlir import ir
from opweave.dialect.text.attributes import encode
from opweave.dialect.text.locations import to_location


def write_function(module: Any, function: Function) -> Any:
    """Appends `function` to an MLIR module, and returns its op."""
    mlir.load_ow()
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
            for p in DEFINITIONS[op.definition.name].attributes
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
