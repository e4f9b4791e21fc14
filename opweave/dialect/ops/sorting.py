"""Sorting."""

from opweave.dialect import promotion
from opweave.dialect.definition import primitive
from opweave.dialect.types import TensorType
from opweave.dialect.value import Value
from opweave.dtypes import DType
from opweave.errors import ShapeError

__all__ = ["sort_order"]


@primitive()
def sort_order(keys: Value) -> TensorType:
    """The positions that sort i64 `keys` along the last axis, ascending and stably."""
    promotion.check_dtype(keys, [DType.int64], "the keys")
    if not keys.rank:
        raise ShapeError("cannot sort a tensor of rank 0")
    return keys.tensor_type


sort_order.batch(lambda op, keys: sort_order(keys))
