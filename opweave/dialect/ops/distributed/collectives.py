"""Collectives, among the devices of one graph or the ranks of an MPI job.

Each takes and gives a list with a tensor for each device that this process drives. Among devices
they are only transfers and arithmetic. A rank drives one device, so its lists have one tensor.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from opweave.devices import DeviceRef
from opweave.dialect.core import graph, promotion
from opweave.dialect.core.definition import composite, wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import Axis, normalize_axis
from opweave.dialect.core.promotion import moved
from opweave.dialect.ops.distributed.mpi import collective, gather_across_ranks, sum_across_ranks
from opweave.dialect.ops.math.arithmetic import add, convert, widen
from opweave.dialect.ops.shape.checks import require
from opweave.dialect.ops.shape.joining import concat, offsets_of, stack
from opweave.dialect.ops.shape.slicing import narrow
from opweave.dtypes import NUMBERS
from opweave.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from opweave.runtime.mpi import World

__all__ = ["allgather", "allreduce", "distributed_broadcast", "reducescatter", "shard_and_stack"]


def _check_distinct(devices: Sequence[DeviceRef]) -> None:
    if not devices:
        raise ArgumentError("needs at least one device")
    if len(set(devices)) < len(devices):
        raise DeviceError(f"a device is repeated in {', '.join(map(str, devices))}")


def _check_alike(inputs: Sequence[Value], shapes: bool = True) -> None:
    if not inputs:
        raise ArgumentError("needs at least one tensor")
    for x in inputs:
        if x.dtype is not inputs[0].dtype:
            raise DTypeError(f"{inputs[0].type} and {x.type} differ in dtype")
        if shapes and x.shape != inputs[0].shape:
            raise ShapeError(f"{inputs[0].type} and {x.type} differ in shape")


def _total(terms: Sequence[Value], device: DeviceRef) -> Value:
    """Added in order, and rounded once."""
    _check_alike(terms)
    promotion.check_dtype(terms[0], NUMBERS)
    wide = [widen(moved(x, device)) for x in terms]
    return convert(functools.reduce(add, wide), terms[0].dtype)


@composite(name="allreduce", spans_devices=True)
def _allreduce(inputs: Sequence[Value]) -> list[Value]:
    """The sum is made once, so that every device gets the same bits."""
    _check_distinct(devices := [x.device for x in inputs])
    total = _total(inputs, devices[0])
    return [moved(total, device) for device in devices]


@composite(name="reducescatter", spans_devices=True)
def _reducescatter(inputs: Sequence[Value], axis: Axis) -> list[Value]:
    """Each device adds up its own part."""
    _check_distinct(devices := [x.device for x in inputs])
    _check_alike(inputs)
    sizes = [(inputs[0].shape[axis] + i) // len(devices) for i in reversed(range(len(devices)))]
    return [
        _total([narrow(x, axis, start, size) for x in inputs], device)
        for device, start, size in zip(devices, offsets_of(sizes), sizes, strict=True)
    ]


@composite(name="allgather", spans_devices=True)
def _allgather(inputs: Sequence[Value], axis: Axis) -> list[Value]:
    """Each device joins its own copy."""
    _check_distinct(devices := [x.device for x in inputs])
    _check_alike(inputs, shapes=False)
    return [concat([moved(x, device) for x in inputs], axis) for device in devices]


@composite(name="distributed_broadcast")
def _broadcast(input: Value, devices: Sequence[DeviceRef]) -> list[Value]:
    """A transfer to each device."""
    _check_distinct(devices)
    if input.device not in devices:
        raise DeviceError(
            f"the input is on {input.device}, which is not among {', '.join(map(str, devices))}"
        )
    return [moved(input, device) for device in devices]


def _shard(inputs: Sequence[Value], number: int, count: int, axis: int) -> Value:
    _check_alike(inputs)
    size = inputs[0].shape[axis := normalize_axis(axis, inputs[0].rank)]
    require(-(size % count), f"{count} shards do not divide axis {axis} of {inputs[0].type}")
    return stack([narrow(x, axis, size // count * number, size // count) for x in inputs])


@composite(name="shard_and_stack")
def _shard_and_stack(
    inputs: Sequence[Value], devices: Sequence[DeviceRef], axis: Axis
) -> list[Value]:
    """Only a device's own part is transferred to it."""
    if not devices:
        raise ArgumentError("needs at least one device")
    return [
        moved(_shard(inputs, i, len(devices), axis), device) for i, device in enumerate(devices)
    ]


