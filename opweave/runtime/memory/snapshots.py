"""What a graph's captured arrays held when it was first compiled, for its later signatures."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opweave.runtime.memory.array import to_numpy
from opweave.runtime.memory.read_only import is_unchanging
from opweave.runtime.memory.weights import Data, Weight, digest_of, edited

COPIED_BYTES = 2**16

_View = tuple[int, tuple[int, ...], tuple[int, ...], np.dtype[Any]]  # Offset, shape and strides.
_UNKEPT = np.empty(0)


def _snapshot(array: Data) -> Weight:
    """A small array is copied. Of a large one, the digest finds the forms that the store has."""
    kept = np.array(array) if array.nbytes <= COPIED_BYTES else array
    return Weight(kept, digest_of(kept))


def _remembered(weight: Weight) -> Weight:
    """It holds no large array, since that would keep a temporary one alive."""
    return weight if weight.array.nbytes <= COPIED_BYTES else replace(weight, array=_UNKEPT)


def _recalled(weight: Weight, array: Data) -> Weight:
    return replace(weight, array=array) if weight.array is _UNKEPT else weight


@dataclass
class _Memory:
    """One allocation, with each view of it that was captured. A small one is copied whole."""

    owner: Callable[[], Any]
    start: int
    size: int
    copy: bytes | None = None
    views: dict[_View, Weight] = field(default_factory=dict)
    is_scratch: bool = False  # The function refills it, so it has no one content to remember.

    @staticmethod
    def of(captured: Any, array: Data) -> _Memory:
        owner: Any = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        for tensor in (captured, owner.base):  # PyTorch makes a new array each time it is asked.
            if hasattr(tensor, "untyped_storage") and tensor.data_ptr() == owner.ctypes.data:
                storage = tensor.untyped_storage()
                return _Memory(weakref.ref(storage), storage.data_ptr(), storage.nbytes())
        start, stop = np.lib.array_utils.byte_bounds(owner)
        return _Memory(weakref.ref(owner), start, stop - start)

    @property
    def key(self) -> tuple[int, int, int]:
        return id(self.owner()), self.start, self.size

    def present(self) -> Any:
        return (ctypes.c_char * self.size).from_address(self.start)

    def read(self, view: _View) -> Data:
        offset, shape, strides, dtype = view
        return np.ndarray(shape, dtype, self.copy or self.present(), offset, strides)

    def is_unedited(self) -> bool:
        return all(digest_of(self.read(view)) == x.digest for view, x in self.views.items())


class Snapshots:
    """Arrays are known by their memory, while it lasts. `begin_trace` and `keep_traced` go around
    each trace whose signature is compiled.
    """

    def __init__(self) -> None:
        self._kept: dict[Any, _Memory] = {}
        self._traced: dict[Any, _Memory] = {}
        self._at_start: dict[Any, bytes] = {}  # What small memory held before this trace.
        self._unedited: set[Any] = set()
        # A tensor may be given other memory, or be on a GPU. It is then known by its identity.
        self._tensors: dict[Any, tuple[Callable[[], Any], Weight]] = {}
        self._traced_tensors: dict[Any, tuple[Callable[[], Any], Weight]] = {}
        self._heeded: weakref.WeakKeyDictionary[Snapshots, bool] = weakref.WeakKeyDictionary()

    def begin_trace(self) -> None:
        self._kept = {key: x for key, x in self._kept.items() if x.owner() is not None}
        self._traced, self._traced_tensors, self._unedited = {}, {}, set()
        self._at_start = {
            key: bytes(x.present())
            for key, x in self._kept.items()
            if x.copy and (owner := x.owner()) is not None and _is_writable(owner)
        }

    def keep_traced(self) -> None:
        for key, memory in self._traced.items():
            if memory.owner() is not None:
                kept = self._kept.setdefault(key, memory)
                kept.views, kept.is_scratch = memory.views | kept.views, memory.is_scratch
        tensors = self._traced_tensors | self._tensors
        self._tensors = {key: x for key, x in tensors.items() if x[0]() is not None}

    def heeds(self, subgraph: Snapshots) -> bool:
        """Whether a subgraph has its own snapshots: whether it was compiled before this met it."""
        return self._heeded.setdefault(subgraph, bool(subgraph._kept or subgraph._tensors))

    def take(self, captured: Any, *subgraphs: Snapshots) -> Weight:
        """The first snapshot that one of `subgraphs` or this has, or else a new one."""
        array = to_numpy(captured)
        if not array.size:
            return _snapshot(array)
        memory = _Memory.of(captured, array)
        view = array.ctypes.data - memory.start, array.shape, array.strides, array.dtype
        tensor, name = _identity(captured, array)
        for snapshots in (*subgraphs, self):
            kept = snapshots._kept.get(memory.key)
            if kept and kept.owner() is memory.owner():
                if not kept.is_scratch and not self._was_refilled(kept):
                    return self._recall(kept, memory, view, array)
                memory.is_scratch = True
            elif (found := snapshots._tensors.get(name)) and found[0]() is tensor:
                return _recalled(found[1], array)
        weight = _snapshot(array)
        memory.copy = bytes(memory.present()) if memory.size <= COPIED_BYTES else None
        self._note(memory, view, weight)
        with contextlib.suppress(TypeError):  # Not every object has weak references.
            self._traced_tensors[name] = weakref.ref(tensor), _remembered(weight)
        return weight

    def _was_refilled(self, kept: _Memory) -> bool:
        before = self._at_start.get(kept.key)
        return before is not None and before != bytes(kept.present())

    def _recall(self, kept: _Memory, memory: _Memory, view: _View, array: Data) -> Weight:
        if view in kept.views:
            return _recalled(kept.views[view], array)
        if kept.copy:
            return _snapshot(kept.read(view))
        if not (kept.key in self._unedited or is_unchanging(array) or kept.is_unedited()):
            raise edited(array)
        self._unedited.add(kept.key)
        self._note(memory, view, weight := _snapshot(array))
        return weight

    def _note(self, memory: _Memory, view: _View, weight: Weight) -> None:
        traced = self._traced.get(memory.key)
        if traced is None or traced.owner() is not memory.owner():
            traced = self._traced[memory.key] = memory
        earlier = traced.views.setdefault(view, _remembered(weight))
        differs = earlier.digest != weight.digest or traced.copy != memory.copy
        traced.is_scratch |= memory.is_scratch or differs


def _is_writable(owner: Any) -> bool:
    return not isinstance(owner, np.ndarray) or owner.flags.writeable


def _identity(captured: Any, array: Data) -> tuple[Any, Any]:
    """The object that a tensor is a view of, and a key for that view. An array has neither."""
    if isinstance(captured, np.ndarray | np.generic):
        return None, None
    if not hasattr(captured, "untyped_storage"):
        return captured, (id(captured), array.shape, array.dtype)
    base = captured if captured._base is None else captured._base
    offset = captured.storage_offset() - base.storage_offset()
    return base, (id(base), array.shape, array.dtype, captured.stride(), offset)
