"""Data-dependent dims, and the checks that cannot be made until run time."""

from typing import Literal

from opweave import dims
from opweave.dialect.core import promotion
from opweave.dialect.core.definition import primitive
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import DimParameter
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.errors import FAILURES

__all__ = ["bind_dim", "check_op", "require", "require_equal", "require_op"]

Failure = Literal["shape", "bounds", "dtype", "check", "nan"]


@primitive(effect="bind")
def bind_dim(count: Value, dim: DimParameter, message: str = "") -> None:
    """Gives a new symbolic dim the value `count`. Any other `dim` must equal it."""
    promotion.check_rank(count, 0, "the count")
    promotion.check_dtype(count, [DType.int64], "the count")


@primitive(name="check", effect="check")
def check_op(holds: Value, message: str, failure: Failure = "shape") -> None:
    """Stops the graph with an error unless a rank-0 boolean is true."""
    promotion.check_rank(holds, 0, "the condition")
    promotion.check_dtype(holds, [DType.bool], "the condition")


@primitive(name="require", effect="require")
def require_op(
    size: DimParameter, message: str, failure: Failure = "shape", unless_zero: DimParameter = 1
) -> None:
    """Stops the graph with an error if `size` is negative and `unless_zero` is not 0."""


def require(size: Size, message: str, failure: Failure = "shape", unless_zero: Size = 1) -> None:
    """Demands `size >= 0`: now if that can be decided, and otherwise at run time."""
    if unless_zero == 0 or dims.is_nonnegative(size):
        return
    if isinstance(size, int) and isinstance(unless_zero, int):
        raise FAILURES[failure](message)
    require_op(size, message, failure, unless_zero)


def require_equal(a: Size, b: Size, message: str) -> None:
    require(a - b, message)
    require(b - a, message)
