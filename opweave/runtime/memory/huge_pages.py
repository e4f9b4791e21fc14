"""Keeps weights that are smaller than a huge page side by side, so that they get huge pages too.

A model that streams its weights from memory would otherwise miss the TLB every 4 KB.
"""

import contextlib
import mmap
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt

from opweave.runtime.memory.array import ALIGNMENT

SMALLEST, HUGE_PAGE, SLAB = 2**14, 2**21, 2**26


def _advise(slab: mmap.mmap, advice: str, start: int, stop: int) -> None:
    """Advice for the whole pages of a range. A system may not know it, or refuse it."""
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if start < stop and hasattr(mmap, advice):
        with contextlib.suppress(OSError):
            slab.madvise(getattr(mmap, advice), start, stop - start)


class Slabs:
    """For one thread at a time. A copy's pages go back to the system when it dies."""

    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = 0

    def holding(self, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """A copy of a row-major array in a slab, or the array if its size gains nothing there."""
        if not SMALLEST <= array.nbytes < HUGE_PAGE:
            return array
        if self._slab is None or self._used + array.nbytes > SLAB:
            self._slab, self._used = mmap.mmap(-1, SLAB, mmap.MAP_PRIVATE), 0
            _advise(self._slab, "MADV_HUGEPAGE", 0, SLAB)
        start, stop = self._used, self._used + array.nbytes
        self._used = stop + -stop % ALIGNMENT
        owner = np.frombuffer(self._slab, np.uint8, array.nbytes, start)  # Every view's base.
        weakref.finalize(owner, _advise, self._slab, "MADV_DONTNEED", start, stop).atexit = False
        copy = owner.view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy
