"""PyTorch's functions of each element, and its ways to make a tensor."""

import numpy as np
import torch
from effort import LONG
from torch.nn import functional

from opweave import dsl
from opweave.dsl import ops
from table.harness import Table, bools, f32, given, i32, inf, ints, nan, normal, op, uniform

case = Table()
X, WIDE = normal(19), normal(37, scale=4)
WHOLE = ints(-7, 8, 37, dtype=f32)  # Hits the kinks, where the derivative is a convention.
SPECIAL = given([0.0, -0.0, 1.5, inf, -inf, nan, -3e38])

for name, ref, lo, hi in [
    ("acosh", torch.acosh, 1.1, 9),
    ("asin", torch.asin, -0.95, 0.95),
    ("asinh", torch.asinh, -9, 9),
    ("atan", torch.atan, -4, 4),
    ("cbrt", lambda x: x.sign() * x.abs() ** (1 / 3), -9, 9),
    ("cosh", torch.cosh, -3, 3),
    ("digamma", torch.digamma, 0.2, 12),
    ("erfinv", torch.erfinv, -0.97, 0.97),
    ("exp2", torch.exp2, -5, 5),
    ("frac", torch.frac, -9, 9),
    ("i0", torch.i0, -13, 13),
    ("i1", torch.special.i1, -13, 13),
    ("lgamma", torch.lgamma, -4, 12),
    ("log10", torch.log10, 0.05, 9),
    ("log2", torch.log2, 0.05, 9),
    ("logsigmoid", functional.logsigmoid, -9, 9),
    ("mish", functional.mish, -9, 9),
    ("selu", functional.selu, -4, 4),
    ("sinh", torch.sinh, -3, 3),
    ("softsign", functional.softsign, -4, 4),
    ("tan", torch.tan, 1.8, 4.5),
]:
    case(f"{name}.f32", [uniform(lo, hi, 19)], op(name), ref)

for name, ref, x in [
    ("ceil", torch.ceil, WIDE),
    ("isfinite", torch.isfinite, SPECIAL),
    ("reciprocal", torch.reciprocal, SPECIAL),
    ("relu6", functional.relu6, WIDE),
    ("square", torch.square, X),
]:
    case(f"{name}.f32", [x], op(name), ref, grad=False)

case("polygamma.f32", [WIDE], lambda x: ops.polygamma(2, x), lambda x: torch.polygamma(2, x))
case("celu.f32", [WIDE], op("celu", 1.7), lambda x: functional.celu(x, 1.7), grad=LONG)
case("elu.f32", [WIDE], op("elu", 0.6), lambda x: functional.elu(x, 0.6))
case("hardswish.kinks", [WHOLE], op("hardswish"), functional.hardswish)
case("hardtanh.kinks", [WHOLE], op("hardtanh", -2, 3), lambda x: functional.hardtanh(x, -2, 3))
case("leaky_relu.kink", [WHOLE], op("leaky_relu", 0.2), lambda x: functional.leaky_relu(x, 0.2))
case("softplus.threshold", [WIDE], op("softplus", 2, 5), lambda x: functional.softplus(x, 2, 5))
# PyTorch's own has no second derivative.
case("hardsigmoid.kinks", [WHOLE], op("hardsigmoid"), lambda x: functional.relu6(x + 3) / 6)
case("prelu.channels", [normal(2, 3, 5), normal(3)], op("prelu", axis=1), functional.prelu)
case("glu.symbolic", [normal(6, "k")], op("glu", 0), lambda x: functional.glu(x, 0))
case("geglu.f32", [normal(3, 14)], op("geglu"), lambda x: x[:, :7] * functional.gelu(x[:, 7:]))

case("atan2.f32", [X, X], op("atan2"), torch.atan2)
case("hypot.f32", [X, X], op("hypot"), torch.hypot)
case("copysign.f32", [X, normal(19)], op("copysign"), torch.copysign)
case("bitcast.f32", [X], op("bitcast", dsl.DType.int32), lambda x: x.view(torch.int32), grad=False)
case("fmod.f32", [WIDE, normal(37)], op("fmod"), torch.fmod)
case("xlogy.f32", [X, uniform(0.1, 5, 19)], op("xlogy"), torch.xlogy)
case("ldexp.f32", [X, X], op("ldexp"), lambda x, exponent: x * 2**exponent)
case("lerp.f32", [X, X, X], op("lerp"), torch.lerp)
case("clamp.kinks", [WHOLE], op("clamp", -2, 3), lambda x: x.clamp(-2, 3))
case("clamp.crossed_tensors", [X, X, X], op("clamp"), torch.clamp, grad=LONG)
case("maximum.nan", [SPECIAL, normal(7)], op("maximum"), torch.maximum, grad=False)
case("minimum.nan", [normal(7), SPECIAL], op("minimum"), torch.minimum, grad=False)
case("lt.ties", [ints(0, 3, 19)] * 2, op("lt"), torch.lt)
case("le.ties", [ints(0, 3, 19)] * 2, op("le"), torch.le)
case(
    "bitwise_xor.bool",
    [bools(19)] * 2,
    lambda a, b: ops.bitwise_xor(a, ops.bitwise_not(b)),
    torch.eq,
)
for name in ("addcmul", "addcdiv"):
    case(
        f"{name}.broadcast",
        [normal(3, 1), X, uniform(1, 2, 3, 19)],
        op(name, 0.3),
        lambda *xs, name=name: getattr(torch, name)(*xs, value=0.3),
        grad=LONG,
    )
case(
    "isclose.special",
    [given([1, 1, 1.25, inf, inf, 1, nan, nan]), given([1.25, 2, 1, inf, -inf, inf, nan, 0])],
    op("isclose", rtol=0.21, equal_nan=True),
    lambda a, b: torch.isclose(a, b, rtol=0.21, equal_nan=True),
    grad=False,
)

ROWS = normal("n", 3)
case("zeros.f32", [], lambda: ops.zeros([2, 3]), lambda: torch.zeros(2, 3))
case("empty.f32", [], lambda: ops.empty([2, 3]), lambda: torch.zeros(2, 3))
case("ones.bool", [], lambda: ops.ones([3], dsl.DType.bool), lambda: torch.ones(3, dtype=bool))
case("ones_like.symbolic", [ROWS], op("ones_like"), torch.ones_like, grad=False)
case("empty_like.symbolic", [ROWS], op("empty_like"), torch.zeros_like, grad=False)
case(
    "full_like.traced",
    [ROWS, ints(-9, 9, dtype=i32)],
    op("full_like"),
    lambda x, value: torch.full_like(x, value.item()),
    grad=False,
)
case(
    "arange.dtypes",
    [],
    lambda: (ops.arange(5), ops.arange(9, 2, -3), ops.arange(1, 2.5, np.float32(0.5))),
    lambda: (torch.arange(5), torch.arange(9, 2, -3), torch.arange(1, 2.5, 0.5)),
)
