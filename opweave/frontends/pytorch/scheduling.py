"""Compiles an ATen graph to a schedule."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from opweave.frontends.pytorch import reports
from opweave.frontends.pytorch.flow import Flow, base_of, example_of, source_of
from opweave.frontends.pytorch.options import Options
from opweave.frontends.pytorch.partition import partition, refusals
from opweave.frontends.pytorch.regions import compile_region
from opweave.frontends.pytorch.schedule import Named, Region, Schedule, TorchCall, TorchStep
from opweave.frontends.pytorch.sizes import formula_of
from opweave.frontends.pytorch.tensors import DTYPES
from opweave.frontends.pytorch.translation import RefusedError, fallback_of

aten = torch.ops.aten

_ONLY_A_VIEW = "it is a view of an argument's storage"  # PyTorch makes it, and computes nothing.


def schedule_of(
    module: GraphModule, kind: str, frozen: Mapping[int, Any], options: Options
) -> Schedule:
    """`frozen` has the arguments that never change, by their positions."""
    refused = refusals(module) | _views_of_storage(module)
    while True:
        flow = Flow(module, refused)
        pairs = ((flow.placeholders[at], tensor) for at, tensor in frozen.items())
        weights = {node: tensor for node, tensor in pairs if _can_be_weight(node, tensor)}
        try:
            return _schedule(flow, kind, weights, options)
        except RefusedError as error:
            refused = refused | dict(error.reasons)


def _schedule(flow: Flow, kind: str, weights: Mapping[Node, Any], options: Options) -> Schedule:
    fallbacks = {
        node: fallback_of(node, reason)
        for node in flow.work
        if (reason := flow.refused.get(node, _ONLY_A_VIEW)) != _ONLY_A_VIEW
    }
    if fallbacks and not options.fallback:
        raise next(iter(fallbacks.values())).error(reports.FALLBACK_HINT)
    steps: list[tuple[Region | TorchStep, list[str]]] = []
    summary: list[reports.Region | reports.Fallback] = []
    needed = _needs(flow, [flow.output])
    for part in reversed(partition(flow)):
        nodes = part if isinstance(part, list) else [part]
        kept = needed.union(nodes, weights)
        step: Region | TorchStep
        if part is nodes:
            step = compile_region(flow, nodes, [n for n in nodes if n in needed], weights, options)
            names = (str(n.target) for n in nodes if isinstance(n.target, torch._ops.OperatorBase))
            summary.append(reports.Region(tuple(names), tuple(step.executable.kernels)))
        else:
            step = TorchStep(
                part.name, _call(flow, part), flow.binds.get(part, ()), source_of(part)
            )
            summary += [fallbacks[part]] if part in fallbacks else []
        steps.append((step, [node.name for node in flow.sources(nodes) if node not in kept]))
        needed |= _needs(flow, nodes)
    return Schedule(
        arguments=[node.name for node in flow.placeholders],
        binds={node.name: binds for node, binds in flow.binds.items() if node.op == "placeholder"},
        steps=steps[::-1],
        results=_operands(flow, flow.output.args[0]),
        summary=reports.Partition(kind, tuple(summary[::-1])),
    )


def _needs(flow: Flow, nodes: Sequence[Node]) -> set[Node]:
    return {*flow.sources(nodes), *(flow.binders[symbol] for symbol in flow.symbols(nodes))}


def _call(flow: Flow, node: Node) -> TorchCall:
    return TorchCall(node.target, _operands(flow, node.args), _operands(flow, node.kwargs))


def _operands(flow: Flow, nest: Any) -> Any:
    """`nest`, with the way to each value in place of its node."""

    def operand(node: Node) -> Any:
        if node.op == "get_attr":
            return example_of(node)
        if node.op == "placeholder" or not flow.is_free(node):
            return Named(node.name)
        return formula_of(example_of(node)) if flow.is_number(node) else _call(flow, node)

    return map_arg(nest, operand)


def _can_be_weight(node: Node, tensor: Any) -> bool:
    is_dense = tensor.layout is torch.strided and tensor.dtype in DTYPES
    return is_dense and all(type(size) is int for size in example_of(node).shape)


def _views_of_storage(module: GraphModule) -> dict[Node, str]:
    """Only the real argument has the storage and the offset that `as_strided` means."""
    nodes = module.graph.find_nodes(op="call_function", target=aten.as_strided.default)
    return {node: _ONLY_A_VIEW for node in nodes if base_of(node).op == "placeholder"}
