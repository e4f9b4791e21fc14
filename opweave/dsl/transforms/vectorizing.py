"""`vmap`."""

from collections.abc import Callable
from typing import Any

from opweave import dims, trees
from opweave.dialect import ops
from opweave.dialect.core import python_floats
from opweave.dialect.core.definition import named
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.parameters import normalize_axis
from opweave.dialect.core.promotion import as_values
from opweave.dsl.signatures import spread_prefix
from opweave.dsl.transforms.staging import Staged, anywhere, flatten, name_of
from opweave.errors import ArgumentError, DerivativeError, ShapeError
from opweave.passes.batching.batcher import batch


def _axes_for(axes: Any, tree: Any, what: str) -> list[Any]:
    if isinstance(axes, list | tuple) and type(tree) in (list, tuple):
        axes = type(tree)(axes)
    try:
        return spread_prefix(axes, tree)
    except ValueError:
        raise ArgumentError(
            f"{what} is {axes}, which does not fit {trees.structure(tree)}"
        ) from None


def _batch_size(args: list[Value], axes: list[int], stated: Any) -> dims.Size:
    sizes = [x.shape[axis] for x, axis in zip(args, axes, strict=True)]
    sizes += [] if stated is None else [dims.as_size(stated)]
    if not sizes:
        raise ArgumentError("nothing is mapped", "Map an argument with in_axes, or give axis_size.")
    if len(set(sizes)) > 1:
        raise ShapeError(
            f"the mapped axes must have one size, but have {', '.join(map(str, sizes))}"
        )
    return sizes[0]


def _placed(x: Value, is_batched: bool, axis: int | None, size: dims.Size) -> Value:
    """An output with its batch on `axis`."""
    if axis is None:
        if is_batched:
            raise DerivativeError(
                "a value that differs from lane to lane goes where no axis is mapped"
            )
        return x
    return ops.move_axis(x if is_batched else ops.broadcast_to(x, [size, *x.shape]), 0, axis)


def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, axis_size: Any = None
) -> Callable[..., Any]:
    """A function that maps `fun` over an axis of its arguments.

    `in_axes` and `out_axes` give an axis, or None for a value that all lanes share, for each
    argument and result or for whole containers. Keyword arguments are mapped along axis 0.
    """
    name_of(fun)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = trees.flatten((args, kwargs))
        with named("vmap"):
            every = _axes_for(in_axes, args, "in_axes") + _axes_for(0, kwargs, "in_axes")
            chosen = [i for i, axis in enumerate(every) if axis is not None]
            values, _ = flatten([leaves[i] for i in chosen])
            axes = [normalize_axis(every[i], x.rank) for i, x in zip(chosen, values, strict=True)]
            size = _batch_size(values, axes, axis_size)
        values, given = trees.flatten(pair := python_floats.split(values))
        axes += [axes[i] for i in pair[1]]

        def one_lane(*lane: Value) -> Any:
            replaced = dict(zip(chosen, python_floats.joined(given.unflatten(lane)), strict=True))
            lane_args, lane_kwargs = tree.unflatten(
                [replaced.get(i, x) for i, x in enumerate(leaves)]
            )
            return python_floats.split(as_values(fun(*lane_args, **lane_kwargs)))

        staged = Staged.of(
            one_lane,
            [x.type.with_shape(x.shape.replace(a)) for x, a in zip(values, axes, strict=True)],
        )
        pure = staged.pure
        sources: list[int | None] = [*axes, *[None] * len(pure.captured)]
        operands = [
            x if a is None else ops.move_axis(x, a, 0)
            for x, a in zip(pure.operands(values), sources, strict=True)
        ]
        outputs = batch(pure.block, size, operands, [axis is not None for axis in sources])
        with named("vmap"):
            results, twinned = staged.tree.unflatten(range(staged.tree.num_leaves))
            targets = _axes_for(out_axes, results, "out_axes")
            targets += [targets[i] for i in twinned]
            targets += [sources[position] for position in pure.written]
            placed = [
                _placed(*output, axis, size) for output, axis in zip(outputs, targets, strict=True)
            ]
        return python_floats.joined(staged.tree.unflatten(pure.finish(values, placed)))

    return anywhere(mapped, fun)
