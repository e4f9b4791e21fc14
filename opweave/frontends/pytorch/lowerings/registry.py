"""The table of lowerings, and what one is told about its node.

A lowering takes a `Call` and then the op's own arguments, less those of dtype and placement. Its
results are then given PyTorch's dtypes and shapes, so it need not cast them or drop their axes.
"""

import operator
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch.fx import GraphModule, Node

from opweave.dsl import DType, Value
from opweave.frontends.pytorch.flow import example_of
from opweave.frontends.pytorch.lowerings.scalars import fitting, is_one
from opweave.frontends.pytorch.lowerings.shaping import as_dtype, wide
from opweave.frontends.pytorch.reports import UnsupportedError
from opweave.frontends.pytorch.sizes import SYMBOLIC, Size
from opweave.frontends.pytorch.tensors import DTYPES, element_type
from opweave.frontends.shared.shapes import broadcast

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

LOWERINGS: dict[Any, Callable[..., Any]] = {}
TAKES_COMPLEX: set[Any] = set()


def is_expanded(op: Any) -> bool:
    """Whether it is written in other ATen ops alone, and so never reaches a back end."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    has_own_kernel = has_kernel(op.name(), "CPU") or has_kernel(op.name(), "CUDA")
    return bool(op._can_decompose() and not has_own_kernel)


def _overloads(target: Any) -> list[Any]:
    """A packet stands for each of its overloads that is a function of tensors."""
    if not isinstance(target, torch._ops.OpOverloadPacket):
        return [target]
    every = (getattr(target, name) for name in target.overloads())
    return [
        op
        for op in every
        if torch._C._dispatch_has_kernel(op.name())
        and not op._schema.is_mutable
        and not is_expanded(op)
    ]


def lowers(*targets: Any, takes_complex: bool = False) -> Callable[[Lowering], Lowering]:
    """Registers a lowering for some overloads or packets.

    They fall back for complex tensors, unless it `takes_complex` and so is right for those too.
    """

    def register(lowering: Lowering) -> Lowering:
        for op in (op for target in targets for op in _overloads(target)):
            LOWERINGS[op] = lowering
            if takes_complex:
                TAKES_COMPLEX.add(op)
        return lowering

    return register


class Tracer(Protocol):
    def shape(self, example: Any) -> list[Size]: ...
    def value(self, node: Node) -> Any: ...
    def number(self, number: Any) -> Any: ...
    def key(self) -> Value: ...
    def call(self, module: GraphModule, args: Any) -> list[Value]: ...


class Call:
    """One node that is being lowered. `shape` and `dtype` are those of its first result."""

    def __init__(self, node: Node, tracer: Tracer) -> None:
        self.node, self.tracer = node, tracer
        results = example_of(node)
        self.examples = list(results) if isinstance(results, list | tuple) else [results]

    @property
    def shape(self) -> list[Size]:
        return self.tracer.shape(self.examples[0])

    @property
    def dtype(self) -> DType:
        return element_type(self.examples[0])

    def argument(self, position: int) -> Any:
        """The example of an argument, which has PyTorch's dtype and strides."""
        argument = self.node.args[position]
        return example_of(argument) if isinstance(argument, Node) else argument

    def common_dtype(self, *positions: int) -> DType:
        """The dtype in which two arguments are compared."""
        examples = map(self.argument, positions)
        stand_ins = (x.node.pytype(1) if isinstance(x, SYMBOLIC) else x for x in examples)
        if (dtype := torch.result_type(*stand_ins)) not in DTYPES:
            raise UnsupportedError(f"it has no lowering for {dtype}")
        return DTYPES[dtype]

    def needs(self, position: int) -> bool:
        """Whether one of several results is used. The lowering may give None for it otherwise."""
        return any(
            user.target is not operator.getitem or (user.args[1] == position and user.users)
            for user in self.node.users
        )

    def computed(self, x: Any) -> Value:
        """An operand in the dtype that the result is computed in."""
        return as_dtype(x, wide(self.dtype))

    def stored(self, x: Any) -> Value:
        """A number that must fit the result's dtype."""
        return fitting(x, self.dtype)

    def factor(self, x: Any) -> Value:
        """A number that must fit the dtype that the result is computed in."""
        return fitting(x, wide(self.dtype))

    def scaled(self, x: Value, factor: Any) -> Value:
        """`x` times an argument such as `alpha`, which is usually 1."""
        return x if is_one(factor) else x * self.factor(factor)

    def fitted(self, x: Any) -> Value:
        """`x` with the result's dtype, broadcast to its shape."""
        return broadcast(as_dtype(x, self.dtype), self.shape)
