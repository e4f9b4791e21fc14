"""Unary, binary and comparison ops, dtype promotion, casts and creation ops."""

import numpy as np
import torch
from torch.nn import functional

from opweave import dsl
from opweave.dsl import ops
from table.harness import (
    Table,
    bools,
    f16,
    f32,
    f64,
    given,
    i8,
    i16,
    i32,
    i64,
    inf,
    ints,
    nan,
    normal,
    op,
    shared,
    u8,
    uniform,
)

case = Table()
X = normal(3, 19)

for name, ref, lo, hi in [
    ("abs", torch.abs, -3, 3),
    ("acos", torch.acos, -0.95, 0.95),
    ("atanh", torch.atanh, -0.95, 0.95),
    ("cos", torch.cos, -7, 7),
    ("erf", torch.erf, -3, 3),
    ("erfc", torch.erfc, -3, 3),
    ("exp", torch.exp, -5, 5),
    ("expm1", torch.expm1, -5, 5),
    ("floor", torch.floor, -9, 9),
    ("gelu", functional.gelu, -4, 4),
    ("log", torch.log, 0.05, 9),
    ("log1p", torch.log1p, -0.9, 9),
    ("negate", torch.neg, -3, 3),
    ("relu", torch.relu, -3, 3),
    ("round", torch.round, -9, 9),
    ("rsqrt", torch.rsqrt, 0.05, 9),
    ("sigmoid", torch.sigmoid, -6, 6),
    ("sign", torch.sign, -3, 3),
    ("silu", functional.silu, -6, 6),
    ("sin", torch.sin, -7, 7),
    ("sqrt", torch.sqrt, 0.05, 9),
    ("tanh", torch.tanh, -4, 4),
    ("trunc", torch.trunc, -9, 9),
]:
    case(f"{name}.f32", [uniform(lo, hi, 3, 19)], op(name), ref)
    if name in ("cos", "erf", "exp", "log", "sqrt", "tanh"):
        case(f"{name}.f64", [uniform(lo, hi, 37, dtype=f64)], op(name), ref)

SPECIAL = given([0.0, -0.0, 1.5, inf, -inf, nan, -3e38] * 3)
case("abs.i32", [ints(-99, 99, 37, dtype=i32)], op("abs"), torch.abs)
case("abs.at_zero", [ints(-1, 2, 37, dtype=f32)], op("abs"), torch.abs)
case("negate.i64", [ints(-(2**62), 2**62, 37)], op("negate"), torch.neg)
case("relu.i32", [ints(-9, 9, 37, dtype=i32)], op("relu"), torch.relu)
case("relu.at_zero", [ints(-1, 2, 37, dtype=f32)], op("relu"), torch.relu)
case("round.half_to_even", [given(np.arange(-9, 10) + 0.5)], op("round"), torch.round)
case(
    "floor.inside_product",
    [normal(37, scale=4)],
    lambda x: x * ops.floor(x),
    lambda x: x * x.floor(),
)
case("log1p.tiny", [uniform(1e-9, 1e-7, 37)], op("log1p"), torch.log1p, relative=True)
case("exp.rank0", [normal()], op("exp"), torch.exp)
case("sigmoid.f16", [normal(37, dtype=f16)], op("sigmoid"), torch.sigmoid)
case(
    "gelu.tanh",
    [normal(3, 19, scale=2)],
    op("gelu", approximate="tanh"),
    lambda x: functional.gelu(x, approximate="tanh"),
)
case(
    "gelu.quick",
    [normal(3, 19, scale=2)],
    op("gelu", approximate="quick"),
    lambda x: x * torch.sigmoid(1.702 * x),
)
case("is_nan.special", [SPECIAL], op("is_nan"), torch.isnan, grad=False)
case("is_inf.special", [SPECIAL], op("is_inf"), torch.isinf, grad=False)
case("logical_not.bool", [bools(3, 19)], op("logical_not"), torch.logical_not)

