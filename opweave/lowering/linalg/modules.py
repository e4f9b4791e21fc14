"""Writes Python's view of a module as MLIR, with the tags that it had when it was read."""

from collections.abc import Callable
from typing import Any

from opweave.dialect import mlir
from opweave.dialect.core.graph import Function
from opweave.dialect.mlir import ir
from opweave.dialect.text.writing import write_function
from opweave.lowering.linalg.upstream import write_upstream
from opweave.lowering.linalg.writer import write_kernel
from opweave.lowering.math.expansion import expand_math
from opweave.passes.importing.unfusing import with_plain_weights
from opweave.passes.module import Module

# The functions that every compiler has, at least in f32.
_COMMON = [f"math.{x}" for x in ("cos", "erf", "exp", "exp nonpositive", "log", "sin", "tanh")]


def _carry_over(old: Any, new: Any) -> None:
    """Copies the attributes that a pass does not write, such as visibility and users' tags."""
    for name in old.attributes:
        if name not in new.attributes and name not in ("arg_attrs", "res_attrs"):
            new.attributes[name] = old.attributes[name]


def rewritten(module: Module, write: Callable[[Any, Function], Any]) -> Any:
    """A new MLIR module with what `module` has kept, and what `write` makes of each function."""
    if module.origin is None:
        result, before = ir.Module.create(), []
    else:
        result = ir.Module.create(module.origin.operation.location)
        _carry_over(module.origin.operation, result.operation)
        before = [op.operation for op in module.origin.body.operations]
    named = {op.attributes["sym_name"].value: op for op in before if "sym_name" in op.attributes}
    positions, kept = {op: i for i, op in enumerate(before)}, module.kept[::-1]

    def keep(until: int) -> None:
        while kept and positions[kept[-1]] < until:
            kept.pop().clone(ip=ir.InsertionPoint(result.body))

    for function in module.functions:
        old = named.get(function.name)
        keep(positions.get(old, 0))
        with ir.Location.unknown() if old is None else old.location:
            new = write(result, function)
        if old is not None and new is not None:
            _carry_over(old, new)
    keep(len(before))
    return result


@mlir.active()
def write_module(module: Module) -> Any:
    result = rewritten(module, write_function)
    for name, kernel in module.kernels.items():
        write_kernel(result, name, kernel)
    return result


def _add_main(module: Any, name: str) -> None:
    """Other compilers look for an entry point of that name."""
    function = ir.SymbolTable(module.operation)[name]
    signature, found = function.attributes["function_type"].value, function.attributes
    marks = {"arg_attrs": found["arg_attrs"]} if "arg_attrs" in found else {}
    entry = mlir.create_function(module, "main", signature.inputs, signature.results, **marks)
    with ir.InsertionPoint(entry):
        callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
        call = ir.Operation.create("func.call", signature.results, list(entry.arguments), callee)
        ir.Operation.create("func.return", [], list(call.results))


@mlir.active()
def write_upstream_module(module: Module) -> Any:
    """For a module of launches. Each function prepares its own weights."""
    kernels = dict(module.kernels)
    preparers = {weight.prepared_by for function in module.functions for weight in function.weights}

    def write(result: Any, function: Function) -> Any:
        if function.name in preparers:
            return None
        return write_upstream(result, with_plain_weights(function, module), kernels)

    result = rewritten(module, write)
    if module.functions and "main" not in module.names():
        _add_main(result, module.functions[0].name)
    for name, kernel in kernels.items():
        write_kernel(result, name, expand_math(kernel, _COMMON), only_upstream=True)
    return result
