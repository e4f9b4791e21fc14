"""Views, shape changes, slicing, gathers and scatters."""

import torch
from numpy import s_
from torch.nn import functional

from opweave.dsl import ops
from table import references
from table.harness import Table, bools, distinct, f32, given, i32, i64, ints, normal, op, shared

case = Table()
X = normal(3, 5, 19)

case(
    "as_interleaved_complex.pairs",
    [normal(3, 38)],
    op("as_interleaved_complex"),
    lambda x: x.reshape(3, 19, 2),
)
for variant, spec, kwargs in [
    ("lower_triangle", normal(19, 19), dict(num_upper=0)),
    ("band_batched", X, dict(num_lower=1, num_upper=3)),
    ("exclude", normal(19, 7), dict(num_lower=2, num_upper=0, exclude=True)),
    ("minus_one_i32", ints(1, 99, 5, 19, dtype=i32), dict(num_lower=0, num_upper=-1)),
]:
    case(
        f"band_part.{variant}",
        [spec],
        op("band_part", **kwargs),
        lambda x, kw=kwargs: references.band_part(x, **kw),
    )
case(
    "broadcast_to.new_and_unit_dims",
    [normal(5, 1)],
    op("broadcast_to", [3, 5, 19]),
    lambda x: x.expand(3, 5, 19),
)
case("broadcast_to.rank0", [normal()], op("broadcast_to", [3, 19]), lambda x: x.expand(3, 19))
case(
    "broadcast_to.symbolic",
    [normal(1, 7), bools("n", 7)],
    lambda x, y: ops.broadcast_to(x, y.shape),
    lambda x, y: x.expand(y.shape),
)
case(
    "broadcast_to.tensor_shape",
    [normal(1, 19), shared(given([5, 19], i64))],
    op("broadcast_to", out_dims=[5, 19]),
    lambda x, s: x.expand(*s.tolist()),
)
case(
    "concat.default_axis",
    [normal(2, 19), normal(5, 19)],
    lambda *xs: ops.concat(xs),
    lambda *xs: torch.cat(xs),
)
case(
    "concat.negative_axis",
    [normal(3, 19), normal(3, 1), normal(3, 7)],
    lambda *xs: ops.concat(xs, axis=-1),
    lambda *xs: torch.cat(xs, -1),
)
case(
    "concat.repeated_operand", [X], lambda x: ops.concat([x, x], 1), lambda x: torch.cat([x, x], 1)
)
case(
    "concat.symbolic",
    [normal("n", 3), normal("k", 3)],
    lambda *xs: ops.concat(xs),
    lambda *xs: torch.cat(xs),
)
case(
    "stack.default_axis",
    [normal(3, 19)] * 2,
    lambda *xs: ops.stack(xs),
    lambda *xs: torch.stack(xs),
)
case(
    "stack.negative_axis",
    [normal(3, 19)] * 3,
    lambda *xs: ops.stack(xs, axis=-1),
    lambda *xs: torch.stack(xs, -1),
)
case("chunk.default_axis", [normal(9, 19)], op("chunk", 3), lambda x: x.chunk(3))
case("chunk.negative_axis", [normal(3, 38)], op("chunk", 2, axis=-1), lambda x: x.chunk(2, -1))
case("split.default_axis", [normal(19, 3)], op("split", [1, 11, 7]), lambda x: x.split([1, 11, 7]))
case("split.unused_piece", [X], lambda x: ops.split(x, [2, 17], axis=-1)[1], lambda x: x[..., 2:])
case("flatten.all", [X], op("flatten"), torch.flatten)
case("flatten.middle", [normal(2, 3, 5, 19)], op("flatten", 1, -2), lambda x: x.flatten(1, -2))
case("flatten.rank0", [normal()], op("flatten"), torch.flatten)
case(
    "pad.first_dim_first",
    [normal(3, 19)],
    op("pad", [1, 2, 0, 5]),
    lambda x: functional.pad(x, [0, 5, 1, 2]),
)
case(
    "pad.value",
    [X],
    op("pad", [0, 1, 2, 0, 3, 3], value=-1.5),
    lambda x: functional.pad(x, [3, 3, 2, 0, 0, 1], value=-1.5),
)
case(
    "pad.i32",
    [ints(0, 9, 19, dtype=i32)],
    op("pad", [2, 1], value=-7),
    lambda x: functional.pad(x, [2, 1], value=-7),
)
case("permute.cycle", [X], op("permute", [2, 0, 1]), lambda x: x.permute(2, 0, 1))
case(
    "permute.negative_dims",
    [normal(2, 3, 5, 19)],
    op("permute", [1, -1, 0, -2]),
    lambda x: x.permute(1, 3, 0, 2),
)
case("transpose.matrix", [normal(19, 37)], op("transpose", 0, 1), lambda x: x.T)
case("transpose.negative_axes", [X], op("transpose", -1, -3), lambda x: x.transpose(0, 2))
case("rebind.static", [X], op("rebind", [3, 5, 19], "shape changed"), lambda x: x)
case(
    "rebind.algebraic",
    [normal("n"), normal("k")],
    lambda x, y: ops.rebind(ops.concat([x, y]), ["total"]),
    lambda x, y: torch.cat([x, y]),
)
case("reshape.inferred_dim", [X], op("reshape", [19, -1]), lambda x: x.reshape(19, -1))
case(
    "reshape.after_transpose",
    [X],
    lambda x: ops.reshape(ops.transpose(x, 0, 2), [5, 57]),
    lambda x: x.transpose(0, 2).reshape(5, 57),
)
case(
    "reshape.symbolic",
    [normal("n", "k", 6)],
    lambda x: ops.reshape(x, [x.shape[0], -1, 2]),
    lambda x: x.reshape(len(x), -1, 2),
)
case("squeeze.negative_axis", [normal(1, 19, 1)], op("squeeze", -1), lambda x: x.squeeze(-1))
case("squeeze.to_rank0", [normal(1)], op("squeeze", 0), lambda x: x.squeeze(0))
case("unsqueeze.middle", [X], op("unsqueeze", 1), lambda x: x.unsqueeze(1))
case("unsqueeze.negative_axis", [X], op("unsqueeze", -1), lambda x: x.unsqueeze(-1))
case("tile.every_dim", [normal(3, 19)], op("tile", [2, 3]), lambda x: x.tile(2, 3))
case("tile.i64", [ints(0, 99, 3, 1, 5)], op("tile", [1, 19, 2]), lambda x: x.tile(1, 19, 2))
case(
    "repeat_interleave.flattens",
    [normal(3, 7)],
    op("repeat_interleave", 3),
    lambda x: x.repeat_interleave(3),
)
case(
    "repeat_interleave.axis",
    [X],
    op("repeat_interleave", 2, axis=-2),
    lambda x: x.repeat_interleave(2, -2),
)
case(
    "repeat_interleave.tensor_repeats",
    [normal(5, 19), shared(given([2, 0, 1, 3, 1], i64))],
    op("repeat_interleave", axis=0, out_dim=7),
    lambda x, r: x.repeat_interleave(r, 0),
)

