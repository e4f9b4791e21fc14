"""Reads and writes a tensor at an index, at all points of some loops at once.

A read becomes views where the index is linear in the loops, and otherwise a gather.
"""

from collections.abc import Sequence

from opweave import dims
from opweave.dialect import ops
from opweave.dialect.core import promotion
from opweave.dialect.core.combiners import Combiner
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.scalar import Loop, loops_in
from opweave.dims import Quotient, Size
from opweave.kernel.loops import stride
from opweave.passes.importing.lanes import Item, Lanes

Terms = list[tuple[Loop, int]]  # The loops of one axis with their strides, the outermost first.


def read(lanes: Lanes, x: Value, index: Sequence[Item]) -> Value:
    """The element at each point. An index out of range is an error, unless its point is masked."""
    sizes = [i for i in index if not isinstance(i, Value)]
    viewed = _view(lanes, x, sizes) if len(sizes) == len(index) else None
    if viewed is None:
        return _gather(lanes, x, index)
    found, loops = viewed
    if not loops:
        return ops.reshape(found, [])
    ordered = ops.permute(found, sorted(range(len(loops)), key=lambda axis: loops[axis].number))
    return ops.reshape(ordered, [loop.extent if loop in loops else 1 for loop in lanes.loops])


def checked_index(lanes: Lanes, x: Value, index: Sequence[Item]) -> list[Value]:
    """In `ow`, a negative index counts from the end. Here it must fail."""
    return [
        lanes.tensor(i)
        if not isinstance(i, Value) and dims.is_nonnegative(i)
        else ops.where(lanes.tensor(i) < 0, ops.size(size), lanes.tensor(i))
        for i, size in zip(index, x.shape, strict=True)
    ]


def _gather(lanes: Lanes, x: Value, index: Sequence[Item]) -> Value:
    positions = promotion.broadcast(*checked_index(lanes, x, index))
    # A gather ignores the loops that its index does, and would run even if one of those is empty.
    walked = positions[0].shape if positions[0].rank else [1] * len(lanes.loops)
    ignored = dims.product(n for n, own in zip(lanes.shape, walked, strict=True) if own == 1)
    mask = (lanes if isinstance(ignored, int) else lanes.where(ops.size(ignored) > 0)).mask
    if mask is not None:
        positions = [ops.where(mask, position, 0) for position in positions]
        x = ops.pad(x, [n for size in x.shape for n in (0, dims.maximum(1 - size, 0))])
    return ops.take(x, positions)


def _view(
    lanes: Lanes, x: Value, index: Sequence[Size], is_split: bool = False
) -> tuple[Value, list[Loop]] | None:
    """A tensor with an axis for each loop in the index, and those loops."""
    for atom in (atom for i in index for atom in dims.atoms(i) if isinstance(atom, Quotient)):
        for loop in loops_in(atom.dividend):
            if atom.dividend == loop.dim and isinstance(atom.divisor, int):
                return _view_by_halves(lanes, x, index, loop, atom.divisor)
    terms = [found for found in map(_terms, index) if found is not None]
    loops = [loop for found in terms for loop, _ in found]
    if len(terms) < len(index) or len(set(loops)) < len(loops):
        return None
    firsts = [_first(i) for i in index]
    overhangs = [
        overhang
        for size, first, own in zip(x.shape, firsts, terms, strict=True)
        for overhang in _overhangs(size, first, own)
    ]
    if lanes.mask is not None:
        paddings = [dims.maximum(overhang, 0) for overhang in overhangs]
        x, firsts = (
            ops.pad(x, paddings),
            [a + b for a, b in zip(firsts, paddings[::2], strict=True)],
        )
    elif is_split and not all(dims.is_nonnegative(-overhang) for overhang in overhangs):
        return None  # The halves may cover more than the loop does.
    return _linear_view(x, firsts, terms)


def _first(index: Size) -> Size:
    return dims.substitute(index, lambda atom: 0 if isinstance(atom, Loop) else None)


def _terms(index: Size) -> Terms | None:
    strides = {loop: stride(index, loop) for loop in loops_in(index)}
    found = [(loop, step) for loop, step in strides.items() if isinstance(step, int)]
    found.sort(key=lambda term: (isinstance(term[0].extent, int), -term[1], term[0].number))
    if len(found) < len(strides):
        return None
    if len(found) < 2:
        return found
    (outer, step), *inner = found
    if any(by < 1 for _, by in found) or not all(isinstance(x.extent, int) for x, _ in inner):
        return None
    # No windows at all would need a negative length, if there are gaps between them.
    return found if isinstance(outer.extent, int) or step <= _reach(inner) + 1 else None


