"""Emits `Sort`: a task picks the keys between two bounds, and sorts them with their positions."""

from collections.abc import Iterator

from opweave.dialect.core.scalar import Loop
from opweave.kernel.stages import extent_of
from opweave.kernel.steps import is_multiple
from opweave.lowering.codegen.builder import Reg, Word
from opweave.lowering.cpu.codegen.evaluator import Lanes
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.codegen.pairs import HIGHEST, Pairs
from opweave.lowering.cpu.schedules.scans import SAMPLE, Sort
from opweave.lowering.schedules import by_size

MOST_SHARED = 2**24  # Each thread has room for a whole row, so a longer one is not shared out.


class _Row:
    def __init__(self, frame: Frame, schedule: Sort) -> None:
        (self.stage,), self.frame, self.code = frame.kernel.stages, frame, frame.code
        self.lane = self.stage.inner[0] if self.stage.inner else Loop.named("key", 1)
        self.length, self.width = frame.size(self.lane.extent), frame.machine.lanes
        self.pairs = Pairs(frame, self.lane.extent + SAMPLE * (schedule.parts > 1))

    def keys(self, start: Word, stop: Word, width: int) -> Iterator[tuple[Reg, Reg]]:
        """Each vector of keys from a multiple of `width` on, and which of its lanes are real."""
        frame, code, whole = self.frame, self.code, is_multiple(self.lane.extent, width)
        for lanes in frame.vectors(self.lane, start, stop, width, whole):
            yield code.spread(self.key(lanes), width), lanes.mask or code.constant(1, "i1", width)

    def key(self, lanes: Lanes = Lanes()) -> Reg:  # noqa: B008
        self.frame.evaluate(at := self.frame.at(lanes), [self.stage], {})
        return at.held[self.stage.target]

    def take_all(self) -> None:
        for keys, _ in self.keys(0, self.length, self.width):
            self.pairs.store(self.frame.values[self.lane], keys)

    def take_between(self, low: Reg, high: Reg) -> tuple[Reg, Reg]:
        """Gives how many keys it took, and how many are below `low`. Both bounds are included."""
        frame, code, width = self.frame, self.code, 2 * self.width
        taken, below = code.variable(0), code.variable(0)
        vector = frame.scratch(width, "i64")
        for keys, real in self.keys(0, self.length, width):
            below.set(below.get() + code.count_bits("ctpop", code.bits_of((keys < low) & real)))
            left = code.variable(code.bits_of((keys >= low) & (keys <= high) & real))
            code.store(keys, vector)
            with code.repeat_while(lambda left=left: left.get().ne(0)):  # type: ignore[misc]
                lane = code.count_bits("cttz", bits := left.get())
                self.pairs.set(
                    taken.get(), code.field(vector, lane), lane + frame.values[self.lane]
                )
                taken.set(taken.get() + 1)
                left.set(bits & (bits - 1))
        return taken.get(), below.get()

    def bound_of_least(self, count: Reg) -> Reg:
        """A key that at least `count` do not exceed: the least of so many of many groups."""
        frame, code, width = self.frame, self.code, self.width
        groups, bound = (count * 2 + (width - 1)) & -width, code.variable(HIGHEST)
        with code.when((count > 0) & (groups * 2 <= self.length)):
            least = self.pairs.spare
            with code.loop(0, groups, width) as group:
                code.store(code.constant(HIGHEST, "i64", width), code.offset(least, group))
            with code.loop(0, self.length, groups) as start:
                for keys, real in self.keys(
                    start, code.minimum(start + groups, self.length), width
                ):
                    place = code.offset(least, frame.values[self.lane] - start)
                    so_far = code.load(place, "i64", width)
                    code.store(code.select(real, code.minimum(so_far, keys), so_far), place)
            with code.loop(0, groups, width) as group:
                self.pairs.store(group, code.load(code.offset(least, group), "i64", width))
            bound.set(code.field(self.pairs.sorted(groups), (count - 1) * 2))
        return bound.get()

    def bounds_of_part(self, part: Reg, parts: Reg) -> tuple[Reg, Reg]:
        """Every part finds the same ones, from a sample. One with no key has `low > high`."""
        code = self.code
        with code.loop(0, SAMPLE) as i:
            self.frame.values[self.lane] = i * self.length // SAMPLE
            self.pairs.set(i, self.key(), i)
        sample = self.pairs.sorted(code.word(SAMPLE))
        low, next_ = (code.field(sample, (part + i) * SAMPLE // parts % SAMPLE * 2) for i in (0, 1))
        low, is_last = code.select(part.eq(0), ~HIGHEST, low), (part + 1).eq(parts)
        is_empty = ~is_last & next_.eq(low)
        return code.select(is_empty, HIGHEST, low), code.select(
            is_last, HIGHEST, code.select(is_empty, 0, next_ - 1)
        )


def emit_sort(frame: Frame, schedule: Sort) -> None:
    row, code = _Row(frame, schedule), frame.code
    stage, wanted = row.stage, code.word(frame.size(row.stage.sorted_count))
    part = Loop.named("part", by_size(extent_of(stage.inner), MOST_SHARED, schedule.parts, 1))
    with frame.tasks([*stage.outer, part]), code.when(code.word(row.length) > 0):
        if schedule.selects:
            count, first = row.take_between(code.word(~HIGHEST), row.bound_of_least(wanted))
        elif schedule.parts > 1:
            numbers = (code.word(frame.size(n)) for n in (part.dim, part.extent))
            count, first = row.take_between(*row.bounds_of_part(*numbers))
        else:
            row.take_all()
            count, first = code.word(row.length), code.word(0)
        pairs = row.pairs.sorted(count)
        with code.loop(0, code.minimum(count, wanted)) as rank:
            frame.values[row.lane] = first + rank
            position = code.field(pairs, rank * 2 + 1)
            frame.at().write(frame.places[stage.target], stage.offset, position)
