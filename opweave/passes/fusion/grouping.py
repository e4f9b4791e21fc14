"""Groups primitives into `ow.fusion` regions, each of which becomes one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.graph import Function
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.passes.analysis.dead_code import prune
from opweave.passes.analysis.traits import CHECKED, IN_PLACE, REDUCTIONS, VIEWS, can_inline, is_free
from opweave.passes.fusion.nest import Nest
from opweave.passes.fusion.roots import ORDERED, PRODUCTS, Roots
from opweave.passes.registry import function_pass

MOST_OPS = 256  # Per kernel, to keep the time that LLVM takes linear in the program's size.
MOST_INPUTS = 32
MOST_ROOTS = 80  # Each may be an output, and OpenCL promises a kernel only 128 arguments in all.


@dataclass(eq=False)
class Group:
    """A nest, with every op that it computes and the values that cross its edge."""

    nest: Nest
    ops: set[Op] = field(default_factory=set)
    inputs: dict[Value, None] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)


def _tree(root: Op, roots: Roots) -> tuple[set[Op], list[Value]]:
    """A root with the ops inlined into it, and the values that they load."""
    found, leaves, pending = {root}, dict[Value, None](), [root]
    while pending:
        for x in (op := pending.pop()).inputs:
            in_memory = op is root and (
                op.regions or (op.definition in IN_PLACE and x is op.operands[0])
            )
            if in_memory or not (x.op and roots.is_inlined(x)):
                leaves[x] = None
            elif x.op not in found:
                found.add(x.op)
                pending.append(x.op)
    return found, list(leaves)


def _early_first(block: Block) -> list[Op]:
    """The ops, with each constant in memory and each small vector as early as it can be.

    Otherwise one, such as a batch norm's scale, would come between a contraction and its epilogue.
    """
    has_products, places = any(op.definition in PRODUCTS for op in block.ops), dict[Any, int]()
    for position, op in enumerate(block.ops):
        if op.definition is ops.constant_op and not can_inline(op):
            position = -1
        elif has_products and _is_small_and_pure(op):
            position = max((places.get(x.op, -1) for x in op.operands), default=-1)
        places[op] = position
    return sorted(block.ops, key=places.__getitem__)


def _is_small_and_pure(op: Op) -> bool:
    if not can_inline(op) or op.effects or op.definition in CHECKED or op.symbols():
        return False
    return op.result.type.is_static and sum(n != 1 for n in op.result.shape) < 2


def partition(block: Block, fuse: bool = True, is_trial: bool = False) -> list[Op | Group]:
    """The block as host ops and kernels, in an order that they can run in.

    A root moves up to join the last kernel that it reads from, or a later one that reads the same
    input. So nothing ever moves past what it depends on, and no cycle can form.
    """
    roots = Roots(block, fuse)
    steps: list[Op | Group] = []
    made_at: dict[Value, int] = {}
    read_at: dict[Value, int] = {}
    closed = -1  # Nothing moves above this step.
    for op in _early_first(block):
        position = len(steps)
        if op in roots.hosted:
            steps.append(op)
            closed = position if op.effects & ORDERED else closed
        elif op in roots.computed:
            tree, leaves = _tree(op, roots)
            ready = max((made_at.get(x, -1) for x in leaves), default=-1)
            siblings = {read_at[x] for x in leaves if x in read_at and x.type.size == _size(op)}
            if can_inline(op):  # It is likely to be read together with what came just before.
                siblings.add(position - 1)
            for position in [ready, *sorted(siblings)] if fuse else ():
                group = steps[position] if position > closed and position >= ready else None
                if isinstance(group, Group) and _has_room(group, tree, leaves):
                    if (position == ready or not group.nest.has_contraction) and group.nest.join(
                        op
                    ):
                        break
            else:
                position = len(steps)
                steps.append(group := Group(Nest(op, roots, is_trial)))
            assert isinstance(group, Group)
            group.ops |= tree
            group.inputs |= dict.fromkeys(x for x in leaves if made_at.get(x) != position)
            read_at |= dict.fromkeys(leaves, position)
        else:
            continue
        made_at |= dict.fromkeys(op.results, position)
    groups = [step for step in steps if isinstance(step, Group)]
    needed = roots.stored.union(*(group.inputs for group in groups))
    for group in groups:
        group.outputs = [x for op in group.nest.ops for x in op.results if x in needed]
    return [step for step in steps if not isinstance(step, Group) or step.outputs]


def _size(op: Op) -> object:
    """How many elements a root's loops visit."""
    reduces = op.definition in REDUCTIONS
    return (op.operands if reduces else op.results)[0].type.size


def _has_room(group: Group, tree: set[Op], leaves: Sequence[Value]) -> bool:
    has_room = len(group.ops) + len(tree) <= MOST_OPS and len(group.nest.ops) < MOST_ROOTS
    return has_room and len(group.inputs) + len(leaves) <= MOST_INPUTS


class _Sinker(Cloner):
    """Repeats views and free values inside the regions that use them, where they can be inlined."""

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        is_kernel = op.definition is ops.fusion
        regions = [r if is_kernel else self._with_captures(r) for r in op.regions]
        types = [x.type for x in op.results]
        return op.definition.emit(operands, op.attrs, regions, types)

    def _with_captures(self, region: Block) -> Block:
        inner = _Sinker()

        def repeat(x: Value) -> Value:
            op = x.op
            if op is None or not (
                is_free(x) or (op.definition in VIEWS and op.definition not in CHECKED)
            ):
                return x
            with graph.at(op):
                return op.definition.emit([*map(repeat, op.operands)], op.attrs, (), [x.type])[0]

        def body(*args: Value) -> list[Value]:
            inner.values = {x: repeat(self[x]) for x in region.captures()}
            return inner.inline(region, args)

        return graph.build([argument.type for argument in region.args], body)


class _Fuser(Cloner):
    def __init__(self, fuse: bool) -> None:
        super().__init__()
        self.fuse = fuse

    def inline(self, block: Block, args: Sequence[Value] = ()) -> list[Value]:
        self.values.update(zip(block.args, args, strict=True))
        order = {op: position for position, op in enumerate(block.ops)}
        for step in partition(block, self.fuse, is_trial=True):
            with graph.at(step if isinstance(step, Op) else step.nest.first):
                if isinstance(step, Group):
                    self._emit(step, sorted(step.ops, key=order.__getitem__))
                else:
                    cloner = Cloner() if step.definition is ops.fusion else self
                    results = cloner.copy(step, [self[x] for x in step.operands])
                    self.values.update(zip(step.results, results, strict=True))
        return [self[x] for x in block.outputs]

    def _emit(self, group: Group, members: list[Op]) -> None:
        part = Block()
        part.args, part.ops, part.outputs = list(group.inputs), members, group.outputs
        results = ops.fusion([self[x] for x in group.inputs], Cloner().region(part))
        self.values.update(zip(group.outputs, results, strict=True))


@function_pass("group")
def group_into_kernels(function: Function, fuse: bool = True) -> Function:
    """Put each decomposed op in an ow.fusion with its neighbours, or with fuse=false alone."""
    sunk = _Sinker().function(function)
    prune(sunk.body)
    return _Fuser(fuse).function(sunk)
