"""Runs one ATen graph: its compiled regions, and PyTorch for what lies between them."""

import operator
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from opweave.frontends.pytorch import frozen, reports
from opweave.frontends.pytorch.flow import Flow, example_of, is_store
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
            dying = [node for node in flow.sources(nodes) if node not in needed]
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
        self._frozen: frozen.Frozen | None = None
        self._schedule: _Schedule | None = None
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Any:
        with self._lock:
            if self._frozen is None:
                self._frozen = frozen.Frozen(self._weight_positions(args), args)
            elif changed := self._frozen.changed(args):
                self._frozen.accept(changed, args)
                self._schedule = None
            if self._schedule is None:
                self._schedule = self._compile({at: args[at] for at in self._frozen.positions})
                reports.publish(reports.Partition(self._kind, self._schedule.summary()))
            schedule = self._schedule
        return schedule.run(args)

    def _weight_positions(self, args: Sequence[Any]) -> list[int]:
        nodes = self._module.graph.find_nodes(op="placeholder")
        return [
            position
            for position, (node, tensor) in enumerate(zip(nodes, args, strict=True))
            if id(tensor) in self._constants
            and isinstance(tensor, torch.Tensor)
            and frozen.can_freeze(tensor)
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
