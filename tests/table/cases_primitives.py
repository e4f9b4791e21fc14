"""Primitives that other ops are written in, with their combiners and accumulators."""

import torch

from opweave.dialect import ops
from opweave.dialect.core.combiners import Combiner
from opweave.dtypes import DType
from table.harness import Table, f16, given, i8, i64, ints, normal, uniform

case = Table()
X, PLACES = normal("n", "k"), given([2, 0, 2, 2, 1], i64)


def _recurrence(x, decay):
    states = [x[:, 0]]
    for i in range(1, x.shape[1]):
        states.append(x[:, i] + decay[:, i] * states[-1])
    return torch.stack(states, 1)


case(
    "cumulative.max",
    [X],
    lambda x: ops.cumulative(x, Combiner.MAX, 0),
    lambda x: x.cummax(0).values,
)
case(
    "cumulative.exclusive_product",
    [uniform(0.5, 1.5, 3, "k")],
    lambda x: ops.cumulative(x, Combiner.MUL, 1, True, True),
    lambda x: x.flip(1).cumprod(1).flip(1) / x,
)
case(
    "cumulative.xor",
    [ints(0, 2, "n", "k")],
    lambda x: ops.cumulative(x, Combiner.XOR),
    lambda x: x.cumsum(1) % 2,
)
case("recurrence.forward", [X, uniform(-1, 1, "n", "k")], ops.recurrence, _recurrence)
case(
    "recurrence.reverse",
    [normal(5, 19), uniform(-1, 1, 5, 19)],
    lambda x, decay: ops.recurrence(x, decay, 0, True),
    lambda x, decay: _recurrence(x.flip(0).T, decay.flip(0).T).T.flip(0),
)
for combiner, name in {Combiner.MIN: "amin", Combiner.MUL: "prod"}.items():
    case(
        f"put.{name}",
        [normal(4), normal(5), PLACES],
        lambda x, new, at, combiner=combiner: ops.put(x, new, [at], True, combiner=combiner),
        lambda x, new, at, name=name: x.scatter_reduce(0, at, new, name),
        grad=name != "prod",
    )
case(
    "contract.f16_into_f32",
    [normal("n", 40, dtype=f16), normal(40, 3)],
    lambda a, b: ops.contract(a, b, "mk,kn->mn", DType.float32),
    lambda a, b: a.to(b.dtype) @ b,
)
case(
    "contract.i8_into_i32",
    [ints(-128, 128, "n", 40, dtype=i8), ints(-128, 128, 19, 40, dtype=i8)],
    lambda a, b: ops.contract(a, b, "mk,nk->mn", DType.int32),
    lambda a, b: a.int() @ b.int().T,
)
