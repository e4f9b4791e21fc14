"""What a schedule is, and how one is chosen for a kernel.

A schedule is a frozen record of choices: which loop the lanes run along, the sizes of tiles, what
is packed. Every candidate of a kernel gives the right values, and they differ only in speed.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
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


Chooser: TypeAlias = Callable[[Kernel, Sequence[Schedule]], Schedule]
forced: ContextVar[Chooser | None] = ContextVar("forced", default=None)


@contextmanager
def forcing(chooser: Chooser) -> Iterator[None]:
    """A context in which `chooser(kernel, candidates)` picks. The cheapest candidate is first."""
    token = forced.set(chooser)
    try:
        yield
    finally:
        forced.reset(token)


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
