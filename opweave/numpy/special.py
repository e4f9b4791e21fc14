"""The functions of `scipy.special` that models need most."""

import math
from typing import Any

from opweave.dsl import ops
from opweave.numpy.arguments import Axes, as_axes, as_inexact, operand
from opweave.numpy.arrays import ndarray
from opweave.numpy.data_types import cast
from opweave.numpy.eager import run
from opweave.numpy.elementwise import REAL, abs, binary, exp, isfinite, log, sign, unary, where
from opweave.numpy.reductions import max, sum
from opweave.numpy.views import squeeze

__all__ = [
    "digamma", "erf", "erfc", "erfinv", "expit", "gammaln", "i0", "i1", "log_expit", "log_softmax",
    "logit", "logsumexp", "ndtr", "softmax", "xlogy",
]  # fmt: skip

erf, erfc = unary("erf", ops.erf, as_inexact, REAL), unary("erfc", ops.erfc, as_inexact, REAL)
erfinv = unary("erfinv", ops.erfinv, as_inexact, REAL)
gammaln = unary("gammaln", ops.lgamma, as_inexact, REAL)
digamma = unary("digamma", ops.digamma, as_inexact, REAL)
i0, i1 = unary("i0", ops.i0, as_inexact, REAL), unary("i1", ops.i1, as_inexact, REAL)
expit = unary("expit", ops.sigmoid, as_inexact, REAL)
log_expit = unary("log_expit", ops.logsigmoid, as_inexact, REAL)
logit = unary("logit", lambda p: ops.log(p) - ops.log1p(-p), as_inexact, REAL)
ndtr = unary("ndtr", lambda x: ops.erfc(x * -math.sqrt(0.5)) / 2, as_inexact, REAL)
xlogy = binary("xlogy", ops.xlogy, as_inexact, REAL)


def _shift(x: ndarray, axis: Axes) -> ndarray:
    """The largest element, as a constant, where it is finite."""
    peak = run(ops.stop_gradient, max(x.real, axis, keepdims=True, initial=-math.inf))
    return where(isfinite(peak), peak, 0)


def logsumexp(
    a: Any, axis: Axes = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """`log(sum(b * exp(a)))`, which does not overflow."""
    x = cast(a, as_inexact(operand(a).dtype))
    x = x if b is None else where(operand(b) == 0, -math.inf, x)
    terms = exp(x - (shift := _shift(x, axis)))
    total = sum(terms if b is None else b * terms, axis, keepdims=keepdims)
    shift = shift if keepdims else squeeze(shift, as_axes(axis, x.ndim))
    return (log(abs(total)) + shift, sign(total)) if return_sign else log(total) + shift


def softmax(x: Any, axis: Axes = None) -> ndarray:
    """As in SciPy, over all axes unless some are given."""
    x = cast(x, as_inexact(operand(x).dtype))
    terms = exp(x - _shift(x, axis))
    return terms / sum(terms, axis, keepdims=True)


def log_softmax(x: Any, axis: Axes = None) -> ndarray:
    x = cast(x, as_inexact(operand(x).dtype))
    shifted: ndarray = x - _shift(x, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))
