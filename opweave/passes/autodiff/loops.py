"""Reverse mode through a loop whose trip count may depend on data.

The tape is an ordinary tensor, with a row for the state at the start of each trip, so the result
can be differentiated and batched again. If the count is not known, the forward loop only counts,
and the backward pass first runs the loop again to fill the tape. State that the backward body does
not read is dead, and `dead_code` removes its tape.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opweave import dims
from opweave.dialect import ops
from opweave.dialect.core import graph
from opweave.dialect.core.cloning import fresh_dim
from opweave.dialect.core.definition import Composite, Tangents
from opweave.dialect.core.graph import producer
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.dialect.core.promotion import dense
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.passes.autodiff.replay import Replay
from opweave.passes.autodiff.trail import Pullback, Trail


def _as_dim(count: Value, name: str) -> Size:
    ops.bind_dim(count, dim := fresh_dim(name))
    return dim


def _count(replay: Replay, op: Op, initial: Sequence[Value]) -> tuple[list[Value], Value]:
    test, body = op.regions
    count, *results = ops.while_loop(
        [ops.size(0), *initial],
        lambda _, *state: replay.inline(test, state)[0],
        lambda trip, *state: [trip + 1, *replay.inline(body, state)],
    )
    return results, count


class _Overwrite(NamedTuple):
    op: Op  # Of the loop's body.
    store: Op  # The same op, or what makes the result in its definition.
    definition: Block | None


def _as_overwrite(op: Op) -> _Overwrite | None:
    """An op that gives its first operand, with some of the elements replaced."""
    if op.definition in (ops.update_slice, ops.put):
        return _Overwrite(op, op, None)
    if not isinstance(op.definition, Composite) or len(op.results) != 1:
        return None
    block = op.definition.expansion(op.operands, op.attrs)
    store = producer(block.outputs[0], ops.update_slice, ops.put)
    is_plain = not any(inner.binds for inner in block.ops)
    is_of_first = store and block.args and store.operands[0] is block.args[0]
    return _Overwrite(op, store, block) if store and is_of_first and is_plain else None


def _overwrites(body: Block) -> dict[int, list[_Overwrite]]:
    """The state that a trip changes only by replacing parts of it, with the last change first."""
    local, found = {name for op in body.ops for name in op.binds}, {}
    for i, x in enumerate(body.outputs):
        changes = []
        while x.op and x.block is body and (change := _as_overwrite(x.op)):
            if dims.symbols(*change.store.operands[1].shape) & local:
                break
            changes.append(change)
            x = x.op.operands[0]
        if changes and x is body.args[i]:
            found[i] = changes
    return found


class _Saver(Replay):
    """Reads what each overwrite replaces, just before it does."""

    def __init__(self, replay: Replay, overwrites: Iterable[_Overwrite]) -> None:
        super().__init__(replay.values, replay.is_repeat)
        self.overwrites = {change.op: change for change in overwrites}
        self.saved: dict[Op, list[Value]] = {}

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not (change := self.overwrites.get(op)):
            return super().visit(op, operands)
        if change.definition is not None:
            inner = _Saver(
                Replay({}, self.is_repeat), [_Overwrite(change.store, change.store, None)]
            )
            inner.keep_sources = False
            results = inner.inline(change.definition, operands)
            self.saved[op] = inner.saved[change.store]
            return results
        state, part, *where = operands
        if op.definition is ops.put:
            self.saved[op] = [ops.take(state, where), *where]
        else:
            self.saved[op] = [ops.dynamic_slice(state, where, op.steps, part.shape), *where]
        return super().visit(op, operands)


def _undone(state: Value, changes: Sequence[_Overwrite], saved: Sequence[Value]) -> Value:
    for change, (part, *where) in zip(
        changes, _grouped(saved, [x.store.operands[1:] for x in changes]), strict=True
    ):
        is_put = change.store.definition is ops.put
        state = ops.put(state, part, where) if is_put else change.store.again(state, part, *where)
    return state


@dataclass
class _Recording:
    """A loop's results, and for each piece of state the tapes that give it back at any trip.

    Of state that is overwritten a part at a time, only the part and its place are taped. The
    backward loop starts from the result and undoes a trip at a time.
    """

    trips: Size
    results: list[Value]
    tapes: list[list[Value]]


def _record(replay: Replay, op: Op, initial: Sequence[Value], trips: Size) -> _Recording:
    body, count = op.regions[1], len(initial)
    overwrites = _overwrites(body)
    taped = [
        [y for change in overwrites[i] for y in change.store.operands[1:]]
        if i in overwrites
        else [x]
        for i, x in enumerate(body.args)
    ]

    def step(trip: Value, *values: Value) -> list[Value]:
        state, saver = values[:count], _Saver(replay, itertools.chain(*overwrites.values()))
        tapes = _grouped(values[count:], taped)
        # Taped first, so that the body is still the last reader of its state.
        for i in (i for i in range(count) if i not in overwrites):
            tapes[i] = [ops.with_row(tapes[i][0], trip, state[i])]
        after = saver.inline(body, state)
        for i, changes in overwrites.items():
            rows = zip(tapes[i], (y for x in changes for y in saver.saved[x.op]), strict=True)
            tapes[i] = [ops.with_row(tape, trip, row) for tape, row in rows]
        return [*after, *itertools.chain(*tapes)]

    blank = [ops.empty(x.type.with_shape([trips, *x.shape])) for x in itertools.chain(*taped)]
    results = ops.repeat(trips, [*initial, *blank], step)
    return _Recording(trips, results[:count], _grouped(results[count:], taped))


def _grouped(values: Sequence[Value], like: Sequence[Sequence[Value]]) -> list[list[Value]]:
    rest = iter(values)
    return [[next(rest) for _ in group] for group in like]


def _unwind(
    outer: Trail, op: Op, recording: _Recording, given: Tangents
) -> Iterable[tuple[Value, Value]]:
    """The backward loop. It carries the cotangents of the state and of the captures."""
    body, overwrites = op.regions[1], _overwrites(op.regions[1])
    carried = [i for i, x in enumerate(op.results) if x in outer.varied]
    captured = [x for x in body.captures() if x in outer.varied]
    initial = [
        [dense(given[i], op.results[i]) for i in carried],
        [ops.widen(dense(outer.totals.pop(x, None), x)) for x in captured],
        [recording.results[i] for i in overwrites],
    ]

    def step(trip: Value, *values: Value) -> list[Value]:
        cotangents, totals, later = _grouped(values, initial)
        back = ops.size(recording.trips - 1) - trip
        rows = [[ops.row_of(tape, back) for tape in t] for t in recording.tapes]
        state = [row[0] for row in rows]
        for (i, changes), after in zip(overwrites.items(), later, strict=True):
            state[i] = _undone(after, changes, rows[i])
        run = outer.inner([*(body.args[i] for i in carried), *captured])
        run.forward(body, state)
        seeds, so_far = (
            dict(zip(carried, cotangents, strict=True)),
            dict(zip(captured, totals, strict=True)),
        )
        wide = {x: so_far.pop(x) for x in captured if x.dtype.is_half()}  # Summed in f32.
        found = run.backward(body, [seeds.get(i) for i in range(len(state))], so_far)
        found |= {x: total + ops.widen(dense(found.get(x), x)) for x, total in wide.items()}
        return [
            *(dense(found.get(body.args[i]), state[i]) for i in carried),
            *(found[x] for x in captured),
            *(state[i] for i in overwrites),
        ]

    results = ops.repeat(recording.trips, [*itertools.chain(*initial)], step)
    inputs = [*(op.operands[i] for i in carried), *captured]
    return [(x, ops.convert(found, x.dtype)) for x, found in zip(inputs, results, strict=False)]


def _in_segments(
    outer: Trail, op: Op, initial: Sequence[Value], trips: Size, given: Tangents
) -> Iterable[tuple[Value, Value]]:
    """Differentiates the loop as about sqrt(trips) inner loops, so no tape is longer."""
    root = ops.sqrt(ops.cast(ops.size(trips), DType.float64))
    length = _as_dim(ops.cast(root, DType.int64) + 1, "segment")
    body = Replay({}, is_repeat=True)

    def segment(number: Value, *state: Value) -> list[Value]:
        count = _as_dim(ops.minimum(ops.size(trips) - number * length, length), "trips")
        return ops.repeat(count, state, lambda _, *values: body.inline(op.regions[1], values))

    # The nest captures the values of the block that is being read, as the loop itself does.
    with graph.changed(blocks=[*graph.scope.blocks, *{x.block for x in op.captures}]):
        nest = graph.build(
            [x.type for x in initial],
            lambda *state: ops.repeat(dims.ceil_divide(trips, length), state, segment),
        )
    operands = dict(zip(nest.args, op.operands, strict=True))
    run = outer.inner(x for x in (*nest.args, *op.captures) if operands.get(x, x) in outer.varied)
    run.frugal = False
    run.forward(nest, initial)
    return [(operands.get(x, x), cotangent) for x, cotangent in run.backward(nest, given).items()]


def linearize_loop(
    outer: Trail, op: Op, initial: Sequence[Value]
) -> tuple[Sequence[Value], Pullback]:
    if op.trips is not None and not outer.frugal:
        recording = _record(outer.plain(), op, initial, op.trips)
        return recording.results, lambda given: _unwind(outer, op, recording, given)

    def counted() -> list[Value]:
        results, count = _count(outer.plain(), op, initial)
        return [*results, count]

    # Still marked, so that a further derivative is frugal too.
    *results, count = ops.checkpoint(graph.build([], counted)) if outer.frugal else counted()

    def pullback(given: Tangents) -> Iterable[tuple[Value, Value]]:
        trips = _as_dim(count, "trips") if op.trips is None else op.trips
        if outer.frugal:
            return _in_segments(outer, op, initial, trips, given)
        return _unwind(outer, op, _record(outer.plain(is_repeat=True), op, initial, trips), given)

    return results, pullback
