"""Cuts a map's loops into the ranges in which its questions about position have one answer."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import FALSE, TRUE, Index, Loop, Rewriter, Scalar
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.kernel.loops import stride
from opweave.kernel.stages import Stage


class Piece(NamedTuple):
    """What the stages come to from a start to a stop of some loops. Both may lie outside a loop."""

    ranges: dict[Loop, tuple[Size, Size]]
    stages: Sequence[Stage]


class _Answering(Rewriter):
    def __init__(self, answers: dict[Scalar, Scalar]) -> None:
        super().__init__()
        self.done |= answers

    def rebuilt(self, node: Scalar, args: Sequence[Scalar], at: Index) -> Scalar:
        if node.op == "arith.select":
            return scalar.select(*args)
        if node.op == "load":
            return scalar.load(node.detail, at, *args)
        if node.dtype is DType.bool and node.op in ("arith.andi", "arith.ori"):
            return args[0] & args[1] if node.op == "arith.andi" else args[0] | args[1]
        return super().rebuilt(node, args, at)


def _cut(node: Scalar, loop: Loop) -> tuple[Size, bool] | None:
    """The first position at which a question has its other answer, and that answer."""
    if node.op != "nonnegative" or (step := stride(node.indices[0], loop)) not in (1, -1):
        return None
    rest = node.indices[0] - loop.dim * step
    if any(leaf.varies for leaf in dims.leaves(rest)):
        return None
    return (-rest, True) if step == 1 else (rest + 1, False)


def _longest_chain(places: Sequence[Size]) -> list[Size]:
    """As many of the places as are in a known order, in that order."""
    chains: list[list[Size]] = [[]]
    for place in sorted(places, key=lambda x: dims.bind(x, dict.fromkeys(dims.symbols(x), 2**20))):
        before = next(x for x in chains if not x or dims.is_nonnegative(place - x[-1]))
        chains = sorted([[*before, place], *chains], key=len, reverse=True)
    return chains[0]


def cut_along(stages: Sequence[Stage], loop: Loop) -> list[Piece]:
    """In order. If nothing asks about the loop, there is one piece with no range."""
    cuts = {x: cut for stage in stages for x in stage.nodes if (cut := _cut(x, loop))}
    if not (places := _longest_chain([*dict.fromkeys(place for place, _ in cuts.values())])):
        return [Piece({}, stages)]
    cuts = {node: cut for node, cut in cuts.items() if cut[0] in places}
    ranks, pieces = {place: rank for rank, place in enumerate(places)}, []
    for passed, span in enumerate(itertools.pairwise([0, *places, loop.extent])):
        answers = _Answering(
            {x: TRUE if (ranks[at] < passed) == after else FALSE for x, (at, after) in cuts.items()}
        )
        pieces.append(Piece({loop: span}, [stage.rewritten(answers) for stage in stages]))
    return pieces


def without_padding(stages: Sequence[Stage], loop: Loop) -> tuple[list[Stage], Size] | None:
    """For reductions that all end in a padding: the same without it, and where it begins."""
    first = stages[0].value
    inside = first.args[0] if first.op == "arith.select" else FALSE
    if inside.op != "nonnegative" or stride(inside.indices[0], loop) != -1 or inside.children:
        return None
    if not all(s.kind == "reduce" and s.value.args[::2] == (inside, s.neutral) for s in stages):
        return None
    answers = _Answering({inside: TRUE})
    return [stage.rewritten(answers) for stage in stages], inside.indices[0] + loop.dim + 1


def pieces_of(stages: Sequence[Stage], loops: Sequence[Loop]) -> Iterator[Piece]:
    """Cuts along each of `loops` in turn."""
    for piece in cut_along(stages, loops[0]) if loops else ():
        for part in pieces_of(piece.stages, loops[1:]):
            yield Piece(piece.ranges | part.ranges, part.stages)
    if not loops:
        yield Piece({}, stages)
