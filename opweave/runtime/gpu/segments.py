"""Straight runs of a plan's launches, which are recorded once and replayed.

Kernels read addresses and dims from a table in the GPU's memory and stride over their work. So a
recording serves any tensors, and any dims that need about as many workgroups.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from opweave import dims
from opweave.dims import Size
from opweave.runtime.gpu.device import Allocation, Dispatch, Gpu
from opweave.runtime.plan import Allocate, GpuKernel, Launch, Memory, Plan, Require

KEPT = 64  # Recordings, and sets of dims, for each segment.

Words = npt.NDArray[np.int64]


class Loaded(NamedTuple):
    kernel: GpuKernel
    functions: Sequence[Any]  # One for each phase.


class Shape(NamedTuple):
    """What follows from the values of the dims."""

    unmet: int | None  # The position of the first step whose requirement fails.
    needs: list[tuple[Memory, int, Words]]  # Bytes to allocate, and the memories that share them.
    scratch_bytes: int
    words: Words
    grids: tuple[tuple[int, int], ...]  # The workgroups and the rounds of each distinct phase.


@dataclass
class _Recording:
    table: Allocation
    words: Words  # The host's copy of the table.
    replay: Callable[[], None]
    contents: bytes = b""


class Segment:
    def __init__(
        self,
        steps: Sequence[Allocate | Launch | Require],
        plan: Plan,
        kernels: Mapping[str, Loaded],
        gpu: Gpu,
    ) -> None:
        self.steps, self._gpu = steps, gpu
        self.launches = [step for step in steps if isinstance(step, Launch)]
        self._kernels = {launch.kernel: kernels[launch.kernel] for launch in self.launches}
        self._allocations: dict[Memory, tuple[set[Size], list[int]]] = defaultdict(
            lambda: (set(), [])
        )
        for step in steps:
            if isinstance(step, Allocate):
                counts, sharers = self._allocations[plan.memories[step.memory]]
                counts.add(step.layout.bytes)
                sharers.append(step.memory)
        # The table is picked from the memories' addresses, the scratch address and `_words`.
        scratch, words = len(plan.memories), dict[Size, int]()
        picks: list[int] = []
        self._records: list[int] = []
        for launch in self.launches:
            self._records.append(len(picks))
            status = launch.failures[0] + 1 if launch.failures else 0
            own: list[Size] = [status, *map(dims.symbol, kernels[launch.kernel].kernel.sizes)]
            first, *sizes = (words.setdefault(word, scratch + 1 + len(words)) for word in own)
            picks += [first, scratch, *launch.memories, *sizes]
        self._picks, self._words = np.array(picks, np.intp), list(words)
        self.shape = functools.lru_cache(KEPT)(self._shape)
        self._recording = functools.lru_cache(KEPT)(self._record)

    def _shape(self, sizes: tuple[tuple[str, int], ...]) -> Shape:
        known = dict(sizes)
        value = functools.cache(lambda size: int(dims.bind(size, known)))
        unmet = (
            position
            for position, step in enumerate(self.steps)
            if isinstance(step, Require) and value(step.size) < 0 and value(step.unless_zero)
        )
        if (position := next(unmet, None)) is not None:
            return Shape(position, [], 0, np.zeros(0, np.int64), ())

        def groups(size: Size) -> int:
            count = max(value(size), 0)
            step = 1 if isinstance(size, int) else 1 << max(count.bit_length() - 2, 0)
            return min(-(-count // step) * step, self._gpu.target.most_groups)

        kernels = [loaded.kernel for loaded in self._kernels.values()]
        return Shape(
            None,
            [
                (memory, max(0, *map(value, counts)), np.array(sharers))
                for memory, (counts, sharers) in self._allocations.items()
            ],
            max((value(kernel.scratch_bytes) for kernel in kernels), default=0),
            np.array([*map(value, self._words)], np.int64),
            tuple(
                (groups(phase.groups), (max(value(phase.runs), 1) - 1).bit_length())
                for kernel in kernels
                for phase in kernel.phases
            ),
        )

    def _record(self, grids: tuple[tuple[int, int], ...]) -> _Recording:
        table, each = self._gpu.allocate(8 * len(self._picks)), iter(grids)
        phases = {
            name: [(function, *next(each)) for function in loaded.functions]
            for name, loaded in self._kernels.items()
        }
        words, status = np.zeros(len(self._picks), np.int64), self._gpu.status.address
        dispatches = [
            Dispatch(function, groups, (table.address + 8 * record, status, turn), words[record:])
            for launch, record in zip(self.launches, self._records, strict=True)
            for function, groups, rounds in phases[launch.kernel]
            for turn in range(rounds if groups else 0)
        ]
        return _Recording(table, words, self._gpu.record(dispatches))

    def run(self, shape: Shape, addresses: Words) -> None:
        """Queues the launches. `addresses` has one for each memory, and then that of scratch."""
        if self.launches:
            recording = self._recording(shape.grids)
            table = np.concatenate((addresses, shape.words))[self._picks]
            if (contents := table.tobytes()) != recording.contents:
                recording.contents = b""  # Unknown, if Ctrl-C comes during the upload.
                recording.words[:] = table
                self._gpu.upload(recording.table.address, table)
                recording.contents = contents
            recording.replay()
