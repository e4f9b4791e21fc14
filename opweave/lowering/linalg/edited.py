"""What a kernel that a person or a pass has changed must obey, because schedules count on it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opweave import dims
from opweave.dialect import foreign, scalar
from opweave.dialect.scalar import Rewriter, Scalar
from opweave.dialect.types import TensorType
from opweave.dtypes import extremes
from opweave.lowering.linalg.forms import require
from opweave.passes.kernel import Kernel, Stage

_DIVISIONS = ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui")


def check_indices(function: Any, values: Mapping[Any, Any]) -> None:
    """`values` has what was read for each of the function's indices."""
    for op in foreign.ops_in(function):
        if op.name in ("tensor.empty", "tensor.splat"):
            named = [
                n for n in TensorType.from_mlir(op.result.type).shape if not isinstance(n, int)
            ]
            given = [values[x] for x in list(op.operands)[op.name == "tensor.splat" :]]
            require(given == named, op, f"its type has the sizes {named}, but it is given {given}")
        elif op.name == "arith.floordivsi":
            divisor = values[op.operands[1]]
            is_fixed = not any(leaf.varies for leaf in dims.leaves(divisor))
            reason = "its divisor must be the same for every element, and never negative"
            require(is_fixed and dims.is_nonnegative(divisor), op, reason)


def _neutral(stage: Stage) -> Scalar:
    dtype, how = stage.target.dtype, stage.combine.removeprefix("arith.")
    if how.startswith("add"):
        return scalar.constant(0, dtype)
    if how.endswith("ui"):
        return scalar.constant(-(how == "minui"), dtype)
    return scalar.constant(extremes(dtype)[how.startswith("min")], dtype)


def _check_reads(op: Any, stage: Stage, kernel: Kernel) -> None:
    """A temporary may be only a register, which has one element and is set when its stage runs."""
    makers = {each.target: each for each in kernel.stages}
    early = [holds for holds, _ in stage.checks]
    early += [x for node in stage.nodes if node.indices or node.op == "load" for x in node.children]
    in_indices = set(scalar.walk(early))
    for load in (load for load in stage.loads() if load.detail not in kernel.inputs):
        require(load.detail not in kernel.outputs, op, "it reads a result that is also returned")
        is_own = load.indices == tuple(loop.dim for loop in makers[load.detail].outer)
        reason = "it must read another generic's result at the loops that wrote it, with no guard"
        require(is_own and not load.args, op, reason)
        require(load not in in_indices, op, "an index or a check depends on another generic")


def check_stages(function: Any, kernel: Kernel, ops: Mapping[Any, Any]) -> None:
    """`ops` has the op that gives each stage's target."""
    require(
        not (kernel.shared or kernel.panel or kernel.band),
        function,
        "it has shared, band or panel, which hold only for the ops that were written with them",
    )
    last = list(function.regions[0].blocks[0])[-1].operation
    is_distinct = 0 < len(set(kernel.outputs)) == len(kernel.outputs)
    require(is_distinct, last, "it must return one result or more, and each only once")
    loops, inner = set(kernel.stages[0].loops), {x for s in kernel.stages for x in s.inner}
    for stage in kernel.stages:
        op = ops[stage.target]
        if stage.kind == "reduce":
            require(stage.target not in kernel.outputs, op, "a generic must copy its result out")
            is_neutral = stage.initial is _neutral(stage)
            require(is_neutral, op, f"{stage.combine} must start from {_neutral(stage).value}")
        elif stage.kind != "map":
            require(len(kernel.stages) == 1, op, "it must be alone with its generic")
        allowed = [(loops, inner)] if stage.inner else [(loops, set()), (loops - inner, set())]
        require(
            (set(stage.loops), set(stage.inner)) in allowed,
            op,
            "its ow.loops must be the first generic's, with or without those that all reduce",
        )
        _check_reads(op, stage, kernel)


def _without_promises(node: Scalar) -> Scalar:
    if node.op == "load" and node.args:
        return scalar.select(node.args[0], node, scalar.constant(0, node.dtype))
    if node.op in _DIVISIONS:  # Spare lanes divide too, and hold zeros.
        dividend, divisor = node.args
        return scalar.apply(node.op, dividend, scalar.select(divisor.eq(0), 1, divisor))
    return Scalar.make(node.op.split()[0], node.dtype, node.args, node.detail, node.indices)


def without_promises(kernel: Kernel) -> Kernel:
    """The kernel that its ops say, whatever their first writer knew about their operands."""
    rewriter = Rewriter(change=_without_promises)
    stages = [stage.rewritten(rewriter) for stage in kernel.stages]
    if kernel.is_in_place:  # Any two of its stores may meet.
        stages = [replace(stage, inner=stage.loops) for stage in stages]
    return replace(kernel, stages=stages)
