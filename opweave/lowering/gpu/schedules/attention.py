"""Schedules for `ow.tiled` kernels: attention and its derivatives.

A workgroup has a tile of rows. For each block of columns it makes the *pairs* (the scores), and
*mixes* weights made from them into its results.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop
from opweave.dims import Size
from opweave.errors import IRError
from opweave.kernel.stages import Kernel, Stage, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.gpu.schedules.accesses import TYPICAL_DIM, Operand, typical
from opweave.lowering.gpu.schedules.products import EngineName
from opweave.lowering.schedules import Schedule, misfit, points, power_of_two
from opweave.runtime.gpu.target import Target

EXACT_COLUMNS = 1024  # Beyond this, f32 results are summed a block at a time, with compensation.


@dataclass(frozen=True)
class Contraction:
    stage: Stage
    by_row: Operand
    other: Operand


@dataclass(frozen=True)
class Parts:
    row: Loop
    column: Loop
    pairs: list[Contraction]
    mixes: list[Contraction]
    top: Stage | None
    sums: list[Stage]
    stores: list[Stage]

    @property
    def width(self) -> Size:
        """Of the widest result."""
        return dims.maximum(*(extent_of(self.mixes[i].other.loops) for i in (0, -1)))

    def narrowed(self) -> "Parts":
        """With the operands as tensor cores take them. Weights are rounded when they are made."""
        mixes = [replace(mix, other=mix.other.narrowed()) for mix in self.mixes]
        pairs = [Contraction(x.stage, x.by_row.narrowed(), x.other.narrowed()) for x in self.pairs]
        return replace(self, pairs=pairs, mixes=mixes)


@functools.lru_cache(maxsize=4)
def parts_of(kernel: Kernel) -> Parts:
    row, reductions = kernel.shared[-1], [stage for stage in kernel.stages if stage.inner]
    column = reductions[-1].inner[0] if reductions else row
    pairs, mixes = list[Contraction](), list[Contraction]()
    tops, sums = list[Stage](), list[Stage]()
    results = {stage.target for stage in reductions}
    for stage in reductions:
        own = tuple(loop for loop in stage.outer if loop not in kernel.shared)
        if len(own) == len(stage.inner) == 1 and stage.is_contraction:
            a, b = stage.value.args
            reads_results = any(x.detail in results for x in scalar.walk([b]) if x.op == "load")
            a, b = (b, a) if row in b.loops or own[0] in a.loops or reads_results else (a, b)
            found = Contraction(
                stage, Operand(a, (row,), stage.inner), Operand(b, own, stage.inner)
            )
            (pairs if own == (column,) else mixes).append(found)
        elif not own and stage.inner == (column,):
            (tops if stage.combine == "arith.maximumf" else sums).append(stage)
    stores = [stage for stage in kernel.stages if not stage.inner]
    if (
        len(pairs + mixes) + len(tops[:1] + sums) != len(reductions)
        or not mixes
        or any(stage.combine != "arith.addf" for stage in sums)
        or any(column in stage.loops for stage in stores)
    ):
        raise IRError("on a GPU, ow.tiled must be attention or a derivative of it")
    return Parts(row, column, pairs, mixes, tops[0] if tops else None, sums, stores)


@dataclass(frozen=True)
class AttentionTiles(Schedule):
    """A workgroup has `rows` rows, and `columns` of each result."""

    engine: EngineName
    rows: int
    columns: int

    @staticmethod
    def candidates(kernel: Kernel, target: Target) -> Iterator["AttentionTiles"]:
        yield (best := _best(parts_of(kernel), target))
        if best.engine == "multiply-adds":
            yield replace(best, rows=16, columns=32)

    def cycles(self, kernel: Kernel, target: Target) -> float:
        best = _best(parts_of(kernel), target)
        sizes = misfit((self.rows, best.rows), (self.columns, best.columns))
        return sizes * points(kernel, TYPICAL_DIM)


def _best(parts: Parts, target: Target) -> AttentionTiles:
    narrow, needed = parts.narrowed(), power_of_two(typical(parts.width))
    operands = [*(x.by_row for x in narrow.pairs), *(x.other for x in narrow.pairs + narrow.mixes)]
    dtype, *others = {x.value.dtype for x in operands}
    if dtype.is_half() and not others and target.architecture >= 80:
        columns = min(max(needed, 64 if parts.pairs else 32), 128 // len(parts.mixes))
        return AttentionTiles("warpgroups" if target.architecture == 90 else "warps", 64, columns)
    wide = parts.mixes[0].stage.target.dtype
    room = target.shared_bytes // (32 * wide.size_in_bytes)  # For the panels' lengths together.
    rows = 64 if room >= 256 and typical(parts.row.extent) > 32 else 32 if room >= 128 else 16
    registers = len(parts.mixes) * (2 if is_long(parts.column.extent, EXACT_COLUMNS) else 1)
    widest = min(128 // registers, 128 if room >= 512 else 64 if room >= 256 else 32)
    return AttentionTiles("multiply-adds", rows, min(max(needed, 32), widest))
