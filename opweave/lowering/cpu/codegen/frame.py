"""What every schedule starts from: a kernel's arguments, scratch memory, tasks and steps.

A kernel is `void kernel(i64 *args, i64 begin, i64 end, void *scratch)`. It runs the tasks from
`begin` to `end`. `args` holds a word for the number of a check that failed, then the addresses of
the inputs and outputs, then the dims.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from opweave import dims
from opweave.dialect.core.scalar import Loop, Memory, Scalar
from opweave.dims import Atom, Size
from opweave.kernel.stages import Kernel, Stage, extent_of
from opweave.kernel.steps import is_long
from opweave.lowering.codegen.arithmetic import combine, memory_type
from opweave.lowering.codegen.builder import POINTER, Reg, Word, bytes_of
from opweave.lowering.cpu.codegen.code import LINE, Code
from opweave.lowering.cpu.codegen.evaluator import Evaluator, Lanes, Place
from opweave.lowering.cpu.codegen.transpose import TRANSPOSE
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.plan import CpuKernel

KERNEL_INPUTS = (POINTER, "i64", "i64", POINTER)
STACK_BYTES = 2**14  # Temporaries up to this size are on the stack.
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
            )
            for i, memory in enumerate(memories)
        }
        self.values: dict[Atom, Word] = {
            dims.Symbol.intern(name): code.field(self.args, 1 + len(memories) + i)
            for i, name in enumerate(kernel.sizes)
        }
        self.held: dict[Memory, Reg] = {}
        self.task_count: Size = 1
        self.scratch_bytes: Size = 0
        self.failure = code.variable(0)
        self._add_spares()

    def _add_spares(self) -> None:
        """A load whose guard is false reads the first element, which an empty tensor lacks."""
        stages = self.kernel.stages
        guarded = ((x.detail, extent_of(s.loops)) for s in stages for x in s.loads() if x.args)
        for memory, points in dict.fromkeys(guarded):
            # A size that divides the number of points is not 0 when there is one.
            if any(not isinstance(n, int) and dims.divide(points, n)[1] != 0 for n in memory.shape):
                self.code.store(0, spare := self.scratch(1, "i64"))
                self.places[memory] = replace(self.places[memory], spare=spare)

    def at(self, lanes: Lanes = Lanes()) -> Evaluator:  # noqa: B008
        """An evaluator for the point that the open loops are at."""
        return Evaluator(self.code, dict(self.values), self.places, lanes, self.held, self.machine)

    def size(self, size: Size) -> Any:
        return self.at().index(size)

    def scratch(self, count: Size, element: str) -> Reg:
        """Memory for the running thread alone."""
        if isinstance(count, int) and count * bytes_of(element) <= STACK_BYTES:
            return self.code.stack(max(count, 1), element, alignment=LINE)
        return self.take_scratch(dims.ceil_divide(count * bytes_of(element), LINE))

    def take_scratch(self, lines: Size) -> Reg:
        start = self.code.offset(self._scratch, self.size(self.scratch_bytes), "i8")
        self.scratch_bytes += lines * LINE
        return start

    def transpose(self, *arguments: Word) -> None:
        self.code.call(TRANSPOSE, *arguments)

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
            with code.loop(self.begin, self.end) as task:
                for loop in reversed(loops[1:]):
                    extent = code.maximum(self.size(loop.extent), 1)
                    task, self.values[loop] = task // extent, task % extent
                self.values.update(dict.fromkeys(loops[:1], task))
                yield

    def range_of(self, loop: Loop, ranges: Ranges) -> tuple[Any, Any]:
        return ranges.get(loop) or (0, self.size(loop.extent))

    @contextmanager
    def loops(self, loops: Sequence[Loop], ranges: Ranges) -> Iterator[None]:
        with ExitStack() as nest:
            for loop in loops:
                self.values[loop] = nest.enter_context(self.code.loop(*self.range_of(loop, ranges)))
            yield

    def vectors(
        self, loop: Loop, start: Word, stop: Word, width: int, whole: bool
    ) -> Iterator[Lanes]:
        """Opens a loop over full vectors, and then unless the range is `whole`, a masked tail."""
        code = self.code
        full = stop if whole else stop - (stop - start) % width
        if not (isinstance(full, int) and isinstance(start, int) and full == start):
            with code.loop(start, full, width) as self.values[loop]:
                yield Lanes(loop, width)
        if not whole:
            with code.loop(full, stop, width) as self.values[loop]:
                yield Lanes(loop, width, code.first_lanes(stop - self.values[loop], width))

    def check(self, at: Evaluator, stage: Stage) -> None:
        """Notes a check that fails at one point. `tasks` makes those that depend on no loop."""
        for holds, number in stage.checks:
            if holds.loops:
                self.failure.set(self.code.select(at.fails(holds), number + 1, self.failure.get()))

    def evaluate(
        self, at: Evaluator, stages: Sequence[Stage], totals: Mapping[Memory, Any]
    ) -> None:
        """Runs stages at one point. Reads come before writes, so outputs may be inputs."""
        code = self.code
        for stage in stages:
            self.check(at, stage)
            if stage.kind != "reduce":
                at.held[stage.target] = at.scalar(stage.value)
                continue
            before = totals[stage.target].get()
            if stage.is_contraction:
                a, b = map(at.scalar, stage.value.args)
                after = code.multiply_add(a, b, before)
            else:
                after = combine(stage.combine, before, at.scalar(stage.value))
            mask = at.lanes.mask if at.lanes.loop in stage.inner else None
            totals[stage.target].set(code.select(mask, after, before) if mask else after)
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
