"""Checks of a condition on every element."""

from typing import Any

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.reduce.reductions import reduce_min
from opweave.dialect.ops.shape.checks import check_op
from opweave.dialect.ops.shape.views import reshape
from opweave.dtypes import DType

__all__ = ["all_true", "check"]


def all_true(holds: Value) -> Value:
    """Whether every element is true, as the rank-0 boolean that a check takes."""
    return reshape(reduce_min(holds, None), []) if holds.rank else holds


@wrapper
def check(condition: Any, message: str) -> None:
    """Raises `CheckError` when the graph runs, unless every element of `condition` is true."""
    holds = promotion.as_value(condition)
    promotion.check_dtype(holds, [DType.bool], "the condition")
    check_op(all_true(holds), message, "check")
