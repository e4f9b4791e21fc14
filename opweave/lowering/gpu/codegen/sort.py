"""Emits `MergeSort`: ranks within blocks, then rounds that merge runs of twice the length.

Every element finds its own new place, so the sort is stable and no thread waits for another.
"""

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Memory
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.kernel.stages import Kernel, Stage, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.gpu.codegen.frame import Frame, Phases
from opweave.lowering.gpu.codegen.sites import Site, below
from opweave.lowering.gpu.schedules import accesses
from opweave.lowering.gpu.schedules.ordered import MergeSort
from opweave.lowering.gpu.targets.code import resize
from opweave.lowering.schedules import power_of_two


def write_rank(stage: Stage, frame: Frame, row: Size, rank: Size, pair: list[Reg]) -> None:
    """Of a key and its first position, the result holds the position."""
    site = frame.along(stage.outer, row)[0] | Site(dict.fromkeys(stage.inner, rank))
    frame.write(stage.target, {site.index(stage.offset): pair[1]})


class _Sorter:
    def __init__(self, phases: Phases, stage: Stage, threads: int) -> None:
        self.phases, self.stage, self.threads = phases, stage, threads
        self.length, self.count = extent_of(stage.inner), extent_of(stage.outer)
        self.pairs: Memory | None = None  # Two copies of each key and its first position.
        if is_long(self.length, self.threads):
            self.pairs = phases.temporary(DType.int64, 4 * self.count * self.length)

    def _pair(self, copy: Size, row: Size, position: Size) -> list[Size]:
        first = 2 * ((copy * self.count + row) * self.length + position)
        return [first, first + 1]

    def _put(
        self, frame: Frame, copy: Size, row: Size, place: Reg, pair: list[Reg], run: Reg
    ) -> None:
        """Into the result if sorted runs of length `run` are whole rows."""
        position = frame.name(place, self.length)
        with frame.code.when(run >= frame.index(self.length, "i64")) as otherwise:
            with frame.when(below(position, self.stage.sorted_count)):
                write_rank(self.stage, frame, row, position, pair)
        if self.pairs:
            with otherwise():
                frame.write(
                    self.pairs, dict(zip(self._pair(copy, row, position), pair, strict=True))
                )

    def rank_blocks(self) -> None:
        block = self.threads if self.pairs else power_of_two(accesses.typical(self.length))
        slots, blocks = self.threads // block, dims.ceil_divide(self.length, block)
        with (
            self.phases.phase(self.threads) as frame,
            frame.tasks([dims.ceil_divide(self.count, slots), blocks]) as (rows, which),
        ):
            code, (slot, lane) = frame.code, frame.split(frame.thread, [slots, block])
            row, position = rows * slots + slot, which * block + lane
            site = (
                frame.along(self.stage.outer, row)[0] | frame.along(self.stage.inner, position)[0]
            )
            inside = below(row, self.count) & below(position, self.length)
            key = frame.scalar(scalar.select(inside, site(self.stage.value), 2**63 - 1))
            frame.check([self.stage], [site])
            keys = frame.shared("keys", DType.int64, self.threads)
            code.barrier()
            frame.write(keys, {frame.thread: key})
            code.barrier()
            rank = code.variable(0, "i32")
            with frame.loop(block) as other:
                (rival,) = frame.read(keys, [slot * block + other])
                is_ahead = (rival < key) | (rival.eq(key) & frame.scalar(below(other, lane)))
                rank.set(rank.get() + is_ahead.to("i32", "arith.extui"))
            with frame.when(inside):
                place = resize(rank.get(), "i64") + frame.index(which * block, "i64")
                pair = [key, frame.scalar(scalar.index(position))]
                self._put(frame, 0, row, place, pair, code.constant(block))

    def merge(self, pairs: Memory) -> None:
        blocks = dims.ceil_divide(self.length, self.threads)
        with (
            self.phases.phase(self.threads, runs=blocks) as frame,
            frame.tasks([self.count, blocks]) as (row, which),
            frame.when(below(position := which * self.threads + frame.thread, self.length)),
        ):
            code, copy = frame.code, frame.name(frame.round & 1, 2)
            run, here = self.threads << frame.round, frame.index(position, "i64")
            pair = frame.read(pairs, self._pair(copy, row, position))
            own, is_right = here & (0 - run), (here & run).ne(0)
            length = frame.index(self.length, "i64")
            start = code.minimum(own ^ run, length)
            low, high = code.variable(start), code.variable(code.minimum(start + run, length))
            with code.repeat_while(lambda: low.get() < high.get()):
                middle = (low.get() + high.get()) >> 1
                offsets = self._pair(copy, row, frame.name(middle, self.length))
                (rival,) = frame.read(pairs, offsets[:1])
                is_ahead = (rival < pair[0]) | (rival.eq(pair[0]) & is_right)
                low.set(code.select(is_ahead, middle + 1, low.get()))
                high.set(code.select(is_ahead, high.get(), middle))
            place = (own & ~run) + (here - own) + (low.get() - start)
            self._put(frame, 1 - copy, row, place, pair, run * 2)


def emit_sort(phases: Phases, kernel: Kernel, schedule: MergeSort) -> None:
    sorter = _Sorter(phases, kernel.stages[0], schedule.threads)
    sorter.rank_blocks()
    if sorter.pairs:
        sorter.merge(sorter.pairs)
