"""The schedule of one contraction with its epilogue: matrix products and convolutions.

A task is a panel of columns times a block of rows. It goes through the summed loops in blocks
that keep the panel in cache, and runs the epilogue on each register tile as it is finished.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from opweave import dims
from opweave.dialect import scalar
from opweave.dialect.scalar import Loop, Memory, Scalar
from opweave.dims import Size
from opweave.lowering.arithmetic import memory_type
from opweave.lowering.builder import Reg, Word
from opweave.lowering.cpu.code import LINE
from opweave.lowering.cpu.frame import DEPTH, Frame, sum_type
from opweave.lowering.cpu.microkernel import (
    Product,
    lanes_of,
    most_rows,
    multiply,
    tallest_tile,
    within_tile,
)
from opweave.lowering.cpu.tile import Tile
from opweave.lowering.loops import merge_loops, new_loop, stride
from opweave.lowering.steps import Step, is_contraction, is_long
from opweave.passes.kernel import Kernel, Stage, extent_of, offset_of
from opweave.passes.weights import PANEL

MOST_BLOCK_ROWS = 1024
FEWEST_TASKS = 8
UNCACHED = 2**16  # Elements of a matrix that is too large to stay in the level 1 cache.
FROM_CACHE, FROM_MEMORY = 512, 2048  # The bytes by which a prefetch must lead.


def _row_loops(stage: Stage, vectors: Scalar) -> list[Loop]:
    return [loop for loop in stage.outer[:-1] if loop not in vectors.loops]


def fits(kernel: Kernel) -> bool:
    """Whether register tiles beat dot products along the summed loop."""
    stage, *epilogue = kernel.stages
    if (
        not is_contraction(stage)
        or not stage.outer
        or any(s.inner or set(s.loops) != set(stage.outer) for s in epilogue)
    ):
        return False
    lane = stage.outer[-1]
    sides = Product.sides(stage, lane)
    if (
        not sides
        or lane not in sides[1].loops
        or any(h.loops for s in kernel.stages for h, _ in s.checks)
    ):
        return False
    if (
        any(node.op == "load" and lane in node.loops for node in scalar.walk(sides[:1]))
        or len(scalar.walk(sides[:1])) > 8
    ):
        return False
    rows = extent_of(_row_loops(stage, sides[1]))
    loads = [node for node in scalar.walk(sides[1:]) if node.op == "load"]
    along_depth = all(stride(load.indices[0], stage.inner[-1]) in (0, 1) for load in loads)
    # Only 32-bit elements are turned in blocks. Narrow ones are gathered, which more rows repay.
    few = 3 if all(load.dtype.bits >= 32 for load in loads) else 12
    return not along_depth or (is_long(rows, few) and is_long(lane.extent, 3))


def _panel_width(frame: Frame, stage: Stage, rows: Size, packed: bool) -> int:
    """The width whose padding and register tile waste the least."""
    machine, columns = frame.machine, stage.outer[-1].extent
    lanes, widest = lanes_of(machine, stage), machine.registers // 8
    if not is_long(rows, 2) and not packed:
        widest = machine.registers // 2 // max(int(rows), 1)  # Reads long runs of each row.
    elif not is_long(rows, 1):
        widest = min(machine.registers // 2, PANEL // lanes)  # Reads a panel once, in order.
    if not isinstance(columns, int):
        return lanes * widest

    def cost(vectors: int) -> float:
        height = min(most_rows(machine, vectors), rows if isinstance(rows, int) and rows else 99)
        per_step = max(height * vectors, height + vectors, 8)  # Products, loads or latency.
        return -(-columns // (lanes * vectors)) * per_step / height

    choices = [
        v
        for v in range(widest, 0, -1)
        if not packed or columns <= lanes * v or PANEL % (lanes * v) == 0
    ]
    return lanes * min(choices, key=cost)


def _depth_blocks(loops: Sequence[Loop]) -> tuple[int, int]:
    """Which summed loop is cut, and into steps of how many. Those before it go one at a time."""
    position, inside = len(loops) - 1, 1
    while position > 0 and not is_long(loops[position].extent * inside, DEPTH):
        position, inside = position - 1, inside * int(loops[position].extent)
    step, extent = max(DEPTH // max(inside, 1), 1), loops[position].extent
    if isinstance(extent, int) and extent:
        step = -(-extent // -(-extent // step))
    return position, step


def _shares_out_rows(product: Product, lane: Loop) -> bool:
    """Whether threads should split the rows, because those hold more data than the panels do.

    Row kernels split the same way, so each thread then finds its own results in its own cache.
    """
    rows, depth, columns = (
        product.row and product.row.extent,
        extent_of(product.stage.inner),
        lane.extent,
    )
    if not (isinstance(rows, int) and isinstance(depth, int) and isinstance(columns, int)):
        return False
    return rows * (depth + columns) >= 2 * depth * columns


def _block_rows(rows: Size, tallest: int, other_tasks: Size, repacks: bool, by_rows: bool) -> int:
    """Enough blocks to share out, but few if each must pack the panel again."""
    if not isinstance(rows, int):
        return tallest * 48
    tiles = -(-rows // tallest) or 1
    tasks = other_tasks if isinstance(other_tasks, int) else FEWEST_TASKS
    blocks = max(-(-rows // MOST_BLOCK_ROWS), 1)
    wanted, fewest_tiles = (FEWEST_TASKS, 10) if repacks else (2 * FEWEST_TASKS, 2)
    while tiles // (blocks * 2) >= fewest_tiles and (
        blocks * tasks < wanted or (by_rows and blocks < (2 if repacks else 4))
    ):
        blocks *= 2
    return -(-tiles // blocks) * tallest


def _is_panel(tile: Tile, vectors: Scalar, depth: Loop) -> bool:
    """Whether the tile's part of the operand is contiguous already."""
    node, own = within_tile(tile, vectors)
    loads = [x.indices[0] for x in scalar.walk([node]) if x.op == "load"]
    steps = [stride(offset, depth) for offset in loads]
    return (
        len(loads) == 1
        and stride(loads[0], own) == 1
        and isinstance(steps[0], int)
        and 0 < steps[0] <= PANEL
    )


