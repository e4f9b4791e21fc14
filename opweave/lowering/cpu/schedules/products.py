"""Schedules for one contraction with its epilogue: matrix products and convolutions.

One operand, the *vectors*, runs along the lanes. A *panel* is as many of its columns as a register
tile is wide. The other operand, the *scalars*, is broadcast an element at a time for each row.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Memory, Rewriter, Scalar
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.kernel.loops import merge_loops, stride
from opweave.kernel.stages import Kernel, Stage, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.cpu.schedules.accesses import Access, is_transposed, vector_width
from opweave.lowering.cpu.schedules.costs import Calls, Count, CpuSchedule, Work
from opweave.lowering.cpu.schedules.counting import CACHED_BYTES, Counter
from opweave.lowering.schedules import misfit
from opweave.passes.analysis.products import SMALL_BYTE
from opweave.passes.weights.widths import PANEL_COLUMNS
from opweave.runtime.cpu.machine import Machine

DEPTH = 512  # The rows of a panel that stay in cache, and the f32 terms that are added in a row.
MOST_ROWS = 12  # Of a register tile. Each needs an address of its own.
MOST_BLOCK_ROWS = 1024
FEWEST_TASKS = 8
MOST_STREAMS = 32  # Rows that the hardware can fetch ahead in.


@dataclass(frozen=True)
class Product:
    """A contraction whose `vectors` side runs along the lanes, and whose other does not."""

    stage: Stage
    scalars: Scalar
    vectors: Scalar
    row: Loop | None
    ahead: int = 0  # If `vectors` reads one panel in order, how many bytes ahead to prefetch it.
    terms: int = 1  # How many terms of the sum each element of the two sides holds.
    initial: Scalar | None = None  # What the sums start from, if not 0.
    is_small: bool = False  # Whether the bytes of `vectors` are to be kept within `SMALL_BYTE`.

    @property
    def rows(self) -> Size:
        return self.row.extent if self.row else 1

    @property
    def others(self) -> list[Loop]:
        """The outer loops that both operands have."""
        return [loop for loop in self.stage.outer[:-1] if loop is not self.row]

    @functools.cached_property
    def loads(self) -> list[Scalar]:
        return [node for node in scalar.walk([self.vectors]) if node.op == "load"]


def narrow(side: Scalar) -> Scalar | None:
    """What a side of a product is, before it is widened to the dtype of the sum."""
    return side.args[0] if side.op in ("arith.extf", "arith.extsi", "arith.extui") else None


def unclamped(side: Scalar) -> Scalar | None:
    """The bytes that a side keeps within `SMALL_BYTE`, if it does."""
    held = side
    for _ in range(2):
        held = held.args[1] if held.op == "arith.select" else held
    if held.dtype is not DType.int8:
        return None
    low, high = held.like(-SMALL_BYTE), held.like(SMALL_BYTE)
    return held if scalar.minimum(scalar.maximum(held, low), high) is side else None


def terms_at_once(product: Product, machine: Machine) -> int:
    """How many of the terms for each lane the CPU's dot-product instructions can take."""
    sides = [x.dtype for x in map(narrow, (product.scalars, product.vectors)) if x is not None]
    total = product.stage.target.dtype
    if len(product.stage.inner) > 1:
        return 1
    if sides == [DType.bfloat16] * 2 and total is DType.float32:
        return 2 if machine.has_masks and machine.has("avx512bf16") else 1
    is_bytes = len(sides) == 2 and DType.int8 in sides and {*sides} <= {DType.int8, DType.uint8}
    if not (is_bytes and total.bits == 32):
        return 1
    is_small = machine.has("avx2") and unclamped(product.vectors.args[0]) is not None
    if machine.has_vnni or machine.has("dotprod") or is_small:
        return 4
    return 2 if machine.has("avx2") else 1  # As i16s, since its products of bytes saturate.


def _sides(stage: Stage) -> tuple[Scalar, Scalar]:
    a, b = stage.value.args
    return (b, a) if stage.outer[-1] in a.loops else (a, b)


@functools.lru_cache(maxsize=4)
def as_product(kernel: Kernel) -> tuple[Kernel, Product] | None:
    """The kernel with one loop for the rows, and its contraction, if register tiles can run it."""
    stage, *epilogue = kernel.stages
    if not (stage.is_contraction and stage.outer):
        return None
    if any(s.inner or set(s.loops) != set(stage.outer) for s in epilogue):
        return None
    lane, (scalars, vectors), row = stage.outer[-1], _sides(stage), None
    if lane in scalars.loops or lane not in vectors.loops or len(scalar.walk([scalars])) > 8:
        return None
    if any(holds.loops for s in kernel.stages for holds, _ in s.checks):
        return None
    if rows := [loop for loop in stage.outer if loop not in vectors.loops]:
        kernel, row = merge_loops(kernel, rows)
    return kernel, Product(kernel.stages[0], *_sides(kernel.stages[0]), row)


