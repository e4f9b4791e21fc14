"""Converts a `torch.export` program to a graph."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree

from opweave import dsl
from opweave.dsl import DeviceRef, TensorType, Value, ops
from opweave.errors import ArgumentError
from opweave.frontends.pytorch import tensors
from opweave.frontends.pytorch.decompositions import decompositions
from opweave.frontends.pytorch.flow import Flow, example_of, is_random
from opweave.frontends.pytorch.lowerings import is_expanded
from opweave.frontends.pytorch.narrowing import stored_form
from opweave.frontends.pytorch.partition import refusals
from opweave.frontends.pytorch.sizes import SYMBOLIC, Sizes
from opweave.frontends.pytorch.translation import RefusedError, Translator, fallback_of, shape_of

_NO_FALLBACK = "An exported graph cannot fall back to PyTorch, as torch.compile can."


def _plain(tree: Any) -> Any:
    """Results in Python's own containers, which a saved executable can rebuild anywhere."""
    if isinstance(tree, Mapping):
        return {key: _plain(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(_plain, tree))
    if tree is None or isinstance(tree, Value | dsl.Dim | int | float):
        return tree
    return tuple(_pytree.tree_leaves(tree))


class _Exported:
    """A functional program, with its inputs sorted into arguments, weights and state."""

    def __init__(self, program: ExportedProgram, place: DeviceRef) -> None:
        self.program, self.place = program, place
        module, signature = program.graph_module, program.graph_signature
        self.flow = Flow(module, refusals(module))
        for node in self.flow.work:
            if node in self.flow.refused:
                raise fallback_of(node, self.flow.refused[node]).error(_NO_FALLBACK)
        updates = (s for s in signature.output_specs if s.kind is not OutputKind.USER_OUTPUT)
        self.updated = {spec.target for spec in updates}
        self.arguments: list[Node | None] = []  # None for one that export took as a constant.
        self.state: dict[str, Node] = {}
        self.weights: dict[Node, tuple[str, Any]] = {}
        held = program.state_dict | program.constants
        for node, spec in zip(self.flow.placeholders, signature.input_specs, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                self.arguments.append(None if isinstance(spec.arg, ConstantArgument) else node)
            elif spec.target in self.updated:
                self.state[spec.target] = node
            elif isinstance(held.get(spec.target), torch.Tensor):
                self.weights[node] = spec.target, stored_form(node, held[spec.target])
            else:
                raise ArgumentError(f"the program's input {node.name} is not a tensor")
        self.is_random = any(map(is_random, self.flow.work))

    def type_of(self, node: Node | None) -> Any:
        if node is None:
            return None
        if isinstance(example := example_of(node), SYMBOLIC):
            return TensorType(
                "f64" if isinstance(example, torch.SymFloat) else "i64", [], self.place
            )
        found = TensorType(tensors.element_type(example), shape_of(example, Sizes({})), self.place)
        is_updated = node.name in self.updated or node in self.state.values()
        return found.as_buffer() if is_updated else found

    def parameters(self) -> dict[str, Any]:
        """The type of each of the graph's arguments, in order."""
        args, kwargs = self.program.call_spec.in_spec.unflatten(
            [*map(self.type_of, self.arguments)]
        )
        names = self.program.module_call_graph[0].signature.forward_arg_names or []
        positional = [name for name in names if name not in kwargs]
        found = {
            positional[i] if i < len(positional) else f"arg{i}": arg for i, arg in enumerate(args)
        }
        found = {name: t for name, t in (found | kwargs).items() if _pytree.tree_any(bool, t)}
        if self.state:
            found["state"] = {name: self.type_of(node) for name, node in self.state.items()}
        if self.is_random:
            found["seed"] = TensorType("i64", [], self.place)
        return found

    def trace(self, declared: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
        nodes = [*filter(None, self.arguments), *self.state.values()]
        values = [
            value
            for name, types in declared.items()
            for value, type_ in zip(
                _pytree.tree_structure(types).flatten_up_to(given[name]),
                _pytree.tree_leaves(types),
                strict=True,
            )
            if type_ is not None
        ]
        inputs = dict(zip(nodes, values, strict=False))
        numbers = {n: x for n, x in inputs.items() if isinstance(example_of(n), SYMBOLIC)}
        scalars = {example_of(n).node.expr: x for n, x in numbers.items() if n in self.flow.binds}
        translator = Translator(self.flow, Sizes(scalars), values[-1] if self.is_random else None)
        for node in (node for node in inputs if node not in numbers):
            translator.give(node, inputs[node])
        for node, (_, array) in self.weights.items():
            translator.give_weight(node, array)
        buffers = {node.name: x for node, x in inputs.items()}
        buffers |= {name: inputs[node] for name, node in self.state.items()}
        return _plain(self.program.call_spec.out_spec.unflatten(self._run(translator, buffers)))

    def _run(self, translator: Translator, buffers: Mapping[str, Value]) -> Sequence[Any]:
        """Gives the results. A store comes straight after its value, so that it is in place."""
        specs = self.program.graph_signature.output_specs
        outputs = list(zip(specs, self.flow.output.args[0], strict=True))
        stores = [(node, s.target) for s, node in outputs if s.kind is not OutputKind.USER_OUTPUT]
        try:
            for node, target in sorted(stores):  # Nodes compare by their place in the graph.
                earlier = [each for each in self.flow.work if each < node]
                ops.buffer_store(buffers[target], translator.run(earlier, node))
            results = [node for s, node in outputs if s.kind is OutputKind.USER_OUTPUT]
            return translator.run(self.flow.work, results)  # type: ignore[no-any-return]
        except RefusedError as error:
            raise fallback_of(*next(iter(error.reasons.items()))).error(_NO_FALLBACK) from None


def from_exported(program: ExportedProgram, device: str = "cpu") -> Any:
    """A `dsl.graph` that computes what a `torch.export` program does.

    It takes the model's tensor arguments. An updated one is a `dsl.Buffer`. If the model updates
    its own buffers, a `state` argument follows, with a `dsl.Buffer` for each of their names. If it
    draws random numbers, a last argument is an integer `seed`.
    """
    if not isinstance(program, ExportedProgram):
        raise ArgumentError(
            f"from_exported takes an ExportedProgram, not a {type(program).__name__}",
            "Make one with torch.export.export(model, args).",
        )
    place = DeviceRef.GPU() if DeviceRef.from_device(device).is_gpu() else DeviceRef.CPU()
    table = torch.export.default_decompositions()
    table = {op: f for op, f in table.items() if is_expanded(op)} | decompositions()
    exported = _Exported(program.run_decompositions(table), place)
    declared = exported.parameters()
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in declared])

    def forward(*args: Any, **kwargs: Any) -> Any:
        return exported.trace(declared, signature.bind(*args, **kwargs).arguments)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    weights = dict(exported.weights.values())
    return dsl.graph(forward, inputs=[*declared.values()], device=device, weights=weights)
