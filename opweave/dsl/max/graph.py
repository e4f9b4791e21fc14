"""MAX's `Graph`: a trace that a `with` block holds open."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from opweave import size_questions
from opweave.devices import CPU, DeviceRef
from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.checking import check_symbols
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.graph import Function, WeightSource, scope
from opweave.dialect.core.nodes import Block, Value
from opweave.dialect.core.types import BufferType, TensorType, Type
from opweave.dsl import tracing
from opweave.dsl.graphs import GraphFunction
from opweave.dsl.max.constants import contents
from opweave.dsl.max.weights import Weight
from opweave.errors import ArgumentError, TraceError
from opweave.runtime.memory.weights import Weight as Captured


class _Recorder(tracing.Recorder):
    follows_max = True

    def weight(self, weight: Captured, owner: Any) -> Value:
        """Names a captured array so that no weight which is declared later can clash with it."""
        type_ = TensorType(weight.array.dtype, weight.array.shape, scope.device)
        return self._argument((weight.digest, type_), f"<array {len(self.arrays)}>", weight, type_)


class _Body(Block):
    def truth_of(self, value: Value) -> bool | None:
        """MAX's layers branch on comparisons of constants."""
        found = contents(value) if value.type.size == 1 else None
        return None if found is None else bool(found)


class _Open(threading.local):
    def __init__(self) -> None:
        self.graphs: list[tuple[Graph, Any]] = []  # Each with the context that restores the scope.


_open = _Open()


class _Current:
    def __get__(self, instance: Any, owner: Any = None) -> Graph:
        if not _open.graphs:
            raise TraceError("there is no current graph", "Use it inside `with Graph(...)`.")
        return _open.graphs[-1][0]


def _input_type(entry: Any) -> Type:
    type_ = TensorType.parse(entry) if isinstance(entry, str) else entry
    if not isinstance(type_, TensorType | BufferType):
        raise ArgumentError(f"an input type is a TensorType or a BufferType, not {entry!r}")
    return type_


class Graph:
    """A graph that is built by the ops in a `with` block, or by calling `forward` on its inputs.

    Further arguments go to `forward`. `custom_extensions` has no effect, since kernels come from
    `dsl.register_kernel`.
    """

    current = _Current()  # The graph of the innermost `with` block.

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any] | None = None,
        input_types: Iterable[Type | str] = (),
        *args: Any,
        custom_extensions: Iterable[Any] = (),
        **kwargs: Any,
    ) -> None:
        if not isinstance(name, str):
            raise ArgumentError(f"a graph's name is a string, not {name!r}")
        if isinstance(input_types, str) or not isinstance(input_types, Iterable):
            raise ArgumentError(f"input_types must be a list of types, not {input_types!r}")
        if forward is not None and not callable(forward):
            raise ArgumentError(
                f"forward must be a function, not {forward!r}", "Write input_types=."
            )
        if forward is None and (args or kwargs):
            raise ArgumentError(f"{name} has no forward to take the arguments {[*args, *kwargs]}")
        self.name, self.input_types = name, [*map(_input_type, input_types)]
        self._body, self._recorder = _Body(self.input_types), _Recorder({})
        self._blocks: list[Block] = [self._body]  # The open ones; none once it has its output.
        self.inputs = tuple(self._body.args)
        if forward is not None:
            with self:
                results = forward(*self.inputs, *args, **kwargs)
                if self._blocks or results is not None:
                    self.output(results)

    def __enter__(self) -> Self:
        context = contextlib.ExitStack()
        context.enter_context(graph.isolated(CPU, self._recorder, self._blocks))
        context.enter_context(size_questions.tracing())
        _open.graphs.append((self, context))
        return self

    def __exit__(self, *exception: object) -> None:
        _open.graphs.pop()[1].__exit__(None, None, None)

    def __repr__(self) -> str:
        return f"<Graph {self.name}>"

    def __str__(self) -> str:
        """The traced IR, once the graph has its output."""
        return repr(self) if self._blocks else self.as_function().mlir()

    def output(self, *outputs: Any) -> None:
        """Sets the results, which completes the graph."""
        if not self._blocks:
            raise TraceError(f"the graph {self.name} has its output already")
        if len(self._blocks) > 1:
            raise TraceError(f"the output of {self.name} cannot be set in a branch or a loop")
        with self:
            values, _ = tracing.flatten_results(outputs)
            graph.check_visible(values)
        self._body.outputs = values
        weights = [WeightSource((name,)) for name in self._recorder.arrays]
        check_symbols(Function(self.name, self._body, weights))
        self._blocks.clear()

    @property
    def output_types(self) -> list[Type]:
        self._check_complete()
        return self._body.types

    @property
    def device_chains(self) -> dict[DeviceRef, None]:
        """The devices in use, as keys. Effects keep program order, so none has a chain."""
        return dict.fromkeys(sorted(Function(self.name, self._body).devices(), key=str))

    @property
    def weight_names(self) -> list[str]:
        """The weights that a registry must supply, those of subgraphs included."""
        return [name for name, array in self._recorder.arrays.items() if array is None]

    def add_weight(self, weight: Weight, force_initial_weight_on_host: bool = True) -> Value:
        """The weight as a tensor of this graph. Using a `Weight` as an operand does the same."""
        if not isinstance(weight, Weight):
            raise ArgumentError(f"add_weight takes a Weight, not {weight!r}")
        with self:
            return weight._traced()

    def add_subgraph(
        self,
        name: str,
        forward: Callable[..., Any] | None = None,
        input_types: Iterable[Type | str] = (),
        custom_extensions: Iterable[Any] = (),
        devices: Iterable[Any] = (),
    ) -> Graph:
        """A new graph, for `ops.call`. It sees only its own inputs and weights."""
        return Graph(name, forward, input_types)

    def as_function(self, weights: Mapping[str, Any] | None = None) -> GraphFunction:
        """The graph as a `dsl.graph` function, which returns a tuple."""
        self._check_complete()

        def run(*args: Value) -> tuple[Value, ...]:
            return tuple(self._replay(args))

        run.__name__ = self.name
        return GraphFunction(run, self.input_types, CPU, weights, ())

    def _call_traced(self, args: Sequence[Any], kwargs: dict[str, Any], prefix: str) -> Any:
        return self.as_function()._call_traced(args, kwargs, prefix)

    def _check_complete(self) -> None:
        if self._blocks:
            raise TraceError(
                f"the graph {self.name} has no output",
                "End its `with` block with graph.output(...).",
            )

    def _replay(self, args: Sequence[Value]) -> list[Value]:
        for position, (x, declared) in enumerate(zip(args, self.input_types, strict=True)):
            if x.type != declared:
                raise ArgumentError(
                    f"{self.name}: the argument {position} must be {declared}, but is {x.type}"
                )
        recorded = zip(self._recorder.arrays.items(), self._body.args[len(args) :], strict=True)
        weights = [
            ops.constant_external(name, x.tensor_type)
            if array is None
            else ops.constant(array.original(), device=x.device)
            for (name, array), x in recorded
        ]
        return Cloner().inline(self._body, [*args, *weights])
