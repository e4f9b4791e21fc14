"""Emits `MatrixTiles`: a contraction with its epilogue.

A workgroup has one tile of the result. It multiplies one pair of panels while later ones arrive.
"""

import math
from collections.abc import Callable

from opweave import dims
from opweave.dialect.core.scalar import Loop, Scalar
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.kernel.stages import Kernel, extent_of
from opweave.kernel.steps import is_multiple
from opweave.lowering.gpu.codegen.cooperative import CooperativeMatrices
from opweave.lowering.gpu.codegen.frame import Frame, Phases
from opweave.lowering.gpu.codegen.rows import emit_join, split_reductions
from opweave.lowering.gpu.codegen.sites import Site
from opweave.lowering.gpu.codegen.tensor_cores import Warpgroups, Warps
from opweave.lowering.gpu.codegen.tiles import Engine, MultiplyAdds
from opweave.lowering.gpu.schedules.products import MatrixTiles, Product

BAND = 8  # Tiles of rows that run together, so that the cache holds their columns.


def emit_matrix_tiles(phases: Phases, kernel: Kernel, tiling: MatrixTiles) -> None:
    product = Product.of(kernel)
    assert product is not None
    product = product if tiling.engine == "multiply-adds" else product.narrowed()
    depth, span = extent_of(product.a.depth), tiling.span
    for is_deep in phases.either(depth, 4 * span):
        if is_deep:
            first, part, second = split_reductions(phases, kernel, dims.ceil_divide(depth, span))
            _emit(phases, first, product, tiling, part, span)
            emit_join(phases, second)
        else:
            _emit(phases, kernel, product, tiling, None, depth)


def _engine(frame: Frame, dtype: DType, tiling: MatrixTiles) -> Engine:
    if tiling.engine == "multiply-adds":
        return MultiplyAdds(frame, dtype, tiling.rows, math.isqrt(tiling.threads), tiling.depth)
    if tiling.engine == "warps":
        return Warps(frame, dtype, tiling.rows, across=2)
    kind = Warpgroups if tiling.engine == "warpgroups" else CooperativeMatrices
    return kind(frame, dtype, tiling.rows)


def _emit(
    phases: Phases,
    kernel: Kernel,
    product: Product,
    tiling: MatrixTiles,
    part: Loop | None,
    span: Size,
) -> None:
    stage, *epilogue = kernel.stages
    batches, down, across = product.tiles(tiling.rows, tiling.columns)
    band = BAND if is_multiple(down, BAND) else 1
    tasks = [part.extent if part else 1, batches, dims.quotient(down, band), across, band]
    with phases.phase(tiling.threads) as frame, frame.tasks(tasks) as (which, batch, high, x, low):
        engine = _engine(frame, product.a.value.dtype, tiling)
        base = frame.along(product.batch, batch)[0] | Site({part: which} if part else {})
        starts = (high * band + low) * tiling.rows, x * tiling.columns
        results = _multiply(engine, product, tiling, base, starts, which * span, span)
        rows = engine.row_sites(product.a.loops, starts[0])
        columns = engine.column_sites(product.b.loops, starts[1], tiling.columns)
        sites = [
            (base | row | column).holding({stage.target: value})
            for row, values in zip(rows, results, strict=True)
            for column, value in zip(columns, values, strict=True)
        ]
        frame.store(epilogue, sites)


def _multiply(
    engine: Engine,
    product: Product,
    tiling: MatrixTiles,
    base: Site,
    starts: tuple[Size, Size],
    first: Size,
    span: Size,
) -> list[list[Scalar]]:
    frame, operands, buffers = engine.frame, (product.a, product.b), tiling.buffers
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
