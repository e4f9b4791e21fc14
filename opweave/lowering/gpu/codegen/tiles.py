"""Products of tiles in shared memory: how operands get there, and the plain way to multiply."""

import abc
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Memory, Scalar
from opweave.dims import Size
from opweave.dtypes import DType, compute_dtype
from opweave.lowering.codegen.arithmetic import register_type
from opweave.lowering.codegen.builder import Variable
from opweave.lowering.gpu.codegen.frame import Frame
from opweave.lowering.gpu.codegen.sites import Site
from opweave.lowering.gpu.schedules.accesses import Operand
from opweave.lowering.gpu.schedules.products import PADDING

Totals = list[list[Variable]]  # A thread's results, by row and by column.


@dataclass(frozen=True)
class Panel:
    """Buffers in shared memory, each for `length` rows or columns over the engine's depth."""

    memory: Memory
    length: int
    along_depth: bool
    start: Size = 0  # Of the buffer that is meant.
    buffers: int = 1

    def buffer(self, number: Size) -> "Panel":
        return replace(self, start=number * (self.memory.shape[0] // self.buffers))


class Engine(abc.ABC):
    """Multiplies a panel of `rows` by a panel of columns, into the registers of a workgroup."""

    depth: int
    lanes: int  # The neighbouring threads that share a row of results.
    lag = 0  # How many products may still be reading their panels when `multiply` returns.

    def __init__(self, frame: Frame, dtype: DType, rows: int) -> None:
        self.frame, self.dtype, self.rows = frame, dtype, rows

    @abc.abstractmethod
    def own_rows(self) -> list[Size]: ...

    @abc.abstractmethod
    def own_columns(self, columns: int) -> tuple[list[Size], int]:
        """The first of each run of columns that this thread has results for, and their length."""

    @abc.abstractmethod
    def panel(self, role: str, length: int, along_depth: bool, buffers: int = 1) -> Panel: ...

    @abc.abstractmethod
    def offset(self, panel: Panel, position: Size, depth: Size) -> Size: ...

    @abc.abstractmethod
    def multiply(self, a: Panel, b: Panel, totals: Totals) -> None: ...

    def zeros(self, columns: int) -> Totals:
        starts, run = self.own_columns(columns)
        element = "f32" if self.dtype.is_half() else register_type(self.dtype)
        return [
            [self.frame.code.variable(0, element) for _ in range(len(starts) * run)]
            for _ in self.own_rows()
        ]

    def results(self, totals: Totals) -> list[list[Scalar]]:
        dtype = compute_dtype(self.dtype)
        return [[self.frame.held(x.get(), dtype) for x in row] for row in totals]

    def row_sites(self, loops: Sequence[Loop], start: Size) -> list[Site]:
        return [self.frame.along(loops, start + row)[0] for row in self.own_rows()]

    def column_sites(self, loops: Sequence[Loop], start: Size, columns: int) -> list[Site]:
        starts, run = self.own_columns(columns)
        return [site for first in starts for site in self.frame.along(loops, start + first, run)]

    def fetch(
        self, panel: Panel, operand: Operand, base: Site, start: Size, depth_start: Size
    ) -> Callable[[], None]:
        """Begins to fill a panel. What it gives finishes that, so other work can go between."""
        frame, count = self.frame, panel.length * self.depth
        run = operand.run(max(count // frame.threads, 1))
        axes = [(operand.loops, start, panel.length), (operand.depth, depth_start, self.depth)]
        order = slice(None, None, 1 if operand.along_depth else -1)
        (slow, slow_start, slow_count), (fast, fast_start, fast_count) = axes[order]
        offsets, values = list[Size](), list[Scalar]()
        for first in range(0, count // run, frame.threads):
            line, step = frame.split(first + frame.thread, [slow_count, fast_count // run])
            at = base | frame.along(slow, slow_start + line)[0]
            sites = [at | site for site in frame.along(fast, fast_start + step * run, run)]
            places = [self.offset(panel, *[line, step * run + i][order]) for i in range(run)]
            is_guarded = operand.value.loops & set(operand.depth)  # Past the depth, it is not read.
            if not (
                is_guarded and self._copies(panel, places[0], [x(operand.value) for x in sites])
            ):
                offsets += places
                values += [
                    scalar.select(x.inside(operand.depth), x(operand.value), 0) for x in sites
                ]
        loaded = dict(zip(offsets, frame.scalars(values), strict=True))
        return lambda: frame.write(panel.memory, loaded)

    def _copies(self, panel: Panel, offset: Size, values: Sequence[Scalar]) -> bool:
        """Starts to copy a run straight from memory, if that can be done."""
        return False

    def wait(self, totals: Totals, pending: int = 0) -> None:  # noqa: B027
        """Waits for all the products but the last `pending`."""

    def commit(self) -> None:  # noqa: B027
        """Ends a group of fetches."""

    def publish(self, pending: int = 0) -> None:
        """Lets every thread read all the fetches but the last `pending` groups."""
        self.frame.code.barrier()


class MultiplyAdds(Engine):
    """Each thread has a small tile of results, and reads a vector from each panel for them."""

    def __init__(self, frame: Frame, dtype: DType, rows: int, lanes: int, depth: int) -> None:
        super().__init__(frame, dtype, rows)
        self.lanes, self.depth = lanes, depth
        self._y, self._x = frame.split(frame.thread, [frame.threads // lanes, lanes])

    @staticmethod
    def _runs(length: int, threads: int, own: Size) -> tuple[list[Size], int]:
        run = min(length // threads, 4)
        return [first + own * run for first in range(0, length, threads * run)], run

    def own_rows(self) -> list[Size]:
        starts, run = self._runs(self.rows, self.frame.threads // self.lanes, self._y)
        return [first + i for first in starts for i in range(run)]

    def own_columns(self, columns: int) -> tuple[list[Size], int]:
        return self._runs(columns, self.lanes, self._x)

    def panel(self, role: str, length: int, along_depth: bool, buffers: int = 1) -> Panel:
        count = buffers * self.depth * (length + PADDING)
        return Panel(self.frame.shared(role, self.dtype, count), length, False, 0, buffers)

    def offset(self, panel: Panel, position: Size, depth: Size) -> Size:
        return panel.start + depth * (panel.length + PADDING) + position

    def multiply(self, a: Panel, b: Panel, totals: Totals) -> None:
        frame, (starts, run) = self.frame, self.own_columns(b.length)
        columns = [first + i for first in starts for i in range(run)]
        is_emulated = self.dtype is DType.float64 and not frame.target.has_doubles
        unroll = 1 if is_emulated else 2 if frame.target.is_software else 8
        with frame.loop(self.depth // unroll) as trip:
            sums = [[x.get() for x in row] for row in totals]
            for step in range(unroll):
                left, right = (
                    frame.read(x.memory, [self.offset(x, at, trip * unroll + step) for at in own])
                    for x, own in ((a, self.own_rows()), (b, columns))
                )
                sums = [
                    [frame.code.multiply_add(x, y, z) for y, z in zip(right, row, strict=True)]
                    for x, row in zip(left, sums, strict=True)
                ]
            for total, value in zip(itertools.chain(*totals), itertools.chain(*sums), strict=True):
                total.set(value)