for variant, indices in [
    ("ranges", s_[1:3, :, 2:17]),
    ("steps", s_[::2, 1::3, 1:18:5]),
    ("negative_bounds", s_[-2:, :-1, -18:-3:2]),
    ("ints_drop_dims", s_[-1, 2]),
    ("ellipsis_and_none", s_[None, ..., 3, None]),
]:
    case(f"slice_tensor.{variant}", [X], op("slice_tensor", indices), lambda x, i=indices: x[i])
case(
    "slice_tensor.negative_step",
    [normal(3, 19)],
    op("slice_tensor", [slice(None), (slice(17, 2, -3), 5)]),
    lambda x: x[:, [17, 14, 11, 8, 5]],
)
case(
    "slice_tensor.runtime_index",
    [X, given(-2, i64)],
    lambda x, i: ops.slice_tensor(x, [slice(None), i]),
    lambda x, i: x[:, int(i)],
)
case(
    "slice_tensor.runtime_bounds",
    [normal(37, 3), given(5, i64)],
    lambda x, i: ops.slice_tensor(x, [(slice(i, i + 19), 19)]),
    lambda x, i: x[i : i + 19],
)
case("slice_tensor.symbolic", [normal("n", 7)], lambda x: x[1:, ::2], lambda x: x[1:, ::2])

for variant, inputs, axis in [
    ("repeated_rows", [normal(7, 19), ints(0, 7, 21)], 0),
    ("matrix_of_indices", [X, ints(0, 5, 2, 7, dtype=i32)], 1),
    ("negative_indices", [X, ints(-19, 19, 23)], -1),
    ("rank0_index", [X, given(3, i64)], 1),
    ("symbolic", [normal(7, 19), ints(0, 7, "n")], 0),
]:
    case(
        f"gather.{variant}",
        inputs,
        op("gather", axis=axis),
        lambda x, i, axis=axis: references.gather(x, i, axis),
    )
for variant, inputs, batch_dims in [
    ("repeated_elements", [X, ints(0, 3, 37, 3)], 0),
    ("slices", [X, ints(0, 3, 2, 7, 2, dtype=i32)], 0),
    ("negative_indices", [X, ints(-3, 3, 7, 2)], 0),
    ("batch_dims1", [X, ints(0, 5, 3, 7, 1)], 1),
    ("batch_dims2", [X, ints(0, 19, 3, 5, 1)], 2),
]:
    case(
        f"gather_nd.{variant}",
        inputs,
        op("gather_nd", batch_dims=batch_dims),
        lambda x, i, b=batch_dims: references.gather_nd(x, i, b),
    )

