"""Transfers and collectives. The second device is cpu:1, so beside a GPU data really moves."""

import torch

from opweave.dsl import DeviceRef, ops
from table.harness import Table, f16, i8, ints, normal

case = Table()

OTHER, THIRD = DeviceRef.CPU(1), DeviceRef.CPU(2)


def spread(collective, **options):
    """Puts each argument on a device of its own, and brings the results back."""

    def build(*xs):
        devices = [xs[0].device, OTHER, THIRD][: len(xs)]
        results = collective([*map(ops.transfer_to, xs, devices)], devices, **options)
        assert [y.device for y in results] == devices
        return [ops.transfer_to(y * (i + 1), devices[0]) for i, y in enumerate(results)]

    return build


def scaled(results):
    return [y * (i + 1) for i, y in enumerate(results)]


def broadcast(x):
    there, here = ops.distributed_broadcast(x, [OTHER, x.device])
    return ops.transfer_to(ops.sin(there), x.device) * here


def shard(a, b):
    return [y.to(a.device) for y in ops.shard_and_stack([a, b], [OTHER, a.device], axis=-1)]


case(
    "allreduce.symbolic",
    [normal("n", 3), normal("n", 3)],
    spread(ops.allreduce.sum),
    lambda a, b: scaled([a + b] * 2),
)
case(
    "allreduce.f16",
    [normal(5, dtype=f16)] * 3,
    spread(ops.allreduce),
    lambda a, b, c: scaled([a + b + c] * 3),
    grad=False,
)
case(
    "allreduce.wraps",
    [ints(-128, 128, 33, dtype=i8)] * 2,
    spread(ops.allreduce),
    lambda a, b: scaled([a + b] * 2),
)
case(
    "reducescatter.ragged",
    [normal(2, "n")] * 3,
    spread(ops.reducescatter.sum),
    lambda a, b, c: scaled((a + b + c).tensor_split(3, -1)),
)
case(
    "allgather.uneven",
    [normal(2, 3), normal(2, 5)],
    spread(ops.allgather, axis=1),
    lambda a, b: scaled([torch.cat([a, b], 1)] * 2),
)
case("distributed_broadcast.root_second", [normal(3, 5)], broadcast, lambda x: x.sin() * x)
case(
    "shard_and_stack.last_axis",
    [normal(3, 10), normal(3, 10)],
    shard,
    lambda a, b: torch.stack([a, b]).chunk(2, -1),
)
case(
    "transfer_to.there_and_back",
    [normal(3, 5), normal(5, 4)],
    lambda x, w: ops.tanh(x.to(OTHER) @ w.to(OTHER)).to(x.device) + x @ w,
    lambda x, w: (x @ w).tanh() + x @ w,
)
