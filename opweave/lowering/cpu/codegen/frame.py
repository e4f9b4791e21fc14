"""What every schedule starts from: a kernel's arguments, scratch memory, tasks and steps.

A kernel is `void kernel(i64 *args, i64 begin, i64 end, void *scratch)`. It runs the tasks from
`begin` to `end`. `args` holds a word for the number of a check that failed, then the addresses of
the inputs and outputs, then the dims.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Memory, Scalar
from opweave.dims import Atom, Size
from opweave.kernel.stages import Kernel, Stage, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.codegen.arithmetic import combine, memory_type
from opweave.lowering.codegen.builder import POINTER, Reg, Variable, Word, bytes_of
from opweave.lowering.cpu.codegen.code import LINE, Code
from opweave.lowering.cpu.codegen.evaluator import Evaluator, Lanes, Place
from opweave.lowering.cpu.codegen.transpose import TRANSPOSE
from opweave.lowering.cpu.schedules.accesses import is_short
from opweave.lowering.schedules import by_size
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.plan import CpuKernel

KERNEL_INPUTS = (POINTER, "i64", "i64", POINTER)
STACK_BYTES = 2**14  # Temporaries up to this size are on the stack.
UNCACHED_BYTES = 2**21
MOST_UNROLLED = 160  # Nodes.
EXACT_TERMS = 256  # How many f32 terms may be added in a row before their error shows.

Ranges = Mapping[Loop, tuple[Word, Word]]


class Frame:
    """One kernel function under construction."""

    code_type: type[Code] = Code

    def __init__(self, module: Any, name: str, kernel: Kernel, machine: Machine) -> None:
        self.name, self.kernel, self.machine = name, kernel, machine
        self.code = code = self.code_type(module, name, KERNEL_INPUTS)
        self.args, self.begin, self.end, self._scratch = code.args
        memories = [*kernel.inputs, *kernel.outputs]
        self.places: dict[Memory | Scalar, Place] = {
            memory: Place(
                code.field(self.args, 1 + i, POINTER),
                memory_type(memory.dtype),
                is_input=i < len(kernel.inputs),
                is_large=is_long(
                    dims.product(memory.shape) * memory.dtype.size_in_bytes, UNCACHED_BYTES
                ),
            )
            for i, memory in enumerate(memories)
        }
        self.values: dict[Atom, Word] = {
            dims.Symbol.intern(name): code.field(self.args, 1 + len(memories) + i)
            for i, name in enumerate(kernel.sizes)
        }
        self.held: dict[Memory, Reg] = {}
        self.at_most: dict[Size, int] = {}  # What is known of symbolic sizes in this branch.
        self.task_count: Size = 1
        self.scratch_bytes: Size = 0
        self.failure = code.variable(0)

    def at(self, lanes: Lanes = Lanes()) -> Evaluator:  # noqa: B008
        """An evaluator for the point that the open loops are at."""
        return Evaluator(self.code, dict(self.values), self.places, lanes, self.held, self.machine)

    def either(self, size: Size, limit: int) -> Iterator[tuple[Self, bool]]:
        """A frame for the calls in which `size` is over `limit`, and one for the others."""
        long, short = copy.copy(self), copy.copy(self)
        for frame in (long, short):
            frame.places, frame.values, frame.held = dict(self.places), dict(self.values), {}
        short.at_most = self.at_most | {size: limit}
        with self.code.when(self.code.word(self.size(size)) > limit) as otherwise:
            yield long, True
        with otherwise():
            yield short, False
        self.task_count = by_size(size, limit, short.task_count, long.task_count)
        self.scratch_bytes = by_size(size, limit, short.scratch_bytes, long.scratch_bytes)

    def size(self, size: Size) -> Any:
        return Evaluator(self.code, self.values).index(size)

    def is_long(self, size: Size, limit: int) -> bool:
        return is_long(self.at_most.get(size, size), limit)

    def scratch(self, count: Size, element: str) -> Reg:
        """Memory for the running thread alone."""
        if isinstance(count, int) and count * bytes_of(element) <= STACK_BYTES:
            return self.code.stack(max(count, 1), element, alignment=LINE)
        return self.take_scratch(dims.ceil_divide(count * bytes_of(element), LINE))

    def take_scratch(self, lines: Size) -> Reg:
        start = self.code.offset(self._scratch, self.size(self.scratch_bytes), "i8")
        self.scratch_bytes += lines * LINE
        return start

    def transpose(self, size: int, *arguments: Word) -> None:
        """For elements of `size` bytes."""
        self.code.call(f"{TRANSPOSE}{size}", *arguments)

    @contextmanager
    def tasks(self, loops: Sequence[Loop]) -> Iterator[None]:
        """Runs the block for each point of `loops` that falls to this call."""
        code, self.task_count = self.code, extent_of(loops)
        with ExitStack() as checked:
            for stage in self.kernel.stages:
                for holds, number in stage.checks:
                    if not holds.loops:
                        fails = self.at().fails(holds)
                        self.failure.set(code.select(fails, number + 1, 0))
                        checked.enter_context(code.when(~fails))
            self.values |= {loop: 0 for loop in loops if loop.extent == 1}
            nest = [loop for loop in loops if loop.extent != 1]
            before: Word = 0  # The points of the loops so far that come before the one at hand.
            for depth, loop in enumerate(nest):
                extent = self.size(loop.extent)
                each = code.maximum(self.size(extent_of(nest[depth + 1 :])), 1)
                start, stop = self.begin // each, (self.end + each - 1) // each
                if depth:
                    before = before * extent
                    start, stop = (
                        code.maximum(start - before, 0),
                        code.minimum(stop - before, extent),
                    )
                self.values[loop] = checked.enter_context(code.loop(start, stop))
                before = before + self.values[loop]
            yield

    def range_of(self, loop: Loop, ranges: Ranges) -> tuple[Any, Any]:
        return ranges.get(loop) or (0, self.size(loop.extent))

    @contextmanager
    def loops(self, loops: Sequence[Loop], ranges: Ranges) -> Iterator[None]:
        with ExitStack() as nest:
            for loop in loops:
                self.values[loop] = nest.enter_context(self.code.loop(*self.range_of(loop, ranges)))
            yield

    def points(
        self, loops: Sequence[Loop], ranges: Ranges, stages: Sequence[Stage]
    ) -> Iterator[None]:
        """As `loops`, but the last few are unrolled if they are short, and `stages` are small."""
        size, count = sum(len(stage.nodes) for stage in stages), len(loops)
        while count and loops[count - 1] not in ranges and is_short(loops[count - 1]):
            if (size := size * int(loops[count - 1].extent)) > MOST_UNROLLED:
                break
            count -= 1
        with self.loops(loops[:count], ranges):
            for point in itertools.product(*(range(int(loop.extent)) for loop in loops[count:])):
                self.values.update(zip(loops[count:], point, strict=True))
                yield

    def vectors(
        self,
        loop: Loop,
        start: Word,
        stop: Word,
        width: int,
        whole: bool,
        aligned: bool = True,
        narrow_tail: bool = False,
    ) -> Iterator[Lanes]:
        """Opens a loop over full vectors, and then unless the range is `whole`, a masked tail.

        A `narrow_tail` goes a register at a time, which suits a length that is not known.
        """
        code = self.code
        full = stop if whole else stop - (stop - start) % width
        full = full if whole or self.is_long(loop.extent, width) else start
        if not (full is start or (isinstance(full, int) and full == start)):
            with code.loop(start, full, width) as self.values[loop]:
                yield Lanes(loop, width, None, aligned)
        if not whole:
            width = min(width, self.machine.lanes) if narrow_tail else width
            with code.loop(full, stop, width) as self.values[loop]:
                yield Lanes(loop, width, code.first_lanes(stop - self.values[loop], width), aligned)

    def check(self, at: Evaluator, stage: Stage) -> None:
        """Notes a check that fails at one point. `tasks` makes the kernel's that have no loop."""
        for holds, number in stage.checks:
            if holds.loops or not any((holds, number) in s.checks for s in self.kernel.stages):
                self.failure.set(self.code.select(at.fails(holds), number + 1, self.failure.get()))

    def evaluate(
        self,
        at: Evaluator,
        stages: Sequence[Stage],
        totals: Mapping[Memory, Variable],
        may_skip: bool = True,
    ) -> None:
        """Runs stages at one point. Reads come before writes, so outputs may be inputs.

        If it `may_skip`, a term of a reduction that lies in a padding is not computed.
        """
        for stage in stages:
            self.check(at, stage)
            if stage.kind != "reduce":
                at.held[stage.target] = at.scalar(stage.value)
                continue
            self._accumulate(at, stage, totals[stage.target], may_skip)
        for stage in stages:
            place = self.places.get(stage.target)
            if place and stage.kind in ("map", "scatter", "sequence"):
                offset, value = (
                    stage.offset if place.offset is None else place.offset,
                    at.held[stage.target],
                )
                if stage.combine:
                    value = combine(stage.combine, at.read(place, offset), value)
                at.write(place, offset, value)

    def _accumulate(self, at: Evaluator, stage: Stage, total: Variable, may_skip: bool) -> None:
        code, value = self.code, stage.value
        if may_skip and value.op == "arith.select" and value.args[2] is stage.neutral:
            inside = value.args[0]
            is_by_position = not any(node.op == "load" for node in scalar.walk([inside]))
            if is_by_position and at.lanes.loop not in inside.loops:
                with code.when(known := at.scalar(inside)):
                    at.known[inside] = code.word(1, "i1")
                    self._accumulate(at, replace(stage, value=value.args[1]), total, may_skip)
                at.known[inside] = known
                return
        before = total.get()
        if stage.is_contraction:
            a, b = map(at.scalar, value.args)
            after = code.multiply_add(a, b, before)
        else:
            after = combine(stage.combine, before, at.scalar(value))
        mask = at.lanes.mask if at.lanes.loop in stage.inner else None
        total.set(code.select(mask, after, before) if mask else after)

    def finish(self) -> CpuKernel:
        if any(stage.checks for stage in self.kernel.stages):
            with self.code.when(self.failure.get().ne(0)):
                self.code.atomic("swap", self.args, self.failure.get())
        self.code.finish()
        costs = (
            extent_of(s.loops) * (1 if s.is_contraction and not self.kernel.panel else len(s.nodes))
            for s in self.kernel.stages
        )
        work = (
            dims.total(costs)
            * (64 if self.kernel.stages[0].kind == "sort" else 1)
            // self.machine.lanes
        )
        return CpuKernel(
            self.name, tuple(self.kernel.sizes), self.task_count, self.scratch_bytes, work
        )


def sum_type(stage: Stage, most_terms: int) -> str:
    """How a stage's result is kept in memory. Partial sums of many f32 terms are added in f64."""
    element = memory_type(stage.target.dtype)
    is_long_sum = stage.combine == "arith.addf" and is_long(extent_of(stage.inner), most_terms)
    return "f64" if is_long_sum else element
