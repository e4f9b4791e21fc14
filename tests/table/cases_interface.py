"""Custom kernels, and MAX's types and helpers, each at work in a graph on the tested device."""

import torch

from opweave import dsl
from opweave.dsl import DeviceRef, TensorType, ops
from table.harness import Table, mutable, normal

case = Table()
X = normal(3, 19)


@dsl.register_kernel("table.polynomial")
def polynomial(at, x, *coefficients):
    return sum((c[at] * x[at] ** i for i, c in enumerate(coefficients)), x[at] * x[at])


@dsl.register_kernel("table.distances")
def distances(at, a, b):
    return ops.sum_over(a.shape[1], lambda k: abs(a[at[0], k] - b[at[1], k]))


@dsl.register_kernel("table.blur")
def blur(at, x):
    i, j = at
    return x.get(i, j - 1) + x[at] + x.get(i, j + 1)


for variant, count in [("one_operand", 1), ("two_operands", 2), ("three_operands", 3)]:
    case(
        f"custom.{variant}",
        [X] * count,
        lambda *xs: ops.custom("table.polynomial", None, xs, [xs[0].type]),
        lambda x, a=0, b=0: x * x + a + b * x,
        grad=False,
    )
case(
    "custom.own_shape",
    [normal("n", 5), normal(7, 5)],
    lambda a, b: ops.custom("table.distances", None, [a, b], [a.type.with_shape([a.shape[0], 7])]),
    lambda a, b: (a[:, None] - b).abs().sum(-1),
    grad=False,
)
case(
    "inplace_custom.stencil",
    [mutable(X)],
    lambda x: ops.inplace_custom("table.blur", None, [x]),
    lambda x: torch.nn.functional.pad(x, [1, 1]).unfold(1, 3, 1).sum(-1),
    grad=False,
)


def through_device_refs(x):
    own = (DeviceRef.GPU if x.device.is_gpu() else DeviceRef.CPU)(x.device.id)
    assert own == DeviceRef(x.device.device_type, x.device.id) and own.is_cpu() != own.is_gpu()
    again = DeviceRef.from_mlir(DeviceRef.from_device(own.to_device()).to_mlir())
    return ops.transfer_to(ops.transfer_to(x + 1, DeviceRef.CPU()) * 2, again) - x


def through_types(x):
    described = TensorType.from_mlir(TensorType(x.dtype, x.shape, x.device).to_mlir())
    assert described == x.type
    ops.buffer_store(buffer := ops.buffer_create(described.as_buffer()), x + 1)
    return ops.buffer_load(buffer)


def on_one_device(x):
    ops.assert_same_device(x, doubled=(y := x * 2))
    return y


def printed(x):
    ops.print(y := x * 2, "doubled")
    return y + 1


case("DeviceRef.round_trip", [X], through_device_refs, lambda x: x + 2, grad=False)
case("TensorType.round_trip", [X], through_types, lambda x: x + 1, grad=False)
case("assert_same_device.same", [X], on_one_device, lambda x: x * 2, grad=False)
case("print.between_ops", [normal(2)], printed, lambda x: x * 2 + 1, grad=False)
