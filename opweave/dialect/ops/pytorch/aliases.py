"""PyTorch's names for ops that have another one here."""

import builtins
from typing import Any

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import normalize_axis
from opweave.dialect.ops.indexing.subscripts import index
from opweave.dialect.ops.math.arithmetic import mod as remainder
from opweave.dialect.ops.math.arithmetic import negate as neg
from opweave.dialect.ops.math.formulas import clamp as clip
from opweave.dialect.ops.math.logic import equal as eq
from opweave.dialect.ops.math.logic import greater as gt
from opweave.dialect.ops.math.logic import greater_equal as ge
from opweave.dialect.ops.math.logic import is_inf as isinf
from opweave.dialect.ops.math.logic import is_nan as isnan
from opweave.dialect.ops.math.logic import not_equal as ne
from opweave.dialect.ops.nn.convolutions import conv2d_transpose as conv_transpose2d
from opweave.dialect.ops.nn.normalization import logsoftmax as log_softmax
from opweave.dialect.ops.nn.randomness import random_uniform as rand
from opweave.dialect.ops.shape.joining import concat as cat
from opweave.dialect.ops.shape.views import reshape as view

__all__ = [
    "cat", "clip", "conv_transpose2d", "eq", "ge", "gt", "isinf", "isnan", "log_softmax", "ne",
    "neg", "rand", "remainder", "slice", "view",
]  # fmt: skip


@wrapper
def slice(x: Any, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    """`x[start:end:step]` along `axis`."""
    x = promotion.as_value(x)
    whole = [builtins.slice(None)] * normalize_axis(axis, x.rank)
    return index(x, (*whole, builtins.slice(start, end, step)))