def _listed(name: str, given: Any) -> list[Any]:
    is_tensor = isinstance(given, Value) or hasattr(given, "__array__")
    if is_tensor or isinstance(given, str) or not isinstance(given, Iterable):
        raise ArgumentError(f"{name} must be a list, not {given!r:.60}")
    return list(given)


def _devices(name: str, given: Any) -> list[DeviceRef]:
    return [DeviceRef.from_device(getattr(x, "device", x)) for x in _listed(name, given)]


def _one_each(inputs: Any, signal_buffers: Any) -> list[Value]:
    """The inputs, of which there must be one on each device that this process drives."""
    given = _listed("inputs", inputs)
    if isinstance(signal_buffers, World):
        if len(given) != 1:
            raise ArgumentError(f"each rank passes a list of one tensor, not of {len(given)}")
        return [promotion.as_value(given[0]).tensor]
    devices, values = _devices("signal_buffers", signal_buffers), []
    _check_distinct(devices)
    if len(given) != len(devices):
        raise ArgumentError(f"there are {len(given)} inputs, but {len(devices)} signal_buffers")
    for x, device in zip(given, devices, strict=True):
        with graph.changed(device=device):
            values.append(promotion.as_value(x).tensor)
    if {x.device for x in values} != set(devices):
        found, named = (", ".join(map(str, d)) for d in ([x.device for x in values], devices))
        raise DeviceError(
            f"the inputs are on {found}, but signal_buffers names {named}",
            "Move them with ops.transfer_to.",
        )
    return values


def _ranks(signal_buffers: Any) -> int:
    return signal_buffers.size if isinstance(signal_buffers, World) else 1


@wrapper
def allreduce(inputs: Iterable[Any], signal_buffers: Any) -> list[Value]:
    """The sum of the inputs, on each of their devices. MAX's `allreduce.sum` is the same op.

    `signal_buffers` only says who takes part: it is a buffer or a `DeviceRef` for each device, or
    `dsl.world()` for the ranks of an MPI job, each of which passes and gets a list of one tensor.
    """
    values = _one_each(inputs, signal_buffers)
    if (ranks := _ranks(signal_buffers)) == 1:
        return _allreduce(values)
    promotion.check_dtype(values[0], NUMBERS)
    return [sum_across_ranks(values[0], ranks)]


@wrapper
def reducescatter(inputs: Iterable[Any], signal_buffers: Any, axis: int = -1) -> list[Value]:
    """The sum of the inputs, cut along `axis` into a part for each of their devices.

    If the devices do not divide the axis, the first ones get one more. Ranks must divide it.
    MAX's `reducescatter.sum` is the same op.
    """
    values = _one_each(inputs, signal_buffers)
    if (ranks := _ranks(signal_buffers)) == 1:
        return _reducescatter(values, axis)
    promotion.check_dtype(values[0], NUMBERS)
    return [sum_across_ranks(values[0], ranks, normalize_axis(axis, values[0].rank))]


vars(allreduce)["sum"], vars(reducescatter)["sum"] = allreduce, reducescatter


@wrapper
def allgather(inputs: Iterable[Any], signal_buffers: Any, axis: int = 0) -> list[Value]:
    """The inputs joined along `axis`, on each of their devices.

    On different devices they may differ in length along it, but not on different ranks.
    """
    values = _one_each(inputs, signal_buffers)
    if (ranks := _ranks(signal_buffers)) == 1:
        return _allgather(values, axis)
    return [gather_across_ranks(values[0], ranks, axis)]


@wrapper
def distributed_broadcast(input: Any, signal_buffers: Any) -> list[Value]:
    """`input` on each device that `signal_buffers` names, of which its own must be one.

    With `dsl.world()`, every rank passes a tensor of the same type and gets rank 0's.
    """
    x = promotion.as_value(input).tensor
    if not isinstance(signal_buffers, World):
        return _broadcast(x, _devices("signal_buffers", signal_buffers))
    return [collective(x, "broadcast", ranks) if (ranks := signal_buffers.size) > 1 else x]


@wrapper
def shard_and_stack(inputs: Sequence[Any], devices: Any, axis: int = 0) -> list[Value]:
    """For each device, its equal part of every input along `axis`, stacked on a new first axis.

    With `dsl.world()` as `devices`, each rank takes its part of its own inputs, and sends nothing.
    """
    values = [promotion.as_value(x).tensor for x in _listed("inputs", inputs)]
    if isinstance(devices, World):
        return [_shard(values, devices.rank, devices.size, axis)]
    _check_alike(values)
    return _shard_and_stack(values, _devices("devices", devices), axis)
