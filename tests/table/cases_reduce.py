"""Reductions, scans, sorting, softmax and matrix products."""

import torch

from opweave.dsl import ops
from table import references
from table.harness import Table, distinct, f16, f32, f64, i32, ints, normal, op

case = Table()
X = normal(3, 5, 19)
TIES = ints(0, 3, 5, 37, dtype=f32)

for name, ref in [
    ("sum", torch.sum),
    ("mean", torch.mean),
    ("max", torch.amax),
    ("min", torch.amin),
    ("argmax", torch.argmax),
    ("argmin", torch.argmin),
]:
    grad = not name.startswith("arg")
    case(
        f"{name}.default_axis",
        [X],
        op(name),
        lambda x, ref=ref: ref(x, -1, keepdim=True),
        grad=grad,
    )
    case(
        f"{name}.axis0",
        [normal(19, 3, 17)],
        op(name, axis=0),
        lambda x, ref=ref: ref(x, 0, keepdim=True),
        grad=grad,
    )
    if grad:
        case(
            f"{name}.negative_axis",
            [X],
            op(name, axis=-2),
            lambda x, ref=ref: ref(x, -2, keepdim=True),
        )
    if name not in ("sum", "mean"):
        case(
            f"{name}.ties", [TIES], op(name), lambda x, ref=ref: ref(x, -1, keepdim=True), grad=grad
        )
case(
    "sum.i32_stays_i32",
    [ints(-99, 99, 3, 37, dtype=i32)],
    op("sum"),
    lambda x: x.sum(-1, True, dtype=x.dtype),
)
case("sum.long_f64", [normal(4099, dtype=f64)], op("sum"), lambda x: x.sum(0, True))
case(
    "mean.i32",
    [ints(-99, 99, 19, 5, dtype=i32)],
    op("mean"),
    lambda x: x.double().mean(-1, True).int(),
)
case("mean.symbolic", [normal("n", "k")], op("mean", axis=0), lambda x: x.mean(0, True))
case(
    "max.all_negative_i32", [ints(-99, -1, 3, 19, dtype=i32)], op("max"), lambda x: x.amax(-1, True)
)
case("min.all_positive_i64", [ints(2**60, 2**61, 3, 19)], op("min"), lambda x: x.amin(-1, True))
case("argmax.i32", [distinct(37, 3, 37, dtype=i32)], op("argmax"), lambda x: x.argmax(-1, True))

for variant, spec, kwargs in [
    ("default", X, {}),
    ("exclusive", X, dict(exclusive=True)),
    ("reverse", X, dict(axis=1, reverse=True)),
    ("exclusive_reverse", X, dict(axis=-3, exclusive=True, reverse=True)),
    ("i32", ints(-99, 99, 3, 37, dtype=i32), {}),
    ("symbolic", normal("n", "k"), dict(axis=0, reverse=True)),
]:
    case(
        f"cumsum.{variant}",
        [spec],
        op("cumsum", **kwargs),
        lambda x, kw=kwargs: references.cumsum(x, **kw),
    )

for variant, spec, args in [
    ("last_axis", normal(3, 37), (5,)),
    ("axis0", normal(19, 5), (3, 0)),
    ("whole_axis", normal(3, 19), (19,)),
    ("ties", TIES, (7,)),
    ("i32", distinct(99, 3, 37, dtype=i32), (4,)),
]:
    case(
        f"top_k.{variant}",
        [spec],
        op("top_k", *args),
        lambda x, args=args: references.top_k(x, *args),
    )
case("argsort.ascending", [normal(37)], op("argsort"), torch.argsort, grad=False)
case(
    "argsort.descending",
    [normal(131)],
    op("argsort", ascending=False),
    lambda x: x.argsort(descending=True),
    grad=False,
)
case("argsort.i64", [distinct(999, 37)], op("argsort"), torch.argsort)

for name, ref in [("softmax", torch.softmax), ("logsoftmax", torch.log_softmax)]:
    case(f"{name}.default_axis", [X], op(name), lambda x, ref=ref: ref(x, -1))
    case(f"{name}.axis0", [normal(19, 5)], op(name, axis=0), lambda x, ref=ref: ref(x, 0))
    case(f"{name}.shifted", [normal(3, 37, shift=200)], op(name), lambda x, ref=ref: ref(x, -1))
case("softmax.symbolic", [normal("n", "k")], op("softmax"), lambda x: x.softmax(-1))

for variant, lhs, rhs in [
    ("matrices", normal(19, 37), normal(37, 21)),
    ("tiled", normal(67, 131, scale=0.3), normal(131, 83, scale=0.3)),
    ("batched", normal(3, 5, 19), normal(3, 19, 7)),
    ("batch_by_matrix", normal(3, 5, 19), normal(19, 17)),
    ("broadcast_batches", normal(3, 1, 5, 19), normal(2, 19, 7)),
    ("matrix_vector", normal(5, 19), normal(19)),
    ("vector_matrix", normal(19), normal(19, 5)),
    ("vector_vector", normal(37), normal(37)),
    ("f64", normal(5, 19, dtype=f64), normal(19, 17, dtype=f64)),
    ("f16", normal(5, 19, dtype=f16), normal(19, 17, dtype=f16)),
    ("i32", ints(-99, 99, 5, 19, dtype=i32), ints(-99, 99, 19, 17, dtype=i32)),
    ("symbolic", normal("n", "k"), normal("k", 17)),
]:
    case(f"matmul.{variant}", [lhs, rhs], op("matmul"), torch.matmul)
case(
    "matmul.transposed_rhs",
    [normal(5, 19), normal(17, 19)],
    lambda x, y: x @ ops.transpose(y, 0, 1),
    lambda x, y: x @ y.T,
)
case("outer.f32", [normal(5), normal(19)], op("outer"), torch.outer)
case("outer.i64", [ints(-99, 99, 19), ints(-99, 99, 3)], op("outer"), torch.outer)

case("sum.several_axes", [X], op("sum", axis=(0, -1)), lambda x: x.sum((0, -1), True))
for variant, spec, axis in [
    ("last_axis", X, -1),
    ("several_axes", X, (0, 2)),
    ("symbolic", normal("n", "k"), 0),
]:
    case(
        f"var.{variant}",
        [spec],
        op("var", axis, correction=0),
        lambda x, axis=axis: x.var(axis, correction=0, keepdim=True),
    )
for variant, spec, axis, descending in [
    ("last_axis", X, -1, False),
    ("descending_ties", TIES, -1, True),
    ("axis0_i32", ints(-9, 9, 19, 3, dtype=i32), 0, False),
    ("symbolic", normal("n", "k"), 0, True),
]:
    case(
        f"sort.{variant}",
        [spec],
        op("sort", axis, descending),
        lambda x, axis=axis, d=descending: x.sort(dim=axis, descending=d, stable=True),
    )
