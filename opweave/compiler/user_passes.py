"""Runs the `passes=` of a graph on its traced function."""

from collections.abc import Sequence
from typing import Any

from opweave.compiler import pipeline
from opweave.compiler.steps import Step, steps_of
from opweave.dialect import mlir
from opweave.dialect.core.graph import Function
from opweave.dialect.mlir import ir
from opweave.dialect.text.locations import Place, place_of
from opweave.dialect.text.parsing import from_diagnostics
from opweave.errors import ArgumentError, IRError
from opweave.passes.importing.modules import read_main
from opweave.passes.importing.unfusing import as_traced
from opweave.passes.module import Module, check_module
from opweave.runtime import locks

_LOWERING = (*pipeline.FUSE, "fuse", "to-linalg", "to-upstream")
_TO_TARGETS = ("lower", "to-vector", "to-llvm", "to-gpu", "to-spirv", "to-nvvm", "to-opencl")


class UserPasses:
    """Each gets what the one before it left. An upstream pass gets linalg, where its ops are."""

    def __init__(self, entries: Sequence[Any]) -> None:
        with locks.compiling():
            self.steps = [step for entry in entries for step in steps_of(entry)]
        for name in (step.pass_.name for step in self.steps if step.pass_.name in _TO_TARGETS):
            raise ArgumentError(f"passes= takes passes on tensors, and {name} leaves none")
        # What a derivative goes by, such as `stop_gradient`, is gone from lowered IR.
        self.lowers = any(step.is_upstream or step.pass_.name in _LOWERING for step in self.steps)

    @locks.compiling()
    def __call__(self, traced: Function) -> Function:
        module: Any = Module([traced])
        is_linalg = False
        for step in self.steps:
            if step.is_upstream and not is_linalg:
                module = pipeline.run_passes(
                    ["canonicalize", "decompose", "group", "to-linalg"], module
                )
            is_linalg |= step.is_upstream or step.pass_.name in ("to-linalg", "to-upstream")
            module = _checked(step, module)
        function = as_traced(read_main(pipeline.as_mlir(module), traced.name, traced.name))
        before, after = ([[x.type for x in f.inputs], f.body.types] for f in (traced, function))
        if before != after:
            raise IRError(f"the passes changed the types of {traced.name} from {before} to {after}")
        if unknown := {*function.weights} - {*traced.weights}:
            raise IRError(f"the passes brought in a weight, {unknown.pop().names[0]!r}")
        return function


@mlir.active()
def _checked(step: Step, module: Any) -> Any:
    name, reported = step.pass_.name, list[str]()

    def record(diagnostic: Any) -> bool:
        if is_error := diagnostic.severity == ir.DiagnosticSeverity.ERROR:
            reported.append(f"{place_of(diagnostic.location, Place(name))}: {diagnostic.message}")
        return bool(is_error)

    try:
        with mlir.context().attach_diagnostic_handler(record):
            result = step.run(module)
        if reported:
            raise IRError(f"the pass {name} failed: {'; '.join(reported)}")
        if not isinstance(result, Module | ir.Module):
            raise IRError(f"the pass {name} must return a Module or None, not {result!r}")
        check_module(result) if isinstance(result, Module) else result.operation.verify()
    except ir.MLIRError as error:
        raise IRError(f"the pass {name} failed: {from_diagnostics(error, name).message}") from None
    return result