for name, ref in [
    ("add", torch.add),
    ("sub", torch.sub),
    ("mul", torch.mul),
    ("max", torch.maximum),
    ("min", torch.minimum),
]:
    case(f"{name}.broadcast", [normal(3, 1, 19), normal(5, 1)], op(name), ref)
    case(f"{name}.i64", [ints(-(2**31), 2**31, 3, 19), ints(-(2**31), 2**31, 19)], op(name), ref)
for name, ref in [("max", torch.maximum), ("min", torch.minimum)]:
    case(f"{name}.elementwise_ties", [ints(0, 3, 37, dtype=f32)] * 2, op(name), ref)
case("max.scalar", [X], op("max", 0.25), lambda x: x.clamp(min=0.25))
case("add.rank0", [X, normal()], op("add"), torch.add)
case("add.scalar_keeps_f16", [normal(37, dtype=f16)], op("add", 1.5), lambda x: x + 1.5)
case("add.scalar_keeps_i32", [ints(-9, 9, 37, dtype=i32)], op("add", 7), lambda x: x + 7)
case("add.u8_wraps", [ints(100, 256, 37, dtype=u8)] * 2, op("add"), torch.add)
case(
    "add.promote_i32_i64",
    [ints(-9, 9, 37, dtype=i32), ints(2**40, 2**41, 37)],
    op("add"),
    torch.add,
)
case("add.promote_f32_f64", [X, normal(19, dtype=f64)], op("add"), torch.add)
case("add.promote_rank0_f64", [X, normal(dtype=f64)], op("add"), lambda x, y: x.double() + y)
case(
    "add.promote_u8_i16",
    [ints(0, 256, 37, dtype=u8), ints(-999, 999, 37, dtype=i16)],
    op("add"),
    torch.add,
)
case("add.symbolic", [normal("n", 1), normal("k")], op("add"), torch.add)
case("sub.scalar_lhs", [X], lambda x: ops.sub(2, x), lambda x: 2 - x)
case("mul.promote_bool_f32", [bools(19), X], op("mul"), torch.mul)
case("mul.promote_i16_f32", [ints(-99, 99, 19, dtype=i16), X], op("mul"), torch.mul)
case("mul.same_operand", [X], lambda x: ops.mul(x, x), lambda x: x * x)
case("mul.f64_scalar", [normal(37, dtype=f64)], op("mul", 0.1), lambda x: x * 0.1)
case("div.broadcast", [normal(3, 1, 19), uniform(0.5, 3, 5, 1)], op("div"), torch.div)
case("div.scalar_lhs", [uniform(0.5, 3, 37)], lambda x: ops.div(1, x), torch.reciprocal)
case(
    "div.ints_give_f64",
    [ints(-99, 99, 37, dtype=i32), ints(1, 9, 37, dtype=i32)],
    op("div"),
    lambda x, y: x.double() / y,
)

DIVISORS = [3, -3, 7, -7, 2, -5, 1] * 3
case(
    "mod.i32_signs",
    [ints(-50, 50, 3, 21, dtype=i32), given(DIVISORS, i32)],
    op("mod"),
    torch.remainder,
)
case("mod.i64_scalar", [ints(-(2**60), 2**60, 37)], op("mod", 1000003), lambda x: x % 1000003)
case(
    "mod.f32_signs",
    [uniform(-9, 9, 3, 21), given(np.array(DIVISORS) * 0.75)],
    op("mod"),
    torch.remainder,
)
case("pow.broadcast", [uniform(0.3, 3, 3, 19), uniform(-2, 2, 19)], op("pow"), torch.pow)
case("pow.negative_base", [X], op("pow", 3), lambda x: x**3)
case("pow.zero_base", [ints(-1, 2, 37, dtype=f32)], op("pow", 2.0), lambda x: x**2)
case("pow.scalar_base", [X], lambda x: ops.pow(2.0, x), lambda x: 2.0**x)
case("pow.i32", [ints(-5, 6, 37, dtype=i32), ints(0, 9, 37, dtype=i32)], op("pow"), torch.pow)
case(
    "operators.arithmetic",
    [X, uniform(1, 2, 19)],
    lambda x, y: (1 - x) * y / (y + 2) - (-x) ** 2 % y,
    lambda x, y: (1 - x) * y / (y + 2) - (-x) ** 2 % y,
)
case(
    "operators.compare",
    [X, normal(19)],
    lambda x, y: ((x < y) & ~(x <= 0)) | (y > 1),
    lambda x, y: ((x < y) & ~(x <= 0)) | (y > 1),
    grad=False,
)

