"""Splits a joint graph: chooses what the forward pass saves for the backward one, and how.

AOTAutograd saves whatever the backward nodes read, so the choices are edits of the joint graph.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch.partitioners import default_partition
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils.checkpoint import CheckpointPolicy

from opweave.frontends.pytorch.flow import base_of, example_of, is_elementwise, is_random, is_view
from opweave.frontends.pytorch.fused_attention import drop_statistics
from opweave.frontends.pytorch.lowerings import LOWERINGS
from opweave.frontends.pytorch.tensors import DTYPES, inverse, memory_order

aten = torch.ops.aten

MOST_RECOMPUTED = 12  # Nodes, for one value.
SMALLER = 16  # A tensor that is so many times smaller than a value is saved to recompute that.
_BATCH_NORM = aten._native_batch_norm_legit_functional.default
_CHANNELS_LAST = ("convolution", "pool", "upsample")  # In the names of ops that work on them so.
_SAME_AXES = (aten.alias, aten.detach, aten.slice, aten.split, aten.split_with_sizes)


def split_joint(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    drop_statistics(joint.graph)
    # A checkpoint could draw the same random numbers again only through PyTorch's own generator.
    for node in filter(is_random, joint.graph.nodes):
        for kept in (node, *(user for user in node.users if user.target is operator.getitem)):
            if "recompute" in kept.meta:
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    halves = _Halves(joint.graph)
    halves.recompute_cheap_values()
    halves.save_with_channels_last()
    return default_partition(joint, *args, **kwargs)


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_plain(node: Node) -> bool:
    """Whether it is a dense tensor of a known size, which the user's checkpoints leave alone."""
    x = node.meta.get("val")
    is_dense = isinstance(x, torch.Tensor) and x.layout is torch.strided and x.dtype in DTYPES
    return is_dense and "recompute" not in node.meta and not node.meta.get("unbacked_bindings")


def _is_cheap(node: Node) -> bool:
    return is_elementwise(node) and node.target in LOWERINGS and _is_plain(node)


def _is_whole_view(node: Node) -> bool:
    """Whether it is a view that depends only on its operand's elements, and has them all."""
    if not (is_view(node) and _is_plain(node) and _is_plain(node.args[0])):
        return False
    is_own = node.target in LOWERINGS and _packet(node) is not aten.as_strided
    return is_own and _count(node) >= _count(node.args[0])


def _count(node: Node) -> int:
    return int(optimization_hint(example_of(node).numel()))


def _is_normalized(node: Node) -> bool:
    """Whether it is the result of a batch norm in training."""
    if not (node.target is operator.getitem and node.args[1] == 0 and _is_plain(node)):
        return False
    return node.args[0].target is _BATCH_NORM and bool(node.args[0].args[5])


