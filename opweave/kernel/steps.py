"""Orders a kernel's stages into passes over its loops."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opweave import dims
from opweave.dialect.core.scalar import Loop, Memory
from opweave.dims import Size
from opweave.kernel.stages import Stage


@dataclass
class Step:
    """Stages that run together in one pass over `loops`, the loops that a task runs itself."""

    loops: tuple[Loop, ...]
    stages: list[Stage] = field(default_factory=list)
    contracts: bool = False


def steps_of(
    stages: Sequence[Stage], shared: Sequence[Loop], contractions: Sequence[Stage] = ()
) -> list[Step]:
    """Puts each stage in the first step that has its loops and comes after what it needs."""
    steps: list[Step] = []
    ready: dict[Memory, int] = {}
    for stage in stages:
        own = tuple(loop for loop in stage.loops if loop not in shared)
        contracts = any(stage is other for other in contractions)
        earliest = max((ready.get(load.detail, 0) for load in stage.loads()), default=0)
        fitting = (
            i
            for i in range(earliest, len(steps))
            if set(steps[i].loops) == set(own) and not steps[i].contracts
        )
        position = len(steps) if contracts else next(fitting, len(steps))
        if position == len(steps):
            steps.append(Step(own, contracts=contracts))
        steps[position].stages.append(stage)
        ready[stage.target] = position + (stage.kind != "map")
    return steps


def last_reads(steps: Sequence[Step]) -> dict[Memory, int]:
    """The last step that reads each temporary, for those that outlive their own step."""
    written = {stage.target: i for i, step in enumerate(steps) for stage in step.stages}
    reads = (
        (load.detail, i)
        for i, step in enumerate(steps)
        for stage in step.stages
        for load in stage.loads()
    )
    # A total is stored even if its only read was folded away, as in `total | True`.
    totals = (s.target for step in steps for s in step.stages if s.kind == "reduce")
    later = {memory: i for memory, i in reads if written.get(memory, i) < i}
    return {memory: written[memory] + 1 for memory in totals} | later


def is_multiple(size: Size, factor: int) -> bool:
    return dims.divide(size, factor)[1] == 0


def is_long(size: Size, limit: int) -> bool:
    return not isinstance(size, int) or size > limit
