"""The weight store: one copy of each form of each weight, shared by all graphs.

Forms are found by the contents of their source arrays, and live while an executable holds them.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import xxhash

from opweave.dtypes import DType
from opweave.errors import ArgumentError
from opweave.runtime.array import aligned_copy

Data: TypeAlias = npt.NDArray[Any]

_forms: weakref.WeakValueDictionary[Any, Data] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _row_major(array: Data) -> Data:
    dtype = DType.from_numpy(array.dtype).to_numpy()
    return np.require(array, dtype, "CAE").view(dtype)


def _digest(array: Data) -> tuple[Any, ...]:
    flipped = array.flags.f_contiguous and not array.flags.c_contiguous
    contents = _row_major(array.T if flipped else array).reshape(-1).view(np.uint8)
    return array.dtype.name, array.shape, flipped, xxhash.xxh3_128_digest(contents)


def _is_read_only_mapping(array: Data) -> bool:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        if isinstance(owner, np.memmap):
            return owner.mode == "r" and array.flags.c_contiguous and array.flags.aligned
        owner = owner.base
    return False


class Weight:
    """An array as it was when a graph first used it."""

    def __init__(self, name: str, array: Data, earlier: Any = None) -> None:
        self.name, self.array = name, array
        self.digest, self.is_fresh = earlier or _digest(array), earlier is None

    def original(self) -> Data:
        if (kept := _forms.get(self.digest)) is not None:
            return kept
        if not self.is_fresh and _digest(self.array) != self.digest:
            raise ArgumentError(
                f"the weight {self.name} was edited after its graph was compiled, and this new "
                "signature needs it in another layout",
                "Make a new graph to use the new values.",
            )
        return _row_major(self.array)

    def plain(self) -> Data:
        def copy() -> Data:
            data = self.original()
            return data if _is_read_only_mapping(data) and data.size else aligned_copy(data)

        return _stored(self.digest, copy)


class Snapshots:
    """What a graph's captured arrays held when it was first compiled, while those arrays live."""

    def __init__(self) -> None:
        self._digests: dict[Any, tuple[weakref.ref[Data], Any]] = {}

    @staticmethod
    def _identity(array: Data) -> tuple[Any, Data]:
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        return (array.ctypes.data, array.shape, array.strides, array.dtype), owner

    def of(self, name: str, array: Data) -> Weight:
        key, owner = self._identity(array)
        seen, digest = self._digests.get(key, (lambda: None, None))
        return Weight(name, array, digest if seen() is owner else None)

    def remember(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            key, owner = self._identity(weight.array)
            self._digests[key] = weakref.ref(owner), weight.digest


def _stored(key: Any, make: Callable[[], Data]) -> Data:
    with _lock:
        if (form := _forms.get(key)) is None:
            form = _forms[key] = make()
        return form


def prepared(recipe: str, sources: Sequence[Weight], prepare: Callable[..., Any]) -> Data:
    """What `prepare` makes of `sources`. Equal recipes compute the same."""
    key = (recipe, *(source.digest for source in sources))
    return _stored(key, lambda: np.asarray(prepare(*(source.original() for source in sources))))