def schedule_contraction(frame: Frame) -> None:
    stage = frame.kernel.stages[0]
    lane, row = stage.outer[-1], None
    if row_loops := _row_loops(stage, Product.sides(stage, lane)[1]):  # type: ignore[index]
        frame.kernel, row = merge_loops(frame.kernel, row_loops)
    stage, *epilogue = frame.kernel.stages
    sides = Product.sides(stage, lane)
    assert sides is not None
    product = Product(stage, *sides, row)
    rows, others = row.extent if row else 1, [x for x in stage.outer if x not in (lane, row)]
    packed = _is_panel(
        Tile(frame, lane, lanes_of(frame.machine, stage)), product.vectors, stage.inner[-1]
    )
    tile = Tile(frame, lane, _panel_width(frame, stage, rows, packed))
    tallest = tallest_tile(tile, stage)
    loads = [x.indices[0] for x in scalar.walk([product.vectors]) if x.op == "load"]
    if is_long(rows, tallest):
        direct = product.vectors.op == "load" and _is_panel(tile, product.vectors, stage.inner[-1])
    else:  # Each element is used once, so a copy would gain nothing.
        direct = packed or all(stride(offset, lane) in (0, 1) for offset in loads)
    by_rows, tasks = _shares_out_rows(product, lane), extent_of(others) * tile.blocks.extent
    # A batch that the rows follow in memory is split first all the same.
    by_rows &= not others or stage.outer.index(others[0]) > stage.outer.index(row or lane)
    block_rows = _block_rows(rows, tallest, tasks, not direct, by_rows)
    contraction = _Contraction(tile, product, epilogue, block_rows, direct, packed)
    blocks = contraction.row_blocks
    contraction.emit([blocks, *others, tile.blocks] if by_rows else [*others, blocks, tile.blocks])


