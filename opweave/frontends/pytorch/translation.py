"""Traces the nodes of an FX graph as `ops`."""

import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from opweave.dsl import DType, TensorType, Value, ops
from opweave.errors import OpweaveError, Source
from opweave.frontends.pytorch import tensors
from opweave.frontends.pytorch.flow import Flow, example_of, is_store, source_of
from opweave.frontends.pytorch.lowerings import LOWERINGS, Call, as_dtype, respelled
from opweave.frontends.pytorch.partition import refusals
from opweave.frontends.pytorch.quantizing import Quantizer
from opweave.frontends.pytorch.reports import Fallback, UnsupportedError
from opweave.frontends.pytorch.sizes import SYMBOLIC, Size, Sizes, bindings
from opweave.frontends.pytorch.updates import in_order

# What these say is in the node's example, or does not matter to its elements.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


class Weights:
    """The inputs that are constants, as arrays. Only those that are read become weights."""

    def __init__(
        self, arrays: Mapping[Node, Any], nodes: Sequence[Node], quantize: str | None
    ) -> None:
        self.arrays, self.quantizer = arrays, Quantizer(nodes if quantize else (), arrays)


class RefusedError(Exception):
    """Some nodes turned out to have no lowering for their arguments."""

    def __init__(self, reasons: Mapping[Node, str]) -> None:
        self.reasons = reasons


def fallback_of(node: Node, reason: str) -> Fallback:
    return Fallback(str(node.target), reason, source_of(node))


def _run(step: Callable[[], Any]) -> Any: return step()  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _runner_at(source: Source | None) -> Callable[[Callable[[], Any]], Any]:
    """`_run` as if it stood at a line of the model. Ops, and so errors and profiles, name that."""
    if source is None:
        return _run
    code = _run.__code__.replace(
        co_filename=source.file, co_firstlineno=source.line, co_name=source.function
    )
    return types.FunctionType(code, {})


class Translator:
    """Gives each node its traced value. It starts with those of the nodes from outside."""

    def __init__(
        self, flow: Flow, sizes: Sizes, seed: Value | None, weights: Weights | None = None
    ) -> None:
        self.flow, self.sizes, self.seed = flow, sizes, seed
        self._weights = weights or Weights({}, (), None)
        self.values: dict[Node, Any] = {}
        self._buffers: dict[Node, tuple[Value, Sequence[int] | None]] = {}
        self._refused: dict[Node, str] = {}
        self._keys = 0

    def give(self, node: Node, value: Value, order: Sequence[int] | None = None) -> None:
        """Supplies a node's tensor, or the buffer that holds it, with its axes in `order`."""
        if value.is_buffer:
            self._buffers[node] = value, order
            value = ops.buffer_load(value)
        value = ops.permute(value, tensors.inverse(order)) if order else value
        self.values[node] = respelled(value, self.shape(example_of(node)))

    def run(self, nodes: Sequence[Node], results: Any) -> Any:
        """Traces `nodes`, and gives `results` with a value in place of each node."""
        for node in in_order(nodes):
            self.value(node)
        found = map_arg(results, self.value)
        if self._refused:
            raise RefusedError(self._refused)
        return found

    def value(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = _runner_at(source_of(node))(lambda: self._attempt(node))
        return self.values[node]

    def shape(self, example: Any) -> list[Size]:
        return [*map(self.sizes.size, example.shape)]

    def number(self, number: Any) -> Any:
        return self.sizes.number(number)

    def key(self) -> Value:
        """A key for random numbers that no other op has."""
        if self.seed is None:
            raise UnsupportedError("random numbers need a seed, which this graph does not have")
        self._keys += 1
        return ops.fold_in(self.seed, self._keys)

    def call(self, module: GraphModule, args: Sequence[Any]) -> list[Value]:
        """Traces a branch or the body of a loop."""
        flow = Flow(module, refusals(module))
        inner = Translator(flow, self.sizes, None)
        for node, value in zip(flow.placeholders, args, strict=True):
            inner.values[node] = value
        reasons = {node: flow.refused[node] for node in flow.work if node in flow.refused}
        try:
            if not reasons:
                results = inner.run(flow.work, flow.output.args[0])
                return list(results) if isinstance(results, Sequence) else [results]
        except RefusedError as error:
            reasons = dict(error.reasons)
        raise UnsupportedError(f"it holds {fallback_of(*next(iter(reasons.items())))}")

    def _attempt(self, node: Node) -> Any:
        try:
            return self._translate(node)
        except OpweaveError as error:
            # Tracing goes on with zeros, so that one pass finds every such node.
            self._refused[node] = error.message
            return self._like(node, example_of(node), None)

    def _translate(self, node: Node) -> Any:
        example = example_of(node)
        if node in self._weights.arrays:  # It may be stored in a narrower dtype than its own.
            stored = ops.constant(self._weights.arrays[node])
            return respelled(as_dtype(stored, tensors.element_type(example)), self.shape(example))
        if (quantized := self._weights.quantizer.translate(node, self.value)) is not None:
            return self._like(node, example, quantized)
        if node.op == "get_attr":
            is_tensor = isinstance(example, torch.Tensor)
            return ops.constant(tensors.to_array(example)) if is_tensor else example
        if self.flow.is_number(node) or (
            node.op == "placeholder" and isinstance(example, SYMBOLIC)
        ):
            return self.sizes.number(example)
        args, kwargs = map_arg((node.args, node.kwargs), self.value)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if is_store(node):
            buffer, order = self._buffers[node.args[0]]
            stored = Call(node, self).fitted(args[1])
            in_order = ops.permute(stored, order) if order else stored
            ops.buffer_store(buffer, respelled(in_order, buffer.shape))
            return stored
        options = {name: value for name, value in kwargs.items() if name not in _PLACEMENT}
        result = LOWERINGS[node.target](Call(node, self), *args, **options)
        return self._like(node, example, result)

    def _like(self, node: Node, example: Any, result: Any) -> Any:
        """`result` with the dtypes and shapes that PyTorch gives it. None stands for zeros."""
        if isinstance(example, list | tuple):
            results = [None] * len(example) if result is None else result
            return [self._like(node, *pair) for pair in zip(example, results, strict=True)]
        if isinstance(example, SYMBOLIC):
            dtype = DType.float64 if isinstance(example, torch.SymFloat) else DType.int64
            number = as_dtype(0 if result is None else ops.reshape(result, []), dtype)
            for symbol, _ in bindings(example):
                self.sizes.scalars.setdefault(symbol, number)
            return self.sizes.number(example)
        if not isinstance(example, torch.Tensor):
            return example
        wanted = TensorType(tensors.element_type(example), self.shape(example))
        if result is None:
            return ops.full(wanted.shape, 0, wanted.dtype)
        return respelled(as_dtype(result, wanted.dtype), wanted.shape)
