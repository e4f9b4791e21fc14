"""Emits `Selection`: the first few ranks of a sort, one rank at a time.

Each part of a long row gives its own first ranks, and those are the row of the next phase.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Memory
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.kernel.stages import Kernel, Stage, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.gpu.codegen.frame import Frame, Phases
from opweave.lowering.gpu.codegen.reduction import butterfly
from opweave.lowering.gpu.codegen.sites import below
from opweave.lowering.gpu.codegen.sort import write_rank
from opweave.lowering.gpu.schedules.ordered import Selection

LAST = 2**63 - 1  # As a key and a position, it stands for no element.

Pair: TypeAlias = list[Reg]  # A key, and its position in the whole row.
Reader: TypeAlias = Callable[[Frame, Size, Size], Pair]  # Takes a row and a place in it.
Writer: TypeAlias = Callable[[Frame, Size, Size, Pair], None]


def _precedes(a: Pair, b: Pair) -> Reg:
    return (a[0] < b[0]) | (a[0].eq(b[0]) & (a[1] < b[1]))


def _read_key(stage: Stage, frame: Frame, row: Size, place: Size) -> Pair:
    site = frame.along(stage.outer, row)[0] | frame.along(stage.inner, place)[0]
    frame.check([stage], [site])
    pair = site(stage.value), scalar.index(place)
    return frame.scalars([scalar.select(site.inside(stage.inner), x, LAST) for x in pair])


def _through(pairs: Memory, rows: Size, length: Size) -> tuple[Reader, Writer]:
    def read(frame: Frame, row: Size, place: Size) -> Pair:
        inside, first = below(row, rows) & below(place, length), 2 * (row * length + place)
        found = (scalar.load(pairs, [first + i], inside) for i in range(2))
        return frame.scalars([scalar.select(inside, x, LAST) for x in found])

    def write(frame: Frame, row: Size, place: Size, pair: Pair) -> None:
        frame.write(pairs, {2 * (row * length + place) + i: x for i, x in enumerate(pair)})

    return read, write


def emit_selection(phases: Phases, kernel: Kernel, schedule: Selection) -> None:
    (stage,) = kernel.stages
    rows, length = extent_of(stage.outer), extent_of(stage.inner)
    read: Reader = functools.partial(_read_key, stage)
    for _ in range(schedule.levels):
        parts = dims.ceil_divide(length, schedule.lanes * schedule.held)
        length = parts * stage.sorted_count
        again, write = _through(phases.temporary(DType.int64, 2 * rows * length), rows, length)
        _select(phases, stage, schedule, parts, schedule.held, read, write)
        read = again
    trips = dims.ceil_divide(length, schedule.lanes)
    _select(phases, stage, schedule, 1, trips, read, functools.partial(write_rank, stage))


def _select(
    phases: Phases,
    stage: Stage,
    schedule: Selection,
    parts: Size,
    trips: Size,
    read: Reader,
    write: Writer,
) -> None:
    rows, lanes, slots = extent_of(stage.outer), schedule.lanes, schedule.slots
    with (
        phases.phase(lanes * slots) as frame,
        frame.tasks([dims.ceil_divide(rows, slots), parts]) as (block, part),
    ):
        code, (slot, lane) = frame.code, frame.split(frame.thread, [slots, lanes])
        row, first = block * slots + slot, part * trips * lanes + lane
        fits = not is_long(trips, schedule.held)
        held = [read(frame, row, first + i * lanes) for i in range(int(trips) if fits else 0)]
        taken, best = ([code.variable(x) for x in (-(2**63), -1)] for _ in range(2))

        def offer(pair: Pair) -> None:
            is_new, rival = _precedes([x.get() for x in taken], pair), [x.get() for x in best]
            for kept, ours, theirs in zip(best, pair, rival, strict=True):
                kept.set(code.select(is_new & _precedes(pair, rival), ours, theirs))

        def least(value: Reg) -> Reg:
            return butterfly(frame, "arith.minsi", value, DType.int64, lanes)[0]

        with frame.loop(stage.sorted_count) as rank:
            for kept in best:
                kept.set(LAST)
            for pair in held:
                offer(pair)
            if not fits:
                with frame.loop(trips) as trip:
                    offer(read(frame, row, first + trip * lanes))
            key = least(best[0].get())
            winner = [key, least(code.select(best[0].get().eq(key), best[1].get(), LAST))]
            for kept, value in zip(taken, winner, strict=True):
                kept.set(value)
            with frame.when(below(lane, 1) & below(row, rows)):
                write(frame, row, part * stage.sorted_count + rank, winner)
