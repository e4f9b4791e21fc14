"""Makes the compile that follows a change of shape serve every later batch and length.

Dynamo frees only the sizes that it has seen change, and never a size of 1. So each new mixture of
batch and length would cost a compile, until its limit leaves the function to Python.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._dynamo import pgo
from torch._dynamo.exc import TensorifyScalarRestartAnalysis, TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree
from torch.utils._sympy.numbers import int_oo

_MARKS = {"_dynamo_dynamic_indices", "_dynamo_unbacked_indices", "_dynamo_strict_unbacked_indices"}

# Of the compile in progress. Dynamo runs one at a time.
_widened: set[Any] = set()
_allowing_ones = contextlib.ExitStack()


def widen_sizes(module: GraphModule, inputs: Sequence[Any]) -> None:
    """Has Dynamo trace the function again with more sizes free, if a shape has changed."""
    if (compile_id := CompileContext.current_compile_id()) in _widened:
        _check_ones(module)
    elif compile_id and _free_more_sizes(module, inputs):
        if _end not in torch._dynamo.callback_handler.end_callbacks:
            torch._dynamo.callback_handler.register_end_callback(_end)
        _widened.add(compile_id)
        _allowing_ones.enter_context(_config.patch(backed_size_oblivious=True))
        _allowing_ones.enter_context(mock.patch.object(InstructionTranslator, "run", _try_ones))
        # This is the only kind of restart that Dynamo takes from a backend.
        raise TensorifyScalarRestartAnalysis(restart_reason="opweave frees more sizes")


def _end(*unused: Any) -> None:
    _allowing_ones.close()
    _widened.clear()


def _free_more_sizes(module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Edits Dynamo's record of what varies. A user's own marks are left to decide."""
    config, frame = torch._dynamo.config, InstructionTranslator.current_tx().output.root_tx
    seen = pgo.get_code_state()[pgo.CodeId.make(frame.f_code, frame.closure)].automatic_dynamic
    tensors = {
        name: x
        for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        if type(x) is torch.Tensor and x.ndim and not x.is_nested
        if (name := getattr(node._dynamo_source, "name", None)) in seen
        if isinstance(seen[name].size, tuple)
    }
    is_marked = any(_MARKS & vars(x).keys() for x in tensors.values())
    is_automatic = config.automatic_dynamic_shapes and config.assume_static_by_default
    if is_marked or not (is_automatic and any(pgo.auto_dynamic in seen[x].size for x in tensors)):
        return False
    if _is_one_fixed_step(inputs):
        return False
    for (name, x), free in zip(tensors.items(), _free_axes([*tensors.values()]), strict=True):
        # Any other size of 1 is likely to be broadcast, or to be the one token of a decoding step.
        # But a cache of keys is 1 long only on its way to being longer.
        sizes = [
            pgo.auto_dynamic if free[axis] else old if n > 1 or (x.ndim, axis) == (4, 2) else n
            for axis, (n, old) in enumerate(zip(x.shape, seen[name].size, strict=True))
        ]
        seen[name] = replace(seen[name], size=tuple(sizes), excluded_sizes=None)
    return True


def _is_one_fixed_step(inputs: Sequence[Any]) -> bool:
    """As in decoding with a static cache. Tracing it with free sizes takes three times as long."""
    lengths = {x.shape[1] for x in inputs if isinstance(x, torch.Tensor) and _is_tokens(x)}
    return lengths == {1} and not any(isinstance(x, torch.SymInt) for x in inputs)


def _is_tokens(x: Any) -> bool:
    return bool(x.ndim == 2 and x.dtype in (torch.int32, torch.int64))


def _free_axes(tensors: Sequence[Any]) -> Iterator[list[bool]]:
    """The batch, and whatever is as long as the tokens. The sides of an image are not guessed."""
    tokens = [*filter(_is_tokens, tensors)]
    batch = max(x.shape[0] for x in tokens or tensors)
    lengths = {x.shape[1] for x in tokens} - {1}
    for x in tensors:
        is_batched = x.ndim > 1 and x.shape[0] == batch and (batch > 1 or bool(tokens))
        long = x.ndim - 2 if x.is_floating_point() else 1  # The last axis of floats has features.
        yield [
            (axis == 0 and is_batched) or (axis == long and size in lengths)
            for axis, size in enumerate(x.shape)
        ]


def _give_up_ones(reason: str) -> NoReturn:
    _allowing_ones.close()
    raise TensorifyScalarRestartAnalysis(restart_reason=reason)


def _try_ones(tracer: Any) -> None:
    """PyTorch takes a free size for one that is not broadcast, and fails if it has to be."""
    try:
        super(InstructionTranslator, tracer).run()
    except TorchDynamoException as error:
        if isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame):
            raise
        _give_up_ones("the trace may have failed for a size of 1")


def _check_ones(module: GraphModule) -> None:
    """The trace took each free size for more than 1, without a guard."""
    if not _config.backed_size_oblivious:
        return
    graphs = (x.graph for x in module.modules() if isinstance(x, GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if node.op.startswith("call"))
    if any(_squeezes_a_symbol(node) or _may_broadcast_a_symbol(node) for node in calls):
        _give_up_ones("a size of 1 would change what an op means")
    for x in _tensors(module.graph.find_nodes(op="placeholder")):
        for size in x.shape:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.hint:
                # An empty tensor gets a graph of its own.
                size.node.shape_env.constrain_symbol_range(size.node.expr, 1, int_oo)


def _examples(nodes: Sequence[Node]) -> list[Any]:
    found = _pytree.tree_leaves([node.meta.get("example_value") for node in nodes])
    return [x for x in found if isinstance(x, torch.Tensor | torch.SymInt)]


def _tensors(nodes: Sequence[Node]) -> list[Any]:
    return [x for x in _examples(nodes) if isinstance(x, torch.Tensor)]


def _squeezes_a_symbol(node: Node) -> bool:
    if not str(getattr(node.target, "__name__", node.target)).startswith("squeeze"):
        return False
    (x,) = _tensors(node.all_input_nodes)
    axes = _pytree.tree_leaves([node.args[1:], node.kwargs.get("dim", [])]) or range(x.ndim)
    return bool(x.ndim and free_symbols([x.shape[axis] for axis in axes]))


def _may_broadcast_a_symbol(node: Node) -> bool:
    """As in `x.copy_(y)`, where only `y` has it. PyTorch does not compare those shapes."""
    operands = _tensors(node.all_input_nodes)
    parts = _examples([*node.all_input_nodes, node])
    symbols = [free_symbols(getattr(x, "shape", x)) for x in parts]
    return len(operands) > 1 and any(
        sum(symbol in each for each in symbols) == 1
        for x in operands[1:]
        for symbol in free_symbols(x.shape)
    )
