"""Runs a block on a whole batch at once. A batched value has the batch as its first axis.

What has no rule, such as a loop whose lanes end at different times, runs a lane at a time. So a
finished lane or an untaken branch computes nothing and raises nothing.
"""

from collections.abc import Sequence

from opweave import dims
from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.cloning import Cloner, expansion_of
from opweave.dialect.core.definition import Composite
from opweave.dialect.core.elementwise import Elementwise
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.dims import Size
from opweave.errors import DerivativeError
from opweave.passes.analysis.dead_code import prune
from opweave.passes.analysis.dependence import depends
from opweave.passes.analysis.traits import CHECKED, CUSTOM_RULES, REDUCTIONS, can_inline


class _LanesDifferError(Exception):
    """The lanes need sizes or control flow of their own."""


def _is_speculable(block: Block) -> bool:
    """Whether running it for lanes that do not need it is harmless and cheap."""
    return all(
        isinstance(op.definition, Elementwise)
        or op.definition in REDUCTIONS
        or (can_inline(op) and op.definition not in CHECKED and not op.definition.requirements(op))
        for op in block.ops
    )


class _Batcher(Cloner):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = size
        self.batched: set[Value] = set()  # Of the block that is being read.

    def lifted(self, old: Value) -> Value:
        new = self[old]
        return new if old in self.batched else ops.broadcast_op(new, [self.size, *new.shape])

    def run(self, block: Block, args: Sequence[Value], batched: Sequence[bool]) -> None:
        self.batched -= {*block.args, *(x for op in block.ops for x in op.results)}
        self.batched |= {x for x, is_batched in zip(block.args, batched, strict=True) if is_batched}
        self.inline(block, args)

    def _mark(
        self, op: Op, results: Sequence[Value], batched: Sequence[bool] | None = None
    ) -> Sequence[Value]:
        flags = [True] * len(results) if batched is None else batched
        self.batched |= {x for x, is_batched in zip(op.results, flags, strict=True) if is_batched}
        return results

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        definition = op.definition
        if not any(x in self.batched for x in op.inputs):
            plain = Cloner()
            plain.values = self.values
            return plain.copy(op, operands)
        if definition.batch_rule:
            results = definition.batch_rule(op, *map(self.lifted, op.operands))
            return self._mark(op, [results] if isinstance(results, Value) else results)
        if definition.name == "print":
            return self.copy(op, operands)
        if isinstance(definition, Composite) or definition in (ops.call_op, ops.tiled):
            block = op.regions[0] if op.regions else expansion_of(op)
            self.run(block, operands, [x in self.batched for x in op.operands])
            return self._mark(
                op, [self[x] for x in block.outputs], [x in self.batched for x in block.outputs]
            )
        if definition is ops.check_op:
            return self.copy(op, [ops.all_true(operands[0])])
        if definition is ops.bind_dim and not dims.symbol_name(op.dim):
            ops.check_op(
                ops.all_true(operands[0] == op.dim), op.message or f"a size differs from {op.dim}"
            )
            return []
        if definition in (ops.bind_dim, ops.buffer_store):
            raise _LanesDifferError
        try:
            together = graph.build([], lambda: self._with_regions(op))
        except _LanesDifferError:
            return self._mark(op, self.lane_by_lane(_block_of(op)))
        return Cloner().inline(together)

    def _region(self, block: Block, args: Sequence[bool], outputs: Sequence[bool]) -> Block:
        """`block` with the chosen arguments batched, and the chosen outputs made so."""

        def body(*values: Value) -> list[Value]:
            self.run(block, values, args)
            return [
                self.lifted(x) if lift else self[x]
                for x, lift in zip(block.outputs, outputs, strict=True)
            ]

        types = [
            x.type.with_shape([self.size, *x.shape]) if b else x.type
            for x, b in zip(block.args, args, strict=True)
        ]
        return graph.build(types, body)

    def _with_regions(self, op: Op) -> Sequence[Value]:
        reached = depends(_block_of(op), self.batched & set(op.inputs))
        flags = [x in reached for x in op.results]
        if op.definition is ops.while_op:
            test, body = op.regions
            if test.outputs[0] in reached:
                raise _LanesDifferError
            state = [
                self.lifted(x) if b else self[x] for x, b in zip(op.operands, flags, strict=True)
            ]
            regions = [self._region(test, flags, [False]), self._region(body, flags, flags)]
            return self._mark(op, op.definition.emit(state, op.attrs, regions), flags)
        if op.definition is ops.cond_op and op.operands[0] in self.batched:
            return self._mark(op, self._select(op))
        if op.definition in (ops.cond_op, ops.checkpoint):
            regions = [self._region(region, [], flags) for region in op.regions]
            return self._mark(
                op, op.definition.emit([self[x] for x in op.operands], op.attrs, regions), flags
            )
        if op.definition not in CUSTOM_RULES:
            raise _LanesDifferError
        regions = [
            self._region(r, [True] * len(r.args), [True] * len(r.outputs)) for r in op.regions
        ]
        return self._mark(
            op, op.definition.emit([*map(self.lifted, op.operands)], op.attrs, regions)
        )

    def _select(self, op: Op) -> list[Value]:
        """Both branches for all lanes, and then a choice."""
        if not all(map(_is_speculable, op.regions)):
            raise _LanesDifferError
        taken, sides = self[op.operands[0]], []

        def choose(a: Value, b: Value) -> Value:
            return ops.where(ops.reshape(taken, [self.size, *[1] * (a.rank - 1)]), a, b)

        for region in op.regions:
            branch = _Batcher(self.size)
            for x in region.captures():
                branch.values[x] = self[x]
                if (
                    x.dtype.is_inexact()
                ):  # So that a NaN derivative in the untaken branch stops here.
                    pair = self.lifted(x), ops.stop_gradient(self.lifted(x))
                    branch.values[x] = choose(*(pair if region is op.regions[0] else pair[::-1]))
                if x.dtype.is_inexact() or x in self.batched:
                    branch.batched.add(x)
            branch.run(region, [], [])
            sides.append([*map(branch.lifted, region.outputs)])
        return [*map(choose, *sides)]

    def lane_by_lane(self, block: Block) -> list[Value]:
        """The batched outputs of a block whose arguments have their values already."""
        inputs = [*block.args, *block.captures()]
        local = {name for op in block.ops for name in op.binds} - dims.symbols(
            *(n for x in inputs for n in x.shape)
        )
        if ragged := [x for x in block.outputs if dims.symbols(*x.shape) & local]:
            raise DerivativeError(
                f"vmap: the result {ragged[0].type} has a size that differs from lane to lane"
            )

        def step(lane: Value, *stacks: Value) -> list[Value]:
            one = Cloner()
            one.values = {
                x: ops.row_of(self[x], lane) if x in self.batched else self[x] for x in inputs
            }
            outputs = one.inline(block, [one[x] for x in block.args])
            return [ops.with_row(stack, lane, x) for stack, x in zip(stacks, outputs, strict=True)]

        stacks = [ops.empty(x.type.with_shape([self.size, *x.shape])) for x in block.outputs]
        return ops.repeat(self.size, stacks, step)


