"""Runs one ATen graph: its compiled regions, and PyTorch for what lies between them."""

import operator
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from opweave.frontends.pytorch import reports
from opweave.frontends.pytorch.flow import Flow, example_of, is_store
from opweave.frontends.pytorch.frozen import MOST_CHANGES, Frozen, can_freeze
from opweave.frontends.pytorch.partition import partition, refusals
from opweave.frontends.pytorch.regions import Region
from opweave.frontends.pytorch.sizes import evaluate
from opweave.frontends.pytorch.translation import RefusedError, fallback_of


@dataclass(frozen=True)
class Options:
    device: str
    fallback: bool


class _Schedule:
    """The steps of a graph, compiled for one set of weights."""

    def __init__(self, flow: Flow, weights: dict[Node, Any], options: Options) -> None:
        self.flow = flow
        for node in () if options.fallback else flow.work:
            if node in flow.refused:
                hint = 'With options={"fallback": True} it runs in PyTorch.'
                raise fallback_of(node, flow.refused[node]).error(hint)
        parts = partition(flow)
        self.steps: list[tuple[Region | Node, list[Node]]] = []  # With the values that then die.
        last = [flow.output, *flow.assertions]
        needed = self._needs(last)
        for part in reversed(parts):
            nodes = part if isinstance(part, list) else [part]
            results = [node for node in nodes if node in needed]
            kept = needed.union(nodes, weights)
            dying = [node for node in flow.sources(nodes) if node not in kept]
            step = Region(flow, part, results, weights, options.device) if part is nodes else part
            self.steps.insert(0, (step, dying))
            needed |= self._needs(nodes)

    def _needs(self, nodes: Sequence[Node]) -> set[Node]:
        binders = (self.flow.binders[symbol] for symbol in self.flow.symbols(nodes))
        return {*self.flow.sources(nodes), *binders}

    def summary(self) -> tuple[reports.Region | reports.Fallback, ...]:
        return tuple(
            step.summary if isinstance(step, Region) else fallback_of(step, self.flow.refused[step])
            for step, _ in self.steps
            if isinstance(step, Region) or step.target is not operator.getitem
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
        for node in flow.assertions:
            call(node)
        return map_arg(flow.output.args[0], value)


class _Instance:
    """A graph with one module's weights. Dynamo gives equal modules the same graph."""

    def __init__(self, weights: Frozen, owners: Sequence[Any], forget: Callable[..., None]) -> None:
        self.weights, self.calls = weights, 0
        self.schedule: _Schedule | None = None
        self._owners = [weakref.ref(owner, forget) for owner in owners]


class Program:
    """A graph from AOTAutograd. It is compiled at its first call, which brings the weights."""

    def __init__(
        self, module: GraphModule, kind: str, constants: Collection[int], options: Options
    ) -> None:
        """`constants` has the `id` of each tensor that may be taken for a weight."""
        self._module, self._kind, self._constants, self._options = module, kind, constants, options
        # AOTAutograd then passes one list. Its wrappers copy only the instance's own attributes.
        self._boxed_call = True
        self._refused = refusals(module)
        self._weights: list[int] | None = None  # Positions among the arguments, as is the next.
        self._parameters: list[int] = []
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._short_lived = 0
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Any:
        with self._lock:
            instance = self._instance(args)
            if changed := instance.weights.changed(args):
                instance.weights.accept(changed, args)
                instance.schedule = None
            if instance.schedule is None:
                instance.schedule = self._compile({i: args[i] for i in instance.weights.positions})
                reports.publish(reports.Partition(self._kind, instance.schedule.summary()))
            instance.calls += 1
            schedule = instance.schedule
        return schedule.run(args)

    def _instance(self, args: Sequence[Any]) -> _Instance:
        if self._weights is None:
            self._weights = self._weight_positions(args)
            self._parameters = [i for i in self._weights if isinstance(args[i], torch.nn.Parameter)]
        owners = [args[position] for position in self._parameters]
        if (key := tuple(map(id, owners))) not in self._instances:
            positions = [position for position in self._weights if can_freeze(args[position])]
            if self._short_lived > MOST_CHANGES:  # The parameters are made anew for each call.
                key, owners, positions = (), [], []
            made = _Instance(Frozen(positions, args), owners, lambda _: self._forget(key))
            return self._instances.setdefault(key, made)
        return self._instances[key]

    def _forget(self, key: tuple[int, ...]) -> None:
        """Frees the packed weights of a module that is gone."""
        if instance := self._instances.pop(key, None):
            self._short_lived += instance.calls == 1

    def _weight_positions(self, args: Sequence[Any]) -> list[int]:
        nodes = self._module.graph.find_nodes(op="placeholder")
        return [
            position
            for position, (node, tensor) in enumerate(zip(nodes, args, strict=True))
            if id(tensor) in self._constants
            and isinstance(tensor, torch.Tensor)
            and all(type(size) is int for size in example_of(node).shape)
            and not any(is_store(user) and user.args[0] is node for user in node.users)
        ]

    def _compile(self, by_position: dict[int, Any]) -> _Schedule:
        while True:
            flow = Flow(self._module, self._refused)
            weights = {flow.placeholders[at]: tensor for at, tensor in by_position.items()}
            try:
                return _Schedule(flow, weights, self._options)
            except RefusedError as error:
                self._refused = self._refused | dict(error.reasons)
