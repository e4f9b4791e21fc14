"""The schedule of a sum over panels, whose terms are whole expressions: quantised products.

A task is a panel times a block of rows. A register tile evaluates the term for several rows side by
side, so that what depends on the panel alone, the decoding of its weights, is done once for them.
"""

import contextlib
from collections.abc import Iterator

from opweave import dims
from opweave.dialect import scalar
from opweave.dialect.scalar import Loop, Scalar
from opweave.lowering.arithmetic import multiply_add
from opweave.lowering.builder import Reg, Word
from opweave.lowering.cpu.evaluate import Lanes
from opweave.lowering.cpu.frame import Frame
from opweave.lowering.cpu.microkernel import within_tile
from opweave.lowering.cpu.tile import Tile
from opweave.lowering.loops import new_loop, stride
from opweave.lowering.steps import Step, is_contraction, is_long
from opweave.runtime.machine import Machine

BLOCK_ROWS = 96
LINE = 64
AHEAD = 2048  # How many bytes of a panel are on their way from memory.


def _tile_shape(machine: Machine) -> tuple[int, int]:
    """Rows and lanes. Each vector of results takes two registers: its sum, and its term."""
    return (4, 2 * machine.lanes) if machine.registers == 32 else (4, machine.lanes)


class _Product:
    def __init__(self, tile: Tile, row: Loop | None) -> None:
        self.tile, self.frame, self.code, self.row = tile, tile.frame, tile.code, row
        self.stage = self.frame.kernel.stages[0]
        self.term, self.own = within_tile(tile, self.stage.value)
        self.roots = self.term.args if is_contraction(self.stage) else (self.term,)
        self.nodes = scalar.walk(self.roots)

    def multiply(self, rows: list[Word], width: int) -> None:
        """Leaves the sums for `rows` in the stage's temporary."""
        frame, code, tile = self.frame, self.code, self.tile
        place = frame.places[self.stage.target]
        assert place.offset is not None
        with code.loop(0, tile.block, width) as frame.values[self.own]:
            code.clobber(frame.machine.vector_registers)
            totals = [code.variable(0, "f32", width) for _ in rows]
            with frame.loops(self.stage.inner[:1], {}):
                self._prefetch()
                for _ in self._steps(unrolled=len(rows) == 1):
                    for total, term in zip(totals, self._terms(rows, width), strict=True):
                        added = (
                            multiply_add(term[0], term[1], total.get())
                            if len(term) == 2
                            else code.apply("arith.addf", total.get(), term[0])
                        )
                        total.set(added)
            frame.values[tile.lane] = frame.size(tile.first) + frame.values[self.own]
            for position, total in zip(rows, totals, strict=True):
                frame.values.update({self.row: position} if self.row else {})
                code.store(total.get(), frame.at().pointer(place, place.offset))

    def _steps(self, unrolled: bool) -> Iterator[None]:
        """With a single row, decoding is most of the work, and constant shifts shorten it."""
        steps = self.stage.inner[1:]
        if steps and unrolled and len(self.nodes) * int(steps[0].extent) < 1500:
            for step in range(int(steps[0].extent)):
                self.frame.values[steps[0]] = step
                yield
        else:
            with self.frame.loops(steps, {}):
                yield

    def _terms(self, rows: list[Word], width: int) -> list[list[Reg]]:
        """Goes through the term a node at a time, so that the rows' chains of sums interleave."""
        points = []
        for position in rows:
            self.frame.values.update({self.row: position} if self.row else {})
            points.append(self.frame.at(Lanes(self.own, width)))
        for node in self.nodes:
            for at in points:
                at.known[node] = (at if self.row in node.loops else points[0]).scalar(node)
        return [[at.known[root] for root in self.roots] for at in points]

    def _prefetch(self) -> None:
        """Panels follow each other in memory, so this runs on into the next task's."""
        frame, code, block = self.frame, self.code, self.stage.inner[0]
        loads = {x.detail: x for x in reversed(self.nodes) if self._is_of_panel(x)}
        lengths = {
            memory: int(stride(x.indices[0], block) or 0) * x.dtype.size_in_bytes
            for memory, x in loads.items()
        }
        blocks_ahead = -(-AHEAD // max(sum(lengths.values()), 1))
        with self._at_start_of_block():
            for memory, length in lengths.items():
                start = frame.at().pointer(frame.places[memory], loads[memory].indices[0])
                for line in range(0, length, LINE):
                    code.prefetch(code.offset(start, blocks_ahead * length + line, "i8"), level=1)

    def _is_of_panel(self, node: Scalar) -> bool:
        return node.op == "load" and self.own in node.loops

    @contextlib.contextmanager
    def _at_start_of_block(self) -> Iterator[None]:
        outside = dict(self.frame.values)
        self.frame.values.update(dict.fromkeys([self.own, *self.stage.inner[1:]], 0))
        yield
        self.frame.values.update(outside)


def schedule_panels(frame: Frame) -> None:
    code, (stage, *epilogue) = frame.code, frame.kernel.stages
    *rows, lane = stage.outer
    row, tile = rows[0] if rows else None, Tile(frame, lane, frame.kernel.panel)
    count, top = row.extent if row else 1, Loop.new(96, BLOCK_ROWS)
    row_blocks = new_loop(frame.kernel, dims.ceil_divide(count, BLOCK_ROWS), 11)
    frame.places[stage.target] = tile.rows(BLOCK_ROWS, row.dim - top.dim if row else 0, "f32")
    product, (height, width) = _Product(tile, row), _tile_shape(frame.machine)
    with frame.tasks([row_blocks, tile.blocks]):
        start = frame.values[top] = (
            0 if row_blocks.extent == 1 else frame.values[row_blocks] * BLOCK_ROWS
        )
        stop = code.minimum(start + BLOCK_ROWS, frame.size(count))
        whole = stop - (stop - start) % height
        if is_long(count, height - 1):
            with code.loop(start, whole, height) as first:
                product.multiply([first + i for i in range(height)], width)
        if not isinstance(count, int) or count % height:
            with code.loop(whole, stop) as only:
                product.multiply([only], min(tile.block, 4 * frame.machine.lanes))
        tile.sweep(Step(tuple(rows), epilogue), {row: (start, stop)} if row else {})