def lanes_of(machine: Machine, stage: Stage) -> int:
    return machine.lanes * 32 // max(stage.target.dtype.bits, 32)


def most_rows(machine: Machine, vectors: int) -> int:
    """The accumulators share the registers with one row of vectors and a broadcast scalar."""
    return max(1, min(MOST_ROWS, (machine.registers - vectors - 1) // vectors))


def tiles_of(lane: Loop, width: int) -> tuple[Loop, Size]:
    """The loop over the tiles of `lane`, and the first position of the one at hand."""
    tiles = Loop.named("tile", dims.ceil_divide(lane.extent, width))
    return tiles, 0 if tiles.extent == 1 else tiles.dim * width


@functools.lru_cache(maxsize=64)
def within_tile(node: Scalar, lane: Loop, width: int) -> tuple[Scalar, Loop]:
    """`node` over a loop of one tile's lanes, which shows a packed panel to be linear."""
    own = Loop.named("lane", width)
    return Rewriter({lane: tiles_of(lane, width)[1] + own.dim})(node), own


def _panel_columns(product: Product, width: int) -> int | None:
    """How wide the panels of the vectors are, if each is contiguous already."""
    if len(product.loads) != 1:
        return None
    node, own = within_tile(product.vectors, product.stage.outer[-1], width)
    offsets = [x.indices[0] for x in scalar.walk([node]) if x.op == "load"]
    step = stride(offsets[0], product.stage.inner[-1])
    is_contiguous = stride(offsets[0], own) == 1 and isinstance(step, int)
    return int(step or 0) if is_contiguous and 0 < int(step or 0) <= PANEL_COLUMNS else None


def is_panel(product: Product, width: int) -> bool:
    return _panel_columns(product, width) is not None


def depth_blocks(loops: Sequence[Loop], depth: int, terms: int) -> tuple[int, int]:
    """Which summed loop is cut, and into steps of how many. Those before it go one at a time.

    Steps of the last loop are multiples of `terms`.
    """
    position, inside = len(loops) - 1, 1
    while position > 0 and not is_long(loops[position].extent * inside, depth):
        position, inside = position - 1, inside * int(loops[position].extent)
    step, extent = max(depth // max(inside, 1), 1), loops[position].extent
    if isinstance(extent, int) and extent:
        step = -(-extent // -(-extent // step))
    return position, -(-step // terms) * terms if position == len(loops) - 1 else step


def leaps(kernel: Kernel, product: Product, calls: Calls, width: int) -> Count:
    """How often going down a panel leaves the part of a large result that the cache has fetched."""
    size = sum(calls(dims.product(x.shape)) * x.dtype.size_in_bytes for x in kernel.outputs)
    panels = -(-calls.trips(product.stage.outer[-1]) // width)
    return (
        (size > 4 * CACHED_BYTES) * (panels > 1) * panels * calls.points(product.stage.outer[:-1])
    )


def _is_strided(product: Product, calls: Calls) -> Count:
    """Whether each step of a register tile finds its scalars in another line of a large matrix."""
    load, summed = product.scalars, product.stage.inner[-1]
    if load.op != "load" or (step := stride(load.indices[0], summed)) is None:
        return False
    if any(leaf.varies for leaf in dims.leaves(step)):
        return False
    return calls(step) * np.minimum(calls.trips(summed), DEPTH) * 4 >= CACHED_BYTES


def heights_of(tallest: int) -> list[int]:
    """Of the register tiles for a symbolic number of rows."""
    return sorted({tallest, (tallest + 1) // 2, 1}, reverse=True)


@dataclass(frozen=True)
class RegisterTiles(CpuSchedule):
    """A task has a panel that is `vectors` registers wide, and a block of `rows`.

    It goes through the sum `depth` steps at a time, each of so many `terms`. If it `packs`, it
    first copies that part of the panel into scratch memory. With `rows_first`, threads share out
    the rows rather than the panels.
    """

    vectors: int
    rows: int
    depth: int
    packs: bool
    rows_first: bool
    terms: int = 1

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["RegisterTiles"]:
        if not (found := as_product(kernel)):
            return
        product = found[1]
        first, terms = _shares_out_rows(product), terms_at_once(product, machine)
        for vectors in _widths(product, machine):
            for packs, each in dict.fromkeys([(False, 1), (True, 1), (True, terms)]):
                rows = _block_rows(product, machine, vectors, packs)
                yield RegisterTiles(vectors, rows, DEPTH, packs, first, each)
            rows = 2 * most_rows(machine, vectors)
            yield RegisterTiles(vectors, rows, DEPTH // 4, vectors % 2 == 1, not first)

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        found = as_product(kernel)
        assert found is not None
        (kernel, product), vectors = found, self.vectors
        stage, lane, width = product.stage, product.stage.outer[-1], self._width(product, machine)
        rows, depth = np.maximum(calls(product.rows), 1), calls.points(stage.inner)
        panels = calls.points(product.others) * -(-calls.trips(lane) // width)
        blocks, tallest = -(-rows // self.rows), most_rows(machine, vectors)
        work, tiles = Work(panels * blocks), -(-rows // tallest)
        if not isinstance(product.rows, int):  # The last tile repeats rows.
            heights, left = np.array(heights_of(tallest)[::-1]), rows - (tiles - 1) * tallest
            rows = rows - left + heights[np.searchsorted(heights, left)]
        steps = panels * -(-depth // self.terms)
        # Few sums wait for one another, and a tile of one row waits for the cache.
        slots = np.maximum(rows * vectors, max(8, 2 * vectors) * tiles)
        if tallest * vectors <= 8:  # It has no sum to spare, which shows once the panel is cached.
            slots = slots * np.where(tiles > 3, 1.5, 1)
        work["product"] = steps * slots * self._slowness(product, machine)
        work["operand"] = steps * (rows + vectors * tiles)
        passes = panels * tiles * -(-depth // (self.depth * self.terms))
        work["tile"], work["task"] = passes, work.tasks
        work["access"] = 3 * passes * rows / tiles * vectors
        work["row"] = panels * tiles * depth / calls.trips(stage.inner[-1]) * 4
        counter, nest = Counter(kernel, machine, calls, work), stage.outer[:-1]
        epilogue = kernel.stages[1:]
        counter.sweep(epilogue, nest, lane, vector_width(epilogue, machine, lane, width), width)
        self._count_vectors(counter, product, panels * depth, blocks, tiles)
        if len(stage.inner) == 1 and narrow(product.scalars) is not None:  # They are copied.
            copy = Stage(
                "map", Memory(product.scalars.dtype, (1,)), stage.loops, 0, product.scalars
            )
            times, each = panels / calls.points(product.others), machine.lanes * self.terms
            counter.sweep([copy], nest, stage.inner[0], each, share=times)
        else:
            work["jump"] += _is_strided(product, calls) * steps * tiles
        if self.rows > MOST_STREAMS:
            work["leap"] += leaps(kernel, product, calls, width) * np.maximum(1 - depth / 128, 0)
        best = _block_rows(product, machine, vectors, self.packs)
        work["product"] = work["product"] * misfit((self.rows, best), (self.depth, DEPTH))
        return work

    def _width(self, product: Product, machine: Machine) -> int:
        return self.vectors * lanes_of(machine, product.stage)

    def _slowness(self, product: Product, machine: Machine) -> int:
        if self.terms == 4:
            return 1 if machine.has_vnni or machine.has("i8mm") else 2
        if self.terms == 2:  # Intel's CPUs, which have a matrix unit as well, are slow at it.
            return 3 if machine.has_matrix_unit else 1
        return 1 if product.stage.target.dtype.is_float() else 2

    def _count_vectors(
        self, counter: Counter, product: Product, steps: Count, blocks: Count, tiles: Count
    ) -> None:
        """Reading the operand where it lies: once for each block if it packs, or for each tile."""
        work, machine, stage = counter.work, counter.machine, product.stage
        lane, width = stage.outer[-1], self._width(product, machine)
        reads = steps * (blocks if self.packs else tiles)
        computed = sum(lane in x.loops and x.op != "load" for x in scalar.walk([product.vectors]))
        work["vector"] += reads * self.vectors * computed
        if self.packs:
            work["access"] += reads * self.vectors * (2 + (self.terms > 1))
            work["row"] += reads
        if packed := _panel_columns(product, lanes_of(machine, stage)):
            # A row of a panel of bytes is one line, however little is used.
            if self.terms > 1 and stage.target.dtype.is_integral():
                work["access"] += reads * max(packed - width, 0) / 2
            # Memory gives parts of a panel's rows at half the speed, which only more tiles hide.
            size = steps * width * product.loads[0].dtype.size_in_bytes
            is_part = np.minimum(counter.calls.trips(lane), packed) > width
            work["byte"] += is_part * (size > CACHED_BYTES) * size / tiles
            return
        is_cut = counter.calls.trips(lane) % width != 0
        for access in (Access(x, x.detail, x.indices[0]) for x in product.loads):
            if self.packs and is_transposed(access, lane, stage.inner[-1]):
                work["turned"] += reads * width
            elif lane in access.key.loops:  # type: ignore[union-attr]
                counter.access(access, lane, width, reads, reads * is_cut)
                size = (
                    counter.calls(dims.product(access.memory.shape))
                    * access.memory.dtype.size_in_bytes
                )
                is_far = (size > 4 * CACHED_BYTES) * (counter.calls.trips(lane) > width)
                work["stride"] += is_far * reads


def _widths(product: Product, machine: Machine) -> list[int]:
    """The widest first. A packed weight is read in whole fractions of its own panels."""
    lanes, rows, columns = (
        lanes_of(machine, product.stage),
        product.rows,
        product.stage.outer[-1].extent,
    )
    packed, widths = _panel_columns(product, lanes), [*range(machine.registers // 8, 0, -1)]
    period = packed if packed and is_long(columns, packed) else PANEL_COLUMNS
    if not isinstance(rows, int) or rows <= 2:  # Few rows read long runs, or a panel once in order.
        half = machine.registers // 2
        widths[:0] = [min(half, -(-packed // lanes))] if packed else [half, half // 2]
    return [
        vectors
        for vectors in dict.fromkeys(widths)
        if is_long(columns, lanes * (vectors - 1)) or vectors == 1
        if not (packed and is_long(columns, lanes * vectors) and period % (lanes * vectors))
        or vectors == 1
    ]


def _shares_out_rows(product: Product) -> bool:
    """Whether threads should split the rows, because those hold more data than the panels do.

    Row kernels split the same way, so each thread then finds its own results in its own cache. A
    batch that the rows follow in memory is split first all the same.
    """
    outer, rows = product.stage.outer, product.rows
    depth, columns = extent_of(product.stage.inner), outer[-1].extent
    if not (isinstance(rows, int) and isinstance(depth, int) and isinstance(columns, int)):
        return False
    leads = product.row is not None and product.row is outer[0]
    return leads and rows * (depth + columns) >= 2 * depth * columns


def _block_rows(product: Product, machine: Machine, vectors: int, packs: bool) -> int:
    """Enough blocks to share out, but few if each must pack the panel again."""
    rows, tallest = product.rows, most_rows(machine, vectors)
    panels, _ = tiles_of(product.stage.outer[-1], vectors * lanes_of(machine, product.stage))
    others, by_rows = extent_of([*product.others, panels]), _shares_out_rows(product)
    if not isinstance(rows, int):
        if is_long(others, FEWEST_TASKS - 1):
            return tallest * 48
        # The quicker the products are, the more rows it takes to pay for the packing.
        return tallest * (8 if not packs else 32 if terms_at_once(product, machine) > 2 else 16)
    tiles, tasks = -(-rows // tallest) or 1, others if isinstance(others, int) else FEWEST_TASKS
    blocks = max(-(-rows // MOST_BLOCK_ROWS), 1)
    wanted, fewest_tiles = (FEWEST_TASKS, 10) if packs else (2 * FEWEST_TASKS, 2)
    while tiles // (blocks * 2) >= fewest_tiles and (
        blocks * tasks < wanted or (by_rows and blocks < (2 if packs else 4))
    ):
        blocks *= 2
    return -(-tiles // blocks) * tallest


@dataclass(frozen=True)
class QuantizedPanels(CpuSchedule):
    """A task has one panel of quantised weights, which it decodes once for a block of `rows`."""

    rows: int

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["QuantizedPanels"]:
        yield from map(QuantizedPanels, (128, 32, 256))

    def work(self, kernel: Kernel, machine: Machine, calls: Calls) -> Work:
        stage, work = kernel.stages[0], Work(calls.trips(kernel.stages[0].outer[-1]) / kernel.panel)
        each = len(stage.nodes) / machine.lanes * misfit((self.rows, 128))
        work["vector"] = each * calls.points(stage.loops)
        return work
