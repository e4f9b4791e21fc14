"""Runs one ATen graph: its compiled regions, and PyTorch for what lies between them."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from opweave.frontends.pytorch import reports
from opweave.frontends.pytorch.flow import Flow, base_of, example_of
from opweave.frontends.pytorch.frozen import frozen_positions
from opweave.frontends.pytorch.partition import partition, refusals
from opweave.frontends.pytorch.regions import Region
from opweave.frontends.pytorch.sizes import evaluate
from opweave.frontends.pytorch.tensors import DTYPES
from opweave.frontends.pytorch.translation import RefusedError, fallback_of

aten = torch.ops.aten

MOST_SHORT_LIVED = 2  # Weights that are made anew for each call are cheaper to pass than to pack.
_ONLY_A_VIEW = "it is a view of an argument's storage"  # PyTorch makes it, and computes nothing.


@dataclass(frozen=True)
class Options:
    device: str
    fallback: bool
    freeze: bool


class _Schedule:
    """The steps of a graph, compiled for one set of weights."""

    def __init__(self, flow: Flow, weights: dict[Node, Any], options: Options) -> None:
        self.flow = flow
        for node in () if options.fallback else flow.work:
            if self._falls_back(node):
                raise fallback_of(node, flow.refused[node]).error(reports.FALLBACK_HINT)
        parts = partition(flow)
        self.steps: list[tuple[Region | Node, list[Node]]] = []  # With the values that then die.
        needed = self._needs([flow.output])
        for part in reversed(parts):
            nodes = part if isinstance(part, list) else [part]
            results = [node for node in nodes if node in needed]
            kept = needed.union(nodes, weights)
            dying = [node for node in flow.sources(nodes) if node not in kept]
            step = Region(flow, part, results, weights, options.device) if part is nodes else part
            self.steps.insert(0, (step, dying))
            needed |= self._needs(nodes)

    def _falls_back(self, node: Node) -> bool:
        return self.flow.refused.get(node, _ONLY_A_VIEW) != _ONLY_A_VIEW

    def _needs(self, nodes: Sequence[Node]) -> set[Node]:
        binders = (self.flow.binders[symbol] for symbol in self.flow.symbols(nodes))
        return {*self.flow.sources(nodes), *binders}

    def summary(self) -> tuple[reports.Region | reports.Fallback, ...]:
        return tuple(
            step.summary if isinstance(step, Region) else fallback_of(step, self.flow.refused[step])
            for step, _ in self.steps
            if isinstance(step, Region) or self._falls_back(step)
        )

    def run(self, args: list[Any]) -> Any:
        flow = self.flow
        values = dict(zip(flow.placeholders, args, strict=True))
        args.clear()  # What a backward graph was given can then be freed as it goes.
        known = {
            symbol: read(values[node])
            for node, binds in flow.binds.items()
            if node in values
            for symbol, read in binds
        }

        def value(node: Node) -> Any:
            if node in values:
                return values[node]
            if node.op == "get_attr":
                return example_of(node)
            return evaluate(example_of(node), known) if flow.is_number(node) else call(node)

        def call(node: Node) -> Any:
            return node.target(*map_arg(node.args, value), **map_arg(node.kwargs, value))

        for step, dying in self.steps:
            if isinstance(step, Region):
                step.run(values, known)
            else:
                values[step] = call(step)
                known.update((s, read(values[step])) for s, read in flow.binds.get(step, ()))
            for node in dying:
                values.pop(node, None)
        return map_arg(flow.output.args[0], value)


@dataclass
class _Instance:
    """A graph with the weights of one snapshot."""

    schedule: _Schedule
    owners: list[weakref.ref[Any]]
    calls: int = 0


class Program:
    """A graph from AOTAutograd. It is compiled at its first call, which brings any weights."""

    def __init__(self, module: GraphModule, kind: str, options: Options) -> None:
        self._module, self._kind, self._options = module, kind, options
        # AOTAutograd then passes one list. Its wrappers copy only the instance's own attributes.
        self._boxed_call = True
        self._captured = _lift_captured(module)
        self._refused = refusals(module) | _views_of_storage(module)
        # By the identities of their weights. Dynamo gives equal modules the same graph.
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._short_lived = 0
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Any:
        args += self._captured
        # AOTAutograd runs a first call in a mode of its own, which rejects any subclass of tensor.
        with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
            with self._lock:
                instance = self._instance(args)
                instance.calls += 1
            return instance.schedule.run(args)

    def _instance(self, args: Sequence[Any]) -> _Instance:
        positions = frozen_positions(args) if self._options.freeze else []
        key = tuple(id(args[at]) for at in positions)
        if key not in self._instances and self._short_lived > MOST_SHORT_LIVED:
            positions, key = [], ()  # A snapshot can be passed like any other arguments.
        if key not in self._instances:
            schedule = self._compile({at: args[at] for at in positions})
            reports.publish(reports.Partition(self._kind, schedule.summary()))
            owners = [weakref.ref(args[at], lambda _: self._forget(key)) for at in positions]
            self._instances[key] = _Instance(schedule, owners)
        return self._instances[key]

    def _forget(self, key: tuple[int, ...]) -> None:
        """Frees the packed weights of a snapshot that is gone."""
        if instance := self._instances.pop(key, None):
            self._short_lived += instance.calls == 1

    def _compile(self, frozen: dict[int, Any]) -> _Schedule:
        while True:
            flow = Flow(self._module, self._refused)
            pairs = ((flow.placeholders[at], tensor) for at, tensor in frozen.items())
            weights = {node: tensor for node, tensor in pairs if _can_be_weight(node, tensor)}
            try:
                return _Schedule(flow, weights, self._options)
            except RefusedError as error:
                self._refused = self._refused | dict(error.reasons)


def _can_be_weight(node: Node, tensor: Any) -> bool:
    is_dense = tensor.layout is torch.strided and tensor.dtype in DTYPES
    return is_dense and all(type(size) is int for size in example_of(node).shape)


def _lift_captured(module: GraphModule) -> list[Any]:
    """Makes a last argument of each real tensor that tracing came upon, which may yet change."""
    graph, captured = module.graph, []
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(tensor := example_of(node), torch.Tensor) and not _is_literal(node, tensor):
            with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                argument = graph.placeholder(f"captured{node.name}")
            argument.meta["val"] = tensor
            node.replace_all_uses_with(argument)
            graph.erase_node(node)
            captured.append(tensor)
    return captured


def _is_literal(node: Node, tensor: Any) -> bool:
    """Whether `torch.tensor` made it. `torch.from_numpy` looks alike, but borrows its storage."""
    is_fresh = all(user.target is aten.lift_fresh_copy.default for user in node.users)
    return is_fresh and bool(tensor.untyped_storage().resizable())


def _views_of_storage(module: GraphModule) -> dict[Node, str]:
    """Only the real argument has the storage and the offset that `as_strided` means."""
    nodes = module.graph.find_nodes(op="call_function", target=aten.as_strided.default)
    return {node: _ONLY_A_VIEW for node in nodes if base_of(node).op == "placeholder"}
