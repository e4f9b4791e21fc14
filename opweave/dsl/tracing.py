"""Runs a Python function on traced values, and records the weights that it uses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import optree

from opweave import size_questions, trees
from opweave.devices import DeviceRef
from opweave.dialect.core import graph, promotion
from opweave.dialect.core.checking import check_symbols
from opweave.dialect.core.graph import Function, WeightSource, scope
from opweave.dialect.core.nodes import Block, Value
from opweave.dialect.core.types import TensorType, Type
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.runtime.memory.snapshots import Snapshots
from opweave.runtime.memory.weights import Weight


class Recorder:
    """Makes an argument for each weight, however often and however deep it is used."""

    follows_max = False  # Whether the trace is a MAX `Graph`.

    def __init__(self, named: Mapping[str, Any], snapshots: Snapshots | None = None) -> None:
        self.named, self.snapshots = dict(named), snapshots or Snapshots()
        self.prefix = ""  # For the weights of the subgraph that is being traced.
        self.arrays: dict[str, Weight | None] = {}  # None until a weight is supplied.
        self.seeds: list[Any] = []  # What `ops.random.set_seed` was given, in order.
        self._of_subgraphs: dict[str, Any] = {}
        self._subgraphs: list[Snapshots] = []  # Of those that are being traced, and have their own.
        self._values: dict[Any, Value] = {}
        self._names = {id(array): name for name, array in named.items()}

    @contextmanager
    def subgraph(self, prefix: str, named: Mapping[str, Any], own: Snapshots) -> Iterator[None]:
        """A context for a subgraph, whose own weights count unless the caller has others."""
        outer, self.prefix = self.prefix, self.prefix + prefix
        for name, array in named.items():
            supplied = self._of_subgraphs.get(self.prefix + name)
            if supplied is not None and supplied is not array:
                raise ArgumentError(
                    f"two subgraphs have a weight called {name!r}", "Give ops.call a prefix."
                )
            if self.prefix + name not in self.named:
                self.named[self.prefix + name] = self._of_subgraphs[self.prefix + name] = array
        enclosing = self._subgraphs
        self._subgraphs = [*enclosing, own] if self.snapshots.heeds(own) else enclosing
        try:
            yield
        finally:
            self.prefix, self._subgraphs = outer, enclosing

    def take(self, captured: Any) -> Weight:
        return self.snapshots.take(captured, *self._subgraphs)

    def is_named(self, owner: Any) -> bool:
        return id(owner) in self._names

    def _argument(self, key: Any, name: str, array: Weight | None, type_: Type) -> Value:
        if key not in self._values:
            entry = scope.blocks[0]
            entry.args.append(Value(type_, entry))
            self._values[key], self.arrays[name] = entry.args[-1], array
        return self._values[key]

    def weight(self, weight: Weight, owner: Any) -> Value:
        """The argument for a captured array. Arrays with equal contents are one weight."""
        type_ = TensorType(weight.array.dtype, weight.array.shape, scope.device)
        if name := self._names.get(id(owner)):
            return promotion.moved(self._argument(name, name, weight, type_), type_.device)
        name = f"weight{len(self.arrays)}"
        while name in self.named or name in self.arrays:
            name += "_"
        return self._argument((weight.digest, type_), name, weight, type_)

    def external(self, name: str, type_: TensorType) -> Value:
        name = self.prefix + name
        weight = self.take(self.named[name]) if name in self.named else None
        value = self._argument(name, name, weight, type_)
        array = weight.array if weight else value
        found = TensorType(array.dtype, array.shape, value.device)
        for given in (found, value.type):
            if given != type_:
                error = DTypeError if given.shape == type_.shape else ShapeError
                raise error(f"the weight {name!r} is {given}, but is declared as {type_}")
        return value


def flatten_results(results: Any) -> tuple[list[Value], optree.PyTreeSpec]:
    leaves, tree = trees.flatten(results)
    values = [promotion.as_value(leaf) for leaf in leaves]
    if any(value.is_buffer for value in values):
        raise ArgumentError("a graph cannot return a buffer", "Return ops.buffer_load of it.")
    return values, tree


def trace_block(
    function: Callable[..., Any], types: Sequence[Any]
) -> tuple[Block, optree.PyTreeSpec]:
    """A block of what `function` does to arguments of `types`, and the structure of its results."""
    structures = []

    def flat(*args: Value) -> list[Value]:
        values, tree = flatten_results(function(*args))
        structures.append(tree)
        return values

    return graph.build(types, flat), structures[0]


def trace(
    name: str,
    body: Callable[..., Any],
    types: Sequence[Type],
    device: DeviceRef,
    recorder: Recorder,
) -> tuple[Function, optree.PyTreeSpec]:
    """The function that `body` computes, and the structure of its results."""
    with graph.isolated(device, recorder), size_questions.tracing():
        block, tree = trace_block(body, types)
    function = Function(name, block, [WeightSource((weight,)) for weight in recorder.arrays])
    check_symbols(function)
    return function, tree
