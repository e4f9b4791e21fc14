"""Compiles some nodes of a graph as one executable."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from opweave import dsl
from opweave.dsl import BufferType, DeviceRef, DType, TensorType, Value, ops
from opweave.frontends.pytorch import tensors
from opweave.frontends.pytorch.flow import Flow, example_of, is_random, is_store
from opweave.frontends.pytorch.narrowing import stored_form
from opweave.frontends.pytorch.options import Options
from opweave.frontends.pytorch.schedule import Port, Region
from opweave.frontends.pytorch.sizes import Sizes, formula_of
from opweave.frontends.pytorch.translation import Translator, Weights


def _port(flow: Flow, node: Node) -> Port:
    example = example_of(node)
    order = None if example.ndim < 2 else tensors.memory_order(example)
    strides, binds = tuple(map(formula_of, example.stride())), flow.binds.get(node, ())
    return Port(node.name, order, example.dtype, example.device, strides, binds, example.is_conj())


def _type_at(port: Port, example: Any, device: DeviceRef) -> TensorType:
    def size_of(axis: int) -> int | str:
        """A computed size gets a name of its own, which needs no check outside the graph."""
        if isinstance(size := example.shape[axis], int):
            return size
        if (expression := size.node.expr).is_number:
            return int(expression)
        is_named = expression.is_Symbol and _is_size(expression, size.node.shape_env)
        return str(expression.name) if is_named else f"{port.name}_{axis}"

    shape = [*map(size_of, port.order or range(example.ndim))]
    return TensorType(tensors.element_type(example), shape, device)


def _as_stored(port: Port, x: Value) -> Value:
    x = ops.conj(x) if port.is_conj else x
    return ops.permute(x, port.order) if port.order else x


def _is_size(symbol: Any, shape_env: Any) -> bool:
    return bool(symbol.is_integer and shape_env.bound_sympy(symbol).lower >= 0)


def _shape_env(flow: Flow, symbol: Any) -> Any:
    example = example_of(flow.binders[symbol])
    return (example.fake_mode if isinstance(example, torch.Tensor) else example.node).shape_env


def _is_tensor(node: Node) -> bool:
    return isinstance(example_of(node), torch.Tensor)


def compile_region(
    flow: Flow,
    nodes: Sequence[Node],
    results: Sequence[Node],
    weights: Mapping[Node, Any],
    options: Options,
) -> Region:
    """`weights` are the inputs that it takes for constants."""
    inside = set(nodes)
    sources = [node for node in flow.sources(nodes) if node not in inside]
    stores = {node.args[0].name: node.name for node in nodes if is_store(node)}
    arrays = {node: stored_form(node, weights[node]) for node in sources if node in weights}
    inputs = {n: _port(flow, n) for n in sources if _is_tensor(n) and n not in weights}
    outputs = {n: _port(flow, n) for n in results if _is_tensor(n) and not is_store(n)}
    items, draws = [n for n in results if not _is_tensor(n)], any(map(is_random, nodes))

    place = DeviceRef.CPU() if options.device == "cpu" else DeviceRef.GPU()
    types: list[TensorType | BufferType] = []
    for node, port in inputs.items():
        type_ = _type_at(port, example_of(node), place)
        types.append(type_.as_buffer() if node.name in stores else type_)
    named = {str(size) for type_ in types for size in type_.shape}
    symbols = {s for s in flow.symbols(nodes) if flow.binders[s] not in inside}
    symbols = {symbol for symbol in symbols if symbol.name not in named}
    # A size that no tensor has arrives as the shape of an empty array, to stay a dim.
    dims = sorted((s for s in symbols if _is_size(s, _shape_env(flow, s))), key=str)
    scalars = sorted(symbols - set(dims), key=str)
    types += [TensorType(DType.bool, [symbol.name, 0], place) for symbol in dims]
    types += [TensorType("i64" if s.is_integer else "f64", [], place) for s in scalars]
    types += [TensorType(DType.int64, [], place)] * draws

    constants = Weights(arrays, nodes, options.quantize)

    def region(*args: Value) -> tuple[Value, ...]:
        rest = args[len(inputs) + len(dims) :]
        sizes = Sizes(dict(zip(scalars, rest, strict=False)))
        translator = Translator(flow, sizes, rest[-1] if draws else None, constants)
        for (node, port), value in zip(inputs.items(), args, strict=False):
            translator.give(node, value, port.order)
        for node in (node for node in sources if not _is_tensor(node)):
            translator.values[node] = sizes.number(example_of(node))
        found, numbers = translator.run(nodes, ([*outputs], items))
        return (*map(_as_stored, outputs.values(), found), *numbers)

    # Code does not depend on a named weight's elements. A buffer may be a mask or a range.
    parameters = {
        n.name: x for n, x in arrays.items() if isinstance(weights[n], torch.nn.Parameter)
    }
    parameters |= constants.quantizer.arrays
    graph = dsl.graph(region, inputs=types, device=options.device, weights=parameters)
    return Region(
        executable=graph.compile(*types),
        device=options.device,
        inputs=[*inputs.values()],
        stores=stores,
        dims=dims,
        scalars=scalars,
        is_random=draws,
        outputs=[*outputs.values()],
        items=[(node.name, flow.binds.get(node, ())) for node in items],
    )
