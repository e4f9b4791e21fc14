"""What a graph from AOTAutograd does with the memory of its arguments.

The graph is functional: it sees an argument as elements of its own, and stores into it at the end.
That is eager mode's meaning only for some arguments, and Dynamo's guards do not tell them apart.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd import descriptors
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opweave.frontends.pytorch import memory
from opweave.frontends.pytorch.flow import base_of, example_of, is_store
from opweave.frontends.pytorch.sizes import symbols_in

aten = torch.ops.aten

_ADDRESS_STORAGE = (aten.as_strided, aten.as_strided_scatter, aten.resize, aten.resize_as)
# In eager mode, the result of each has a copy of all of its first operand's storage.
_COPY_STORAGE = (
    aten.as_strided_scatter, aten.diagonal_scatter, aten.select_scatter, aten.slice_scatter,
)  # fmt: skip


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_addressing_branch(node: Node) -> bool:
    """Whether a node is a branch or a loop's body in which something addresses a storage."""
    if node.op != "get_attr" or not isinstance(inner := example_of(node), GraphModule):
        return False
    return any(
        _packet(n) in _ADDRESS_STORAGE or _is_addressing_branch(n) for n in inner.graph.nodes
    )


def _whole(description: Any) -> Any:
    """The description of a tensor subclass, given that of one of its parts."""
    parts = (descriptors.SubclassGetAttrAOTInput, descriptors.SubclassGetAttrAOTOutput)
    return _whole(description.base) if isinstance(description, parts) else description


def _positions(description: Any) -> set[int]:
    """The position of the argument that is described, if it is one."""
    whole = _whole(description)
    return {whole.idx} if isinstance(whole, descriptors.PlainAOTInput) else set()


def _argument_under(node: Node) -> set[int]:
    base = base_of(node)
    return _positions(base.meta["desc"]) if base.op == "placeholder" else set()


def _outputs(module: GraphModule, kind: type) -> Iterator[tuple[Node, Any]]:
    output = module.graph.output_node()
    for node, description in zip(output.args[0], output.meta["desc"], strict=True):
        if isinstance(node, Node) and isinstance(_whole(description), kind):
            yield node, _whole(description)


def _offset(value: Any) -> list[int]:
    return [part.storage_offset() for part in memory.dense_parts(value)]


class Footprint:
    """Sets of positions among the arguments of Dynamo's graph, which `names` name."""

    def __init__(self, names: Sequence[str], inputs: Sequence[Any]) -> None:
        self.names = names
        self._traced_offsets = [*map(_offset, inputs)]
        self.has_backward = False
        self.written: set[int] = set()
        self.returned: set[int] = set()  # A result is a view of them.
        self._addressed: set[int] = set()  # Any part of their storage may be read.
        self._taken_for_storage: set[int] = set()
        self._pinned: set[int] = set()  # The graph has their offsets as constants.
        self._lasting_obstacle: str | None = None
        for name, x in zip(names, inputs, strict=True):
            if isinstance(x, torch.Tensor) and x.is_mkldnn:  # Its fake tensor looks dense.
                self._lasting_obstacle = f"{name} has oneDNN's layout"

    def read(self, module: GraphModule, has_backward: bool) -> None:
        """Learns from an inference graph or a joint one."""
        self.has_backward = has_backward
        updated = self._read_updates(module)
        for node, _ in _outputs(module, descriptors.PlainAOTOutput):
            self.returned |= _argument_under(node)
            # AOTAutograd can replay a view with static sizes. It places others by their offset.
            if (base := base_of(node)) in updated and base is not node and _is_symbolic(node):
                self._taken_for_storage |= updated[base]
        for node in module.graph.nodes:
            if _packet(node) in _ADDRESS_STORAGE:
                self._read_addressing(node)
            elif any(map(_is_addressing_branch, node.all_input_nodes)):
                operands = self.written.union(*map(_argument_under, node.all_input_nodes))
                self._taken_for_storage |= operands
                self._pinned |= operands

    def _read_updates(self, module: GraphModule) -> dict[Node, set[int]]:
        """The nodes that are the new values of arguments."""
        outputs = _outputs(module, descriptors.InputMutationAOTOutput)
        updated = {base_of(node): _positions(each.mutated_input) for node, each in outputs}
        for node in module.graph.nodes:
            if is_store(node):
                updated[base_of(node.args[1])] = _argument_under(node.args[0])
                self.written |= _argument_under(node.args[0])
            elif _packet(node) in (aten.set_, aten.resize_):
                self._lasting_obstacle = f"{_packet(node)} changes the storage of an argument"
        self.written = self.written.union(*updated.values())
        return updated

    def _read_addressing(self, node: Node) -> None:
        origin = base_of(node.args[0])
        is_view_of_argument = _packet(node) is aten.as_strided and origin.op == "placeholder"
        while _packet(origin) in _COPY_STORAGE:
            operand, origin = origin.args[0], base_of(origin.args[0])
            if not statically_known_true(example_of(operand).numel() == example_of(origin).numel()):
                self._lasting_obstacle = "it addresses the storage of a scatter into a view"
        positions = _argument_under(origin)
        self._addressed |= positions
        if not is_view_of_argument:
            # Once an argument is updated, any node may stand for it.
            self._taken_for_storage |= positions or self.written
            self._pinned |= positions or self.written
        elif self.has_backward and len(node.args) > 3 and node.args[3] is not None:
            self._pinned |= positions

    def obstacle(self, args: Sequence[Any]) -> str | None:
        """Why the graph would not give eager mode's results for `args`, if it would not."""
        if self._lasting_obstacle:
            return self._lasting_obstacle
        for at in self._taken_for_storage:
            if not all(map(memory.fills_storage, memory.dense_parts(args[at]))):
                return f"it addresses the storage that {self.names[at]} is a view of"
        for at in self._pinned:
            if _offset(args[at]) != self._traced_offsets[at]:
                return f"it was traced for another storage offset of {self.names[at]}"
        for at in self.written:
            if any(map(memory.may_overlap_itself, memory.dense_parts(args[at]))):
                return f"it writes {self.names[at]}, whose elements overlap in memory"
        if self.written and (pair := memory.overlapping(args, self.written, self._addressed)):
            return (
                f"it writes {self.names[pair[0]]}, which overlaps {self.names[pair[1]]} in memory"
            )
        return None


def _is_symbolic(node: Node) -> bool:
    """Whether a view, or one that it is taken of, has a symbolic size or index."""
    if base_of(node) is node:
        return False
    operands = map(example_of, (node, *node.all_input_nodes))
    return any(map(symbols_in, operands)) or _is_symbolic(node.args[0])
