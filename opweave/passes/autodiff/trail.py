"""What reverse mode records while a block runs, and the sweep back over that record."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeAlias

from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.combiners import Combiner
from opweave.dialect.core.definition import Tangents
from opweave.dialect.core.graph import producer
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.passes.analysis.dependence import depends
from opweave.passes.autodiff.replay import Replay

SPARSE = 8

Cotangents: TypeAlias = dict[Value, Value]
Pullback: TypeAlias = Callable[[Tangents], Iterable[tuple[Value, Value | None]]]


def _is_sparse(pad: Op) -> bool:
    """A few large pieces are better added in one kernel, which needs no copy of the total."""
    is_static = pad.result.type.is_static and pad.operands[0].type.is_static
    few = (
        is_static and pad.operands[0].type.num_elements() * SPARSE < pad.result.type.num_elements()
    )
    return few and pad.value == 0


def accumulate(total: Value | None, term: Value) -> Value:
    """`total + term`. A term that is a few elements among zeros is added in place."""
    if total is None:
        return term
    for into, sparse in ((total, term), (term, total)):
        if (box := producer(sparse, ops.pad)) and _is_sparse(box):
            (part,), starts, steps = box.operands, box.paddings[::2], [1] * into.rank
            part = ops.slice_op(into, starts, steps, part.shape) + part
            return ops.update_slice(into, part, [*map(ops.size, starts)], steps)
        op = producer(sparse, ops.update_slice, ops.put)
        if op and ops.splat_value(op.operands[0]) == 0:
            _, part, *where = op.operands
            if op.definition is ops.update_slice:
                part = ops.dynamic_slice(into, where, op.steps, part.shape) + part
            if op.definition is ops.update_slice or (op.accumulate and op.combiner is Combiner.ADD):
                return op.again(into, part, *where)
    return total + term


class Trail(Replay):
    """One run of a block. All its tables are keyed by the values of the block that is read."""

    def __init__(
        self,
        values: dict[Value, Value],
        varied: Iterable[Value],
        is_repeat: bool = False,
        frugal: bool = False,
    ) -> None:
        super().__init__(values, is_repeat)
        self.varied = set(varied)
        self.frugal = frugal  # Whether this is under a checkpoint, where loops save less.
        self.trail: list[tuple[Op, Pullback]] = []
        self.totals: Cotangents = {}  # So far. A region takes those that it adds to in place.

    def forward(self, block: Block, args: Sequence[Value] = ()) -> list[Value]:
        self.varied = depends(block, self.varied, smoothly=True)
        return self.inline(block, args)

    def backward(
        self, block: Block, cotangents: Tangents, start: Cotangents | None = None
    ) -> Cotangents:
        """The cotangents of the block's arguments and captures, added to those in `start`."""
        self.totals = found = dict(start or {})

        def add(pairs: Iterable[tuple[Value, Value | None]]) -> None:
            for x, cotangent in pairs:
                if cotangent is not None and x in self.varied:
                    found[x] = accumulate(found.get(x), cotangent)

        add(zip(block.outputs, cotangents, strict=True))
        for op, pullback in reversed(self.trail):
            given = [found.pop(x, None) for x in op.results]
            if any(cotangent is not None for cotangent in given):
                with graph.at_derivative(op):
                    add(pullback(given))
        return found

    def inner(self, varied: Iterable[Value], is_repeat: bool = True, frugal: bool = False) -> Self:
        """A run of a region. What it captures has the value and the activity that it has here."""
        return type(self)(self.values, varied, is_repeat, frugal or self.frugal)

    def plain(self, is_repeat: bool = False) -> Replay:
        return Replay(self.values, is_repeat or self.is_repeat)
