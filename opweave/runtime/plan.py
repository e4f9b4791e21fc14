"""The host program, as plain data: what to allocate, launch, check and repeat.

A step names memory by its position in `Plan.memories`, and an error by its position in
`Plan.failures`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from opweave.dims import Size, product
from opweave.dtypes import DType
from opweave.errors import FAILURES, OpweaveError, Source

LARGEST_DIM = 2**56


@dataclass(frozen=True)
class Layout:
    """A row-major tensor."""

    dtype: DType
    shape: tuple[Size, ...]

    @property
    def bytes(self) -> Size:
        return product(self.shape) * self.dtype.size_in_bytes

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Memory:
    """`place` is a position among its kind, or for the arena a byte offset.

    A block is memory whose size is known only at run time. Values that are never live together
    share a block, as they share parts of the arena.
    """

    kind: Literal["argument", "weight", "result", "constant", "arena", "block"]
    place: int
    on_gpu: bool = False


@dataclass(frozen=True)
class Failure:
    kind: str  # A key of `FAILURES`.
    message: str
    source: Source | None
    sizes: tuple[str, ...] = ()  # Dims whose values help to explain it.

    def error(self, values: Mapping[str, int]) -> OpweaveError:
        known = ", ".join(f"{name} is {values[name]}" for name in self.sizes)
        return FAILURES[self.kind](self.message, f"Here {known}." if known else "", self.source)


@dataclass(frozen=True)
class Allocate:
    """Makes a block or a result large enough."""

    memory: int
    layout: Layout


@dataclass(frozen=True)
class Launch:
    kernel: str
    memories: tuple[int, ...]  # The inputs, then the outputs.
    failures: tuple[int, ...]  # One for each check in the kernel.
    flops: Size
    bytes: Size
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class Copy:
    """Without a source, fills with zeros. If it `may_swap`, the two may trade places instead."""

    source: int | None
    target: int
    layout: Layout
    may_swap: bool = False


@dataclass(frozen=True)
class Bind:
    """Reads a dim's value from an i64. It fails if that is negative or absurdly large."""

    memory: int
    name: str
    failure: int


@dataclass(frozen=True)
class Check:
    """Fails unless a boolean is true or, if there is a size, an i64 equals it."""

    memory: int
    failure: int
    equals: Size | None = None


@dataclass(frozen=True)
class Require:
    """Fails if `size` is negative and `unless_zero` is not 0."""

    size: Size
    unless_zero: Size
    failure: int


@dataclass(frozen=True)
class Branch:
    condition: int
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


@dataclass(frozen=True)
class Independent:
    """Lets threads share the trips of a loop, each with memory of its own for its temporaries."""

    trips: Size
    counter: int  # Holds the trip's number.
    shared: tuple[int, ...]
    private: tuple[tuple[int, Memory], ...]  # Where each is in a trip's own arena or blocks.
    arena_bytes: int


@dataclass(frozen=True)
class Local:
    """Small memory that a loop may keep in registers."""

    memory: int
    bytes: int
    role: Literal["input", "state", "temporary"]


@dataclass(frozen=True)
class Repeat:
    """Runs `test`, and while that leaves `condition` true, `body` and `test` again."""

    test: tuple[Step, ...]
    condition: int
    body: tuple[Step, ...]
    independent: Independent | None = None
    trips: Size | None = None
    locals: tuple[Local, ...] = ()


@dataclass(frozen=True)
class Callback:
    function: int  # A position in `Plan.functions`.
    memories: tuple[int, ...]


@dataclass(frozen=True)
class Collective:
    """One of `abi.COLLECTIVES`, over all the ranks of the job."""

    kind: str
    ranks: int
    source: int
    target: int
    part: Layout  # What one rank gives, or for a reducescatter gets.
    signature: Size  # Equal on ranks that agree on the kind and the part.
    failure: int  # For ranks that differ. The next is for a rank that has ended.


Step: TypeAlias = (
    Allocate | Launch | Copy | Bind | Check | Require | Branch | Repeat | Callback | Collective
)
SomeStep = TypeVar("SomeStep")
Part = TypeVar("Part")


