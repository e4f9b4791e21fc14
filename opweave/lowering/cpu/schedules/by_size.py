"""Where the best schedule depends on a symbolic size, picks a few, for each launch to choose."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweave.dims import Size
from opweave.lowering.cpu.schedules.costs import Calls
from opweave.lowering.schedules import BySize, Schedule

LIMITS = (1, 2, 4, 8, 16, 32, 64, 256, 4096)
MOST_CHOICES = 5
QUICK = 200_000  # Nanoseconds. A call that takes less counts for less.
# In the mean over all calls of the time over the best, for which more code is compiled.
LEAST_GAIN = 0.03


@dataclass(eq=False)
class _Region:
    """Some of the calls. Once it is cut, it has a size, a limit and two regions."""

    members: Any
    cut: tuple[Size, int, "_Region", "_Region"] | None = None


def choose_by_size(
    schedules: Sequence[Schedule], costs: Any, sizes: Sequence[Size], calls: Calls
) -> Schedule:
    """A small decision tree over `sizes`. `costs` has a row for each schedule."""
    ratios = costs / costs.min(0)  # Not their logarithms, which would forgive a rare cliff.
    weights = np.sqrt(np.minimum(costs.min(0) / QUICK, 1))
    ratios = 1 + (ratios - 1) * weights / weights.mean()

    def loss(members: Any) -> float:
        return float((ratios @ members).min())

    def cuts(region: _Region) -> Iterator[tuple[float, _Region, Size, int]]:
        for size, limit in ((size, limit) for size in sizes for limit in LIMITS):
            sides = (region.members & side for side in (calls(size) <= limit, calls(size) > limit))
            yield loss(region.members) - sum(map(loss, sides)), region, size, limit

    def schedule(region: _Region) -> Schedule:
        if region.cut is None:
            return schedules[int((ratios @ region.members).argmin())]
        size, limit, short, long = region.cut
        return BySize(size, limit, schedule(short), schedule(long))

    leaves = [whole := _Region(np.ones(ratios.shape[1], bool))]
    least = LEAST_GAIN * ratios.shape[1]
    while len(leaves) <= MOST_CHOICES and loss(whole.members) - len(whole.members) >= least:
        gain, region, size, limit = max(
            (x for leaf in leaves for x in cuts(leaf)), key=lambda x: x[0]
        )
        if gain < least:
            break
        short, long = (
            _Region(region.members & ((calls(size) > limit) == x)) for x in (False, True)
        )
        region.cut = size, limit, short, long
        leaves = [*(leaf for leaf in leaves if leaf is not region), short, long]
    return schedule(whole)
