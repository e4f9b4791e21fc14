"""Emits `Pieces`."""

from collections.abc import Sequence

from opweave.dialect.core.scalar import Loop
from opweave.kernel.pieces import Piece
from opweave.kernel.steps import is_long
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.codegen.tile import Tile
from opweave.lowering.cpu.schedules.accesses import vector_width
from opweave.lowering.cpu.schedules.sweeps import FEW_LANES, Pieces, all_pieces


def emit_pieces(frame: Frame, schedule: Pieces) -> None:
    tile, others = (
        Tile(frame, schedule.lanes, schedule.block, narrow_tails=True),
        frame.kernel.loops[:-1],
    )
    with frame.tasks(tile.tasks_with(others)):
        _search(tile, all_pieces(frame.kernel), others)


def _search(tile: Tile, pieces: Sequence[Piece], loops: Sequence[Loop]) -> None:
    """Finds the task's row by halves, one loop after another, and sweeps the pieces that it has."""
    if not loops:
        for piece in pieces:
            _sweep(tile, piece)
        return
    frame, loop = tile.frame, loops[0]
    spans = [*dict.fromkeys(piece.ranges.get(loop) for piece in pieces)]
    if len(spans) == 1 or (middle := spans[len(spans) // 2]) is None:
        return _search(tile, pieces, loops[1:])
    count = [piece.ranges[loop] for piece in pieces].index(middle)
    with frame.code.when(frame.code.word(frame.values[loop]) < frame.size(middle[0])) as otherwise:
        _search(tile, pieces[:count], loops)
    with otherwise():
        _search(tile, pieces[count:], loops)


def _sweep(tile: Tile, piece: Piece) -> None:
    frame, code, lane = tile.frame, tile.code, tile.lane
    (low, high), (first, last) = piece.ranges.get(lane, (0, lane.extent)), tile.span()
    start = code.maximum(frame.size(low), first)
    stop = code.maximum(code.minimum(frame.size(high), last), start)
    if not is_long(high - low, FEW_LANES):
        with code.loop(start, stop, lift=False) as frame.values[lane]:
            return frame.evaluate(frame.at(), piece.stages, {})
    width = vector_width(piece.stages, frame.machine, lane, high - low)
    whole = isinstance(stop - start, int) and (stop - start) % width == 0
    # A load that ignores the lanes must not be made for a piece that has none.
    with code.when(code.word(start) < stop):
        for lanes in frame.vectors(
            lane, start, stop, width, whole, False, not isinstance(stop - start, int)
        ):
            frame.evaluate(frame.at(lanes), piece.stages, {})
