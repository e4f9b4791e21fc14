"""Reverse mode through a loop whose trip count may depend on data.

The tape is an ordinary tensor, with a row for the state at the start of each trip, so the result
can be differentiated and batched again. If the count is not known, the forward loop only counts,
and the backward pass first runs the loop again to fill the tape. State that the backward body does
not read is dead, and `liveness` removes its tape.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from opweave import dims
from opweave.dialect import graph, ops
from opweave.dialect.cloning import fresh_dim
from opweave.dialect.definition import Tangents
from opweave.dialect.graph import Op
from opweave.dialect.promotion import dense
from opweave.dialect.value import Value
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.passes.autodiff.replay import Replay

if TYPE_CHECKING:
    from opweave.passes.autodiff.reverse import Linearization, Pullback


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


def _record(
    replay: Replay, op: Op, initial: Sequence[Value], trips: Size
) -> tuple[list[Value], list[Value]]:
    """Runs the loop, and returns its results and its tapes."""

    def step(trip: Value, *values: Value) -> list[Value]:
        state, tapes = values[: len(initial)], values[len(initial) :]
        written = [ops.with_row(tape, trip, x) for tape, x in zip(tapes, state, strict=True)]
        return [*replay.inline(op.regions[1], state), *written]

    blank = [ops.empty(x.type.with_shape([trips, *x.shape])) for x in initial]
    results = ops.repeat(trips, [*initial, *blank], step)
    return results[: len(initial)], results[len(initial) :]


def _unwind(
    outer: Linearization, op: Op, tapes: Sequence[Value], given: Tangents
) -> Iterable[tuple[Value, Value]]:
    """The backward loop, whose state is the cotangents of the forward state and of the captures."""
    body, trips = op.regions[1], tapes[0].shape[0]
    carried = [i for i, x in enumerate(op.results) if x in outer.varied]
    captured = [x for x in body.captures() if x in outer.varied]

    def step(trip: Value, *totals: Value) -> list[Value]:
        run = outer.inner([*(body.args[i] for i in carried), *captured])
        state = [tape[ops.size(trips - 1) - trip] for tape in tapes]
        run.forward(body, state)
        after = dict(zip(carried, totals, strict=False))
        so_far = dict(zip(captured, totals[len(carried) :], strict=True))
        found = run.backward(body, [after.get(i) for i in range(len(state))], so_far)
        return [
            *(dense(found.get(body.args[i]), state[i]) for i in carried),
            *(found[x] for x in captured),
        ]

    initial = [dense(given[i], op.results[i]) for i in carried] + [
        ops.zeros_like(x) for x in captured
    ]
    return zip(
        [*(op.operands[i] for i in carried), *captured],
        ops.repeat(trips, initial, step),
        strict=True,
    )


def _in_segments(
    outer: Linearization, op: Op, initial: Sequence[Value], trips: Size, given: Tangents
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
    outer: Linearization, op: Op, initial: Sequence[Value]
) -> tuple[Sequence[Value], Pullback]:
    if op.trips is not None and not outer.frugal:
        results, tapes = _record(outer.plain(), op, initial, op.trips)
        return results, lambda given: _unwind(outer, op, tapes, given)
    results, count = _count(outer.plain(), op, initial)

    def pullback(given: Tangents) -> Iterable[tuple[Value, Value]]:
        trips = _as_dim(count, "trips") if op.trips is None else op.trips
        if outer.frugal:
            return _in_segments(outer, op, initial, trips, given)
        return _unwind(
            outer, op, _record(outer.plain(is_repeat=True), op, initial, trips)[1], given
        )

    return results, pullback
