"""Branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any

import optree

from opweave import dims, trees
from opweave.dialect.core import graph, promotion, python_floats
from opweave.dialect.core.definition import named, primitive
from opweave.dialect.core.nodes import Block, Value
from opweave.dialect.core.parameters import DimParameter
from opweave.dialect.core.types import TensorType, Type
from opweave.dialect.ops.control.loop_state import LoopState
from opweave.dialect.ops.shape import literals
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
    independent: bool | None = None,
) -> list[Type]:
    """Runs `body` while `predicate` holds. `trips` says how often, if that is known.

    In an `independent` loop, the first value counts the trips from 0, and a trip only stores to
    parts of the others that no other trip touches. So the trips may run at once.
    """
    types = [x.type for x in initial_values]
    for region in (predicate, body):
        check_types("a region takes", [x.type for x in region.args], types)
    if len(predicate.outputs) != 1:
        raise ArgumentError(f"the predicate must give one boolean, not {predicate.types}")
    _check_predicate(predicate.outputs[0])
    check_types("the body gives", body.types, types)
    return types


def _listed(values: Any) -> list[Any]:
    """A named tuple is one nest, as a dict is."""
    is_several = isinstance(values, list | tuple) and not hasattr(values, "_fields")
    return [] if values is None else list(values) if is_several else [values]


def _is_literal(x: Any) -> bool:
    return (
        type(x) is list
        and bool(x)
        and all(type(n) in (bool, int, float) or _is_literal(n) for n in x)
    )


class _Nesting:
    """The structure of some values that may be nests. A list of numbers in it is one tensor."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._tree: optree.PyTreeSpec | None = None

    def leaves(self, values: Any) -> list[Any]:
        """The first call settles the structure."""
        leaves, tree = trees.flatten(tuple(_listed(values)), is_leaf=_is_literal)
        first = self._tree = tree if self._tree is None else self._tree
        is_flat = all(len(path) == 1 for path in (*first.paths(), *tree.paths()))
        if not (is_flat or trees.interchangeable(first, tree)):
            raise ArgumentError(f"{self._what} {tree}, not {first}")
        return leaves

    def nested(self, leaves: Sequence[Any]) -> list[Any]:
        assert self._tree is not None
        return list(self._tree.unflatten(leaves))


def as_types(values: Any, types: Sequence[Type | Value] | None) -> list[Value]:
    """What a region's function returned. Python scalars take the dtypes that are expected."""
    listed = _listed(values)
    if types is None or len(listed) != len(types):
        return [promotion.as_value(x) for x in listed]
    return [*map(promotion.in_place_of, listed, types)]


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
    Any of them may be a nest of dicts, named tuples and dataclasses.
    """
    with named("cond"):
        _check_predicate(pred := _predicate(pred))
        if not all(isinstance(t, TensorType) for t in trees.leaves(out_types)):
            raise ArgumentError(f"out_types must be a list of TensorType, not {out_types!r}")
    device = graph.scope.device
    types = None if out_types is None else [t._placed(device) for t in trees.leaves(out_types)]
    nesting = _Nesting("cond: the else branch gives")
    then = graph.build(
        [], lambda: [*map(_with_whole_windows, as_types(nesting.leaves(then_fn()), types))]
    )
    otherwise = graph.build([], lambda: as_types(nesting.leaves(else_fn()), types or then.outputs))
    with named("cond"):
        check_types("the then branch gives", then.types, then.types if types is None else types)
    count = len(then.outputs)
    twinned = [] if types else _share_twins(then, otherwise)
    results = cond_op(pred, then, otherwise)
    pair = results[:count], dict(zip(twinned, results[count:], strict=True))
    return nesting.nested(python_floats.joined(pair))


def _with_whole_windows(x: Value) -> Value:
    """A window that may have been cut short has no length outside its branch."""
    local = {name for op in graph.current_block().ops for name in op.binds}
    shape = [dims.unclamped(size) if dims.symbols(size) & local else size for size in x.shape]
    return promotion.conform(x, shape)


def _share_twins(then: Block, otherwise: Block) -> list[int]:
    """Widens the Python floats of `then` beside f64, and adds the twins that both branches have."""
    pairs, twinned = list(enumerate(zip(then.outputs, otherwise.outputs, strict=False))), []
    for i, (ours, theirs) in pairs if len(then.outputs) == len(otherwise.outputs) else ():
        if ours.twin and theirs.twin:
            twinned.append(i)
            for branch in (then, otherwise):
                with graph.inside(branch):
                    branch.outputs.append(python_floats.wide(branch.outputs[i]))
        elif ours.twin and theirs.dtype is DType.float64:
            with graph.inside(then):
                then.outputs[i] = python_floats.wide(ours)
    return twinned


def while_loop(
    initial_values: Any, predicate: Callable[..., Any], body: Callable[..., Any]
) -> list[Value]:
    """Replaces the values by `body(*values)` while `predicate(*values)` is true; returns a list.

    The body must keep each value's type, except that a Python number takes the dtype that the body
    gives it. Buffers among the values are passed through. Any of them may be a nest of dicts, named
    tuples and dataclasses.
    """
    nesting = _Nesting("while_loop: the body gives")
    given = nesting.leaves(initial_values)
    carried = [i for i, x in enumerate(given) if not getattr(x, "is_buffer", False)]

    def merged(state: Sequence[Value]) -> list[Value]:
        by_position = dict(zip(carried, state, strict=True))
        return nesting.nested([by_position.get(i, value) for i, value in enumerate(given)])

    def step(*values: Value) -> tuple[list[Any], list[Value]]:
        results = nesting.leaves(body(*merged(values)))
        return [x for x in results if not getattr(x, "is_buffer", False)], []

    def test(*values: Value) -> list[Value]:
        with graph.changed(static_windows=True):
            return [_predicate(predicate(*merged(state.joined(values))))]

    state = LoopState("while_loop", [given[i] for i in carried], step)
    tested = graph.build([x.type for x in state.initial], test)
    return merged(state.joined(while_op(state.initial, tested, state.body)))


def repeat(
    trips: Size,
    state: Sequence[Value],
    step: Callable[..., Sequence[Value]],
    independent: bool = False,
) -> list[Value]:
    """`state = step(i, *state)` for each `i` in `range(trips)`, as a real loop."""
    types = [TensorType(DType.int64, [], graph.scope.device), *(x.type for x in state)]
    test = graph.build(types, lambda i, *_: [i < literals.size(trips)])
    body = graph.build(
        types, lambda i, *rest: as_types([*step(i, *rest), i + 1], types[1:] + types[:1])
    )
    body.outputs.insert(0, body.outputs.pop())
    return while_op([literals.size(0), *state], test, body, trips, independent or None)[1:]
