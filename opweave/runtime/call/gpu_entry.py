"""Makes a Python function of a plan that runs on a GPU."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave.runtime import mpi
from opweave.runtime.call.gpu_walker import Route, Walker
from opweave.runtime.gpu.resident import Resident
from opweave.runtime.memory.array import Array, Buffer, aligned_copy, wrap
from opweave.runtime.plan import Layout, Memory

Data = Resident | np.ndarray


def _address(data: Data) -> int:
    return data.address if isinstance(data, Resident) else data.ctypes.data


class GpuEntry:
    """`call(*leaves)` gives a tuple of results, one if `bare`, or None if an argument does not fit.

    It may return before the GPU is done: reading a result waits for that.
    """

    def __init__(
        self,
        route: Route,
        weights: Sequence[Data] = (),
        scalars: Sequence[type | None] = (),
        bare: bool = True,
    ) -> None:
        self._route, self._bare, self.calls = route, bare, 0
        plan = route.plan
        self._scalars = scalars or [None] * len(plan.inputs)
        self._kept = list(weights)
        self._addresses = np.zeros(len(plan.memories) + 1, np.int64)
        self._places: dict[str, dict[int, int]] = defaultdict(dict)  # The memory for each.
        arenas = defaultdict(list)
        for number, memory in enumerate(plan.memories):
            self._places[memory.kind][memory.place] = number
            if memory.kind == "weight":
                self._addresses[number] = _address(weights[memory.place])
            elif memory.kind == "constant":
                data = aligned_copy(np.frombuffer(plan.constants[memory.place], np.uint8))
                self._kept.append(Resident.uploaded(route.gpu, data) if memory.on_gpu else data)
                self._addresses[number] = _address(self._kept[-1])
            elif memory.kind == "arena":
                self._addresses[number] = memory.place
                arenas[Memory("arena", 0, memory.on_gpu)].append(number)
        self._arenas = {arena: np.array(numbers) for arena, numbers in arenas.items()}
        self._on_gpu = plan.on_gpu("argument")

    def _accept(self, leaves: Sequence[Any], sizes: dict[str, int]) -> list[Data] | None:
        plan, found = self._route.plan, []
        if len(leaves) != len(plan.inputs):
            return None
        described = zip(leaves, plan.inputs, plan.buffers, self._scalars, self._on_gpu, strict=True)
        for leaf, layout, is_buffer, scalar, on_gpu in described:
            if scalar:
                if type(leaf) is not scalar or (type(leaf) is int and not -(2**63) <= leaf < 2**63):
                    return None
                data: Any = np.array(leaf, layout.dtype.to_numpy())
            elif type(leaf) is (Buffer if is_buffer else Array):
                data = leaf._data
            elif not is_buffer and type(leaf) in (np.ndarray, Resident):
                data = leaf
            else:
                return None
            if type(data) is Resident:
                is_usable = on_gpu and data.gpu is self._route.gpu
            else:
                is_usable = data.flags.c_contiguous and data.flags.aligned
                is_usable &= not (is_buffer and on_gpu)
            if not (is_usable and _fits(data, layout, sizes)):
                return None
            found.append(data)
        return None if _shares_a_buffer(found, plan.buffers) else found

    def call(self, *leaves: Any) -> Any:
        gpu, plan, sizes = self._route.gpu, self._route.plan, dict[str, int]()
        if (given := self._accept(leaves, sizes)) is None:
            return None
        self.calls += 1
        walker = Walker(self._route, self._addresses.copy(), sizes)
        is_borrowing = False
        with gpu:
            for place, data in enumerate(given):
                if type(data) is Resident:
                    is_borrowing |= type(data.owner) is np.ndarray
                elif self._on_gpu[place]:
                    memory = Memory("argument", place, True)
                    gpu.upload(address := walker.reserve(memory, data.nbytes), np.asarray(data))
                    walker.addresses[self._places["argument"][place]] = address
                    continue
                walker.addresses[self._places["argument"][place]] = _address(data)
            for arena, numbers in self._arenas.items():
                walker.addresses[numbers] += walker.reserve(arena, plan.arena_bytes)
            try:
                walker.walk(self._route.steps)
                walker.check_status()
            except BaseException:
                mpi.count_failure(plan)
                raise
            finally:
                walker.check_status()
                if is_borrowing:  # Its owner may change it at once, on a stream of its own.
                    gpu.synchronize()
        results = tuple(self._result(walker, place) for place in range(len(plan.outputs)))
        return results[0] if self._bare else results

    def _result(self, walker: Walker, place: int) -> Array:
        plan = self._route.plan
        layout, memory = plan.outputs[place], plan.memories[self._places["result"][place]]
        (owner, address, _), dtype = walker.held[memory], layout.dtype.to_numpy()
        shape = tuple(map(walker.size, layout.shape))
        if memory.on_gpu:
            return wrap(Array, Resident(self._route.gpu, owner, address, dtype, shape))
        return wrap(Array, owner[: walker.size(layout.bytes)].view(dtype).reshape(shape))


def _shares_a_buffer(arguments: Sequence[Data], buffers: Sequence[bool]) -> bool:
    """Whether a buffer's memory overlaps another argument's."""
    spans = sorted(
        (type(data) is Resident, _address(data), data.nbytes, is_buffer)
        for data, is_buffer in zip(arguments if any(buffers) else (), buffers, strict=False)
        if data.nbytes
    )
    end_of_any = end_of_buffers = (False, 0)
    for on_gpu, start, length, is_buffer in spans:
        if (on_gpu, start) < (end_of_any if is_buffer else end_of_buffers):
            return True
        end_of_any = max(end_of_any, (on_gpu, start + length))
        end_of_buffers = end_of_any if is_buffer else end_of_buffers
    return False


def _fits(data: Data, layout: Layout, sizes: dict[str, int]) -> bool:
    if data.dtype != layout.dtype.to_numpy() or len(data.shape) != len(layout.shape):
        return False
    return data.shape == layout.shape or all(
        n == (size if isinstance(size, int) else sizes.setdefault(str(size), n))
        for size, n in zip(layout.shape, data.shape, strict=True)
    )
