"""What a schedule is, and how one is chosen for a kernel.

A schedule is a frozen record of choices: which loop the lanes run along, the sizes of tiles, what
is packed. Every candidate of a kernel gives the right values, and they differ only in speed.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from opweave import dims
from opweave.dims import Size
from opweave.kernel.stages import Kernel, extent_of


@dataclasses.dataclass(frozen=True)
class Schedule(abc.ABC):
    @abc.abstractmethod
    def cycles(self, kernel: Kernel, machine: Any) -> float:
        """An estimate of its time. Only its order among the kernel's candidates matters."""

    def __str__(self) -> str:
        choices = (f"{x.name}={getattr(self, x.name)}" for x in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(choices)})"

    def chosen(self, sizes: Mapping[str, int]) -> "Schedule":
        """What runs if the dims have these values."""
        return self

    def with_chosen(self, sizes: Mapping[str, int], other: "Schedule") -> "Schedule":
        """The same, but with `other` in place of that."""
        return other


@dataclasses.dataclass(frozen=True)
class BySize(Schedule):
    """One of two schedules, chosen at each launch by whether `size` is over `limit`."""

    size: Size
    limit: int
    short: Schedule
    long: Schedule

    def cycles(self, kernel: Kernel, machine: Any) -> float:
        return self.long.cycles(kernel, machine)

    def _is_over(self, sizes: Mapping[str, int]) -> bool:
        return int(dims.bind(self.size, sizes)) > self.limit

    def chosen(self, sizes: Mapping[str, int]) -> Schedule:
        return (self.long if self._is_over(sizes) else self.short).chosen(sizes)

    def with_chosen(self, sizes: Mapping[str, int], other: Schedule) -> Schedule:
        side = "long" if self._is_over(sizes) else "short"
        return dataclasses.replace(self, **{side: getattr(self, side).with_chosen(sizes, other)})


def by_size(size: Size, limit: int, short: Size, long: Size) -> Size:
    """`long if size > limit else short`, as a size."""
    return short + dims.minimum(1, dims.maximum(size - limit, 0)) * (long - short)


Chooser: TypeAlias = Callable[[Kernel, Sequence[Schedule]], Schedule]
forced: ContextVar[Chooser | None] = ContextVar("forced", default=None)
keeps_forced: ContextVar[bool] = ContextVar("keeps_forced", default=False)


@contextmanager
def forcing(chooser: Chooser, keep: bool = False) -> Iterator[None]:
    """A context in which `chooser(kernel, candidates)` picks. The cheapest candidate is first.

    The disk cache is not read. With `keep`, the code replaces what it has for the same kernels.
    """
    tokens = forced.set(chooser), keeps_forced.set(keep)
    try:
        yield
    finally:
        forced.reset(tokens[0])
        keeps_forced.reset(tokens[1])


def assumed(size: Size, dim: int) -> int:
    """A size to tune for, if each symbolic dim in it is `dim`."""
    return max(int(dims.bind(size, dict.fromkeys(dims.symbols(size), dim))), 1)


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def points(kernel: Kernel, dim: int) -> int:
    """How many points the kernel's deepest stage visits."""
    return assumed(extent_of(max((stage.loops for stage in kernel.stages), key=len)), dim)


def misfit(*pairs: tuple[float, float]) -> float:
    """The slowdown for sizes that are not those which suit the caches and the threads best."""
    return 1 + sum(abs(math.log2(actual / best)) for actual, best in pairs) / 10
