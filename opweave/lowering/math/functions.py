"""Elementary functions of f32 and f64 as branch-free arithmetic, the same on every back end.

The expansions track rounding errors, so a back end must round each node as written: `fma` fused,
and nothing else contracted or reassociated. No f32 expansion uses a 64-bit type.
"""

from collections.abc import Callable

from opweave.dialect.core.scalar import Scalar
from opweave.lowering.math.error_function import erf, erfc
from opweave.lowering.math.exponential import cosh, exp, exp2, exp_of_nonpositive, expm1, sinh, tanh
from opweave.lowering.math.logarithm import acosh, asinh, atanh, log, log1p, log2, log10
from opweave.lowering.math.power import powf
from opweave.lowering.math.remainder import fmod
from opweave.lowering.math.trigonometry import acos, asin, atan, atan2, cos, sin, tan

__all__ = ["EXPANSIONS"]

EXPANSIONS: dict[str, Callable[..., Scalar]] = {
    "math.exp": exp,
    "math.exp nonpositive": exp_of_nonpositive,
    "math.expm1": expm1,
    "math.exp2": exp2,
    "math.sinh": sinh,
    "math.cosh": cosh,
    "math.tanh": tanh,
    "math.log": log,
    "math.log1p": log1p,
    "math.log2": log2,
    "math.log10": log10,
    "math.asinh": asinh,
    "math.acosh": acosh,
    "math.atanh": atanh,
    "math.erf": erf,
    "math.erfc": erfc,
    "math.sin": sin,
    "math.cos": cos,
    "math.tan": tan,
    "math.asin": asin,
    "math.acos": acos,
    "math.atan": atan,
    "math.atan2": atan2,
    "math.powf": powf,
    "arith.remf": fmod,
}
