"""PyTorch's reductions, reorderings, scatters, products and losses."""

import torch
from effort import LONG
from torch.nn import functional

from table.harness import Table, distinct, f32, ints, normal, op

case = Table()
X, TIES = normal("n", "k"), ints(-2, 3, 4, 7, dtype=f32)

case("any.numbers", [ints(0, 2, "n", 2)], op("any"), lambda x: x.any(-1, True))
case("all.numbers", [ints(0, 2, 2, "k")], op("all", 0), lambda x: x.all(0, True))
case("std.symbolic", [X], op("std", 0), lambda x: x.std(0, keepdim=True))
case("var.sample", [X], op("var"), lambda x: x.var(-1, keepdim=True), grad=LONG)
case("prod.zeros", [TIES], op("prod", 0), lambda x: x.prod(0, True))
case("cumprod.zeros", [TIES], op("cumprod"), lambda x: x.cumprod(-1))
case(
    "topk.smallest",
    [normal(7, 3)],
    op("topk", 2, 0, False),
    lambda x: x.topk(2, 0, False),
    grad=LONG,
)

case("flip.symbolic", [X], op("flip", (0, 1)), lambda x: x.flip(0, 1))
case("roll.mixed", [normal("n", 5)], op("roll", (-4, 7), (0, 1)), lambda x: x.roll((-4, 7), (0, 1)))
case("tril.symbolic", [X], op("tril", -1), lambda x: x.tril(-1), grad=LONG)
case("triu.batch", [normal(2, 3, 5)], op("triu", 1), lambda x: x.triu(1), grad=LONG)
case(
    "expand.kept",
    [normal("n", 1)],
    op("expand", [2, -1, 3]),
    lambda x: x.expand(2, -1, 3),
    grad=LONG,
)
case("repeat.new_axis", [X], op("repeat", [2, 1, 3]), lambda x: x.repeat(2, 1, 3))
case("slice.stepped", [X], op("slice", 1, 1, 9, 2), lambda x: x[:, 1:9:2], grad=LONG)
for name, mode in [
    ("reflection", "reflect"),
    ("replication", "replicate"),
    ("circular", "circular"),
]:
    case(
        f"{name}_pad.symbolic",
        [normal(2, 3, "k")],
        op(f"{name}_pad", [0, 0, 2, 0, 1, 4]),
        lambda x, mode=mode: functional.pad(x, [1, 4, 2, 0], mode),
        grad=LONG or name == "reflection",
    )

case(
    "index_fill.repeats",
    [normal(3, "k"), normal(), ints(-5, 5, 4)],
    op("index_fill", axis=1),
    lambda x, value, indices: x.index_fill(1, indices % x.shape[1], value),
    grad=LONG,
)
case(
    "index_copy.cache",
    [normal(2, 9, "k"), normal(2, 3, "k"), distinct(9, 3)],
    op("index_copy", axis=1),
    lambda x, source, indices: x.index_copy(1, indices, source),
)
case(
    "scatter_reduce.amax_ties",
    [TIES, ints(-2, 3, 4, 9, dtype=f32), ints(0, 7, 4, 9)],
    op("scatter_reduce", "amax"),
    lambda x, updates, indices: x.scatter_reduce(1, indices, updates, "amax"),
)
case(
    "embedding.padding",
    [ints(0, 4, "n", 2), normal(4, 5)],
    op("embedding", padding_idx=-2),
    lambda ids, weight: functional.embedding(ids, weight, padding_idx=-2),
    grad=LONG,
)

A, B = normal(3, 5), normal(5, 7)
case("mm.f32", [A, B], op("mm"), torch.mm, grad=LONG)
case("bmm.f32", [normal(2, 3, 5), normal(2, 5, 7)], op("bmm"), torch.bmm, grad=LONG)
case(
    "addmm.scaled",
    [normal(7), A, B],
    op("addmm", beta=0.5, alpha=2),
    lambda *xs: torch.addmm(*xs, beta=0.5, alpha=2),
    grad=LONG,
)
case("linear.bias", [normal("n", 7), B, normal(5)], op("linear"), functional.linear, grad=LONG)
case(
    "l1_loss.sum",
    [A, A],
    op("l1_loss", "sum"),
    lambda a, b: functional.l1_loss(a, b, reduction="sum"),
    grad=LONG,
)
case("mse_loss.symbolic", [X, X], op("mse_loss"), functional.mse_loss, grad=LONG)