def _block_of(op: Op) -> Block:
    block = Block()
    block.ops, block.outputs = [op], list(op.results)
    block.captures = lambda: list(dict.fromkeys(op.inputs))  # type: ignore[method-assign]
    return block


def _shared_outputs(
    block: Block, args: Sequence[Value], batched: Sequence[bool]
) -> dict[Value, Value]:
    """Computes, once, the outputs that no batched argument reaches."""
    reached = {x for x, is_batched in zip(block.args, batched, strict=True) if is_batched}
    part, local = Block(), set[str]()
    for op in block.ops:
        sized = any(inner.symbols() & local for inner in _block_of(op).walk())
        if sized or any(x in reached for x in op.inputs) or op.effects - {"require"}:
            reached.update(op.results)
            local |= op.binds
        elif op.results:
            part.ops.append(op)
    part.args, part.outputs = block.args, [x for x in block.outputs if x not in reached]
    pruned = prune(Cloner().region(part))
    return dict(zip(part.outputs, Cloner().inline(pruned, args), strict=True))


def batch(
    block: Block, size: Size, args: Sequence[Value], batched: Sequence[bool]
) -> list[tuple[Value, bool]]:
    """Each output of `block`, which has no buffers, and whether it is batched."""
    batcher = _Batcher(size)

    def together() -> list[Value]:
        batcher.run(block, args, batched)
        return [batcher[x] for x in block.outputs]

    try:
        outputs = Cloner().inline(graph.build([], together))
    except _LanesDifferError:
        shared = _shared_outputs(block, args, batched)
        stacked = zip(block.outputs, batcher.lane_by_lane(block), strict=True)
        return [(shared[old], False) if old in shared else (new, True) for old, new in stacked]
    return [(new, old in batcher.batched) for new, old in zip(outputs, block.outputs, strict=True)]
