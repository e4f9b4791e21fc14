"""Mutable buffers. Their effects keep program order."""

from collections.abc import Sequence
from typing import Any

from opweave.dialect.core import graph, promotion
from opweave.dialect.core.definition import composite, primitive, wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import BufferValue
from opweave.dialect.core.types import BufferType, TensorType
from opweave.dialect.ops.indexing.subscripts import box_of
from opweave.dialect.ops.shape.slicing import update_slice
from opweave.errors import DTypeError, ShapeError

__all__ = ["buffer_create", "buffer_load", "buffer_store", "buffer_store_slice", "store_slice_op"]


@primitive(effect="allocate")
def buffer_create(type: BufferType) -> BufferType:
    """A new buffer, filled with zeros."""
    return type


@primitive(effect="read")
def buffer_load(x: BufferValue) -> TensorType:
    """The buffer's contents at this point. Later stores do not change the result."""
    return x.tensor_type


def _store_operands(destination: Any, source: Any) -> list[Value]:
    buffer = promotion.as_value(destination).buffer
    with graph.changed(device=buffer.device):
        return [buffer, promotion.as_value(source, buffer.dtype)]


@primitive(effect="write", prepare=_store_operands)
def buffer_store(destination: BufferValue, source: Value) -> None:
    """Replaces the whole of a buffer's contents."""
    if source.type != destination.tensor_type:
        error = ShapeError if source.dtype is destination.dtype else DTypeError
        raise error(f"cannot store {source.type} in a {destination.type}")


@composite(name="buffer_store_slice", effect="write")
def store_slice_op(
    destination: BufferValue, source: Value, starts: Sequence[Value], steps: Sequence[int]
) -> None:
    """Replaces a box of a buffer. The planner does all three steps in place."""
    buffer_store(destination, update_slice(buffer_load(destination), source, starts, steps))


@wrapper
def buffer_store_slice(destination: Any, source: Any, indices: Sequence[Any]) -> None:
    """Stores `source`, in place, into the part of a buffer that `slice_tensor` would read."""
    buffer, value = _store_operands(destination, source)
    with graph.changed(device=buffer.device):
        box = box_of(buffer, indices if isinstance(indices, Sequence) else [indices], clamp=False)
        store_slice_op(buffer, box.fitted(value), box.start_values(), box.steps)
