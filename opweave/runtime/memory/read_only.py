"""Memory that nobody edits, so that a weight in it needs no copy of its own."""

import mmap
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from opweave.runtime.memory.array import ALIGNMENT


class _Mapping(mmap.mmap):
    """A file that the user has promised not to change."""


class _Sealed(np.ndarray[Any, Any]):
    """A private copy, of which only read-only views are handed out."""


def map_file(file: BinaryIO) -> npt.NDArray[np.uint8]:
    """The bytes of an open file that is not empty, for `mmap=True`. They stay in the file."""
    mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(len(mapping), np.uint8, mapping)


def read_file(file: BinaryIO, count: int) -> npt.NDArray[np.uint8]:
    """The next `count` bytes of an open file, or as many as it has, in memory of their own."""
    raw = np.asarray(_Sealed(count + ALIGNMENT + 8, np.uint8))
    data = raw[-raw.ctypes.data % ALIGNMENT :][:count]
    data = data[: file.readinto(data)]  # type: ignore[attr-defined]
    data.flags.writeable = False
    return data


def owner_of(array: npt.NDArray[Any]) -> Any:
    """The object whose memory `array` is a view of."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return owner


def is_unchanging(array: npt.NDArray[Any]) -> bool:
    return isinstance(owner_of(array), _Mapping | _Sealed)


def is_in_file(array: npt.NDArray[Any]) -> bool:
    return isinstance(owner_of(array), _Mapping)


def release_pages(array: npt.NDArray[Any]) -> None:
    """Leaves a file's pages to the system's cache, or a packed weight would be resident twice."""
    shared = isinstance(owner := owner_of(array), mmap.mmap) and memoryview(owner).readonly
    if shared:  # Dropping the pages of a private mapping would lose its edits.
        owner.madvise(mmap.MADV_DONTNEED)
