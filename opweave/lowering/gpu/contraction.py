"""The schedule of matrix products and convolutions, with their epilogues.

A workgroup has one tile of the result. It multiplies one pair of panels while later ones arrive.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from opweave import dims
from opweave.dialect.scalar import Loop, Scalar
from opweave.dims import Size
from opweave.lowering.gpu import shapes
from opweave.lowering.gpu.cooperative import CooperativeMatrices
from opweave.lowering.gpu.frame import Frame, Phases
from opweave.lowering.gpu.rows import schedule_join, schedule_rows, split_reductions
from opweave.lowering.gpu.sites import Site
from opweave.lowering.gpu.tensor_cores import LINE, VECTOR, Warpgroups, Warps
from opweave.lowering.gpu.tiles import Engine, MultiplyAdds, Operand
from opweave.lowering.steps import is_contraction, is_long, is_multiple
from opweave.passes.kernel import Kernel, extent_of
from opweave.runtime.gpu.target import Target

FEW = 4  # With no more rows or columns than this, a product is a few matrix-vector products.
SPAN = 512  # The depth that one workgroup sums, when several share a tile.
DEEPEST = 2**14  # A longer f32 sum in one register would show its error.
BAND = 8  # Tiles of rows that run together, so that the cache holds their columns.


@dataclass(frozen=True)
class Product:
    a: Operand
    b: Operand
    batch: tuple[Loop, ...]

    @staticmethod
    def of(kernel: Kernel) -> "Product | None":
        stage, *epilogue = kernel.stages
        if (
            not is_contraction(stage)
            or not stage.outer
            or any(x.inner or set(x.loops) != set(stage.outer) for x in epilogue)
            or any(holds.loops for holds, _ in stage.checks)
        ):
            return None
        # The columns are the side along which results are stored.
        stored = shapes.closest_loop([(x.target, x.offset) for x in epilogue], stage.outer)
        a, b = sorted(stage.value.args, key=lambda side: stored in side.loops)
        rows = tuple(loop for loop in stage.outer if loop not in b.loops)
        columns = shapes.ending_with([x for x in stage.outer if x in b.loops - a.loops], stored)
        deepest = shapes.closest_loop(shapes.loads_of(stage.value), stage.inner)
        depth = shapes.ending_with(stage.inner, deepest)
        if not all(is_long(extent_of(loops), FEW) for loops in (rows, columns, depth)):
            return None
        batch = tuple(loop for loop in stage.outer if loop not in rows + columns)
        return Product(Operand(a, rows, depth), Operand(b, columns, depth), batch)

    def tiles(self, rows: int, columns: int) -> list[Size]:
        sides = zip((self.a, self.b), (rows, columns), strict=True)
        return [extent_of(self.batch), *(dims.ceil_divide(extent_of(x.loops), n) for x, n in sides)]


@dataclass(frozen=True)
class _Tiling:
    product: Product
    rows: int
    columns: int
    threads: int
    buffers: int
    engine: Callable[..., Engine]

    @property
    def count(self) -> int:
        return shapes.typical(dims.product(self.product.tiles(self.rows, self.columns)))

    def fills(self, target: Target) -> bool:
        """Whether it keeps the device busy, and with little overhang."""
        a, b = (shapes.typical(extent_of(x.loops)) for x in (self.product.a, self.product.b))
        return 8 * self.count >= 7 * target.units and self.rows <= a and self.columns <= b


def _tensor_core_tilings(product: Product, target: Target) -> list[_Tiling]:
    if target.architecture == 90:
        shapes_ = [(128, 256, 256, 4), (128, 128, 256, 6), (64, 128, 128, 4), (64, 64, 128, 5)]
        tilings = [_Tiling(product, *shape, Warpgroups) for shape in shapes_]
    else:
        engine = functools.partial(Warps, across=2)
        tilings = [_Tiling(product, *x, 3, engine) for x in [(128, 128, 256), (64, 64, 128)]]
    if all(x.value.op == "load" and x.run(VECTOR) == VECTOR for x in (product.a, product.b)):
        fitting = (
            x for x in tilings if (x.rows + x.columns) * x.buffers * LINE * 2 <= target.shared_bytes
        )
        return list(fitting)
    # Operands that pass through registers leave room for few results.
    return [replace(tilings[-1], buffers=3 if target.architecture == 90 else 2)]


def _tilings(product: Product, target: Target) -> list[_Tiling]:
    """The largest first."""
    narrow = replace(product, a=product.a.narrowed(), b=product.b.narrowed())
    dtype = narrow.a.value.dtype
    if dtype.is_half() and narrow.b.value.dtype is dtype:
        if target.architecture >= 80:
            return _tensor_core_tilings(narrow, target)
        if CooperativeMatrices.fits(dtype, target):
            return [_Tiling(narrow, 64, 64, 4 * target.subgroup, 2, CooperativeMatrices)]
    size, tilings = max(product.a.value.dtype.size_in_bytes, 4), []
    for side, lanes, depth in [(128, 16, 8), (64, 16, 16), (32, 8, 16)]:
        fits = 4 * depth * (side + MultiplyAdds.PADDING) * size <= target.shared_bytes
        is_light = side < 128 or (size == 4 and not target.cuts_loops)
        if side == 32 or (fits and is_light and lanes**2 <= target.most_threads):
            engine = functools.partial(MultiplyAdds, lanes=lanes, depth=depth if fits else 8)
            tilings.append(_Tiling(product, side, side, lanes**2, 2, engine))
    return tilings


def schedule_contraction(phases: Phases, kernel: Kernel, product: Product) -> None:
    weights = extent_of(product.b.loops + product.b.depth)
    # One program may serve prompts and single tokens, so the rows choose at run time.
    is_large = isinstance(weights, int) and weights >= 2**18
    for is_tall in phases.either(extent_of(product.a.loops), FEW) if is_large else [True]:
        if is_tall:
            _schedule_tiles(phases, kernel, product)
        else:
            schedule_rows(phases, kernel)


def _schedule_tiles(phases: Phases, kernel: Kernel, product: Product) -> None:
    tilings, depth = _tilings(product, phases.target), extent_of(product.a.depth)
    tiling = next((x for x in tilings if x.fills(phases.target)), tilings[-1])
    is_starved = 2 * tiling.count <= phases.target.units
    span = SPAN if is_starved else DEEPEST // 4
    for is_deep in phases.either(depth, 4 * span):
        if is_deep:
            first, part, second = split_reductions(phases, kernel, dims.ceil_divide(depth, span))
            _schedule(phases, first, tiling, part, span)
            schedule_join(phases, second)
        else:
            _schedule(phases, kernel, tiling, None, depth)


def _schedule(
    phases: Phases, kernel: Kernel, tiling: _Tiling, part: Loop | None, span: Size
) -> None:
    product, (stage, *epilogue) = tiling.product, kernel.stages
    batches, down, across = product.tiles(tiling.rows, tiling.columns)
    band = BAND if is_multiple(down, BAND) else 1
    tasks = [part.extent if part else 1, batches, dims.quotient(down, band), across, band]
    with phases.phase(tiling.threads) as frame, frame.tasks(tasks) as (which, batch, high, x, low):
        engine = tiling.engine(frame, product.a.value.dtype, tiling.rows)
        base = frame.along(product.batch, batch)[0] | Site({part: which} if part else {})
        starts = (high * band + low) * tiling.rows, x * tiling.columns
        results = _multiply(frame, engine, tiling, base, starts, which * span, span)
        rows = engine.row_sites(product.a.loops, starts[0])
        columns = engine.column_sites(product.b.loops, starts[1], tiling.columns)
        sites = [
            (base | row | column).holding({stage.target: value})
            for row, values in zip(rows, results, strict=True)
            for column, value in zip(columns, values, strict=True)
        ]
        frame.store(epilogue, sites)


def _multiply(
    frame: Frame,
    engine: Engine,
    tiling: _Tiling,
    base: Site,
    starts: tuple[Size, Size],
    first: Size,
    span: Size,
) -> list[list[Scalar]]:
    operands, buffers = (tiling.product.a, tiling.product.b), tiling.buffers
    panels = [
        engine.panel(role, length, x.along_depth, buffers)
        for role, length, x in zip("ab", (tiling.rows, tiling.columns), operands, strict=True)
    ]
    ahead, totals = buffers - 1 - engine.lag, engine.zeros(tiling.columns)

    def fetch(step: Size) -> list[Callable[[], None]]:
        buffer, depth = frame.split(step, [0, buffers])[1], first + step * engine.depth
        return [
            engine.fetch(panel.buffer(buffer), x, base, start, depth)
            for panel, x, start in zip(panels, operands, starts, strict=True)
        ]

    def finish(fetches: list[Callable[[], None]]) -> None:
        for rest in fetches:
            rest()
        engine.commit()

    def multiply(step: Size) -> None:
        a, b = (panel.buffer(frame.split(step, [0, buffers])[1]) for panel in panels)
        engine.multiply(a, b, totals)

    with frame.loop(ahead) as step:
        finish(fetch(step))
    with frame.loop(dims.ceil_divide(span, engine.depth)) as step:
        engine.publish(ahead - 1)
        if engine.lag:  # It works in the background, so it starts first.
            multiply(step)
        fetches = fetch(step + ahead)
        if not engine.lag:
            multiply(step)
        finish(fetches)
        engine.wait(totals, engine.lag)
    engine.wait(totals)
    engine.publish()  # The next task will overwrite the panels.
    return engine.results(totals)
