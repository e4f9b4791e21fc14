"""Schedules for matrix products and convolutions: a workgroup has one tile of the result."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from opweave import dims
from opweave.dialect.core.scalar import Loop
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.kernel.stages import Kernel, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.gpu.schedules.accesses import (
    TYPICAL_DIM,
    Operand,
    closest_loop,
    ending_with,
    loads_of,
    typical,
)
from opweave.lowering.gpu.schedules.rows import Rows
from opweave.lowering.schedules import BySize, Schedule, points
from opweave.runtime.gpu.target import Target

# What multiplies two tiles: plain instructions, `mma.sync`, `wgmma` or Vulkan's matrices.
EngineName: TypeAlias = Literal["multiply-adds", "warps", "warpgroups", "cooperative"]

FEW = 4  # With no more rows or columns than this, a product is a few matrix-vector products.
SPAN = 512  # The depth that one workgroup sums, when several share a tile.
DEEPEST = 2**14  # A longer f32 sum in one register would show its error.
LINE, VECTOR = 64, 8  # For tensor cores, the halves in a row of a panel and in one access.
PADDING = 4  # Spreads the columns of a plain panel over the banks, and keeps vectors aligned.


@dataclass(frozen=True)
class Product:
    a: Operand
    b: Operand
    batch: tuple[Loop, ...]

    @staticmethod
    def of(kernel: Kernel) -> "Product | None":
        stage, *epilogue = kernel.stages
        if (
            not stage.is_contraction
            or not stage.outer
            or any(x.inner or set(x.loops) != set(stage.outer) for x in epilogue)
            or any(holds.loops for holds, _ in stage.checks)
        ):
            return None
        # The columns are the side along which results are stored.
        stored = closest_loop([(x.target, x.offset) for x in epilogue], stage.outer)
        a, b = sorted(stage.value.args, key=lambda side: stored in side.loops)
        rows = tuple(loop for loop in stage.outer if loop not in b.loops)
        columns = ending_with([x for x in stage.outer if x in b.loops - a.loops], stored)
        deepest = closest_loop(loads_of(stage.value), stage.inner)
        depth = ending_with(stage.inner, deepest)
        if not all(is_long(extent_of(loops), FEW) for loops in (rows, columns, depth)):
            return None
        batch = tuple(loop for loop in stage.outer if loop not in rows + columns)
        return Product(Operand(a, rows, depth), Operand(b, columns, depth), batch)

    def tiles(self, rows: int, columns: int) -> list[Size]:
        sides = zip((self.a, self.b), (rows, columns), strict=True)
        return [extent_of(self.batch), *(dims.ceil_divide(extent_of(x.loops), n) for x, n in sides)]

    def narrowed(self) -> "Product":
        return replace(self, a=self.a.narrowed(), b=self.b.narrowed())


@dataclass(frozen=True)
class MatrixTiles(Schedule):
    """Tiles of `rows` by `columns`, from panels that pass through `buffers` in shared memory.

    A panel has `depth` terms, if the engine leaves that open. A sum of over four times `span` terms
    is shared among workgroups.
    """

    engine: EngineName
    rows: int
    columns: int
    threads: int
    buffers: int
    depth: int = 0
    span: int = DEEPEST // 4

    @staticmethod
    def candidates(kernel: Kernel, target: Target) -> Iterator[Schedule]:
        if not (product := Product.of(kernel)):
            return
        rows, weights = extent_of(product.a.loops), extent_of(product.b.loops + product.b.depth)
        for tiles in _on_matrix_units(product.narrowed(), target) or _plain(product, target):
            is_starved = 2 * tiles.count(product) <= target.units
            tiles = replace(tiles, span=SPAN) if is_starved else tiles
            # One program may serve prompts and single tokens, so the rows choose at run time.
            if isinstance(weights, int) and weights >= 2**18 and not isinstance(rows, int):
                yield BySize(rows, FEW, next(Rows.candidates(kernel, target)), tiles)
            else:
                yield tiles

    def count(self, product: Product) -> int:
        return typical(dims.product(product.tiles(self.rows, self.columns)))

    def cycles(self, kernel: Kernel, target: Target) -> float:
        product = Product.of(kernel)
        assert product is not None
        a, b = (typical(extent_of(x.loops)) for x in (product.a, product.b))
        fills = 8 * self.count(product) >= 7 * target.units and self.rows <= a and self.columns <= b
        # Large tiles read less. But if they leave the device idle, all wait for the largest.
        waiting = 1 if fills else self.rows * self.columns / 512
        return (1 / self.rows + 1 / self.columns) * waiting * points(kernel, TYPICAL_DIM)


def _on_matrix_units(product: Product, target: Target) -> list[MatrixTiles]:
    dtype = product.a.value.dtype
    if not dtype.is_half() or product.b.value.dtype is not dtype:
        return []
    if target.architecture < 80:
        has_room = target.shared_bytes >= 2**15 and 32 <= 4 * target.subgroup <= target.most_threads
        fits = bool(target.matrix) and dtype is DType.float16 and has_room
        return [MatrixTiles("cooperative", 64, 64, 4 * target.subgroup, 2)] * fits
    if target.architecture == 90:
        shapes = [(128, 256, 256, 4), (128, 128, 256, 6), (64, 128, 128, 4), (64, 64, 128, 5)]
        found = [MatrixTiles("warpgroups", *shape) for shape in shapes]
    else:
        found = [MatrixTiles("warps", *shape, 3) for shape in [(128, 128, 256), (64, 64, 128)]]
    if all(x.value.op == "load" and x.run(VECTOR) == VECTOR for x in (product.a, product.b)):
        room = target.shared_bytes // (2 * LINE)
        return [x for x in found if (x.rows + x.columns) * x.buffers <= room]
    # Operands that pass through registers leave room for few results.
    return [replace(found[-1], buffers=3 if target.architecture == 90 else 2)]


def _plain(product: Product, target: Target) -> Iterator[MatrixTiles]:
    size = max(product.a.value.dtype.size_in_bytes, 4)
    for side, threads, depth in [(128, 256, 8), (64, 256, 16), (32, 64, 16)]:
        fits = 4 * depth * (side + PADDING) * size <= target.shared_bytes
        is_light = side < 128 or (size == 4 and not target.is_software)
        if side == 32 or (fits and is_light and threads <= target.most_threads):
            yield MatrixTiles("multiply-adds", side, side, threads, 2, depth if fits else 8)
