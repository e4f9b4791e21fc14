"""Respells the assertions of a graph that AOTAutograd would drop when it traces that graph."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from opweave.frontends.pytorch.sizes import bindings, symbols_in

aten = torch.ops.aten
_ITEMS = ("item", aten.item.default, aten._local_scalar_dense.default)


def keep_assertions(module: GraphModule) -> None:
    """Edits a graph from Dynamo or from `torch.export`, with its branches and loops."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            _give_messages(part.graph)
            _compare_settled_items(part.graph)
            part.recompile()


def _give_messages(graph: Graph) -> None:
    """An `_assert_async` without a message is taken for dead code."""
    for node in graph.nodes:
        is_assertion = node.target in (torch._assert_async, aten._assert_async)
        if is_assertion or node.target is aten._assert_async.default:
            if len(node.args) == 1 and not node.kwargs:
                node.target = aten._assert_async.msg
                node.args = (*node.args, "torch._assert_async failed: the tensor is zero")


def _compare_settled_items(graph: Graph) -> None:
    """After `torch._check(x.item() == 5)`, PyTorch takes the item for 5, in that check too."""
    tracer = GraphAppendingTracer(graph)
    binders: dict[Any, tuple[Node, Any]] = {}
    pending: list[tuple[Proxy, Any]] = []
    for node in list(graph.nodes):
        example = node.meta.get("val", node.meta.get("example_value"))
        fresh = {
            symbol: (node, read) for symbol, read in bindings(example) if symbol not in binders
        }
        binders |= fresh
        with graph.inserting_before(node.next):
            is_whole = isinstance(example, int | torch.SymInt | torch.SymBool)
            if node.target in _ITEMS and is_whole and not fresh:
                pending.append((Proxy(node.args[0], tracer).to(torch.int64, copy=True), example))
            waiting = []
            for tensor, number in pending:
                if (symbols := symbols_in(number)) <= binders.keys():
                    known = {s: binders[s][1](Proxy(binders[s][0], tracer)) for s in symbols}
                    _assert_equal(graph, tensor, number, known)
                else:
                    waiting.append((tensor, number))
            pending = waiting


def _assert_equal(graph: Graph, tensor: Proxy, number: Any, known: dict[Any, Proxy]) -> None:
    value = number
    if not isinstance(number, int):
        expression = number.node.expr
        value = sympy_interp(PythonReferenceAnalysis, known, expression) if known else expression
        value = value if known else number.node.pytype(value)
    message = f"torch._check failed: the program needs an item() to be {number}"
    graph.call_function(aten._assert_async.msg, ((tensor == value).node, message))
