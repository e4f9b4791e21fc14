"""The compiler's part in executables that outlive their process."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opweave.devices import DeviceRef
from opweave.dialect import convert, mlir, ops, registration
from opweave.dialect.graph import Function
from opweave.dialect.types import TensorType
from opweave.dialect.value import Value
from opweave.dsl import compiling
from opweave.errors import ArgumentError, DeviceError, IRError
from opweave.runtime import locks, nests, plan, targets
from opweave.runtime.atomic import replacing
from opweave.runtime.convention import Convention
from opweave.runtime.executable import Executable
from opweave.runtime.machine import Machine
from opweave.runtime.profile import Event
from opweave.runtime.saved.native import Native
from opweave.runtime.saved.portable import Move, Portable, Stored
from opweave.runtime.saved.saving import Contents
from opweave.runtime.weights import Snapshots, Weight


@locks.compiling()
def assemble(
    function: Function,
    device: str | DeviceRef,
    convention: Convention,
    sources: Mapping[str, Weight],
    events: list[Event] | None = None,
) -> Executable:
    """Compiles a traced function, and prepares its weights."""
    linked = compiling.link(function, device, timed=events is not None)
    forms = linked.forms(sources)
    described = linked.program.plans[0].weights
    plain = {weight.names[0] for weight in described if not weight.prepared_by}
    others = {name: source for name, source in sources.items() if name not in plain}

    @locks.compiling()
    def contents() -> Contents:
        gpu, host = linked.gpu, Machine.host()
        uses_cpu = linked.program.images or linked.program.plans[0].find(plan.Collective)
        support = compiling.support(host) if uses_cpu else b""
        native = Native(linked.program, forms, host, support)
        if gpu is not None:
            native = replace(native, target=compiling.target_of(gpu), gpu_model=gpu.model)
        portable = _portable(function, list(zip(described, forms, strict=True)), others)
        return Contents(convention, gpu.name if gpu else "cpu", portable, native)

    return Executable(linked, convention, forms, contents, events)


def _portable(
    function: Function, forms: Sequence[tuple[plan.Weight, Any]], sources: Mapping[str, Weight]
) -> Portable:
    """Each weight is found in one of `forms` if it can be, and otherwise in `sources`."""
    undoing: dict[str | None, list[Move] | None] = {None: []}
    if any(weight.prepared_by for weight, _ in forms):
        _, *preparations = _functions(compiling.lowered(function, "fused"))
        undoing |= {made.name: _undoing(made.body.outputs[0]) for made in preparations}
    weights = {
        weight.names[0]: Stored(form, moves)
        for weight, form in forms
        if (moves := undoing.get(weight.prepared_by)) is not None
    }
    weights |= {name: Stored(x.original()) for name, x in sources.items() if name not in weights}
    return Portable(mlir.to_text(convert.write_module([function]), locations=True), weights)


def _undoing(value: Value) -> list[Move] | None:
    """The moves that lead from `value` back to its block's one argument, if any do."""
    moves: list[Move] = []
    while op := value.op:
        if len(op.operands) != 1 or len(op.results) != 1:
            return None
        value, shape = op.operands[0], op.operands[0].shape.static_dims
        if op.definition is ops.permute:
            moves.append(("permute", [op.dims.index(axis) for axis in range(value.rank)]))
        elif op.definition is ops.reshape_op:
            moves.append(("reshape", shape))
        elif op.definition is ops.pad and not any(op.paddings[::2]):
            moves.append(("crop", shape))
        elif op.definition is ops.fusion and (rest := _undoing(*op.regions[0].outputs)) is not None:
            moves += rest
        else:
            return None
    return moves if len(value.block.args) == 1 else None


@mlir.active()
def _functions(module: Any) -> list[Function]:
    return [convert.read_function(op) for op in module.body.operations]


@locks.compiling()
def read_traced(text: str, file: str = "<string>") -> Function:
    """A module's `@main`, or else its first function."""
    functions = _functions(registration.parse(text, file))
    if not functions or any(weight.prepared_by for weight in functions[0].weights):
        raise IRError(f"{file} is not a module with a function at the traced stage")
    function = next((found for found in functions if found.name == "main"), functions[0])
    registration.check_symbols(function)
    return function


def restore(portable: Portable, convention: Convention) -> tuple[Function, dict[str, Weight]]:
    """The function and the weights that an executable was assembled from."""
    function, sources = read_traced(portable.ir), {}
    convention.check(function.inputs, len(function.body.outputs))
    arguments = function.body.args[len(function.inputs) :]
    for weight, x in zip(function.weights, arguments, strict=True):
        array = portable.weights[name := weight.names[0]].original()
        if (found := TensorType(array.dtype, array.shape, x.device)) != x.type:
            raise IRError(f"the weight {name!r} is {found}, but is declared as {x.type}")
        sources[name] = Snapshots().take(array)
    return function, sources


def _on_this_cpu(contents: Contents) -> tuple[Function, Contents]:
    """Compiled here. The weights' forms then suit any CPU, whose code could not make them here."""
    convention, device, portable, _ = contents
    if device != "cpu":
        raise DeviceError(f"{convention.name} runs on {device}, so it has no code for a CPU target")
    function, sources = restore(portable, convention)
    return function, assemble(function, device, convention, sources)._contents()


@locks.compiling()
def retarget(contents: Contents, target: str) -> Contents:
    """What a file for another CPU holds."""
    machine, (function, here) = targets.named(target), _on_this_cpu(contents)
    program, support = compiling.compile_function(function, machine), compiling.support(machine)
    return here._replace(native=Native(program, here.native.forms, machine, support))


@locks.compiling()
def export(contents: Contents, path: Path, target: str) -> None:
    """Writes an object file and its header. The file's stem starts each name in them."""
    from opweave.lowering.cpu import header, standalone
    from opweave.lowering.planner import read_module

    name, machine = re.sub("[^A-Za-z0-9]", "_", path.stem), targets.named(target)
    if path.suffix != ".o" or not name[0].isalpha() or name == "opweave":
        raise ArgumentError(
            f"cannot export to {path}",
            "Its name must end in .o and start with a letter, and cannot be opweave.o.",
        )
    function, (convention, _, _, native) = _on_this_cpu(contents)
    with mlir.active():
        kernels, (main, *_), _ = read_module(compiling.lowered(function, "linalg"))
    if main.functions:
        raise ArgumentError(
            f"{convention.name} calls the host function {main.functions[0].name!r}, "
            "which needs Python",
            source=main.functions[0].source,
        )
    if main.find(plan.Collective):
        raise ArgumentError(f"{convention.name} has collectives over MPI, which need Python")
    pieces = standalone.compile_object(
        name, kernels, main, [*map(np.asarray, native.forms)], machine
    )
    outputs = nests.output_names(convention.results)
    text = header.header(
        name, main, convention.labels, outputs, f"{machine.cpu} ({machine.triple})"
    )
    with replacing(path.with_suffix(".h")) as declarations, replacing(path) as code:
        declarations.write(text.encode())
        declarations.flush()  # So that a full disk is noticed before either file is replaced.
        code.writelines(pieces)
