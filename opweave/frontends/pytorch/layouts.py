"""Gives the results in Dynamo's graph the order of axes in memory that eager mode gives them.

Tracing takes strides from fake tensors. For permuted operands those of many ops are not the real
ones, and no list says which. So while it is traced, such an op is tried once on blank tensors.
"""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.autograd_function import autograd_function_apply
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, optimization_hint
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from opweave.frontends.pytorch.flow import example_of
from opweave.frontends.pytorch.memory import extent
from opweave.frontends.pytorch.sizes import SYMBOLIC
from opweave.frontends.pytorch.tensors import memory_order

MOST_ELEMENTS, CLIPPED_SIZE = 2**24, 16  # A larger result may exist only because it is fused away.
_LIBRARIES = {"_operator", "torch", "torch.functional", "torch.nn.functional", "torch._ops.aten"}
_LIBRARIES |= {"torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"}
_CALLS = (tag_activation_checkpoint, autograd_function_apply)


def _tensors(tree: Any) -> list[Any]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _is_permuted(tensor: Any) -> bool:
    strides = [stride for stride in map(optimization_hint, tensor.stride()) if stride]
    return strides != sorted(strides, reverse=True)


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is FunctionalTensor and tensor.layout is torch.strided
    return is_dense and not has_free_unbacked_symbols(tensor)


def _order(tensor: Any) -> tuple[int, ...]:
    return memory_order(tensor) or tuple(range(tensor.ndim))


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return value


def _blank(value: Any, is_clipped: bool) -> Any:
    """A real value like a traced one. Zeros are valid as indices, and ones as most else."""
    if isinstance(value, SYMBOLIC):
        return value.node.hint
    if not isinstance(value, torch.Tensor):
        return value
    shape, strides = ([*map(optimization_hint, each)] for each in (value.shape, value.stride()))
    fill, kind = value.is_floating_point(), {"dtype": value.dtype, "device": value.device}
    if is_clipped:
        shape = [min(size, CLIPPED_SIZE) for size in shape]
        return torch.empty_permuted(shape, _order(value), **kind).fill_(fill)
    count = extent(shape, strides) if all(shape) else 0
    return torch.full([count], fill, **kind).as_strided(shape, strides)


def _tried(function: Callable[..., Any], operands: Any, is_clipped: bool) -> list[tuple[int, ...]]:
    """The order of each result in eager mode, or none if the op does not take blank tensors."""
    devices = {x.device for x in _tensors(operands) if x.is_cuda}
    with _disable_current_modes(), torch.random.fork_rng(devices), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            args, kwargs = tree_map(lambda x: _blank(x, is_clipped), operands)
            return [*map(_order, _tensors(function(*args, **kwargs)))]
        except (RuntimeError, IndexError, TypeError, ValueError):
            return []


def _is_pytorchs_own(node: Node) -> bool:
    """Anyone else's function may have effects, and promises that its fake form is true."""
    return node.op == "call_method" or getattr(node.target, "__module__", None) in _LIBRARIES


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


class Layouts:
    """Edits `module`. While that is traced, `corrected` gets each op that Dynamo had wrong."""

    def __init__(self, module: GraphModule, corrected: Callable[[Node], None]) -> None:
        self._corrected = corrected
        self._orders: dict[str, list[tuple[int, ...]]] = {}
        self._edit(module)

    def _edit(self, module: GraphModule) -> None:
        for node in module.graph.nodes:
            if node.op == "get_attr" and isinstance(inner := example_of(node), GraphModule):
                # Branches and loops must keep the strides that they agreed on, if they can.
                if "as_strided" in inner.code or all(user.target in _CALLS for user in node.users):
                    self._edit(inner)
            elif _is_pytorchs_own(node) and _tensors(node.meta.get("example_value")):
                node.op, node.target = "call_function", self._like_eager(node)
        module.recompile()

    def _like_eager(self, node: Node) -> Callable[..., Any]:
        is_method = node.op == "call_method"
        name = node.target if is_method else node.target.__name__
        function = _method(name) if is_method else node.target
        is_update = _is_update(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            tensors = _tensors((args, kwargs))
            if not (all(map(_is_plain, tensors)) and any(map(_is_permuted, tensors))):
                return function(*args, **kwargs)
            # A write is traced as a functional op, whose strides would replace its target's.
            if isinstance(out := kwargs.get("out"), torch.Tensor):
                return out.copy_(function(*args, **kwargs | {"out": torch.empty_like(out)}))
            if is_update and args and self._reorders(name[:-1], args, kwargs):
                return args[0].copy_(function(args[0].clone(), *args[1:], **kwargs))
            result = function(*args, **kwargs)
            results = _tensors(result)
            is_new = not any(torch._C._is_alias_of(y, x) for y in results for x in tensors)
            if not (is_new and all(map(_is_plain, results))):
                return result
            orders = self._eager(function, (args, kwargs), results)
            return self._arranged(node, result, orders) if len(orders) == len(results) else result

        call.__name__ = call.__qualname__ = f"{name}_like_eager".replace(".", "_")
        return call

    def _reorders(self, method: str, args: Any, kwargs: Any) -> bool:
        orders = self._eager(_method(method), (args, kwargs), [args[0]])
        return orders not in ([], [_order(args[0])])

    def _eager(
        self, function: Callable[..., Any], operands: Any, results: list[Any]
    ) -> list[tuple[int, ...]]:
        if (key := str((id(function), tree_map(_described, operands)))) not in self._orders:
            is_large = any(optimization_hint(y.numel()) > MOST_ELEMENTS for y in results)
            self._orders[key] = _tried(function, operands, is_large)
        return self._orders[key]

    def _arranged(self, node: Node, result: Any, orders: list[tuple[int, ...]]) -> Any:
        remaining = iter(orders)

        def arranged(y: Any) -> Any:
            if not isinstance(y, torch.Tensor) or (order := next(remaining)) == _order(y):
                return y
            self._corrected(node)
            return torch.empty_permuted(y.shape, order, dtype=y.dtype, device=y.device).copy_(y)

        return tree_map(arranged, result)


def _is_update(name: str) -> bool:
    """Whether an op writes elements in place, and a method computes the same into a new tensor."""
    packet = getattr(torch.ops.aten, name, None) if re.fullmatch(r"[a-z]\w*_", name) else None
    if packet is None or not hasattr(torch.Tensor, name[:-1]):
        return False
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return not any(torch.Tag.inplace_view in op.tags for op in overloads)
