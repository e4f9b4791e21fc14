"""Removes what no result and no effect depends on, loop state and branch results included."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

from opweave.dialect import ops
from opweave.dialect.core.nodes import Block, Op, Value

Item = TypeVar("Item")
# What each region uses for given outputs. Without it, nested loops take exponential time.
Known: TypeAlias = dict[tuple[Block, tuple[Value, ...]], set[Value]]

_UNOBSERVED = {"read", "allocate"}
_PASS_RESULTS_THROUGH = (ops.cond_op, ops.call_op, ops.checkpoint, ops.tiled)


def _pick(items: Sequence[Item], positions: Iterable[int]) -> list[Item]:
    return [items[i] for i in sorted(positions)]


def _is_needed(op: Op, live: set[Value]) -> bool:
    return any(result in live for result in op.results) or bool(op.effects - _UNOBSERVED)


def _live_results(op: Op, live: set[Value], known: Known) -> set[int]:
    """The results to keep. Loop state is also live if live state, or the predicate, reads it."""
    kept = {i for i, result in enumerate(op.results) if result in live}
    if op.definition is ops.while_op:
        test, body = op.regions
        tested = _used(test, test.outputs, known)
        kept |= {i for i, argument in enumerate(test.args) if argument in tested}
        while True:
            used = _used(body, _pick(body.outputs, kept), known)
            if (read := {i for i, argument in enumerate(body.args) if argument in used}) <= kept:
                return kept
            kept |= read
    return kept if op.definition in _PASS_RESULTS_THROUGH else set(range(len(op.results)))


def _outputs(op: Op, region: Block, kept: set[int]) -> list[Value]:
    is_body = op.definition is ops.while_op and region is op.regions[1]
    return (
        _pick(region.outputs, kept)
        if is_body or op.definition in _PASS_RESULTS_THROUGH
        else region.outputs
    )


def _used(block: Block, outputs: Sequence[Value], known: Known) -> set[Value]:
    if (key := (block, tuple(outputs))) in known:
        return known[key]
    live = known[key] = set(outputs)
    for op in reversed(block.ops):
        if not _is_needed(op, live):
            continue
        kept = _live_results(op, live, known) if op.regions else set()
        live.update(_pick(op.operands, kept) if op.definition is ops.while_op else op.operands)
        for region in op.regions:
            live |= _used(region, _outputs(op, region, kept), known)
    return live


def prune(block: Block) -> Block:
    """Removes dead code in place. No other op may share the regions in `block`."""
    live, needed = set(block.outputs), []
    for op in reversed(block.ops):
        if not _is_needed(op, live):
            continue
        if op.regions:
            _prune_regions(op, _live_results(op, live, {}))
        live.update(op.inputs)
        needed.append(op)
    block.ops = needed[::-1]
    return block


def _prune_regions(op: Op, kept: set[int]) -> None:
    for region in op.regions:
        region.outputs = _outputs(op, region, kept)
        if op.definition is ops.while_op:
            region.args = _pick(region.args, kept)
        prune(region)
    if op.definition is ops.while_op:
        op.operands = tuple(_pick(op.operands, kept))
    op.results = tuple(_pick(op.results, kept))
    op.forget_regions()
