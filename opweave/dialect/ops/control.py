"""Branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any

from opweave.dialect import graph, ops, promotion
from opweave.dialect.definition import named, primitive
from opweave.dialect.graph import Block
from opweave.dialect.parameters import DimParameter
from opweave.dialect.types import TensorType, Type
from opweave.dialect.value import Value
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["cond", "cond_op", "repeat", "while_loop", "while_op"]


def _check_predicate(value: Value) -> None:
    promotion.check_rank(value.tensor, 0, "the predicate")
    promotion.check_dtype(value, [DType.bool], "the predicate")


def check_types(what: str, found: Sequence[Type], expected: Sequence[Type]) -> None:
    if list(found) != list(expected):
        same_shapes = [t.shape for t in found] == [t.shape for t in expected]
        raise (DTypeError if same_shapes else ShapeError)(
            f"{what} {list(found)}, not {list(expected)}"
        )


@primitive(name="cond")
def cond_op(pred: Value, then: Block, otherwise: Block) -> list[Type]:
    """Runs one of two regions."""
    _check_predicate(pred)
    check_types("a branch takes", [x.type for x in (*then.args, *otherwise.args)], [])
    check_types("the else branch gives", otherwise.types, [x.tensor.type for x in then.outputs])
    return then.types


@primitive(name="while_loop")
def while_op(
    initial_values: Sequence[Value],
    predicate: Block,
    body: Block,
    trips: DimParameter | None = None,
) -> list[Type]:
    """Runs `body` while `predicate` holds. `trips` says how often, if that is known."""
    types = [x.type for x in initial_values]
    for region in (predicate, body):
        check_types("a region takes", [x.type for x in region.args], types)
    if len(predicate.outputs) != 1:
        raise ArgumentError(f"the predicate must give one boolean, not {predicate.types}")
    _check_predicate(predicate.outputs[0])
    check_types("the body gives", body.types, types)
    return types


def _listed(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]


def as_types(values: Any, types: Sequence[Type] | None) -> list[Value]:
    """What a region's function returned. Python scalars take the dtypes that are expected."""
    listed = _listed(values)
    if types is None or len(listed) != len(types):
        return [promotion.as_value(x) for x in listed]
    results = [promotion.as_value(x, t.dtype) for x, t in zip(listed, types, strict=True)]
    return [
        promotion.conform(x, t.shape)
        if x.rank == t.rank and all(map(promotion.same_size, x.shape, t.shape))
        else x
        for x, t in zip(results, types, strict=True)
    ]


def _predicate(value: Any) -> Value:
    if isinstance(value, list | tuple) and len(value) == 1:
        (value,) = value
    return promotion.as_value(value)


def cond(
    pred: Any,
    out_types: Sequence[TensorType] | None,
    then_fn: Callable[[], Any],
    else_fn: Callable[[], Any],
) -> list[Value]:
    """Runs `then_fn` if the rank-0 boolean `pred` is true, and otherwise `else_fn`.

    The branches take no arguments and return tensors of `out_types`, which come back as a list.
    """
    with named("cond"):
        _check_predicate(pred := _predicate(pred))
        if out_types is not None and not all(isinstance(t, TensorType) for t in _listed(out_types)):
            raise ArgumentError(f"out_types must be a list of TensorType, not {out_types!r}")
    device = graph.scope.device
    types = None if out_types is None else [t._placed(device) for t in _listed(out_types)]
    then = graph.build([], lambda: as_types(then_fn(), types))
    otherwise = graph.build([], lambda: as_types(else_fn(), then.types))
    with named("cond"):
        check_types("the then branch gives", then.types, then.types if types is None else types)
    return cond_op(pred, then, otherwise)  # type: ignore[no-any-return]


def while_loop(
    initial_values: Any, predicate: Callable[..., Any], body: Callable[..., Any]
) -> list[Value]:
    """Replaces the values by `body(*values)` while `predicate(*values)` is true; returns a list.

    The body must keep each value's type. Buffers among the values are passed through.
    """
    with named("while_loop"):
        values = [promotion.as_value(x) for x in _listed(initial_values)]
    carried = [i for i, value in enumerate(values) if not value.is_buffer]
    types = [values[i].type for i in carried]

    def merged(state: Sequence[Value]) -> list[Value]:
        by_position = dict(zip(carried, state, strict=True))
        return [by_position.get(i, value) for i, value in enumerate(values)]

    def step(*state: Value) -> list[Value]:
        results = _listed(body(*merged(state)))
        return as_types([x for x in results if not getattr(x, "is_buffer", False)], types)

    test = graph.build(types, lambda *state: [_predicate(predicate(*merged(state)))])
    return merged(while_op([values[i] for i in carried], test, graph.build(types, step)))


def repeat(
    trips: Size, state: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> list[Value]:
    """`state = step(i, *state)` for each `i` in `range(trips)`, as a real loop."""
    types = [TensorType(DType.int64, [], graph.scope.device), *(x.type for x in state)]
    test = graph.build(types, lambda i, *_: [i < ops.size(trips)])
    body = graph.build(
        types, lambda i, *rest: as_types([*step(i, *rest), i + 1], types[1:] + types[:1])
    )
    body.outputs.insert(0, body.outputs.pop())
    return while_op([ops.size(0), *state], test, body, trips)[1:]  # type: ignore[no-any-return]
