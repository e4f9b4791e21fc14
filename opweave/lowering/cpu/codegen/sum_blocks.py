"""Goes through the summed loops of a contraction in blocks that stay in the cache."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Memory, Scalar
from opweave.kernel.stages import Stage, extent_of, offset_of
from opweave.kernel.steps import Step, is_long
from opweave.lowering.codegen.arithmetic import memory_type
from opweave.lowering.codegen.builder import Reg, Word
from opweave.lowering.cpu.codegen.frame import Frame, Ranges
from opweave.lowering.cpu.codegen.tile import Tile
from opweave.lowering.cpu.schedules.products import depth_blocks


class SumBlocks:
    """A block has `step` trips of the loop that is `cut`, and all of the loops inside that."""

    def __init__(self, frame: Frame, loops: Sequence[Loop], depth: int, terms: int) -> None:
        at, self.step = depth_blocks(loops, depth, terms)
        self.frame, self.loops, self._outside, self.cut = frame, tuple(loops), loops[:at], loops[at]
        self._inside, self._front = (
            int(extent_of(loops[at + 1 :])),
            Loop.named("front", self.cut.extent),
        )
        self.are_several = at > 0 or is_long(self.cut.extent, self.step)
        self.most_terms = self.step * self._inside
        # Of the term at hand, within its block.
        self.position = (self.cut.dim - self._front.dim) * self._inside + offset_of(loops[at + 1 :])

    def terms_in(self, ranges: Ranges) -> Word:
        start, stop = ranges[self.cut]
        return (stop - start) * self._inside

    def packed(self, tile: Tile, value: Scalar, ranges: Ranges) -> Scalar:
        """Computes one block of a panel into scratch rows, and gives its load from there."""
        panel, loops = Memory(value.dtype, (1,)), (*self.loops, tile.lane)
        self.frame.places[panel] = tile.rows(
            self.most_terms, self.position, memory_type(value.dtype)
        )
        tile.sweep_ahead(Step(self.loops, [Stage("map", panel, loops, 0, value)]), ranges)
        return scalar.load(panel, [offset_of(loops)])

    @contextmanager
    def each(self) -> Iterator[tuple[Ranges, Reg, Reg]]:
        """Gives a block's ranges, and whether it is the first and the last."""
        code, ranges = self.frame.code, dict[Loop, tuple[Word, Word]]()
        first = last = code.word(1, "i1")
        with ExitStack() as blocks:
            for loop in (*self._outside, self.cut):
                step, count = self.step if loop is self.cut else 1, self.frame.size(loop.extent)
                # An empty sum still takes one block, which writes its zeros.
                start = blocks.enter_context(code.loop(0, code.maximum(count, 1), step))
                ranges[loop] = start, code.minimum(start + step, count)
                first, last = (
                    first & code.word(start).eq(0),
                    last & (code.word(start + step) >= count),
                )
            self.frame.values[self._front] = ranges[self.cut][0]
            yield ranges, first, last
