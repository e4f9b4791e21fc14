"""The points of a kernel's loops that one thread works on, as expressions in its own position."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence

from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import TRUE, Loop, Memory, Rewriter, Scalar
from opweave.dims import Size


def below(position: Size, extent: Size) -> Scalar:
    return scalar.nonnegative(extent - 1 - position)


class Site(Rewriter):
    """Called with an expression, it gives that expression at this point.

    A tile may hang over the end of a loop. Then `limits` says whether this point is inside, and
    guards each load that depends on the loop. `held` has the results of reductions.
    """

    def __init__(
        self,
        loops: Mapping[Loop, Size] | None = None,
        limits: Mapping[Loop, Scalar] | None = None,
        held: Mapping[Memory, Scalar] | None = None,
    ) -> None:
        super().__init__(dict(loops or {}))
        self.limits, self.held = dict(limits or {}), dict(held or {})

    def __or__(self, other: Site) -> Site:
        return Site(self.loops | other.loops, self.limits | other.limits, self.held | other.held)

    def holding(self, held: Mapping[Memory, Scalar]) -> Site:
        return self | Site(held=held)

    def inside(self, loops: Iterable[Loop]) -> Scalar:
        limits = {self.limits.get(loop, TRUE) for loop in loops}
        return functools.reduce(operator.and_, sorted(limits, key=lambda x: x.serial), TRUE)

    def rebuilt(self, node: Scalar, args: Sequence[Scalar], at: Sequence[Size]) -> Scalar:
        if node.op != "load":
            return super().rebuilt(node, args, at)
        if node.detail in self.held:
            return self.held[node.detail]
        guard = self.inside(node.loops)
        return scalar.load(node.detail, at, guard & args[0] if args else guard)