class _Contraction:
    def __init__(
        self,
        tile: Tile,
        product: Product,
        epilogue: list[Stage],
        block_rows: int,
        direct: bool,
        packed: bool,
    ) -> None:
        self.tile, self.frame, self.code = tile, tile.frame, tile.code
        self.product, self.block_rows, self.direct, self.packed = (
            product,
            block_rows,
            direct,
            packed,
        )
        self.row, self.summed = product.row, product.stage.inner
        self.tallest = tallest_tile(tile, product.stage)
        # Whether several register tiles read each block of the panel.
        self.tiles_share = self.row is not None and is_long(self.row.extent, self.tallest)
        self.epilogue = Step((self.row,) if self.row else (), epilogue)
        self.cut, self.step = _depth_blocks(self.summed)
        self.in_blocks = self.cut > 0 or is_long(self.summed[0].extent, self.step)
        self.row_blocks = new_loop(
            self.frame.kernel, dims.ceil_divide(self.row.extent if self.row else 1, block_rows), 11
        )
        self.top, self.front = Loop.new(96, block_rows), Loop.new(97, self.summed[self.cut].extent)

    def emit(self, tasks: Sequence[Loop]) -> None:
        frame, code, tile, stage = self.frame, self.code, self.tile, self.product.stage
        sums = sum_type(stage, DEPTH * 64)
        frame.places[stage.target] = tile.rows(
            self.block_rows, self.row.dim - self.top.dim if self.row else 0, sums
        )
        with frame.tasks(tasks), ExitStack() as blocks:
            ranges: dict[Loop, tuple[Word, Word]] = {}
            frame.values[self.top] = top = (
                0
                if self.row_blocks.extent == 1
                else frame.values[self.row_blocks] * self.block_rows
            )
            if self.row:
                ranges[self.row] = (
                    top,
                    code.minimum(top + self.block_rows, frame.size(self.row.extent)),
                )
            # An empty sum still takes one block, which writes its zeros.
            counts = [frame.size(loop.extent) for loop in self.summed[: self.cut + 1]]
            first, last = code.word(1, "i1"), code.word(1, "i1")
            for loop, count in zip(self.summed, counts, strict=False):
                step = self.step if loop is self.summed[self.cut] else 1
                start = blocks.enter_context(code.loop(0, code.maximum(count, 1), step))
                ranges[loop] = start, code.minimum(start + step, count)
                first, last = (
                    first & code.word(start).eq(0),
                    last & (code.word(start + step) >= count),
                )
            frame.values[self.front] = ranges[self.summed[self.cut]][0]
            self._block(ranges, ~first if self.in_blocks else False, last)

    def _block(
        self, ranges: dict[Loop, tuple[Word, Word]], accumulate: Reg | bool, last: Reg
    ) -> None:
        def finish(start: Word, stop: Word) -> None:
            with self.code.when(last):
                self.tile.sweep(self.epilogue, {self.row: (start, stop)} if self.row else {})

        ahead = self._prefetcher(ranges)
        product = self.product if self.direct else self._pack(ranges)
        is_panel = self.packed or not self.direct
        if is_panel and is_long(extent_of([*self.summed, self.tile.lane]), UNCACHED):
            product = replace(product, ahead=FROM_CACHE if self.tiles_share else FROM_MEMORY)
        multiply(self.tile, product, ranges, accumulate, ahead, finish)

    def _pack(self, ranges: dict[Loop, tuple[Word, Word]]) -> Product:
        """Copies this block of the panel, computing what it needs, into scratch rows."""
        vectors, cut, inside = (
            self.product.vectors,
            self.summed[self.cut],
            self.summed[self.cut + 1 :],
        )
        panel = Memory(vectors.dtype, (1,))
        row = (cut.dim - self.front.dim) * extent_of(inside) + offset_of(inside)
        self.frame.places[panel] = self.tile.rows(
            self.step * extent_of(inside), row, memory_type(vectors.dtype)
        )
        loops = (*self.summed, self.tile.lane)
        self.tile.sweep(Step(self.summed, [Stage("map", panel, loops, 0, vectors)]), ranges)
        return replace(self.product, vectors=scalar.load(panel, [offset_of(loops)]))

    def _prefetcher(self, ranges: dict[Loop, tuple[Word, Word]]) -> Any:
        """Fetches the next block of a packed weight, evenly over the steps that this one takes."""
        frame, code, tile = self.frame, self.code, self.tile
        if not (self.packed and self.row and self.tiles_share):
            return lambda: None
        node, own = within_tile(tile, self.product.vectors)
        (load,) = (x for x in scalar.walk([node]) if x.op == "load")
        place, row_bytes = (
            frame.places[load.detail],
            int(stride(load.indices[0], self.summed[-1]) or 0) * load.dtype.size_in_bytes,
        )
        frame.values |= {loop: frame.range_of(loop, ranges)[0] for loop in self.summed} | {own: 0}
        start = frame.at().pointer(place, load.indices[0])
        low, high = ranges[self.summed[self.cut]]
        length = (high - low) * frame.size(extent_of(self.summed[self.cut + 1 :])) * row_bytes
        top, bottom = ranges[self.row]
        tiles = code.maximum((bottom - top + self.tallest - 1) // self.tallest, 1)
        pace = code.minimum((row_bytes + tiles - 1) // tiles, LINE)
        cursor = code.variable(code.offset(start, length, "i8"))

        def fetch() -> None:
            code.prefetch(cursor.get(), LINE, level=2)
            cursor.set(code.offset(cursor.get(), pace, "i8"))

        return fetch
