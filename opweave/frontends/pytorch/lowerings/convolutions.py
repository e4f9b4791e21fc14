"""Convolutions. `ops` has the channels last, and the compiler cancels the changes of layout."""

from collections.abc import Sequence
from typing import Any

from opweave.dsl import FilterLayout, Value, ops
from opweave.frontends.pytorch.lowerings.registry import Call, aten, lowers
from opweave.frontends.pytorch.lowerings.shaping import (
    channels_first,
    channels_last,
    fixed,
    narrow,
    per_axis,
    pulled_back,
    respelled,
    widened,
)


def _dilated(x: Value, axis: int, step: int) -> Value:
    """`step - 1` zeros after each position but the last."""
    if step == 1:
        return x
    paddings = [0] * (2 * axis + 3) + [step - 1] + [0] * 2 * (x.rank - axis - 1)
    spaced = ops.flatten(ops.pad(ops.unsqueeze(x, axis + 1), paddings), axis, axis + 1)
    return narrow(spaced, axis, 0, (x.shape[axis] - 1) * step + 1)


def _transposed_3d(
    x: Value,
    weight: Value,
    stride: Sequence[int],
    padding: Sequence[Any],
    dilation: Sequence[int],
    extra: Sequence[int],
    groups: int,
) -> Value:
    """A plain convolution of the spread-out volume, by the mirrored filter."""
    inputs, outputs, *window = weight.shape
    reaches = [(size - 1) * gap for size, gap in zip(window, dilation, strict=True)]
    for axis, step in enumerate(stride, 1):
        x = _dilated(x, axis, step)
    grouped = ops.transpose(ops.reshape(weight, [groups, inputs // groups, outputs, *window]), 1, 2)
    mirrored = ops.flatten(grouped, 0, 1)[:, :, ::-1, ::-1, ::-1]
    sides = [
        side for reach, more in zip(reaches, extra, strict=True) for side in (reach, reach + more)
    ]
    y = ops.conv3d(x, mirrored, 1, dilation, sides, groups, filter_layout=FilterLayout.FCQRS)
    for axis, side in enumerate(padding, 1):
        y = narrow(y, axis, side, y.shape[axis] - 2 * side)
    return y


def _convolve(
    x: Value,
    weight: Value,
    stride: Sequence[int],
    padding: Sequence[Any],
    dilation: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> Value:
    """Of a tensor with its channels last. One spatial axis becomes two."""
    count = x.rank - 2
    stride, padding, dilation, extra = (
        per_axis(n, count) for n in (stride, padding, dilation, extra)
    )
    fixed(*stride, *dilation, *extra, groups)
    if count == 1:
        x, weight = ops.unsqueeze(x, 1), ops.unsqueeze(weight, 2)
        geometry = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra]
        return ops.squeeze(_convolve(x, weight, *geometry, groups), 1)
    sides = [side for side in padding for _ in range(2)]
    if transposed and count == 3:
        return _transposed_3d(x, weight, stride, padding, dilation, extra, groups)
    if transposed:
        return ops.conv2d_transpose(
            x,
            weight,
            stride,
            dilation,
            sides,
            extra,
            filter_layout=FilterLayout.CFRS,
            groups=groups,
        )
    convolve, layout = (ops.conv2d, "FCRS") if count == 2 else (ops.conv3d, "FCQRS")
    return convolve(x, weight, stride, dilation, sides, groups, filter_layout=layout)


@lowers(aten.convolution)
def _convolution(call: Call, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> Value:
    y = _convolve(channels_last(call.computed(x)), call.computed(weight), *geometry)
    return channels_first(y if bias is None else y + respelled(call.computed(bias), y.shape[-1:]))


@lowers(aten.convolution_backward)
def _convolution_backward(
    call: Call, g: Value, x: Value, weight: Value, bias_sizes: Any, *rest: Any
) -> list[Value]:
    *geometry, _ = rest
    g, x = channels_last(widened(g)), channels_last(widened(x))
    dx, dweight = pulled_back(lambda x, w: _convolve(x, w, *geometry), g, x, widened(weight))
    return [channels_first(dx), dweight, ops.sum(g, range(g.rank - 1))]
