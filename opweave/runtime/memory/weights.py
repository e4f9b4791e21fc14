"""The weight store: one copy of each form of each weight, shared by all graphs.

Forms are found by the contents of their source arrays, and live while an executable holds them.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import xxhash

from opweave.errors import ArgumentError
from opweave.runtime.gpu.device import Gpu
from opweave.runtime.gpu.resident import Resident
from opweave.runtime.memory.array import aligned_copy, in_place, row_major
from opweave.runtime.memory.huge_pages import Slabs
from opweave.runtime.memory.read_only import is_in_file, is_unchanging, release_pages

Data: TypeAlias = npt.NDArray[Any]

_forms: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()
_slabs = Slabs()


def digest_of(array: Data) -> tuple[Any, ...]:
    flipped = array.flags.f_contiguous and not array.flags.c_contiguous
    contents = row_major(array.T if flipped else array).reshape(-1).view(np.uint8)
    digest = xxhash.xxh3_128_digest(contents.data)
    release_pages(array)
    return array.dtype.name, array.shape, flipped, digest


def edited(array: Data) -> ArgumentError:
    return ArgumentError(
        f"a captured array of shape {array.shape} was edited after the graph used it, "
        "and its old contents are needed again",
        "Capture a copy, or make a new graph to use the new values.",
    )


@dataclass(frozen=True)
class Weight:
    """An array, and the digest of what it held when a graph first used it."""

    array: Data
    digest: tuple[Any, ...]
    notes: dict[str, Any] = field(default_factory=dict)  # What tracing found out about it then.

    def original(self) -> Data:
        if (kept := _forms.get(self.digest)) is not None:
            return kept  # type: ignore[no-any-return]
        # Even a file that must not change is checked, since other graphs share what is made of it.
        is_sealed = is_unchanging(self.array) and not is_in_file(self.array)
        if not is_sealed and digest_of(self.array) != self.digest:
            raise edited(self.array)
        return row_major(self.array)

    def plain(self, gpu: Gpu | None = None) -> Data | Resident:
        if gpu is not None:
            return _stored((self.digest, gpu), lambda: Resident.uploaded(gpu, self.original()))

        def copy() -> Data:
            data = self.original()
            return data if is_unchanging(data) and data.size else aligned_copy(data)

        if is_in_file(self.array) and self.array.size:  # Only its own graph may depend on a file.
            return row_major(self.array)
        return _stored(self.digest, copy)


def _stored(key: Any, make: Callable[[], Data | Resident]) -> Data | Resident:
    with _lock:
        if (form := _forms.get(key)) is None:
            form = _forms[key] = make()
        return form


def prepared(
    recipe: str, sources: Sequence[Weight], prepare: Callable[..., Any], gpu: Gpu | None
) -> Data | Resident:
    """What `prepare` makes of `sources`. Equal recipes compute the same."""
    key = (recipe, gpu, *(source.digest for source in sources))

    def make() -> Data | Resident:
        originals = [source.original() for source in sources]
        form = in_place(prepare(*originals))
        for original in originals:
            release_pages(original)
        return form if isinstance(form, Resident) else _slabs.holding(form)

    return _stored(key, make)