@dataclass(frozen=True)
class HostFunction:
    name: str
    parameters: str  # A JSON object.
    inputs: tuple[Layout, ...]
    writable: tuple[bool, ...]
    outputs: tuple[Layout, ...]
    source: Source | None


@dataclass(frozen=True)
class Weight:
    """A named array, or what the entry point `prepared_by` makes of some."""

    names: tuple[str, ...]
    prepared_by: str | None


@dataclass(frozen=True)
class Plan:
    name: str
    inputs: tuple[Layout, ...]
    buffers: tuple[bool, ...]  # Which inputs are buffers.
    weights: tuple[Weight, ...]
    outputs: tuple[Layout, ...]
    sizes: tuple[str, ...]  # Every dim that gets a value: an input's axis, or one that is bound.
    memories: tuple[Memory, ...]
    arena_bytes: int
    constants: tuple[bytes, ...]
    steps: tuple[Step, ...]
    failures: tuple[Failure, ...]
    functions: tuple[HostFunction, ...]

    def on_gpu(self, kind: str) -> list[bool]:
        """Whether each argument, weight or result is in a GPU's memory."""
        return [memory.on_gpu for memory in self.memories if memory.kind == kind]

    def launches(self) -> list[Launch]:
        return self.find(Launch)

    def find(self, kind: type[SomeStep]) -> list[SomeStep]:
        """The steps of one kind, those in branches and loops included."""
        return find(self.steps, kind)


def find(steps: tuple[Step, ...], kind: type[SomeStep]) -> list[SomeStep]:
    found: list[SomeStep] = []
    for step in steps:
        if isinstance(step, kind):
            found.append(step)
        if isinstance(step, Branch):
            found += find(step.then + step.otherwise, kind)
        elif isinstance(step, Repeat):
            found += find(step.test + step.body, kind)
    return found


@dataclass(frozen=True)
class CpuKernel:
    """A function `void symbol(i64 *args, i64 begin, i64 end, void *scratch)`, and how to run it."""

    symbol: str
    sizes: tuple[str | int, ...]  # What it is given for each of its dims.
    tasks: Size
    scratch_bytes: Size  # For each thread.
    work: Size  # Roughly the number of vector instructions.
    image: bytes = b""
    watched: CpuKernel | None = None  # In the checking mode, the copy that reports unset memory.
    inlinable: str = ""  # The LLVM IR of a tiny kernel.


@dataclass(frozen=True)
class Phase:
    """One entry point on a GPU, which takes its record, the status word and a round.

    A record is a word for the status of its first check, the address of its scratch memory, those
    of its inputs and outputs, and then its dims. Every workgroup strides over `groups`.
    """

    name: str
    image: bytes
    threads: int
    shared_bytes: int
    groups: Size
    runs: Size = 2  # It has a round for each halving that takes this to 1.


@dataclass(frozen=True)
class GpuKernel:
    name: str
    sizes: tuple[str, ...]
    scratch_bytes: Size
    phases: tuple[Phase, ...]


@dataclass(frozen=True)
class Program:
    """A compiled module: the plan of each entry point, main first, and the machine code.

    For a GPU, `images` holds an entry point for each kernel that runs on the CPU beside it.
    """

    plans: tuple[Plan, ...]
    images: tuple[bytes, ...]
    gpu_kernels: tuple[GpuKernel, ...] = ()
    schedules: tuple[tuple[str, str], ...] = ()  # Each kernel's name, and how it is run.
    cpu_kernels: tuple[tuple[str, CpuKernel], ...] = ()  # By name. Their code is in `images`.


def mapped(part: Part, change: Callable[[Any], Any]) -> Part:
    """Any of the records here, with `change` applied to all that is in it, the innermost first."""
    found: Any = part
    if type(found) is tuple:
        found = tuple(mapped(item, change) for item in found)
    elif type(found).__module__ == __name__:
        found = type(found)(*(mapped(field, change) for field in vars(found).values()))
    changed: Part = change(found)
    return changed
