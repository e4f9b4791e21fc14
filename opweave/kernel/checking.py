"""The checker of the loop level: what every back end may count on in a kernel."""

from opweave.dialect.core.scalar import Memory, Scalar
from opweave.dtypes import DType
from opweave.errors import IRError
from opweave.kernel.stages import Kernel, Stage, address

_CONVERSIONS = "bitcast extf extsi extui fptosi fptoui sitofp truncf trunci uitofp".split()
_MOVES = ("constant", "load", "arith.select", "rarely", *(f"arith.{x}" for x in _CONVERSIONS))


def _require(holds: object, message: str) -> None:
    if not holds:
        raise IRError(f"a kernel is invalid: {message}")


def check_kernel(kernel: Kernel) -> None:
    """Raises `IRError` at the first rule that is broken."""
    targets = [stage.target for stage in kernel.stages]
    _require(len({*kernel.inputs, *targets}) == len(kernel.inputs + targets), "a memory is shared")
    _require(kernel.outputs and set(kernel.outputs) <= set(targets), "an output is never written")
    _require(set(kernel.symbols()) <= set(kernel.sizes), "it uses a dim that it is not given")
    written: dict[Memory, Stage] = {}
    for stage in kernel.stages:
        _check_stage(stage, kernel)
        for node in stage.nodes:
            _check_node(node)
            _require(node.loops <= set(stage.loops), f"a {node.op} uses a loop of another stage")
        for load in (load for load in stage.loads() if load.detail not in kernel.inputs):
            if not (stage.kind == "sequence" and load.detail is stage.target):
                _check_temporary(load, written.get(load.detail), kernel)
        written[stage.target] = stage


def _check_stage(stage: Stage, kernel: Kernel) -> None:
    kind = stage.kind
    _require(len(set(stage.loops)) == len(stage.loops), "a stage repeats a loop")
    _require(set(stage.inner) <= set(stage.loops), "an inner loop is not one of its stage's")
    _require(set(kernel.shared) <= set(stage.loops), "a stage lacks a shared loop")
    _require(stage.value.dtype is stage.target.dtype, "a value is not of its target's dtype")
    most = {"map": 0, "scan": 1, "sort": 1}.get(kind, len(stage.loops))
    _require((kind == "reduce") <= len(stage.inner) <= most, f"a {kind} has such inner loops")
    combines = kind in ("reduce", "scan") or (kind == "scatter" and stage.combiner is not None)
    _require(combines == (stage.combiner is not None), f"a {kind} has, or lacks, a combiner")
    _require(not (combines and stage.target.dtype.is_half()), "halves are combined")
    _require(kind in ("map", "reduce") or len(kernel.stages) == 1, f"a {kind} is not alone")
    _require(kind != "reduce" or stage.target not in kernel.outputs, "a total is not copied out")
    _require(kind != "sort" or stage.value.dtype is DType.int64, "keys are not i64")
    for holds, number in stage.checks:
        _require(holds.dtype is DType.bool and number < len(kernel.messages), "a check is unknown")
    if kernel.is_in_place:
        first, target = kernel.inputs[0], stage.target
        is_alike = first.dtype is target.dtype and tuple(first.shape) == tuple(target.shape)
        _require(is_alike, f"a {kind} does not start from its first input")
        _require(all(load.detail is not first for load in stage.loads()), "it reads a stale input")


def _check_node(node: Scalar) -> None:
    dtypes = [x.dtype for x in node.args]
    if node.op == "load":
        _require(len(node.indices) in (1, len(node.detail.shape)), "a load has too few indices")
        _require(dtypes in ([], [DType.bool]), "a guard is not a boolean")
    elif node.op in ("arith.select", "rarely"):
        _require(dtypes == [DType.bool, node.dtype, node.dtype], "a select mixes dtypes")
    elif node.op not in _MOVES:
        results = [] if node.op in ("arith.cmpf", "arith.cmpi") else [node.dtype]
        _require(len({*dtypes, *results}) == 1, f"a {node.op} mixes dtypes")
        _require(not any(dtype.is_half() for dtype in dtypes), f"a {node.op} computes in halves")


def _check_temporary(load: Scalar, maker: Stage | None, kernel: Kernel) -> None:
    """A temporary may be a register, which holds one element."""
    _require(maker and load.detail not in kernel.outputs, "a load precedes its store")
    assert maker is not None
    _require(not load.args, "a temporary is read under a guard")
    _require(address(load) == maker.offset, "a temporary is read elsewhere than it was written")
