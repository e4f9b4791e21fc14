"""What schedules ask of a kernel in order to spread it over threads."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Memory, Scalar
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.kernel.loops import stride
from opweave.kernel.stages import Stage, extent_of
from opweave.kernel.steps import is_multiple
from opweave.lowering.schedules import power_of_two
from opweave.runtime.gpu.target import WIDEST, Target

TYPICAL_DIM = 512
MOST_NODES = 1024  # That a thread's unrolled elements add up to, which bounds the compile time.
EMULATION = 100  # Instructions for an f64 op, on a device that has none.

Access = tuple[Memory, Size]


@functools.lru_cache(maxsize=1024)
def typical(size: Size) -> int:
    """A size to tune for. A dim that is taken away, as a loop's step is, counts as small."""
    values = dict.fromkeys(sorted(dims.symbols(size)), TYPICAL_DIM)
    for name in values:
        if int(dims.bind(size, values | {name: 1})) > int(dims.bind(size, values)):
            values[name] = 1
    return max(int(dims.bind(size, values)), 1)


def loads_of(value: Scalar) -> list[Access]:
    return [(x.detail, x.indices[0]) for x in scalar.walk([value]) if x.op == "load" and x.indices]


def accesses_of(stages: Iterable[Stage]) -> list[Access]:
    found = [access for stage in stages for access in loads_of(stage.value)]
    found += [(stage.target, stage.offset) for stage in stages if stage.kind != "reduce"]
    return list(dict.fromkeys(found))


def closest_loop(accesses: Sequence[Access], loops: Sequence[Loop]) -> Loop | None:
    """The loop along which most of the bytes lie close together. Neighbouring threads take it."""

    def distance(offset: Size, loop: Loop) -> int:
        step = stride(offset, loop)
        return abs(step) if isinstance(step, int) else WIDEST if step is None else TYPICAL_DIM

    votes: Counter[Loop] = Counter(dict.fromkeys(reversed(loops), 0))
    for memory, offset in accesses:
        if moving := [loop for loop in reversed(loops) if loop in scalar.loops_in(offset)]:
            weight = typical(extent_of(moving)) * memory.dtype.size_in_bytes
            votes[min(moving, key=lambda loop: distance(offset, loop))] += weight
    return votes.most_common(1)[0][0] if loops else None


def ending_with(loops: Sequence[Loop], last: Loop | None) -> tuple[Loop, ...]:
    return tuple(sorted(loops, key=lambda loop: loop is last))


def longest_run(accesses: Sequence[Access], loop: Loop, most: int) -> int:
    """How many elements along `loop` fill a vector access."""
    sizes = [x.dtype.size_in_bytes for x, offset in accesses if stride(offset, loop) == 1]
    return min(WIDEST // min(sizes, default=WIDEST), most)


def whole_run(accesses: Sequence[Access], loop: Loop, most: int) -> int:
    """The longest run that divides the loop."""
    run = longest_run(accesses, loop, most)
    while not is_multiple(loop.extent, run):
        run //= 2
    return run


def most_sites(stages: Sequence[Stage], target: Target) -> int:
    """How many elements a thread may work on side by side: a power of two."""
    nodes = {node for stage in stages for node in stage.nodes if node.loops or node.children}
    budget = MOST_NODES // 8 if target.is_software else MOST_NODES  # Such drivers compile slowly.
    emulated = 0 if target.has_doubles else sum(x.dtype is DType.float64 for x in nodes)
    return power_of_two(budget // (len(nodes) + EMULATION * emulated + 1) + 1) // 2 or 1


@dataclass(frozen=True)
class Operand:
    """One side of a contraction, as a matrix of `loops` by `depth`."""

    value: Scalar
    loops: tuple[Loop, ...]
    depth: tuple[Loop, ...]

    @functools.cached_property
    def along_depth(self) -> bool:
        """Whether its neighbours in memory are along the depth."""
        loads = loads_of(self.value)
        return closest_loop(loads, [*self.loops, *self.depth]) in self.depth

    def run(self, most: int) -> int:
        last = (self.depth if self.along_depth else self.loops)[-1]
        return whole_run(loads_of(self.value), last, most)

    def narrowed(self) -> "Operand":
        """As the halves that it is widened from, if it is."""
        is_half = self.value.op == "arith.extf" and self.value.args[0].dtype.is_half()
        return replace(self, value=self.value.args[0]) if is_half else self
