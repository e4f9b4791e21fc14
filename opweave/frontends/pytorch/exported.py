"""Converts a `torch.export` program to a graph."""

import copy
import inspect
from collections.abc import Collection, Mapping, Sequence
from inspect import Parameter
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree

from opweave import dsl
from opweave.dsl import DeviceRef, TensorType, Value, ops
from opweave.errors import ArgumentError
from opweave.frontends.pytorch import tensors
from opweave.frontends.pytorch.assertions import keep_assertions
from opweave.frontends.pytorch.decompositions import decompositions
from opweave.frontends.pytorch.flow import Flow, example_of, is_random
from opweave.frontends.pytorch.input_sizes import InputSizes, shape_env_of
from opweave.frontends.pytorch.linalg_errors import unwrap_checks
from opweave.frontends.pytorch.lowerings import is_expanded, respelled
from opweave.frontends.pytorch.narrowing import stored_form
from opweave.frontends.pytorch.options import check_quantize
from opweave.frontends.pytorch.partition import refusals
from opweave.frontends.pytorch.recurrent_layers import looped_layers
from opweave.frontends.pytorch.sizes import SYMBOLIC
from opweave.frontends.pytorch.translation import RefusedError, Translator, Weights, fallback_of
from opweave.frontends.pytorch.upsampling import vector_overloads, whole_upsampling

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


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    """The same program in ops that have lowerings."""
    edited = copy.copy(program)
    edited._graph_module = copy.deepcopy(program.graph_module)
    keep_assertions(edited.graph_module)
    edited._guards_code = []  # Traced again, each `max` and `or` in them would become stricter.
    # Loading lists derived sizes among the symbols, which `run_decompositions` then fails on.
    ranges = shape_env_of(program).var_to_range
    for derived in [size for size in ranges if not size.is_Symbol]:
        del ranges[derived]
    table = torch.export.default_decompositions()
    table = {op: f for op, f in table.items() if is_expanded(op)} | decompositions()
    with whole_upsampling(), looped_layers():
        return edited.run_decompositions(table | vector_overloads())


def _check_constant(name: str, given: Any, fixed: Any) -> None:
    """An argument that export took for a constant cannot have another value."""
    message = f"the program was exported for {name} == {fixed!r}"
    if isinstance(given, Value) and not given.rank and isinstance(fixed, int | float):
        is_whole = isinstance(fixed, int) and not given.dtype.is_float()
        number = ops.cast(given, "i64" if is_whole else "f64")
        ops.check(number == fixed + 0 if fixed == fixed else number != number, message)
    elif isinstance(given, Value) or not all(
        a == b or (a != a and b != b)
        for a, b in zip_longest(*map(_pytree.tree_leaves, (given, fixed)), fillvalue=...)
    ):
        raise ArgumentError(f"{message}, but got {given!r}", "Export it again with this value.")


def _is_update(spec: Any) -> bool:
    return spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN)


