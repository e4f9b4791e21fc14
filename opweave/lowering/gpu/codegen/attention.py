"""Emits `AttentionTiles`, in one pass over the columns.

Weights are relative to the largest score so far, and all that was summed is scaled down when a
larger one comes: the online softmax.
"""

import itertools
from collections.abc import Callable, Sequence

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Scalar
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.kernel.stages import Kernel, Stage, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.gpu.codegen.frame import Frame, Phases
from opweave.lowering.gpu.codegen.reduction import Total, butterfly, tree
from opweave.lowering.gpu.codegen.sites import Site, below
from opweave.lowering.gpu.codegen.tensor_cores import Warpgroups, Warps
from opweave.lowering.gpu.codegen.tiles import Engine, MultiplyAdds, Panel, Totals
from opweave.lowering.gpu.schedules.attention import (
    EXACT_COLUMNS,
    AttentionTiles,
    Contraction,
    Parts,
    parts_of,
)
from opweave.lowering.math.functions import EXPANSIONS

THREADS = 128


def _engine(frame: Frame, parts: Parts, schedule: AttentionTiles) -> Engine:
    if schedule.engine == "multiply-adds":
        return MultiplyAdds(
            frame, parts.mixes[0].stage.target.dtype, schedule.rows, lanes=8, depth=32
        )
    kind = Warpgroups if schedule.engine == "warpgroups" else Warps
    return kind(frame, parts.mixes[0].other.value.dtype, schedule.rows)


def emit_attention(phases: Phases, kernel: Kernel, schedule: AttentionTiles) -> None:
    parts = parts_of(kernel) if schedule.engine == "multiply-adds" else parts_of(kernel).narrowed()
    rows, columns, width = schedule.rows, schedule.columns, parts.width
    *batch, row = kernel.shared
    blocks = dims.ceil_divide(row.extent, rows)
    with (
        phases.phase(THREADS) as frame,
        frame.tasks([blocks, extent_of(batch), dims.ceil_divide(width, columns)]) as (y, which, x),
    ):
        frame.code.favour_registers()
        # Under a causal mask the last rows take longest, so they start first.
        first_row = (blocks - 1 - y if kernel.band and kernel.band.low is None else y) * rows
        base = frame.along(batch, which)[0]
        tile = _Tile(_engine(frame, parts, schedule), parts, base, first_row, x * columns, columns)
        low: Size = 0
        high, depth = parts.column.extent, tile.engine.depth
        if (band := kernel.band) and band.low is not None:
            low = dims.maximum(first_row + band.low, 0)
        if band and band.high is not None:
            high = dims.maximum(dims.minimum(first_row + rows + band.high, high), 0)
        count = dims.ceil_divide(parts.column.extent, depth)
        with frame.loop(count, dims.quotient(low, depth), dims.ceil_divide(high, depth)) as block:
            tile.take(block * depth)
        tile.store()


def _variables(totals: list[list[Total]]) -> Totals:
    return [[total.variable for total in row] for row in totals]


