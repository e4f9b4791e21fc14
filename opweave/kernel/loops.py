"""Reshapes a kernel's loops so that as many accesses as possible are linear in them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Rewriter, Scalar
from opweave.dims import Quotient, Size
from opweave.kernel.stages import Kernel, address, extent_of


@functools.lru_cache(maxsize=4096)
def stride(index: Size, loop: Loop) -> Size | None:
    """How far `index` moves for each step of `loop`, or None if that varies."""
    found: Size = 0
    for monomial, coefficient in dims.terms(index).items():
        moving = [atom for atom in monomial if atom.varies and loop in scalar.loops_in(atom.dim)]
        if moving == [loop]:
            found += dims.Dim.of_terms({tuple(a for a in monomial if a is not loop): coefficient})
        elif moving:
            return None
    return found


def new_loop(kernel: Kernel, extent: Size, offset: int = 0) -> Loop:
    """A loop that `kernel` does not have yet. Several at once need different `offset`s."""
    return Loop.new(max((loop.number for loop in kernel.loops), default=-1) + 1 + offset, extent)


def replace_loops(kernel: Kernel, values: dict[Loop, Size], new: Sequence[Loop]) -> Kernel:
    """`kernel` with `new` loops where the last of the old ones stood. `values` define the old."""
    rewriter, last = Rewriter(values), list(values)[-1]

    def renamed(loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
        return tuple(
            x for loop in loops for x in (new if loop is last else [loop]) if x not in values
        )

    stages = [
        replace(stage.rewritten(rewriter), loops=renamed(stage.loops), inner=renamed(stage.inner))
        for stage in kernel.stages
    ]
    return replace(kernel, stages=stages)


def merge_loops(kernel: Kernel, loops: Sequence[Loop]) -> tuple[Kernel, Loop]:
    """Makes one loop of several, at the price of divisions where they are not contiguous."""
    merged = new_loop(kernel, extent_of(loops))
    index = dims.unflatten(merged.dim, [loop.extent for loop in loops])
    return replace_loops(kernel, dict(zip(loops, index, strict=True)), [merged]), merged


def _flatten(node: Scalar) -> Scalar:
    if node.op != "load":
        return node
    return Scalar.make("load", node.dtype, node.args, node.detail, [address(node)])


def _indices(kernel: Kernel) -> Iterator[Size]:
    """Every index that matters. A temporary is placed by its stage's loops, not by its index."""
    temporaries = {stage.target for stage in kernel.stages} - set(kernel.outputs)
    for stage in kernel.stages:
        for node in stage.nodes:
            if node.op != "load" or node.detail not in temporaries:
                yield from node.indices


def _split_one(kernel: Kernel) -> Kernel | None:
    for index in _indices(kernel):
        for atom in dims.atoms(index):
            if isinstance(atom, Quotient):
                for loop in scalar.loops_in(atom.dividend):
                    count, rest = dims.divide(loop.extent, atom.divisor)
                    if atom.dividend == loop.dim and rest == 0 and count != 1:
                        high, low = new_loop(kernel, count), new_loop(kernel, atom.divisor, 1)
                        return replace_loops(
                            kernel, {loop: high.dim * atom.divisor + low.dim}, [high, low]
                        )
    return None


def are_alike(kernel: Kernel, high: Loop, low: Loop) -> bool:
    """Whether each stage has both loops or neither, and combines along both or neither."""
    return all((high in x) == (low in x) for s in kernel.stages for x in (s.loops, s.inner))


def _in_step(index: Size, high: Loop, low: Loop) -> bool:
    """Whether `index` is linear in the loop that the two would make."""
    step = stride(index, low)
    is_steady = step is not None and not scalar.loops_in(step)
    return is_steady and stride(index, high) == step * low.extent  # type: ignore[operator]


def _asking_of_both(high: Loop, low: Loop) -> Rewriter:
    """Asks about the loop that the two would make, in place of `high`, as for a padded image."""

    def change(node: Scalar) -> Scalar:
        if node.op != "nonnegative" or low in node.loops:
            return node
        step, start = stride(node.indices[0], high), dims.terms(node.indices[0]).get((), 0)
        if step not in (1, -1) or abs(start) > 2**20:  # A product with more might overflow.
            return node
        within = low.dim if step == 1 else low.extent - 1 - low.dim
        return Scalar.make(node.op, node.dtype, indices=[node.indices[0] * low.extent + within])

    return Rewriter(change=change)


def _collapse_one(kernel: Kernel) -> Kernel | None:
    indices, longest = set(_indices(kernel)), max((s.loops for s in kernel.stages), key=len)
    questions = {x.indices[0] for s in kernel.stages for x in s.nodes if x.op == "nonnegative"}
    for high, low in itertools.pairwise(longest):
        apart = {index for index in indices if not _in_step(index, high, low)}
        if not are_alike(kernel, high, low) or apart - questions:
            continue
        changed = kernel
        if apart:
            asking = _asking_of_both(high, low)
            changed = replace(kernel, stages=[stage.rewritten(asking) for stage in kernel.stages])
            if low is not longest[-1] or not all(_in_step(x, high, low) for x in _indices(changed)):
                continue
        merged = new_loop(kernel, high.extent * low.extent)
        return replace_loops(changed, {high: 0, low: merged.dim}, [merged])
    return None


def normalize(kernel: Kernel) -> Kernel:
    """Flattens each load, splits loops that are divided, and merges ones that are contiguous."""
    flatten = Rewriter(change=_flatten)
    kernel = replace(kernel, stages=[stage.rewritten(flatten) for stage in kernel.stages])
    if kernel.shared or kernel.panel or kernel.stages[0].kind in ("scan", "sort"):
        return kernel
    for step in (_split_one, _collapse_one):
        while changed := step(kernel):
            kernel = changed
    return kernel