class _Exported:
    """A functional program, with its inputs sorted into arguments, weights and state."""

    def __init__(self, program: ExportedProgram, place: DeviceRef, quantize: str | None) -> None:
        self.program, self.place = _decomposed(program), place
        module, signature = self.program.graph_module, self.program.graph_signature
        unwrap_checks(module)
        self.flow = Flow(module, refusals(module))
        for node in self.flow.work:
            if node in self.flow.refused:
                raise fallback_of(node, self.flow.refused[node]).error(_NO_FALLBACK)
        self.updated = {spec.target for spec in signature.output_specs if _is_update(spec)}
        self.arguments: list[Node] = []
        self.constants: dict[Node, Any] = {}  # The arguments that export specialised.
        self.state: dict[str, Node] = {}
        self.weights: dict[Node, tuple[str, Any]] = {}
        held = self.program.state_dict | self.program.constants
        for node, spec in zip(self.flow.placeholders, signature.input_specs, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                self.arguments.append(node)
                if isinstance(spec.arg, ConstantArgument):
                    self.constants[node] = spec.arg.value
            elif spec.target in self.updated:
                self.state[spec.target] = node
            elif isinstance(held.get(spec.target), torch.Tensor):
                self.weights[node] = spec.target, np.array(stored_form(node, held[spec.target]))
            elif spec.kind is not InputKind.TOKEN:
                raise ArgumentError(f"the program's input {node.name} is not a tensor")
        arrays = {node: array for node, (_, array) in self.weights.items()}
        self.arrays = Weights(arrays, self.flow.work, quantize)
        self.is_random = any(map(is_random, self.flow.work))
        self.sizes = InputSizes(program, self.arguments)

    def type_of(self, node: Node) -> Any:
        if node in self.constants:
            return None
        if isinstance(example := example_of(node), SYMBOLIC):
            return TensorType(
                "f64" if isinstance(example, torch.SymFloat) else "i64", [], self.place
            )
        found = TensorType(tensors.element_type(example), self.sizes.shape(node), self.place)
        is_updated = node.name in self.updated or node in self.state.values()
        return found.as_buffer() if is_updated else found

    def parameters(self) -> dict[str, Any]:
        """The nodes in each of the graph's parameters, in order, but for the seed."""
        args, kwargs = self.program.call_spec.in_spec.unflatten(self.arguments)
        names = self.program.module_call_graph[0].signature.forward_arg_names or []
        positional = [name for name in names if name not in kwargs]
        found = {
            positional[i] if i < len(positional) else f"arg{i}": arg for i, arg in enumerate(args)
        }
        return {**found, **kwargs, **({"state": self.state} if self.state else {})}

    def trace(self, given: Mapping[str, Any]) -> Any:
        inputs: dict[Node, Any] = {}
        for name, nest in self.parameters().items():
            nodes, tree = _pytree.tree_flatten(nest)
            if any(node not in self.constants for node in nodes):
                inputs |= zip(nodes, tree.flatten_up_to(given[name]), strict=True)
            elif name in given:
                _check_constant(name, given[name], _pytree.tree_map(self.constants.get, nest))
        for node, fixed in self.constants.items():  # Beside tensors, None leaves one out.
            if (value := inputs.pop(node, None)) is not None:
                _check_constant(node.name, value, fixed)
        seed = given["seed"] if self.is_random else None
        translator = Translator(self.flow, self.sizes.checked(inputs), seed, self.arrays)
        for node, value in inputs.items():
            if not isinstance(example_of(node), SYMBOLIC):
                translator.give(node, value)
        buffers = {node.name: x for node, x in inputs.items()}
        buffers |= {name: inputs[node] for name, node in self.state.items()}
        return _plain(self.program.call_spec.out_spec.unflatten(self._run(translator, buffers)))

    def _run(self, translator: Translator, buffers: Mapping[str, Value]) -> Sequence[Any]:
        """Gives the results. A store comes straight after its value, so that it is in place."""
        specs = self.program.graph_signature.output_specs
        outputs = list(zip(specs, self.flow.output.args[0], strict=True))
        stores = [(node, s.target) for s, node in outputs if _is_update(s)]
        try:
            for node, target in sorted(stores):  # Nodes compare by their place in the graph.
                earlier = [each for each in self.flow.work if each < node]
                buffer = buffers[target]
                ops.buffer_store(buffer, respelled(translator.run(earlier, node), buffer.shape))
            results = [node for s, node in outputs if s.kind is OutputKind.USER_OUTPUT]
            return translator.run(self.flow.work, results)  # type: ignore[no-any-return]
        except RefusedError as error:
            raise fallback_of(*next(iter(error.reasons.items()))).error(_NO_FALLBACK) from None


def _signature(names: Sequence[str], required: Collection[str]) -> inspect.Signature:
    """A constant may be left out. So one that comes before a tensor can only be a keyword."""
    last = max((i for i, name in enumerate(names) if name in required), default=0)
    early = [name for name in names[:last] if name not in required]
    either, keyword = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
    parameters = [Parameter(name, either) for name in names if name in required]
    return inspect.Signature(
        parameters
        + [
            Parameter(name, keyword if early else either, default=None)
            for name in names
            if name not in required
        ]
    )


def from_exported(
    program: ExportedProgram, device: str = "cpu", *, quantize: str | None = None
) -> Any:
    """A `dsl.graph` that computes what a `torch.export` program does.

    It takes the model's tensor arguments. An updated one is a `dsl.Buffer`. If the model updates
    its own buffers, a `state` argument follows, with a `dsl.Buffer` for each of their names. If it
    draws random numbers, a last argument is an integer `seed`. Its weights are a copy of what the
    program's are now, and it raises wherever the program's ranges, guards or assertions would.
    With `quantize="int8"`, its matrices and embeddings have 8 bits.
    """
    check_quantize(quantize)
    if not isinstance(program, ExportedProgram):
        raise ArgumentError(
            f"from_exported takes an ExportedProgram, not a {type(program).__name__}",
            "Make one with torch.export.export(model, args).",
        )
    place = DeviceRef.GPU() if DeviceRef.from_device(device).is_gpu() else DeviceRef.CPU()
    exported = _Exported(program, place, quantize)
    types = _pytree.tree_map(exported.type_of, exported.parameters())
    if exported.is_random:
        types["seed"] = TensorType("i64", [], place)
    declared = {name: nest for name, nest in types.items() if _pytree.tree_any(bool, nest)}
    signature = _signature([*types], declared)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return exported.trace(signature.bind(*args, **kwargs).arguments)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return dsl.graph(
        forward,
        inputs=[*declared.values()],
        device=device,
        weights=dict(exported.weights.values()) | exported.arrays.quantizer.arrays,
        static_argnames=[name for name in types if name not in declared],
    )
