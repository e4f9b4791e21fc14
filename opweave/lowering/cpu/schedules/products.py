"""Schedules for one contraction with its epilogue: matrix products and convolutions.

One operand, the *vectors*, runs along the lanes. A *panel* is as many of its columns as a register
tile is wide. The other operand, the *scalars*, is broadcast an element at a time for each row.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Rewriter, Scalar
from opweave.dims import Size
from opweave.kernel.loops import merge_loops, stride
from opweave.kernel.stages import Kernel, Stage, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.cpu.schedules.lanes import ASSUMED_DIM, GATHER, is_transposed
from opweave.lowering.schedules import Schedule, misfit, points
from opweave.passes.weights.prepare import PANEL_COLUMNS
from opweave.runtime.cpu.machine import Machine

DEPTH = 512  # The rows of a panel that stay in cache, and the f32 terms that are added in a row.
MOST_ROWS = 12  # Of a register tile. Each needs an address of its own.
MOST_BLOCK_ROWS = 1024
FEWEST_TASKS = 8
TURNED, NARROW_GATHER = 11, 43  # The costs of a vector that is transposed, or gathered in bytes.


@dataclass(frozen=True)
class Product:
    """A contraction whose `vectors` side runs along the lanes, and whose other does not."""

    stage: Stage
    scalars: Scalar
    vectors: Scalar
    row: Loop | None
    ahead: int = 0  # If `vectors` reads one panel in order, how many bytes ahead to prefetch it.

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


def is_panel(product: Product, width: int) -> bool:
    """Whether each panel of the vectors is contiguous already."""
    if len(product.loads) != 1:
        return False
    node, own = within_tile(product.vectors, product.stage.outer[-1], width)
    offsets = [x.indices[0] for x in scalar.walk([node]) if x.op == "load"]
    step = stride(offsets[0], product.stage.inner[-1])
    return stride(offsets[0], own) == 1 and isinstance(step, int) and 0 < step <= PANEL_COLUMNS


@dataclass(frozen=True)
class RegisterTiles(Schedule):
    """A task has a panel that is `vectors` registers wide, and a block of `rows`.

    It goes through the sum `depth` terms at a time. If it `packs`, it first copies that part of the
    panel into scratch memory. With `rows_first`, threads share out the rows rather than the panels.
    """

    vectors: int
    rows: int
    depth: int
    packs: bool
    rows_first: bool

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["RegisterTiles"]:
        if not (found := as_product(kernel)):
            return
        product = found[1]
        first = _shares_out_rows(product)
        for vectors, packs in itertools.product(_widths(product, machine), (False, True)):
            rows = _block_rows(product, machine, vectors, packs)
            yield RegisterTiles(vectors, rows, DEPTH, packs, first)
            yield RegisterTiles(
                vectors, 2 * most_rows(machine, vectors), DEPTH // 4, packs, not first
            )

    def cycles(self, kernel: Kernel, machine: Machine) -> float:
        found = as_product(kernel)
        assert found is not None
        product, vectors = found[1], self.vectors
        lanes, columns = lanes_of(machine, product.stage), product.stage.outer[-1].extent
        rows = product.rows if isinstance(product.rows, int) and product.rows else MOST_BLOCK_ROWS
        height, width = min(most_rows(machine, vectors), rows), lanes * vectors
        loads = height + vectors
        step = max(height * vectors, loads, 8) + loads / 100  # Products, loads or latency.
        spare = (
            -(-columns // width) * width / columns if isinstance(columns, int) and columns else 1
        )
        reading = _reading(product, machine)
        if self.packs:
            operand = (reading + 1) / min(rows, MOST_BLOCK_ROWS)
        elif rows <= height:  # Each element is used once, so a copy would gain nothing.
            operand = (reading - 1 if reading < TURNED else 2 * reading) / height
        else:
            operand = 2 * (reading - is_panel(product, width)) / height
        best = _block_rows(product, machine, vectors, self.packs)
        each = (step / (height * vectors) * spare + operand) / lanes
        return each * misfit((self.rows, best), (self.depth, DEPTH)) * points(kernel, ASSUMED_DIM)


def _reading(product: Product, machine: Machine) -> float:
    """The cost of one vector of the operand, where it lies."""
    lane, depth = product.stage.outer[-1], product.stage.inner[-1]
    is_packed = is_panel(product, lanes_of(machine, product.stage))

    def access(offset: Size, bits: int) -> float:
        if is_packed or stride(offset, lane) in (0, 1):
            return 1
        if is_transposed(offset, lane, depth, bits):
            return TURNED
        return TURNED if bits > 32 else GATHER if bits == 32 else NARROW_GATHER

    others = len(scalar.walk([product.vectors])) - len(product.loads)
    return sum(access(x.indices[0], x.dtype.bits) for x in product.loads) + others / 2


def _widths(product: Product, machine: Machine) -> list[int]:
    """The widest first. A packed weight is read in whole fractions of its own panels."""
    lanes, rows = lanes_of(machine, product.stage), product.rows
    is_packed, widest = is_panel(product, lanes), machine.registers // 8
    if not is_long(rows, 2) and not is_packed:
        widest = machine.registers // 2 // max(int(rows), 1)  # Reads long runs of each row.
    elif not is_long(rows, 1):
        widest = min(
            machine.registers // 2, PANEL_COLUMNS // lanes
        )  # Reads a panel once, in order.
    columns = product.stage.outer[-1].extent
    return [
        vectors
        for vectors in range(widest, 0, -1)
        if not (
            is_packed and is_long(columns, lanes * vectors) and PANEL_COLUMNS % (lanes * vectors)
        )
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
    if not isinstance(rows, int):
        return tallest * 48
    panels, _ = tiles_of(product.stage.outer[-1], vectors * lanes_of(machine, product.stage))
    others, by_rows = extent_of([*product.others, panels]), _shares_out_rows(product)
    tiles, tasks = -(-rows // tallest) or 1, others if isinstance(others, int) else FEWEST_TASKS
    blocks = max(-(-rows // MOST_BLOCK_ROWS), 1)
    wanted, fewest_tiles = (FEWEST_TASKS, 10) if packs else (2 * FEWEST_TASKS, 2)
    while tiles // (blocks * 2) >= fewest_tiles and (
        blocks * tasks < wanted or (by_rows and blocks < (2 if packs else 4))
    ):
        blocks *= 2
    return -(-tiles // blocks) * tallest


@dataclass(frozen=True)
class QuantizedPanels(Schedule):
    """A task has one panel of quantised weights, which it decodes once for a block of `rows`."""

    rows: int

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["QuantizedPanels"]:
        yield from map(QuantizedPanels, (128, 32, 256))

    def cycles(self, kernel: Kernel, machine: Machine) -> float:
        each = len(kernel.stages[0].nodes) / machine.lanes
        return each * misfit((self.rows, 128)) * points(kernel, ASSUMED_DIM)


@dataclass(frozen=True)
class AttentionTiles(Schedule):
    """A task has as many rows, which are its lanes, as fill `vectors` registers."""

    vectors: int

    @staticmethod
    def candidates(kernel: Kernel, machine: Machine) -> Iterator["AttentionTiles"]:
        yield from map(AttentionTiles, range(machine.registers // 8, 0, -1))

    def cycles(self, kernel: Kernel, machine: Machine) -> float:
        extent, width = kernel.shared[-1].extent, lanes_of(machine, kernel.stages[0]) * self.vectors
        rows = extent if isinstance(extent, int) and extent else 48 * ASSUMED_DIM
        # A band wastes half a tile on its diagonal, which matters when there are few tiles.
        swept = -(-rows // width) * width + (width if kernel.band else 0)
        loads = {1: 1.6, 3: 1.15}.get(self.vectors, 1 + 0.4 / self.vectors)
        return swept / rows * loads / machine.lanes * points(kernel, ASSUMED_DIM)
