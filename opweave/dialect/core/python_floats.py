"""Keeps Python floats at f64 precision until they meet a tensor.

A value that is made from Python floats alone, such as `ops.sqrt(2.0)` or `ops.full([n], 0.1)`, is
an f32. It also has a *twin*: the same computed in f64, which stands in for it beside f64 tensors.
A twin is emitted only when it is needed, so f32 programs pay nothing for it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from opweave import trees
from opweave.dialect.core import graph
from opweave.dialect.core.nodes import Block, Op, OpKind, Twin, Value, library
from opweave.dtypes import DType

Pair: TypeAlias = tuple[Any, dict[int, Value]]  # A nest, and the twins of its leaves by position.


def _is_at_hand(twin: Twin) -> bool:
    return twin.made is not None and twin.made.block in graph.scope.blocks


def wide(x: Value) -> Value:
    """The twin of `x`, or `x` itself if it has none. Iterative, because chains can be long."""
    pending = [x]
    while pending:
        value = pending[-1]
        if (twin := value.twin) is None or _is_at_hand(twin):
            pending.pop()
        elif missing := [y for y in twin.operands if y.twin and not _is_at_hand(y.twin)]:
            pending += missing
        else:
            with graph.changed(device=value.device):
                twin.made = twin.make(*map(_made, twin.operands))
            graph.check_visible([value, twin.made])
    return _made(x)


def _made(x: Value) -> Value:
    return x.twin.made if x.twin and x.twin.made is not None else x


def paired(x: Value, twin: Value) -> Value:
    """`x`, from now on with `twin`."""
    x.twin = Twin(lambda: twin)
    return x


def narrowed(twin: Value) -> Value:
    """The f32 value whose twin this is."""
    return paired(library.cast(twin, DType.float32), twin)


def like(model: Value, x: Value) -> Value:
    """Undoes `wide(model)`, for an `x` that was computed in its place."""
    return narrowed(x) if model.twin else x


def as_tensor(x: Value) -> Value:
    """`x` once it has met an f32 tensor, or been asked to be one."""
    return library.cast(x, x.dtype) if x.twin else x


def split(nest: Any) -> Pair:
    """Values in a form that takes their twins across the edge of a region."""
    leaves = trees.leaves(nest)
    return nest, {i: wide(x) for i, x in enumerate(leaves) if x.twin}


def joined(pair: Pair) -> Any:
    """Undoes `split`, on the other side."""
    leaves = trees.leaves(pair[0])
    for position, twin in pair[1].items():
        paired(leaves[position], twin)
    return pair[0]


def emit(
    definition: OpKind,
    operands: Sequence[Value],
    attrs: dict[str, Any],
    regions: Sequence[Block] = (),
) -> Sequence[Value]:
    """Emits an op: on the twins of its operands if it needs them, or else with twins of its own."""
    if regions or not any(x.twin for x in operands):
        return definition.emit(operands, attrs, regions)
    tensors = {x.dtype for x in operands if x.dtype.is_inexact() and not x.twin}
    states_dtype = "dtype" in attrs or "types" in attrs
    if definition.name == "cast":
        keeps_bits = attrs["dtype"] is DType.float64 or not attrs["dtype"].is_float()
        is_needed = keeps_bits or (attrs["dtype"].is_half() and not operands[0].rank)
    else:
        is_needed = bool(tensors & {DType.float64, DType.complex128}) and not states_dtype
    if is_needed:
        return definition.emit([*map(wide, operands)], attrs)
    if tensors or states_dtype or definition.effect:
        return definition.emit(operands, attrs)
    if definition.computes_scalars and not any(x.rank for x in operands):
        (result,) = definition.emit([*map(wide, operands)], attrs)
        return [narrowed(result) if result.dtype.is_float() else result]
    results = definition.emit(operands, attrs)
    for position, result in enumerate(results):
        if result.op and result.dtype is DType.float32:
            result.twin = Twin(functools.partial(_again, result.op, position), operands)
    return results


def _again(op: Op, position: int, *operands: Value) -> Value:
    with graph.changed(source=op.source):
        return op.definition.emit(operands, op.attrs)[position]
