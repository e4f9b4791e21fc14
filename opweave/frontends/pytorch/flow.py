"""Which nodes of an FX graph do work, and what each of them has to wait for.

The rest are *free*: views, constants and arithmetic on sizes. They belong to no region. Whoever
reads one works it out again, inside a kernel as indexing and outside as PyTorch's own view.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from opweave.errors import Source
from opweave.frontends.pytorch import sizes
from opweave.frontends.pytorch.fused_attention import has_no_dropout

aten = torch.ops.aten

_UNTAGGED = ("aten._to_copy.", "aten.copy.", "aten.hardswish.", "prims.fma.")


def example_of(node: Node) -> Any:
    """The fake tensor or the symbolic number that stands for a node's value."""
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


def source_of(node: Node) -> Source | None:
    """The line of the model that a node came from, outside PyTorch if there is one."""
    frames = re.findall(r'File "(.*)", line (\d+), in (.*)', node.stack_trace or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
    if not frames:
        return None
    file, line, function = (own or frames)[-1]
    return Source(file, int(line), ".".join(filter(None, [_module_of(node), function])))


def _module_of(node: Node) -> str:
    """The name of the innermost module that ran a node, as `named_modules` gives it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    paths = (path for path, _ in reversed(stack.values()) if "__import_" not in path)
    path = next(paths, "")  # Dynamo reaches a function of another file by such a name.
    return re.sub(r"^self\b\.?", "", spelled(path))


def spelled(source: str) -> str:
    """How the user's code reaches what Dynamo calls `L['self']._modules['norm'].weight`."""
    name = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source)
    return re.sub(r"^[LG]\['(\w+)'\]", r"\1", name)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target.is_view)


def base_of(node: Node) -> Node:
    """The node whose memory this one is a view of."""
    while is_view(node):
        node = node.args[0]
    return node


def is_random(node: Node) -> bool:
    """Attention is tagged as random even if it has no dropout."""
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_seeded and not has_no_dropout(node)


def is_elementwise(node: Node) -> bool:
    """Whether each element of its result depends only on the same one of each operand."""
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (tagged or str(node.target).startswith(_UNTAGGED)) and not is_random(node)


def is_store(node: Node) -> bool:
    """Whether this is how a functional graph updates one of its inputs."""
    return node.target is aten.copy_.default and node.args[0].op == "placeholder"


def _is_settled(node: Node) -> bool:
    """Whether this is an assertion that held while the graph was traced, and so always does."""
    if node.target is aten._assert_scalar.default:
        holds = example_of(node.args[0]) if isinstance(node.args[0], Node) else node.args[0]
        return (holds.node.expr if isinstance(holds, sizes.SYMBOLIC) else holds) in (
            True,
            sympy.true,
        )
    return node.target is aten._assert_tensor_metadata.default


class Flow:
    """The dependences of one graph, given the nodes that are `refused` a lowering."""

    def __init__(self, module: GraphModule, refused: Mapping[Node, str]) -> None:
        self.refused = refused
        self.placeholders: list[Node] = module.graph.find_nodes(op="placeholder")
        self.output: Node = module.graph.output_node()
        self.binders: dict[Any, Node] = {}  # The first node that tells each symbol's value.
        self.binds: dict[Node, list[Any]] = defaultdict(list)  # And its ways to read them.
        self.work: list[Node] = []
        self._sources: dict[Node, dict[Node, None]] = {}
        self._symbols: dict[Node, set[Any]] = {}
        for node in module.graph.nodes:
            self._add(node)

    def _add(self, node: Node) -> None:
        example = example_of(node)
        for symbol, read in sizes.bindings(example):
            if self.binders.setdefault(symbol, node) is node:
                self.binds[node].append((symbol, read))
        self._symbols[node], self._sources[node] = sizes.symbols_in(example), {}
        for operand in () if self.is_number(node) else node.all_input_nodes:
            free = self.is_free(operand)
            self._sources[node] |= self._sources[operand] if free else {operand: None}
            self._symbols[node] |= (
                self._symbols[operand] if free else sizes.symbols_in(example_of(operand))
            )
        if node.op == "call_function" and not self.is_free(node) and not _is_settled(node):
            self.work.append(node)

    def is_number(self, node: Node) -> bool:
        """Whether a node is only an expression of symbols that others bind."""
        is_scalar = isinstance(node.meta.get("val"), (*sizes.SYMBOLIC, int, float))
        return is_scalar and node not in self.binds

    def is_free(self, node: Node) -> bool:
        if node.op == "get_attr" or self.is_number(node):
            return True
        if node.target is operator.getitem:
            return self.is_free(node.args[0])
        return is_view(node) and node not in self.refused and node not in self.binds

    def sources(self, nodes: Iterable[Node]) -> list[Node]:
        """The inputs and the working nodes whose values `nodes` read."""
        return list({source: None for node in nodes for source in self._sources[node]})

    def symbols(self, nodes: Iterable[Node]) -> set[Any]:
        return set().union(*(self._symbols[node] for node in nodes))

    def awaited(self, node: Node) -> Iterator[Node]:
        """What must have run before `node`."""
        yield from self._sources[node]
        yield from (self.binders[symbol] for symbol in self._symbols[node])
        pending = [node.args[0]] if is_store(node) else []
        while pending:  # Whoever reads the old contents.
            for user in pending.pop().users:
                yield user
                pending += [user] * is_view(user)