class _Halves:
    def __init__(self, graph: Graph) -> None:
        self.graph, nodes = graph, list(graph.nodes)
        tags = [node.meta.get("partitioner_tag") == "is_forward" for node in nodes]
        last = max((i for i, is_forward in enumerate(tags) if is_forward), default=-1)
        self.forward = set(nodes[: last + 1])
        self.results = {base_of(x) for x in graph.output_node().all_input_nodes}

    def readers(self, node: Node) -> list[Node]:
        """In the backward half, in order."""
        users = (user for user in node.users if user not in self.forward and user.op != "output")
        return sorted(
            user for user in users if isinstance(example_of(user), torch.Tensor | tuple | list)
        )

    def saved(self) -> list[Node]:
        return [
            n for n in self.graph.nodes if n in self.forward and _is_plain(n) and self.readers(n)
        ]

    def _add(self, target: Any, args: Any, like: Node, example: Any, **kwargs: Any) -> Node:
        """A node at the graph's insertion point, in the half of `like` and from its line."""
        node = self.graph.call_function(target, args, kwargs)
        node.meta = {k: v for k, v in like.meta.items() if k != "tensor_meta"} | {"val": example}
        if like in self.forward:
            self.forward.add(node)
            node.meta["partitioner_tag"] = "is_forward"
        return node

    def _elementwise_readers(self, node: Node) -> Iterator[bool]:
        for reader in self.readers(node):
            if _is_whole_view(reader):
                yield from self._elementwise_readers(reader)
            else:
                yield _is_cheap(reader)

    def recompute_cheap_values(self) -> None:
        """Views are made again, as are elementwise functions of a tensor that is saved anyway."""
        for node in reversed(self.saved()):
            if _is_whole_view(node) and base_of(node).op != "placeholder":
                self._recompute(node, self._views_down_from(node))
        for node in reversed(self.saved()):
            is_fused = self.readers(node) and all(self._elementwise_readers(node))
            if is_fused and node not in self.results and (cone := self._cheap_cone(node)):
                self._recompute(node, cone)

    def _views_down_from(self, node: Node) -> set[Node]:
        return {node} | self._views_down_from(node.args[0]) if _is_whole_view(node) else set()

    def _cheap_cone(self, node: Node) -> set[Node]:
        """The nodes that make `node` from one large saved tensor and some small ones, if any do."""
        cone, large, pending = set[Node](), set[Node](), [node]
        while pending and len(cone) <= MOST_RECOMPUTED:
            x = pending.pop()
            if not isinstance(example_of(x), torch.Tensor):
                continue
            if x is not node and _is_plain(x) and _count(x) * SMALLER <= _count(node):
                continue
            if x is not node and self.readers(x) and not all(self._elementwise_readers(x)):
                large.add(x)
            elif _is_cheap(x) or _is_whole_view(x) or _is_normalized(x):
                cone.add(x)
                pending += x.args[0].args[:1] if _is_normalized(x) else x.all_input_nodes
            elif x is not node and self.readers(x):
                large.add(x)
            else:
                return set()
        is_narrow = sum(example_of(x).itemsize for x in large) <= example_of(node).itemsize
        return cone if not pending and large and is_narrow else set()

    def _recompute(self, node: Node, cone: set[Node]) -> None:
        readers, made = self.readers(node), dict[Node, Node]()

        def again(x: Node) -> Node:
            if x not in made and x not in cone:
                made[x] = self._kept(x)
            elif x not in made:
                target, args, kwargs = self._recipe(x)
                args, kwargs = torch.fx.node.map_arg((args, kwargs), again)
                with self.graph.inserting_before(readers[0]):
                    made[x] = self._add(target, args, readers[0], example_of(x), **kwargs)
            return made[x]

        for reader in readers:
            reader.replace_input_with(node, again(node))

    def _recipe(self, node: Node) -> tuple[Any, Any, Any]:
        if not _is_normalized(node):
            return node.target, node.args, node.kwargs
        norm, statistics = node.args[0], []
        for position in (1, 2):
            found = [user for user in norm.users if user.args[1] == position]
            with self.graph.inserting_after(norm):
                example = example_of(norm)[position]
                statistics += found[:1] or [
                    self._add(operator.getitem, (norm, position), norm, example)
                ]
        return aten.batch_norm_elemt.default, (*norm.args[:3], *statistics, 0.0), {}

    def _kept(self, node: Node) -> Node:
        """An argument that eager mode does not save may change before the backward pass."""
        is_tensor = isinstance(example := example_of(node), torch.Tensor)
        if not is_tensor or base_of(node).op != "placeholder" or self.readers(node):
            return node
        user = min(user for user in node.users if user in self.forward)
        with self.graph.inserting_before(user):
            copy = example.new_empty(example.shape)
            return self._add(
                aten.clone.default, (node,), user, copy, memory_format=torch.contiguous_format
            )

    def save_with_channels_last(self) -> None:
        """What a convolution or a pool gives, and what is made of that, stays in their layout."""
        orders: dict[Node, tuple[int, ...]] = {}
        for node in (node for node in self.graph.nodes if node in self.forward):
            if order := _order_in_memory(node, orders):
                orders[node] = order
        for node in self.saved():
            order, x = orders.get(node), example_of(node)
            if not order or len(order) != x.ndim or is_view(node) or node in self.results:
                continue
            if memory_order(x.permute(order)) is None:
                continue
            readers, turned = self.readers(node), x.permute(order)
            dense = x.new_empty(turned.shape)
            with self.graph.inserting_before(node.next):
                view = self._add(aten.permute.default, (node, order), node, turned)
                kept = self._add(
                    aten.clone.default, (view,), node, dense, memory_format=torch.contiguous_format
                )
            with self.graph.inserting_before(first := readers[0]):
                back = inverse(order)
                view = self._add(aten.permute.default, (kept, back), first, dense.permute(back))
                # This is nothing in a region. A fallback gets the strides that it was traced for.
                restored = self._add(aten.clone.default, (view,), first, x)
            for reader in readers:
                reader.replace_input_with(node, restored)


def _order_in_memory(node: Node, known: dict[Node, tuple[int, ...]]) -> tuple[int, ...] | None:
    """The order of axes that a region is likely to give a value, if it has windows before it."""
    x = example_of(node) if node.op == "call_function" else None
    x = x[0] if isinstance(x, tuple | list) and x else x
    if not isinstance(x, torch.Tensor) or x.ndim < 3:
        return None
    if any(name in str(node.target) for name in _CHANNELS_LAST):
        return (0, *range(2, x.ndim), 1)
    orders = (known[operand] for operand in node.all_input_nodes if operand in known)
    if (order := next((order for order in orders if len(order) == x.ndim), None)) is None:
        return None
    if node.target is aten.permute.default:
        return tuple([axis % x.ndim for axis in node.args[1]].index(axis) for axis in order)
    if node.target is aten.transpose.int:
        a, b = (axis % x.ndim for axis in node.args[1:])
        return tuple({a: b, b: a}.get(axis, axis) for axis in order)
    keeps_axes = not is_view(node) or _packet(node) in _SAME_AXES or node.target is operator.getitem
    return order if keeps_axes else None
