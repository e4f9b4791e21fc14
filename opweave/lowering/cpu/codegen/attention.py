"""Emits `AttentionTiles`: the several contractions of an `ow.tiled` kernel, on one tile.

The tile's lanes are the rows (the queries). So reductions along a row need no work across lanes,
each contraction's result is already a packed panel for the next, and the keys and values are
read as scalars from where they lie.
"""

from dataclasses import replace
from itertools import permutations

from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Memory
from opweave.errors import IRError
from opweave.kernel.stages import Stage, offset_of
from opweave.kernel.steps import is_long, steps_of
from opweave.lowering.codegen.builder import Word
from opweave.lowering.cpu.codegen.frame import Frame, Ranges
from opweave.lowering.cpu.codegen.register_tile import multiply
from opweave.lowering.cpu.codegen.tile import Tile
from opweave.lowering.cpu.schedules.attention import AttentionTiles
from opweave.lowering.cpu.schedules.products import DEPTH, Product, lanes_of


def _with_panels(frame: Frame) -> tuple[list[Stage], dict[Memory, Product]]:
    """The stages, with a copy into scratch rows before a contraction reads an input's lanes."""
    kernel, lane = frame.kernel, frame.kernel.shared[-1]
    stages, products = list[Stage](), dict[Memory, Product]()
    for stage in kernel.stages:
        own = [loop for loop in stage.outer if loop not in kernel.shared]
        # A constant side has no loops at all, so both orders are tried.
        orders = permutations(stage.value.args) if stage.is_contraction else ()
        if sides := [(a, b) for a, b in orders if lane not in a.loops and not set(own) & b.loops]:
            scalars, vectors = sides[0]
            if vectors.op != "load" or vectors.detail in kernel.inputs:
                panel, loops = Memory(vectors.dtype, (1,)), (*kernel.shared, *stage.inner)
                stages.append(Stage("map", panel, loops, 0, vectors))
                vectors = scalar.load(panel, [offset_of(loops)])
                stage = replace(stage, value=scalar.apply(stage.value.op, scalars, vectors))
            products[stage.target] = Product(stage, scalars, vectors, own[0] if own else None)
        elif stage.inner and own:
            raise IRError("a contraction in ow.tiled must have the tile's rows on one side")
        stages.append(stage)
    return stages, products


def _multiply_in_blocks(tile: Tile, product: Product, ranges: Ranges) -> None:
    code, depth = tile.code, product.stage.inner[0]
    if not is_long(depth.extent, DEPTH):
        return multiply(tile, product, ranges)
    low, high = tile.frame.range_of(depth, ranges)
    # An empty sum still takes one block, which writes its zeros.
    with code.loop(low, code.maximum(high, low + 1), DEPTH) as start:
        block = {**ranges, depth: (start, code.minimum(start + DEPTH, high))}
        multiply(tile, product, block, accumulate=start.ne(low))


def band_of(frame: Frame, start: Word, stop: Word) -> Ranges:
    """The columns that affect the rows from `start` to `stop`, if the kernel says so."""
    if not (band := frame.kernel.band):
        return {}
    code, extent = frame.code, frame.size(band.loop.extent)
    low = 0 if band.low is None else code.maximum(start + frame.size(band.low), 0)
    high = extent if band.high is None else code.minimum(stop + frame.size(band.high), extent)
    return {band.loop: (code.word(low), code.word(high))}


def emit_attention(frame: Frame, schedule: AttentionTiles) -> None:
    *others, lane = frame.kernel.shared
    stages, products = _with_panels(frame)
    steps = steps_of(stages, frame.kernel.shared, [product.stage for product in products.values()])
    tile = Tile(frame, lane, lanes_of(frame.machine, stages[0]) * schedule.vectors)
    tile.keep_temporaries(steps)
    with frame.tasks([*others, tile.blocks]):
        ranges = band_of(frame, *tile.span())
        for step in steps:
            if step.contracts:
                _multiply_in_blocks(tile, products[step.stages[0].target], ranges)
            else:
                tile.sweep(step, ranges)
