"""Scans and scatters as sequences, which need nothing but a loop and a slice to store."""

from dataclasses import replace

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Rewriter, loops_in
from opweave.kernel.loops import stride
from opweave.kernel.stages import Stage


def as_sequence(stage: Stage) -> Stage:
    """The same stage with its combiner as part of its value, which then loads from its target."""
    if not stage.combiner:
        return stage
    stage = stage.forward()
    value, before = stage.value, scalar.load(stage.target, stage.index)
    if stage.kind == "scatter":
        value = scalar.apply(stage.combine, before, value)
    elif stage.inner:
        (loop,) = stage.inner
        previous = Rewriter({loop: dims.maximum(loop.dim - 1, 0)})
        term, first = (previous(value), stage.neutral) if stage.exclusive else (value, value)
        later = scalar.apply(stage.combine, previous(before), term)
        value = scalar.select(scalar.nonnegative(loop.dim - 1), later, first)
    elif stage.exclusive:
        value = stage.neutral
    return replace(stage, kind="sequence", value=value, combiner=None)


def slice_loops(stage: Stage) -> list[Loop | None]:
    """For each axis of the target, an outer loop that walks it alone and in even steps."""
    index = stage.index

    def walks(loop: Loop, at: dims.Size) -> bool:
        is_alone = sum(loop in loops_in(other) for other in index) == 1
        return is_alone and isinstance(step := stride(at, loop), int) and step > 0

    return [next((loop for loop in stage.outer if walks(loop, at)), None) for at in index]
