"""A GPU as the rest of the runtime sees it: memory at i64 addresses, and one ordered queue."""

from __future__ import annotations

import abc
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from opweave.errors import DeviceError
from opweave.runtime.gpu.target import Target
from opweave.runtime.plan import Phase

SMALLEST = 256  # Every allocation is a multiple of this, and so aligned for vector accesses.
SLAB = 2**22  # Drivers limit the number of allocations, so small ones are cut from slabs.


class Dispatch(NamedTuple):
    function: Any  # What `Gpu.load` gave.
    groups: int
    parameters: tuple[int, int, int]
    record: Any = ()  # The words at its first parameter, which the host keeps up to date.


class Allocation:
    """Device memory, which returns to its pool when this is collected."""

    __slots__ = ("address", "pool", "size")

    def __init__(self, address: int, size: int, pool: list[int]) -> None:
        self.address, self.size, self.pool = address, size, pool

    def __del__(self) -> None:
        self.pool.append(self.address)


class Gpu(abc.ABC):
    """Use it as a context, which one thread holds at a time. Work runs in the order given."""

    def __init__(self, api: str, number: int, model: str, target: Target) -> None:
        self.name, self.number = f"{api}:{number}", number
        self.model, self.target = model, target
        self._lock, self._process = threading.RLock(), os.getpid()
        self._free: dict[int, list[int]] = defaultdict(list)
        self._slab = range(0)
        # Finalizers may run in any thread at any time, so they only ask for driver calls.
        self.chores: list[Callable[[], Any]] = []
        with self:
            self.status = self.allocate(8)  # 0, or one more than the position of a failure.
            self.upload(self.status.address, np.zeros(1, np.int64))

    def __enter__(self) -> None:
        if os.getpid() != self._process:  # The driver's threads are gone, and a call would hang.
            raise DeviceError(
                f"{self.name} was opened before this process was forked, so it cannot be used here",
                'Fork before the first use of a GPU, or use the start method "spawn".',
            )
        self._lock.acquire()
        is_active = False
        try:
            self._activate()
            is_active = True
            while self.chores:
                self.chores.pop()()
        except BaseException:  # Python calls no `__exit__` for this.
            (self.__exit__ if is_active else self._lock.release)()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            self._deactivate()
        finally:
            self._lock.release()

    def _activate(self) -> None:  # noqa: B027
        """Makes this the device that the running thread's driver calls go to."""

    def _deactivate(self) -> None:  # noqa: B027
        """Undoes `_activate`."""

    def allocate(self, count: int) -> Allocation:
        """At least `count` bytes. Sizes are rounded up by at most an eighth, to be reused."""
        step = max(SMALLEST, 1 << max(count.bit_length() - 4, 0))
        size = -(-max(count, 1) // step) * step
        pool = self._free[size]
        return Allocation(pool.pop() if pool else self._new(size), size, pool)

    def _new(self, size: int) -> int:
        if size > SLAB // 8:
            return self._reserve_or_trim(size)
        if len(self._slab) < size:
            start = self._reserve_or_trim(SLAB)
            self._slab = range(start, start + SLAB)
        address, self._slab = self._slab.start, self._slab[size:]
        return address

    def _reserve_or_trim(self, size: int) -> int:
        if (address := self._reserve(size)) is None:
            self.synchronize()
            for unused, pool in list(self._free.items()):
                while unused > SLAB // 8 and pool:
                    self._release(pool.pop())
            address = self._reserve(size)
        if address is None:
            raise MemoryError(f"{self.name} ({self.model}) cannot allocate {size:,} bytes")
        return address

    @abc.abstractmethod
    def _reserve(self, size: int) -> int | None:
        """The address of new memory, or None if there is not that much."""

    @abc.abstractmethod
    def _release(self, address: int) -> None: ...

    @abc.abstractmethod
    def upload(self, address: int, data: npt.NDArray[Any]) -> None:
        """Copies a contiguous array, which the caller may change as soon as this returns."""

    @abc.abstractmethod
    def download(self, address: int, data: npt.NDArray[Any]) -> None:
        """Fills a contiguous array, once all earlier work is done."""

    @abc.abstractmethod
    def copy(self, target: int, source: int, count: int) -> None: ...

    @abc.abstractmethod
    def load(self, phase: Phase) -> Any:
        """A function for dispatches, which is unloaded when it is collected."""

    @abc.abstractmethod
    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        """A function that queues the dispatches, as often as it is called."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits until all work is done."""
