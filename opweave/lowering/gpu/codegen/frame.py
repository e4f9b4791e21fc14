"""What every schedule starts from: a kernel's phases, and in each its tasks, loops and stores.

`runtime.plan.Phase` describes the record that a kernel finds its tensors and dims in.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from opweave import dims
from opweave.dialect.core.scalar import TRUE, Loop, Memory, Scalar
from opweave.dims import Quotient, Size
from opweave.dtypes import DType
from opweave.errors import DeviceError
from opweave.kernel.stages import Kernel, Stage, extent_of
from opweave.kernel.steps import is_multiple
from opweave.lowering.codegen.arithmetic import memory_type
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.gpu.codegen.evaluator import Evaluator, width_of
from opweave.lowering.gpu.codegen.sites import Site, below
from opweave.lowering.gpu.targets.apis import CODES
from opweave.lowering.gpu.targets.code import Code, Place, resize
from opweave.runtime import abi
from opweave.runtime.gpu.target import WIDEST, Target
from opweave.runtime.plan import GpuKernel, Phase

STORED_TOGETHER = 16  # Sites. More would keep too many loaded values in registers.


class Phases:
    """The launches that make up one kernel. Each sees all that the earlier ones wrote."""

    def __init__(
        self, module: Any, name: str, kernel: Kernel, target: Target, follows_checks: bool
    ) -> None:
        self.module, self.name, self.kernel, self.target = module, name, kernel, target
        self.follows_checks = follows_checks  # Whether an earlier kernel may have failed.
        self.enabled: Size = 1
        self.scratch: dict[Memory, Size] = {}  # With its offset in bytes.
        self._scratch_bytes: Size = 0
        self._phases: list[Phase] = []

    def temporary(self, dtype: DType, count: Size) -> Memory:
        """Memory that passes values from one phase to the next."""
        memory = Memory(dtype, (count,))
        self.scratch[memory] = self._scratch_bytes
        vectors = dims.ceil_divide(count * dtype.size_in_bytes + 1, WIDEST)
        self._scratch_bytes += vectors * WIDEST * self.enabled
        return memory

    def either(self, size: Size, limit: int) -> Iterator[bool]:
        """Gives False, then True. Phases made meanwhile run only if `size > limit` is that."""
        before, is_over = self.enabled, dims.minimum(dims.maximum(size - limit, 0), 1)
        for answer, holds in ((False, 1 - is_over), (True, is_over)):
            self.enabled = before * holds
            if self.enabled != 0:
                yield answer
        self.enabled = before

    @contextmanager
    def phase(self, threads: int, runs: Size = 2) -> Iterator["Frame"]:
        name = f"{self.name}_{len(self._phases)}"
        frame = Frame(self, name, threads)
        with frame.unless_failed():
            yield frame
        frame.finish()
        if (needed := frame.code.shared_bytes) > self.target.shared_bytes:
            raise DeviceError(
                f"a kernel needs {needed} bytes of shared memory, "
                f"and the device has {self.target.shared_bytes}"
            )
        self._phases.append(Phase(name, b"", threads, needed, frame.groups * self.enabled, runs))

    def described(self) -> GpuKernel:
        """Its phases have no images yet."""
        sizes = tuple(self.kernel.sizes)
        return GpuKernel(self.name, sizes, self._scratch_bytes, tuple(self._phases))


class Frame(Evaluator):
    """One phase under construction."""

    def __init__(self, phases: Phases, name: str, threads: int) -> None:
        self.phases, self.target, kernel = phases, phases.target, phases.kernel
        code: Code = CODES[self.target.api](phases.module, name, threads, self.target)
        super().__init__(code)
        record, status, self.round = code.parameters
        self._status = Place(status, "i64")
        memories = [*kernel.inputs, *kernel.outputs]
        self._first_status, scratch, *words = (
            code.load(Place(record, "i64"), i)[0]
            for i in range(2 + len(memories) + len(kernel.sizes))
        )
        self.atoms |= dict(zip(map(dims.Symbol.intern, kernel.sizes), words[len(memories) :]))  # noqa: B905
        scratch = code.located(scratch)
        starts = [*zip(memories, map(code.located, words), strict=False)]
        starts += [(x, scratch + self.index(at, "i64")) for x, at in phases.scratch.items()]
        self.places |= {x: Place(start, memory_type(x.dtype)) for x, start in starts}
        self.threads, self.thread = threads, self.name(code.position("thread_id"), threads)
        self.groups: Size = 1
        self._checks = [check for stage in kernel.stages for check in stage.checks]
        self._failure = code.variable(-1, "i32") if self._checks else None
        self.shared = functools.cache(self._shared)

    def _shared(
        self, role: str, dtype: DType, count: int, element: str = "", alignment: int = WIDEST
    ) -> Memory:
        """The workgroup's array for a `role`. Equal requests get the same one."""
        memory = Memory(dtype, (count,))
        self.places[memory] = self.code.shared(element or memory_type(dtype), count, alignment)
        return memory

    @contextmanager
    def unless_failed(self) -> Iterator[None]:
        code = self.code
        with ExitStack() as guards:
            if self.phases.follows_checks:
                # A failure in this kernel does not count, or threads could part before a barrier.
                (status,) = code.load(self._status, 0)
                own = status - self._first_status
                is_own = (own >= 0) & (own < len(self._checks))
                guards.enter_context(code.when((status <= 0) | is_own))
            for holds, number in self._checks:
                if not holds.loops:
                    self._note(~holds, number)
                    guards.enter_context(code.when(self.scalar(holds)))
            yield

    def _note(self, fails: Scalar, number: int) -> None:
        assert self._failure is not None
        self._failure.set(self.code.select(self.scalar(fails), number, self._failure.get()))

    def check(self, stages: Sequence[Stage], sites: Sequence[Site]) -> None:
        for stage in stages:
            for holds, number in stage.checks:
                for site in sites if holds.loops else ():
                    self._note(~site(holds) & site.inside(stage.loops), number)

    def finish(self) -> None:
        code = self.code
        if self._failure:
            with code.when((failure := self._failure.get()) >= 0):
                code.store(self._status, 0, 0, [self._first_status + resize(failure, "i64")])
        if self.target.cuts_loops:
            # Once the driver's budget is spent, every loop makes one trip. No address is odd.
            trips = code.variable(0, "i32")
            with code.loop(0, (resize(self._status.start, "i32") & 1) + 2):
                trips.set(trips.get() + 1)
            with code.when(trips.get() < 2):
                code.store(self._status, 0, 0, [code.constant(abi.LOOP_CUT_SHORT)])
        code.finish()

    def split(self, position: Size, extents: Sequence[Size]) -> list[Size]:
        """The index at a row-major position. Only its first axis shows a position past the end."""
        index: list[Size] = []
        for extent in reversed(extents[1:]):
            above = dims.quotient(position, extent)
            rest = position - above * extent
            is_plain = not any(isinstance(a, Quotient) and a.varies for a in dims.atoms(rest))
            index.insert(0, rest if is_plain else self.name(rest, extent))
            position = above
        return [position, *index][: len(extents)]

    def along(self, loops: Sequence[Loop], start: Size, run: int = 1) -> list[Site]:
        """`run` consecutive points of `loops`, from the position `start`, a multiple of `run`."""
        if not loops:
            return [Site()]
        *others, last = (loop.extent for loop in loops)
        if not is_multiple(last, run):
            return [site for i in range(run) for site in self.along(loops, start + i)]
        *index, first = self.split(dims.quotient(start, run), [*others, dims.quotient(last, run)])
        limits = dict.fromkeys(loops, below(start, extent_of(loops)))
        return [
            Site(dict(zip(loops, [*index, first * run + i], strict=True)), limits)
            for i in range(run)
        ]

    @contextmanager
    def tasks(self, extents: Sequence[Size]) -> Iterator[list[Size]]:
        """Runs the block in one workgroup for each index within `extents`."""
        code, self.groups = self.code, dims.product(extents)
        element = width_of(self.groups)
        first, step = (resize(code.position(x), element) for x in ("block_id", "grid_dim"))
        with ExitStack() as stack:
            # The runtime launches exactly this many only if the count depends on no dim.
            launched = self.groups * self.phases.enabled
            if isinstance(launched, int) and launched <= self.target.most_groups:
                task = first
            else:
                stop = self.index(self.groups, element)
                # What is lifted out of a task would hold a register throughout.
                task = stack.enter_context(code.loop(first, stop, step, lift=False))
            yield self.split(self.name(task, self.groups) if self.groups != 1 else 0, extents)

    @contextmanager
    def loop(self, extent: Size, start: Size = 0, stop: Size | None = None) -> Iterator[Size]:
        """A loop over `range(extent)`, or a part of it."""
        ends = start, extent if stop is None else stop
        element = width_of(*ends)
        first, last = (self.index(x, element) for x in ends)
        with self.code.loop(first, last if last == 1 else self.code.word(last, element)) as index:
            yield self.name(index, extent) if isinstance(index, Reg) else index

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        with ExitStack() as stack:
            if condition is not TRUE:
                stack.enter_context(self.code.when(self.scalar(condition)))
            yield

    def store(self, stages: Sequence[Stage], sites: Sequence[Site], only: Scalar = TRUE) -> None:
        """Makes the stages' checks and stores. Reads come first, so outputs may be inputs."""
        for first in range(0, len(sites), STORED_TOGETHER):
            some = sites[first : first + STORED_TOGETHER]
            stores = [x for x in stages if x.kind != "reduce" and x.target in self.places]
            values = iter(self.scalars([site(stage.value) for stage in stores for site in some]))
            self.check(stages, some)
            for stage in stores:
                self.store_values(stage, some, [next(values) for _ in some], only)

    def store_values(
        self, stage: Stage, sites: Sequence[Site], values: Sequence[Reg], only: Scalar = TRUE
    ) -> None:
        writes: dict[Scalar, dict[Size, Reg]] = defaultdict(dict)
        for site, value in zip(sites, values, strict=True):
            writes[site.inside(stage.loops) & only][site.index(stage.offset)] = value
        for inside, run in writes.items():
            with self.when(inside):
                self.write(stage.target, run)