def _reach(terms: Terms) -> Size:
    return dims.total((loop.extent - 1) * step for loop, step in terms)


def _overhangs(size: Size, first: Size, terms: Terms) -> tuple[Size, Size]:
    """How far the index goes before the start of an axis, and past its end."""
    lowest = first + _reach([term for term in terms if term[1] < 0])
    return -lowest, first + _reach([term for term in terms if term[1] > 0]) + 1 - size


def _linear_view(x: Value, firsts: list[Size], terms: list[Terms]) -> tuple[Value, list[Loop]]:
    steps = [own[0][1] if len(own) == 1 else 1 for own in terms]
    lengths = [own[0][0].extent if len(own) == 1 else _reach(own) + 1 for own in terms]
    x, loops = ops.slice_op(x, firsts, steps, lengths), [own[0][0] for own in terms if own]
    for axis, own in enumerate(terms):
        for position, (loop, dilation) in reversed(list(enumerate(own))[1:]):
            step = own[0][1] if position == 1 else 1
            x = ops.windows(x, [axis], [loop.extent], [step], [dilation])
            loops.append(loop)
    return ops.reshape(x, [loop.extent for loop in loops]), loops


def _view_by_halves(
    lanes: Lanes, x: Value, index: Sequence[Size], loop: Loop, divisor: int
) -> tuple[Value, list[Loop]] | None:
    """For an index that divides a loop, and so is linear in its quotient and its remainder."""
    count = dims.ceil_divide(loop.extent, divisor)
    high, low = Loop.named(f"{loop.text}/", count), Loop.named(f"{loop.text}%", divisor)
    whole = high.dim * divisor + low.dim
    halved = [dims.substitute(i, lambda atom: whole if atom is loop else None) for i in index]
    if (viewed := _view(lanes, x, halved, is_split=True)) is None:
        return None
    found, loops = viewed
    loops += (missing := [half for half in (high, low) if half not in loops])
    found = ops.reshape(found, [*found.shape, *[1] * len(missing)])
    others = [other for other in loops if other not in (high, low)]
    shape = [other.extent for other in others]
    ordered = ops.permute(found, [*map(loops.index, [*others, high, low])])
    merged = ops.reshape(
        promotion.conform(ordered, [*shape, count, divisor]), [*shape, count * divisor]
    )
    return ops.narrow(merged, -1, 0, loop.extent), [*others, loop]


def walked_axes(lanes: Lanes, x: Value, index: Sequence[Item]) -> list[int] | None:
    """The loops that an index has, by position, if each walks one whole axis of `x`."""
    own, found = lanes.index, []
    for i, size in zip(index, x.shape, strict=True):
        if isinstance(i, Value) or (i != 0 if size == 1 else i not in own):
            return None
        found += [own.index(i)] if size != 1 else []
    extents = [lanes.shape[position] for position in found]
    is_whole = extents == [size for size in x.shape if size != 1]
    return found if is_whole and len(set(found)) == len(found) else None


def arranged(lanes: Lanes, x: Value, axes: Sequence[int], value: Value) -> Value:
    """`value`, which depends on the loops at `axes` alone, laid out as `x` is."""
    shape = [extent if position in axes else 1 for position, extent in enumerate(lanes.shape)]
    order = [*axes, *(position for position in range(len(shape)) if position not in axes)]
    return ops.reshape(ops.permute(promotion.conform(value, shape), order), x.shape)


def write(
    lanes: Lanes, x: Value, index: Sequence[Item], value: Value, combiner: Combiner | None = None
) -> Value:
    """`x` with the value of each point stored at its index, or combined with what is there."""
    axes = walked_axes(lanes, x, index)
    if not combiner and axes is not None and len(axes) == sum(n != 1 for n in lanes.shape):
        return arranged(lanes, x, axes, value)
    held = x if x.rank else ops.reshape(x, [1])
    positions = [*map(lanes.spread, checked_index(lanes, held, index or [0]))]
    options = {"accumulate": True, "combiner": combiner} if combiner else {}
    return ops.reshape(ops.put(held, lanes.spread(value), positions, **options), x.shape)