case(
    "scatter.default_axis",
    [normal(3, 19), normal(3, 7), distinct(19, 3, 7)],
    op("scatter"),
    references.scatter,
)
case(
    "scatter.axis0_i32_indices",
    [normal(7, 19), normal(3, 19), distinct(7, 3, 19, axis=0, dtype=i32)],
    op("scatter", axis=0),
    lambda *xs: references.scatter(*xs, 0),
)
case(
    "scatter.negative_indices",
    [normal(19), normal(3), given([-1, 4, -19], i64)],
    op("scatter"),
    references.scatter,
)
case(
    "scatter.fewer_rows",
    [normal(5, 19), normal(2, 7), distinct(19, 2, 7)],
    op("scatter", axis=1),
    references.scatter,
)
case(
    "scatter_nd.rows",
    [normal(7, 19), normal(3, 19), distinct(7, 3, 1, axis=0)],
    op("scatter_nd"),
    references.scatter_nd,
)
case(
    "scatter_nd.elements",
    [normal(19, 19), normal(17), distinct(19, 17, 2, axis=0, dtype=i32)],
    op("scatter_nd"),
    references.scatter_nd,
)
case(
    "scatter_nd.negative_indices",
    [X, normal(2, 19), given([[-1, 0], [1, -2]], i64)],
    op("scatter_nd"),
    references.scatter_nd,
)
case(
    "scatter_nd.batch_dims1",
    [X, normal(3, 2, 19), distinct(5, 3, 2, 1, axis=1)],
    op("scatter_nd", batch_dims=1),
    lambda *xs: references.scatter_nd(*xs, 1),
)
MASK = shared(given([j % 3 == 1 for j in range(19)], bool))
case(
    "masked_scatter.exact_count",
    [normal(19), MASK, normal(6)],
    op("masked_scatter", out_dim="exact"),
    torch.masked_scatter,
)
case(
    "masked_scatter.broadcast_mask",
    [normal(3, 19), MASK, normal(2, 9)],
    op("masked_scatter", out_dim="spread"),
    torch.masked_scatter,
)
case(
    "masked_scatter.spare_updates",
    [normal(3, 19), shared(bools(3, 19)), normal(57)],
    op("masked_scatter", out_dim="spare"),
    torch.masked_scatter,
)
case(
    "nonzero.f32",
    [ints(-1, 2, 3, 5, 19, dtype=f32)],
    op("nonzero", "nnz_f32"),
    torch.nonzero,
    grad=False,
    dynamic=True,
)
case("nonzero.bool", [bools(37)], op("nonzero", "nnz_bool"), torch.nonzero, dynamic=True)
case(
    "nonzero.then_gather_nd",
    [normal(3, 19)],
    lambda x: ops.gather_nd(x, ops.nonzero(x > 0, "positives")),
    lambda x: x[x > 0],
    dynamic=True,
)

for variant, inputs, axis in [
    ("repeated_indices", [normal(3, 7), normal(3, 19), ints(0, 7, 3, 19)], -1),
    ("negative_indices", [normal(5, 19), normal(7, 11), ints(-5, 5, 7, 11, dtype=i32)], 0),
    ("i32", [ints(-9, 9, 7, dtype=i32), ints(-9, 9, 37, dtype=i32), ints(0, 7, 37)], 0),
    ("symbolic", [normal("k", 3), normal("n", 3), ints(0, 5, "n", 3)], 0),
]:
    case(
        f"scatter_add.{variant}",
        inputs,
        op("scatter_add", axis=axis),
        lambda x, updates, i, axis=axis: x.scatter_add(axis, i.long() % x.shape[axis], updates),
    )
for variant, inputs, axis in [
    ("repeated_indices", [X, ints(0, 19, 3, 5, 23)], -1),
    ("negative_indices", [X, ints(-5, 5, 3, 2, 19, dtype=i32)], 1),
    ("broadcast", [normal(1, 5, 19), ints(0, 5, 3, 7, 1)], 1),
    ("symbolic", [normal("n", "k"), ints(0, 5, "n", 2)], 1),
]:
    case(
        f"take_along_axis.{variant}",
        inputs,
        op("take_along_axis", axis=axis),
        lambda x, i, axis=axis: x.take_along_dim(i.long() % x.shape[axis], axis),
    )
case(
    "slice_scatter.strided",
    [X, normal(3, 2, 19)],
    op("slice_scatter", [slice(None), slice(1, 5, 2)]),
    lambda x, y: x.slice_scatter(y, 1, 1, 5, 2),
)