for name in ("logical_and", "logical_or", "logical_xor"):
    case(f"{name}.broadcast", [bools(3, 19), bools(19)], op(name), getattr(torch, name))
for name, ref in [
    ("equal", torch.eq),
    ("not_equal", torch.ne),
    ("greater", torch.gt),
    ("greater_equal", torch.ge),
]:
    case(
        f"{name}.broadcast",
        [ints(-2, 3, 3, 19, dtype=f32), ints(-2, 3, 3, 1, dtype=f32)],
        op(name),
        ref,
        grad=False,
    )
    case(f"{name}.i64", [ints(2**60, 2**60 + 3, 37)] * 2, op(name), ref)
case("greater.u8", [ints(0, 256, 37, dtype=u8)] * 2, op("greater"), torch.gt)
case("where.broadcast", [bools(3, 1, 19), normal(5, 19), normal(5, 1)], op("where"), torch.where)
case(
    "where.scalar",
    [X],
    lambda x: ops.where(ops.greater(x, 0), x, -1.0),
    lambda x: torch.where(x > 0, x, -1.0),
)
case("where.i64", [bools(37), ints(-9, 9, 37), ints(2**60, 2**61, 37)], op("where"), torch.where)


def cast(variant, spec, name, **kwargs):
    case(
        f"cast.{variant}",
        [spec],
        lambda x: ops.cast(x, getattr(dsl.DType, name)),
        lambda x: x.to(getattr(torch, name)),
        **kwargs,
    )


cast("f32_i32_truncates", normal(37, scale=9), "int32", grad=False)
cast("f32_f64", X, "float64", tol=1e-7)
cast("f64_f32", normal(37, dtype=f64), "float32", tol=1e-7)
cast("f32_f16", X, "float16", tol=1e-3)
cast("i64_f32", ints(-(2**40), 2**40, 37), "float32")
cast("i32_i8_wraps", ints(-999, 999, 37, dtype=i32), "int8")
cast("i8_i64", ints(-128, 128, 37, dtype=i8), "int64")
cast("u8_f32", ints(0, 256, 37, dtype=u8), "float32")
cast("bool_f32", bools(37), "float32")
cast("f32_bool", given([0.0, 0.25, -0.25, 2.0, -0.0] * 5), "bool", grad=False)
cast("i32_bool", ints(-2, 3, 37, dtype=i32), "bool")
case(
    "cast.through_bf16",
    [X],
    lambda x: ops.cast(ops.cast(x, dsl.DType.bfloat16), dsl.DType.float32),
    lambda x: x.bfloat16().float(),
    grad=False,
)

TABLE = np.arange(57, dtype=i64).reshape(3, 19) * 2**40
WEIGHT = np.linspace(-1, 1, 57, dtype=f32).reshape(3, 19)
case(
    "constant.scalar",
    [],
    lambda: ops.constant(0.1, dsl.DType.float64),
    lambda: torch.tensor(0.1, dtype=torch.float64),
)
case(
    "constant.nested_list",
    [],
    lambda: ops.constant([[1, 2, 3], [4, 5, -6]], dsl.DType.int32),
    lambda: torch.tensor([[1, 2, 3], [4, 5, -6]]).int(),
)
case("constant.array", [], lambda: ops.constant(TABLE), lambda: torch.tensor(TABLE))
case(
    "constant.strided_array",
    [normal(19, 3)],
    lambda x: x * ops.constant(WEIGHT.T),
    lambda x: x * torch.tensor(WEIGHT).T,
)
case(
    "constant_external.weight",
    [X],
    lambda x: x * ops.constant_external("w", dsl.TensorType(dsl.DType.float32, [3, 19])),
    lambda x: x * torch.tensor(WEIGHT),
    weights={"w": WEIGHT},
)


