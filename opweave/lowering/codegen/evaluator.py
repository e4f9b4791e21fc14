"""Emits scalar expressions and index polynomials. A back end says how memory is reached."""

import abc
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Scalar
from opweave.dims import Atom, Clamp, Quotient, Size
from opweave.lowering.codegen.arithmetic import Arithmetic, floor_divide, register_type
from opweave.lowering.codegen.builder import Reg, Word

Function = TypeVar("Function", bound=Arithmetic)


def terms_of(size: Size, factor: Callable[[Atom], Word]) -> list[Word]:
    """The products that add up to a polynomial."""
    return [
        functools.reduce(operator.mul, map(factor, atoms), scale)
        for atoms, scale in dims.ordered_terms(size)
    ]


class BaseEvaluator(abc.ABC, Generic[Function]):
    """What has been computed is used again for as long as its scope is open."""

    def __init__(self, code: Function) -> None:
        self.code = code
        self.known: dict[Any, Reg] = {}

    @abc.abstractmethod
    def load(self, node: Scalar) -> Reg:
        """An element. Its guard, and the scalars in its index, are known."""

    @abc.abstractmethod
    def position(self, size: Size) -> Reg:
        """An index in each lane, as an integer that is wide enough."""

    def lanes_of(self, node: Scalar) -> int:
        return 0

    def has(self, key: Any) -> bool:
        return key in self.known and self.known[key].scope.is_open

    def missing(self, roots: Iterable[Scalar]) -> list[Scalar]:
        """The nodes still to compute, operands first. The slow side of `rarely` waits."""

        def eager(node: Scalar) -> tuple[Scalar, ...]:
            return (
                () if self.has(node) else node.args[::2] if node.op == "rarely" else node.children
            )

        return [node for node in scalar.walk(roots, eager) if not self.has(node)]

    def scalar(self, root: Scalar) -> Reg:
        self.compute_all(self.missing([root]))
        return self.known[root]

    def compute_all(self, nodes: list[Scalar]) -> None:
        for node in nodes:
            if not self.has(node):
                self.known[node] = self.compute(node)

    def compute(self, node: Scalar) -> Reg:
        code, element = self.code, register_type(node.dtype)
        if node.op == "constant":
            return code.constant(node.detail, element)
        if node.op == "index":
            return self.position(node.indices[0]).to("i64", "arith.extsi")
        if node.op == "nonnegative":
            return self.position(node.indices[0]) >= 0
        if node.op == "load":
            return self.load(node)
        if node.op == "rarely":
            return self._rarely(node)
        args = self.operands(node)
        if node.detail:
            return code.compare(node.op, node.detail, *args)
        if node.op == "arith.extf" and node.args[0].dtype.is_half():
            return code.from_half(args[0], node.args[0].dtype)
        if node.op == "arith.truncf" and node.dtype.is_half():
            return code.to_half(args[0], node.dtype)
        if node.op == "arith.bitcast":
            return args[0].to(element, node.op)
        if node.op.startswith("math."):
            return code.math(node.op, *args)
        return code.apply(node.op, *args, element=element)

    def operands(self, node: Scalar) -> list[Reg]:
        """A constant is made with the lanes of the others, which spares a broadcast."""
        lanes = max(self.known[arg].lanes for arg in node.args)
        return [
            self.code.constant(arg.detail, register_type(arg.dtype), lanes)
            if lanes and arg.op == "constant"
            else self.known[arg]
            for arg in node.args
        ]

    def _rarely(self, node: Scalar) -> Reg:
        code, (condition, slow, fast) = self.code, node.args
        needed, usual = self.known[condition], self.known[fast]
        result = code.variable(usual, lanes=self.lanes_of(node))
        with code.when(code.any_lane(needed)):
            found = self.scalar(slow)
            result.set(code.select(needed, found, usual) if needed.lanes else found)
        return result.get()

    def compound(self, atom: Clamp | Quotient, index: Callable[[Size], Word], element: str) -> Any:
        """An atom with parts, which `index` gives as integers of type `element`."""
        code = self.code
        if isinstance(atom, Clamp):
            return code.maximum(index(atom.value), 0)
        dividend, divisor = index(atom.dividend), code.maximum(index(atom.divisor), 1)
        if atom.nonnegative or (isinstance(dividend, int) and isinstance(divisor, int)):
            return dividend // divisor
        return floor_divide(code.word(dividend, element), divisor)
