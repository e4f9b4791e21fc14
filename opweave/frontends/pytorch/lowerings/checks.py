"""Assertions, which raise `CheckError` when the graph runs."""

from typing import Any

from opweave.dsl import DType, Value, ops
from opweave.frontends.pytorch import linalg_errors
from opweave.frontends.pytorch.lowerings.registry import Call, aten, lowers
from opweave.frontends.pytorch.lowerings.shaping import as_dtype


@lowers(aten._assert_scalar.default, aten._assert_async.msg)
def _assert(call: Call, condition: Any, assert_msg: str) -> None:
    ops.check(as_dtype(condition, DType.bool), assert_msg)


@lowers(aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
def _constrain_range(call: Call, size: Any, min: Any = None, max: Any = None) -> None:
    number: Value = as_dtype(size, DType.int64)
    if min is None and call.node.target is aten.sym_constrain_range_for_size.default:
        min = 0
    if min is not None:
        ops.check(number >= min, f"a number that must be at least {min} is not")
    if max is not None:
        ops.check(number <= max, f"a number that must be at most {max} is not")


@lowers(linalg_errors.CHECK)
def _check_info(call: Call, info: Value, api_name: str, is_matrix: bool) -> None:
    linalg_errors.check(info == 0, api_name)