def arange(variant, args, name, **kwargs):
    case(
        f"range.{variant}",
        [],
        lambda: ops.range(*args, **kwargs, dtype=getattr(dsl.DType, name)),
        lambda: torch.arange(*args, dtype=getattr(torch, name)),
    )


arange("i64", (0, 37), "int64")
arange("negative_step", (40, -17, -3), "int32")
arange("f32", (-1.0, 3.75, 0.25), "float32")
arange("uneven_with_out_dim", (0, 56, 3), "int64", out_dim=19)
case(
    "range.runtime_stop",
    [shared(given(37, i64))],
    lambda n: ops.range(2, n, 2, out_dim="steps", dtype=dsl.DType.int64),
    lambda n: torch.arange(2, int(n), 2),
)
case("hann_window.periodic", [], lambda: ops.hann_window(37), lambda: torch.hann_window(37))
case(
    "hann_window.symmetric_f64",
    [],
    lambda: ops.hann_window(19, periodic=False, dtype=dsl.DType.float64),
    lambda: torch.hann_window(19, False, dtype=torch.float64),
)
case("hann_window.length1", [], lambda: ops.hann_window(1), lambda: torch.ones(1))
case(
    "shape_to_tensor.static",
    [X],
    lambda x: ops.shape_to_tensor(x.shape),
    lambda x: torch.tensor(x.shape),
    grad=False,
)
case(
    "shape_to_tensor.symbolic",
    [normal("n", 3, "k")],
    lambda x: ops.shape_to_tensor(x.shape),
    lambda x: torch.tensor(x.shape),
    grad=False,
)
case("transfer_to.same_device", [X], lambda x: ops.transfer_to(x, x.device) * 2, lambda x: x * 2)
case("full.f32", [X], lambda x: x * ops.full([3, 1], 2.5, x.dtype), lambda x: x * 2.5)
case(
    "full.bool",
    [],
    lambda: ops.full([3, 19], True, dsl.DType.bool),
    lambda: torch.full([3, 19], True),
)
case("zeros_like.i32", [ints(1, 9, 3, 19, dtype=i32)], op("zeros_like"), torch.zeros_like)
case("zeros_like.symbolic", [normal("n", 3)], op("zeros_like"), torch.zeros_like, grad=False)
case("stop_gradient.one_factor", [X], lambda x: x * ops.stop_gradient(x), lambda x: x * x.detach())

case("erfc.tail", [uniform(3, 9, 37)], op("erfc"), torch.erfc, relative=True)
case("expm1.tiny", [uniform(1e-9, 1e-7, 37)], op("expm1"), torch.expm1, relative=True)
case("sign.i32", [ints(-2, 3, 37, dtype=i32)], op("sign"), torch.sign)
case(
    "floor_divide.i32_signs",
    [ints(-50, 50, 3, 21, dtype=i32), given(DIVISORS, i32)],
    op("floor_divide"),
    torch.floor_divide,
)
case(
    "floor_divide.f32_signs",
    [uniform(-9, 9, 3, 21), given(np.array(DIVISORS) * 0.75)],
    op("floor_divide"),
    lambda x, y: (x / y).floor(),
)

WORDS = ints(-(2**31), 2**31, 3, 19, dtype=i32)
BYTES = ints(0, 256, 37, dtype=u8)
for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    case(f"{name}.broadcast", [WORDS, ints(-(2**62), 2**62, 19)], op(name), getattr(torch, name))
for name in ("bitwise_left_shift", "bitwise_right_shift"):
    case(f"{name}.i32", [WORDS, ints(0, 32, 19, dtype=i32)], op(name), getattr(torch, name))
    case(f"{name}.u8", [BYTES, ints(0, 8, 37, dtype=u8)], op(name), getattr(torch, name))
case("bitwise_not.i32", [WORDS], op("bitwise_not"), torch.bitwise_not)
case("bitwise_not.u8", [BYTES], op("bitwise_not"), torch.bitwise_not)