class _Tile:
    def __init__(
        self, engine: Engine, parts: Parts, base: Site, row: Size, column: Size, columns: int
    ) -> None:
        self.engine, self.frame, self.parts, self.base = engine, engine.frame, parts, base
        self.first_row, self.first_column, self.columns = row, column, columns
        self.rows = [base | site for site in engine.row_sites([parts.row], row)]
        self.is_long = engine.dtype is DType.float32 and is_long(parts.column.extent, EXACT_COLUMNS)
        starts, run = engine.own_columns(columns)
        self.mixed = [
            [[self._total(mix.stage) for _ in range(len(starts) * run)] for _ in self.rows]
            for mix in parts.mixes
        ]
        self.running = {
            stage.target: [self._total(stage) for _ in self.rows]
            for stage in filter(None, [parts.top, *parts.sums])
        }

    def _total(self, stage: Stage) -> Total:
        return Total(self.frame, stage.combine, self.frame.scalar(stage.neutral), self.is_long)

    def _pair(self, pair: Contraction, first: Size) -> list[list[Scalar]]:
        engine, totals = self.engine, self.engine.zeros(self.engine.depth)
        a = engine.panel("rows", engine.rows, pair.by_row.along_depth, self._pieces)
        b = engine.panel("columns", engine.depth, pair.other.along_depth)
        with self.frame.loop(dims.ceil_divide(extent_of(pair.other.depth), engine.depth)) as step:
            fetches = [
                engine.fetch(a, pair.by_row, self.base, self.first_row, step * engine.depth),
                engine.fetch(b, pair.other, self.base, first, step * engine.depth),
            ]
            self._multiply(fetches, [(a, b)], totals)
        return engine.results(totals)

    def _multiply(
        self,
        fetches: Sequence[Callable[[], None]],
        panels: Sequence[tuple[Panel, Panel]],
        totals: Totals,
    ) -> None:
        for finish in fetches:
            finish()
        self.engine.commit()
        self.engine.publish()
        for a, b in panels:
            self.engine.multiply(a, b, totals)
        self.engine.wait(totals)
        self.frame.code.barrier()

    @property
    def _pieces(self) -> int:
        """A weight is the sum of two halves, so that tensor cores lose little of an f32."""
        return 2 if self.engine.dtype.is_half() else 1

    def _terms(self, value: Scalar, sites: Sequence[Site], fill: float) -> list[Scalar]:
        return [scalar.select(x.inside([self.parts.column]), x(value), fill) for x in sites]

    def take(self, first: Size) -> None:
        """Takes in the block of columns that starts at `first`."""
        frame, engine, parts = self.frame, self.engine, self.parts
        pairs = {pair.stage.target: self._pair(pair, first) for pair in parts.pairs}
        columns = engine.column_sites([parts.column], first, engine.depth)
        cells = [
            [
                (row | column).holding({x: values[i][j] for x, values in pairs.items()})
                for j, column in enumerate(columns)
            ]
            for i, row in enumerate(self.rows)
        ]
        if parts.top:
            cells = [self._raise_top(parts.top, i, sites) for i, sites in enumerate(cells)]
        for stage, (i, sites) in itertools.product(parts.sums, enumerate(cells)):
            total, terms = self.running[stage.target][i], self._terms(stage.value, sites, 0)
            total.add(tree(stage.combine, frame.scalars(terms)))
        for mix, totals in zip(parts.mixes, self.mixed, strict=True):
            self._mix(mix, totals, cells, first)

    def _raise_top(self, stage: Stage, i: int, sites: Sequence[Site]) -> list[Site]:
        frame, dtype, top = self.frame, stage.target.dtype, self.running[stage.target][i]
        own = tree(stage.combine, frame.scalars(self._terms(stage.value, sites, -float("inf"))))
        found, before = butterfly(frame, stage.combine, own, dtype, self.engine.lanes)[0], top.get()
        top.add(found)
        old, new = frame.held(before, dtype), frame.held(top.get(), dtype)
        shift = old - scalar.select(new.eq(-float("inf")), 0, new)
        factor = frame.scalar(EXPANSIONS["math.exp nonpositive"](shift))
        scaled = [self.running[each.target][i] for each in self.parts.sums]
        for total in (*scaled, *(x for totals in self.mixed for x in totals[i])):
            total.scale(factor)
        return [site.holding({stage.target: new}) for site in sites]

    def _mix(
        self, mix: Contraction, totals: list[list[Total]], cells: list[list[Site]], first: Size
    ) -> None:
        frame, engine = self.frame, self.engine
        a = engine.panel("rows", engine.rows, True, self._pieces)
        b = engine.panel("columns", self.columns, mix.other.along_depth)
        fetch = engine.fetch(b, mix.other, self.base, self.first_column, first)
        starts, run = engine.own_columns(engine.depth)
        places = [(y, x + i) for y in engine.own_rows() for x in starts for i in range(run)]
        weights = self._terms(mix.by_row.value, [*itertools.chain(*cells)], 0)
        for piece in map(a.buffer, range(self._pieces)):
            rounded = [x.convert(engine.dtype) for x in weights]
            offsets = [engine.offset(piece, *place) for place in places]
            frame.write(a.memory, dict(zip(offsets, frame.scalars(rounded), strict=True)))
            if engine.dtype.is_half():
                lost = (x - y.convert(DType.float32) for x, y in zip(weights, rounded, strict=True))
                weights = [scalar.select(x.eq(x), x, 0) for x in lost]
        sums = engine.zeros(self.columns) if self.is_long else _variables(totals)
        self._multiply([fetch], [(a.buffer(i), b) for i in range(self._pieces)], sums)
        if self.is_long:
            for total, part in zip(itertools.chain(*totals), itertools.chain(*sums), strict=True):
                total.add(part.get())

    def store(self) -> None:
        frame, engine, parts = self.frame, self.engine, self.parts
        rows = self.rows
        for stage in filter(None, [parts.top, *parts.sums]):
            dtype, lanes = stage.target.dtype, 1 if stage is parts.top else engine.lanes
            found = (
                butterfly(frame, stage.combine, x.get(), dtype, lanes)[0]
                for x in self.running[stage.target]
            )
            rows = [
                row.holding({stage.target: frame.held(x, dtype)})
                for row, x in zip(rows, found, strict=True)
            ]
        remaining = list(parts.stores)
        for mix, totals in zip(parts.mixes, self.mixed, strict=True):
            columns = engine.column_sites(mix.other.loops, self.first_column, self.columns)
            sites = [
                (row | column).holding({mix.stage.target: value})
                for row, values in zip(rows, engine.results(_variables(totals)), strict=True)
                for column, value in zip(columns, values, strict=True)
            ]
            frame.store([x for x in remaining if mix.other.loops[0] in x.loops], sites)
            remaining = [x for x in remaining if mix.other.loops[0] not in x.loops]
        lane = frame.split(frame.thread, [0, engine.lanes])[1]
        frame.store(remaining, rows, only=below(lane + self.first_column, 1))
