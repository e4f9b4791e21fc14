"""Walks a plan for one call. Only predicates, dims and the status word come back to the host."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from opweave import dims
from opweave.dims import Size
from opweave.errors import DeviceError
from opweave.runtime import abi, mpi
from opweave.runtime import plan as steps
from opweave.runtime.call import callbacks
from opweave.runtime.cpu.machine import Library
from opweave.runtime.gpu.device import Gpu
from opweave.runtime.gpu.segments import Loaded, Segment, Words
from opweave.runtime.memory.array import aligned_empty
from opweave.runtime.plan import Memory, Plan
from opweave.runtime.profile import Event

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)


@dataclass
class Route:
    """A plan with its kernels loaded, and its straight runs gathered into segments."""

    plan: Plan
    gpu: Gpu
    kernels: Mapping[str, Loaded]
    library: Library | None  # The kernels that run on the CPU.
    events: list[Event] | None

    def __post_init__(self) -> None:
        self.steps = self._gathered(self.plan.steps)
        self.may_fail = self.gpu.target.cuts_loops or any(x.failures for x in self.plan.launches())

    def segment(self, run: Sequence[Any]) -> Segment:
        return Segment(run, self.plan, self.kernels, self.gpu)

    def _is_straight(self, step: steps.Step) -> bool:
        is_kernel = isinstance(step, steps.Launch) and step.kernel in self.kernels
        return is_kernel or isinstance(step, steps.Allocate | steps.Require)

    def _gathered(self, block: Sequence[steps.Step]) -> Any:
        made: list[Any] = []
        for is_straight, run in itertools.groupby(block, self._is_straight):
            if not is_straight:
                made += map(self._with_segments, run)
            elif self.events is None:
                made.append(self.segment(list(run)))
            else:
                made += [self.segment([step]) for step in run]
        return tuple(made)

    def _with_segments(self, step: steps.Step) -> steps.Step:
        if isinstance(step, steps.Branch):
            then, otherwise = self._gathered(step.then), self._gathered(step.otherwise)
            return replace(step, then=then, otherwise=otherwise)
        if isinstance(step, steps.Repeat):
            return replace(step, test=self._gathered(step.test), body=self._gathered(step.body))
        return step


class Walker:
    """`addresses` has one for each of the plan's memories, and then that of scratch memory."""

    def __init__(self, route: Route, addresses: Words, sizes: dict[str, int]) -> None:
        self.route, self.plan, self.gpu = route, route.plan, route.gpu
        self.addresses, self.sizes = addresses, sizes
        self.held: dict[Memory | None, tuple[Any, int, int]] = {}  # Owner, address and bytes.
        self._outgrown: list[Any] = []
        self._is_unchecked = False  # Whether a kernel has run since the status was last read.

    def size(self, size: Size) -> int:
        return size if isinstance(size, int) else int(dims.bind(size, self.sizes))

    def reserve(self, memory: Memory | None, count: int) -> int:
        """The address of a block, a result, an arena or, for None, scratch memory."""
        if memory not in self.held or self.held[memory][2] < count:
            # The segment that outgrows a block may still have to read the old one.
            self._outgrown.append(self.held.get(memory))
            if memory is None or memory.on_gpu:
                made = self.gpu.allocate(count)
                self.held[memory] = made, made.address, made.size
            else:
                array = aligned_empty(count)
                self.held[memory] = array, array.ctypes.data, count
        return self.held[memory][1]

    def walk(self, block: Sequence[Any]) -> None:
        for step in block:
            getattr(self, f"_{type(step).__name__.lower()}")(step)

    def check_status(self) -> None:
        """Raises the error of a kernel that failed. The kernels after it have done nothing."""
        if not self._is_unchecked:
            return
        self.gpu.download(self.gpu.status.address, word := np.empty(1, np.int64))
        if status := int(word[0]):
            self.gpu.upload(self.gpu.status.address, np.zeros(1, np.int64))
        self._is_unchecked = False  # Only now, so that Ctrl-C leaves no failure to the next call.
        if status == abi.LOOP_CUT_SHORT:
            raise DeviceError(
                f"{self.gpu.model} ended a kernel's loop early: a software driver allows "
                "each thread 65,535 trips",
                "Use the CPU or a real GPU for an axis this long.",
            )
        if status:
            self._fail(status - 1)

    def _fail(self, failure: int) -> NoReturn:
        self.check_status()
        raise self.plan.failures[failure].error(self.sizes)

    def _read(self, memory: int, data: Any) -> Any:
        self.check_status()
        address = int(self.addresses[memory])
        if self.plan.memories[memory].on_gpu:
            self.gpu.download(address, data)
        else:
            ctypes.memmove(data.ctypes.data, address, data.nbytes)
        return data

    def _write(self, memory: int, data: Any) -> None:
        address = int(self.addresses[memory])
        if self.plan.memories[memory].on_gpu:
            self.gpu.upload(address, data)
        else:
            ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def _word(self, memory: int, dtype: type) -> int:
        return int(self._read(memory, np.empty(1, dtype))[0])

    def _segment(self, segment: Segment) -> None:
        shape = segment.shape(tuple(self.sizes.items()))
        if shape.unmet is not None:
            self._segment(self.route.segment(segment.steps[: shape.unmet]))
            self._fail(segment.steps[shape.unmet].failure)  # type: ignore[union-attr]
        for memory, count, sharers in shape.needs:
            self.addresses[sharers] = self.reserve(memory, count)
        if shape.scratch_bytes:
            self.addresses[-1] = self.reserve(None, shape.scratch_bytes)
        self._is_unchecked |= self.route.may_fail and bool(segment.launches)
        if self.route.events is None or not segment.launches:
            return segment.run(shape, self.addresses)
        self.gpu.synchronize()
        start = time.perf_counter_ns()
        segment.run(shape, self.addresses)
        self.gpu.synchronize()
        self.route.events.append(
            Event.of(segment.launches[0], start, time.perf_counter_ns(), self.sizes)
        )

    def _launch(self, step: steps.Launch) -> None:
        """A kernel that runs on the CPU."""
        assert self.route.library is not None
        self.check_status()
        entry = _ENTRY(self.route.library.addresses[abi.entry_symbol(step.kernel)])
        arguments = self.addresses[list(step.memories)]
        sizes = np.array([self.sizes.get(name, 0) for name in self.plan.sizes], np.int64)
        status = entry(arguments.ctypes.data, None, sizes.ctypes.data, None, None)
        if status == abi.OUT_OF_MEMORY:
            raise MemoryError(f"{self.plan.name} needs more memory than could be allocated")
        if status:
            self._fail(step.failures[status - 1])

    def _copy(self, step: steps.Copy) -> None:
        """A copy to, from or within the host's memory."""
        data = np.zeros(self.size(step.layout.bytes), np.uint8)
        self._write(step.target, data if step.source is None else self._read(step.source, data))

    def _bind(self, step: steps.Bind) -> None:
        self.sizes[step.name] = self._word(step.memory, np.int64)
        if not 0 <= self.sizes[step.name] < steps.LARGEST_DIM:
            self._fail(step.failure)

    def _check(self, step: steps.Check) -> None:
        if step.equals is None:
            holds = bool(self._word(step.memory, np.uint8))
        else:
            holds = self._word(step.memory, np.int64) == self.size(step.equals)
        if not holds:
            self._fail(step.failure)

    def _branch(self, step: steps.Branch) -> None:
        self.walk(step.then if self._word(step.condition, np.uint8) else step.otherwise)

    def _repeat(self, step: steps.Repeat) -> None:
        self.walk(step.test)
        while self._word(step.condition, np.uint8):
            self.walk(step.body)
            self.walk(step.test)

    def _collective(self, step: steps.Collective) -> None:
        """Through the host's memory, which every MPI library can read."""
        source, target = (
            aligned_empty(self.size(step.part.bytes) * (step.ranks if step.kind == whole else 1))
            for whole in ("reducescatter", "allgather")
        )
        self._read(step.source, source)
        words = map(self.size, abi.collective_arguments(step))
        if status := mpi.run_collective(*words, source.ctypes.data, target.ctypes.data):
            self._fail(step.failure + status - 1)
        self._write(step.target, target)

    def _callback(self, step: steps.Callback) -> None:
        function = self.plan.functions[step.function]
        staged = [aligned_empty(self.size(x.bytes)) for x in function.inputs + function.outputs]
        self.check_status()
        for memory, data in zip(step.memories, staged[: len(function.inputs)], strict=False):
            self._read(memory, data)
        callbacks.run_function(function, [data.ctypes.data for data in staged], self.sizes)
        written = [*function.writable, *[True] * len(function.outputs)]
        for memory, data in itertools.compress(zip(step.memories, staged, strict=True), written):
            self._write(memory, data)
