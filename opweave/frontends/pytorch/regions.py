"""A compiled region: some nodes of a graph as one executable, called on PyTorch's tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from opweave import dsl
from opweave.dsl import BufferType, DeviceRef, DType, TensorType, Value, ops
from opweave.frontends.pytorch import reports, tensors
from opweave.frontends.pytorch.flow import Flow, example_of, is_random, is_store
from opweave.frontends.pytorch.narrowing import stored_form
from opweave.frontends.pytorch.sizes import Sizes, evaluate
from opweave.frontends.pytorch.translation import Translator


class _Port:
    """A tensor that enters or leaves a region. It crosses with its axes in memory order."""

    def __init__(self, node: Node) -> None:
        self.node, self.example = node, example_of(node)
        self.order = tensors.memory_order(self.example) if self.example.ndim > 1 else None
        if self.order and self.example.is_complex():
            self.order = None
        self.strides = self.example.stride()
        self.is_static = all(type(n) is int for n in (*self.example.shape, *self.strides))

    def type(self, device: DeviceRef) -> TensorType:
        shape = [self._size(axis) for axis in self.order or range(self.example.ndim)]
        dtype = tensors.element_type(self.example)
        return TensorType(dtype, shape + [2] * self.example.is_complex(), device)

    def _size(self, axis: int) -> int | str:
        """A computed size gets a name of its own, which needs no check outside the graph."""
        if isinstance(size := self.example.shape[axis], int):
            return size
        if (expression := size.node.expr).is_number:
            return int(expression)
        is_named = expression.is_Symbol and _is_size(expression, size.node.shape_env)
        return str(expression.name) if is_named else f"{self.node.name}_{axis}"

    def arranged(self, tensor: Any) -> Any:
        return tensor.permute(self.order) if self.order else tensor

    def restored(self, result: Any, known: Mapping[Any, Any]) -> Any:
        """A result with the strides that PyTorch would have given it."""
        tensor = tensors.to_tensor(result, self.example)
        tensor = tensor.permute(tensors.inverse(self.order)) if self.order else tensor
        strides = (
            self.strides if self.is_static else tuple(evaluate(n, known) for n in self.strides)
        )
        if tensor.stride() == strides:
            return tensor
        axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
        if not tensor.numel() or all(size == 1 or a == b for size, a, b in axes):
            return tensor.as_strided(tensor.shape, strides)
        spread = tensor.new_empty_strided(tensor.shape, strides)
        distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
        spread[distinct] = tensor[distinct]
        return spread


def _is_size(symbol: Any, shape_env: Any) -> bool:
    return bool(symbol.is_integer and shape_env.bound_sympy(symbol).lower >= 0)


class Region:
    """Compiles `nodes`. `weights` are the inputs that it takes for constants."""

    def __init__(
        self,
        flow: Flow,
        nodes: Sequence[Node],
        results: Sequence[Node],
        weights: Mapping[Node, Any],
        device: str,
    ) -> None:
        self._flow, self._nodes, self._device = flow, nodes, device
        inside = set(nodes)
        sources = [node for node in flow.sources(nodes) if node not in inside]
        self._stores = {node.args[0]: node for node in nodes if is_store(node)}
        read = [node for node in sources if isinstance(example_of(node), torch.Tensor)]
        self._weights = {n: stored_form(n, weights[n]) for n in read if n in weights}
        self._inputs = [_Port(node) for node in read if node not in weights]
        self._numbers = [node for node in sources if node not in read]
        results = [node for node in results if not is_store(node)]
        self._outputs = [_Port(n) for n in results if isinstance(example_of(n), torch.Tensor)]
        self._items = [n for n in results if not isinstance(example_of(n), torch.Tensor)]
        self._is_random = any(map(is_random, nodes))

        place = DeviceRef.CPU() if device == "cpu" else DeviceRef.GPU()
        types: list[TensorType | BufferType] = [
            port.type(place).as_buffer() if port.node in self._stores else port.type(place)
            for port in self._inputs
        ]
        named = {str(size) for type_ in types for size in type_.shape}
        symbols = {s for s in flow.symbols(nodes) if flow.binders[s] not in inside}
        symbols = {symbol for symbol in symbols if symbol.name not in named}
        # A size that no tensor has arrives as the shape of an empty array, to stay a dim.
        self._dims = sorted((s for s in symbols if _is_size(s, self._shape_env(s))), key=str)
        self._scalars = sorted(symbols - set(self._dims), key=str)
        types += [TensorType(DType.bool, [symbol.name, 0], place) for symbol in self._dims]
        types += [TensorType("i64" if s.is_integer else "f64", [], place) for s in self._scalars]
        types += [TensorType(DType.int64, [], place)] * self._is_random

        # Code does not depend on a named weight's elements. A buffer may be a mask or a range.
        parameters = {
            node.name: array
            for node, array in self._weights.items()
            if isinstance(weights[node], torch.nn.Parameter)
        }
        graph = dsl.graph(self.region, inputs=types, device=device, weights=parameters)
        self._executable = graph.compile(*types)

    def _shape_env(self, symbol: Any) -> Any:
        example = example_of(self._flow.binders[symbol])
        is_tensor = isinstance(example, torch.Tensor)
        return (example.fake_mode if is_tensor else example.node).shape_env

    def region(self, *args: Value) -> tuple[Value, ...]:
        rest = args[len(self._inputs) + len(self._dims) :]
        sizes = Sizes(dict(zip(self._scalars, rest, strict=False)))
        translator = Translator(self._flow, sizes, rest[-1] if self._is_random else None)
        for port, value in zip(self._inputs, args, strict=False):
            translator.give(port.node, value, port.order)
        for node, array in self._weights.items():
            translator.give_weight(node, array)
        for node in self._numbers:
            translator.values[node] = sizes.number(example_of(node))
        wanted = [port.node for port in self._outputs], self._items
        outputs, items = translator.run(self._nodes, wanted)
        pairs = zip(self._outputs, outputs, strict=True)
        return (*(ops.permute(x, port.order) if port.order else x for port, x in pairs), *items)

    @property
    def summary(self) -> reports.Region:
        names = (
            str(n.target) for n in self._nodes if isinstance(n.target, torch._ops.OperatorBase)
        )
        return reports.Region(tuple(names), tuple(self._executable.kernels))

    def run(self, values: dict[Node, Any], known: Mapping[Any, Any]) -> None:
        """Reads its inputs from `values`, and adds its results."""
        args, staged = [], []
        for port in self._inputs:
            tensor = port.arranged(values[port.node])
            if port.node not in self._stores:
                args.append(self._argument(tensor))
                continue
            values[self._stores[port.node]] = values[port.node]
            if self._device == "cpu" and tensors.is_shareable(tensor):
                args.append(dsl.Buffer.sharing(tensors.to_array(tensor)))
            else:
                args.append(dsl.Buffer(self._argument(tensor), self._device))
                staged.append((tensor, args[-1]))
        args += [np.empty((known[symbol], 0), bool) for symbol in self._dims]
        args += [
            np.array(known[s], np.int64 if s.is_integer else np.float64) for s in self._scalars
        ]
        if self._is_random:
            args.append(torch.randint(2**62, ()).numpy())
        results = self._executable(*args)
        for tensor, buffer in staged:
            tensor.detach().copy_(tensors.to_tensor(buffer, tensor))
        self._collect(results, values, known)

    def _argument(self, tensor: Any) -> Any:
        if tensor.is_cuda and self._device.startswith("cuda") and not tensor.is_complex():
            return tensor.detach().resolve_neg()
        return tensors.to_array(tensor.contiguous())

    def _collect(self, results: Any, values: dict[Node, Any], known: Any) -> None:
        for node, item in zip(self._items, results[len(self._outputs) :], strict=True):
            values[node] = item.item()
            known.update((s, read(values[node])) for s, read in self._flow.binds.get(node, ()))
        for port, result in zip(self._outputs, results, strict=False):
            if binds := self._flow.binds.get(port.node):  # Its strides may need its own sizes.
                tensor = tensors.to_tensor(result, port.example)
                tensor = tensor.permute(tensors.inverse(port.order)) if port.order else tensor
                known.update((symbol, read(tensor)) for symbol, read in binds)
            values[port.node] = port.restored(result, known)
