"""PyTorch's names for ops that have another one here."""

import builtins
from typing import Any

from opweave.dialect import ops, promotion
from opweave.dialect.definition import wrapper
from opweave.dialect.ops.arithmetic import mod as remainder
from opweave.dialect.ops.arithmetic import negate as neg
from opweave.dialect.ops.convolutions import conv2d_transpose as conv_transpose2d
from opweave.dialect.ops.joining import concat as cat
from opweave.dialect.ops.logic import equal as eq
from opweave.dialect.ops.logic import greater as gt
from opweave.dialect.ops.logic import greater_equal as ge
from opweave.dialect.ops.logic import is_inf as isinf
from opweave.dialect.ops.logic import is_nan as isnan
from opweave.dialect.ops.logic import not_equal as ne
from opweave.dialect.ops.normalization import logsoftmax as log_softmax
from opweave.dialect.ops.pointwise import clamp as clip
from opweave.dialect.ops.randomness import random_uniform as rand
from opweave.dialect.ops.views import reshape as view
from opweave.dialect.parameters import normalize_axis
from opweave.dialect.value import Value

__all__ = [
    "cat", "clip", "conv_transpose2d", "eq", "ge", "gt", "isinf", "isnan", "log_softmax", "ne",
    "neg", "rand", "remainder", "slice", "view",
]  # fmt: skip


@wrapper
def slice(x: Any, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    """`x[start:end:step]` along `axis`."""
    x = promotion.as_value(x)
    whole = [builtins.slice(None)] * normalize_axis(axis, x.rank)
    return ops.index(x, (*whole, builtins.slice(start, end, step)))
