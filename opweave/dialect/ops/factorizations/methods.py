"""Runs an algorithm on a batch of matrices, in the way that suits their number and size."""

import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias

from opweave import dims
from opweave.dialect.core import graph, promotion
from opweave.dialect.core.cloning import Cloner
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.control.flow import cond
from opweave.dialect.ops.control.regions import barrier
from opweave.dialect.ops.factorizations.matrices import in_blocks
from opweave.dialect.ops.math.arithmetic import convert
from opweave.dialect.ops.shape.joining import concat
from opweave.dialect.ops.shape.literals import empty, size
from opweave.dialect.ops.shape.slicing import narrow, pad, update_slice
from opweave.dialect.ops.shape.views import move_axis, reshape, transpose
from opweave.dims import Size
from opweave.dtypes import COMPLEX, DType
from opweave.errors import ShapeError

MOST_UNROLLED = 4
MOST_UNBLOCKED = 32
MOST_UNBLOCKED_ON_GPU = 256  # In a batch. One at a time, such matrices would leave it idle.
MOST_IN_SINGLE = 16
LANES = 16
FEWEST_FOR_LANES = 4

BYTES_AT_ONCE = 2**15  # Of the matrices that go through all of an algorithm's steps together.
DTYPES = frozenset({DType.float32, DType.float64, *COMPLEX})


class Method(enum.Enum):
    UNROLLED = "a value for each element and no loop, so that it fuses with the ops around it"
    UNBLOCKED = "a loop over the columns, of many matrices side by side"
    BLOCKED = "a loop over panels of one matrix, with nearly all the work in matrix products"


Algorithm: TypeAlias = Callable[..., Sequence[Value]]  # Takes a method and the matrices.


def check_matrices(a: Value, square: bool = False) -> None:
    promotion.check_dtype(a, DTYPES, "the matrix")
    if a.rank < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise ShapeError(f"needs a {'square ' * square}matrix or a batch of them, not {a.type}")


def doubled(x: Value) -> Value:
    """A CPU works in double precision. A GPU may have none."""
    wide = DType.complex128 if x.dtype.is_complex() else DType.float64
    return convert(x, wide) if x.device.is_cpu() else x


def working(x: Value, order: Size) -> Value:
    """Rounding errors grow with the order, so only a small matrix stays in single precision."""
    return x if isinstance(order, int) and order <= MOST_IN_SINGLE else doubled(x)


def for_each_matrix(
    algorithm: Algorithm, operands: Sequence[Value], order: Size, unrolls: bool = True
) -> list[Value]:
    """Operands and results are `[*batch, rows, columns]`. `order` is at least their longer side."""
    batch = operands[0].shape[:-2]
    count = dims.product(batch)
    stacks = [reshape(x, [count, *x.shape[-2:]]) for x in operands]
    is_known = isinstance(order, int)
    if unrolls and is_known and min(operands[0].shape[-2:]) > 0 and order <= MOST_UNROLLED:
        results = _side_by_side(algorithm, Method.UNROLLED, stacks)
    else:
        fills_gpu = stacks[0].device.is_gpu() and count != 1
        most = MOST_UNBLOCKED_ON_GPU if fills_gpu else MOST_UNBLOCKED
        method = Method.UNBLOCKED if is_known and order <= most else Method.BLOCKED
        are_few = isinstance(count, int) and count < FEWEST_FOR_LANES and not fills_gpu
        if are_few or (is_known and method is Method.BLOCKED):
            results = _one_by_one(algorithm, method, stacks)
        elif is_known:
            results = in_lanes(algorithm, stacks)
        else:
            results = cond(
                size(order) <= most,
                None,
                lambda: in_lanes(algorithm, stacks),
                lambda: _one_by_one(algorithm, method, stacks),
            )
    return [reshape(x, [*batch, *x.shape[1:]]) for x in results]


def _side_by_side(algorithm: Algorithm, method: Method, stacks: Sequence[Value]) -> list[Value]:
    results = algorithm(method, *(move_axis(x, 0, -1) for x in stacks))
    return [move_axis(x, -1, 0) for x in results]


def _one_by_one(algorithm: Algorithm, method: Method, stacks: Sequence[Value]) -> list[Value]:
    def alone(*matrices: Value) -> list[Value]:
        results = algorithm(method, *(reshape(x, [*x.shape[1:], 1]) for x in matrices))
        return [reshape(x, [1, *x.shape[:-1]]) for x in results]

    return alone(*stacks) if stacks[0].shape[0] == 1 else _in_runs(alone, stacks, 1)


def in_lanes(algorithm: Algorithm, stacks: Sequence[Value]) -> list[Value]:
    """A CPU takes as many matrices as its caches hold, in groups that its threads share out."""
    if stacks[0].device.is_gpu():
        return _side_by_side(algorithm, Method.UNBLOCKED, stacks)

    def grouped(x: Value) -> Value:
        count, rows, columns = x.shape
        groups = dims.ceil_divide(count, LANES)
        flat = pad(reshape(x, [x.type.size]), [0, (groups * LANES - count) * rows * columns])
        lanes = transpose(reshape(barrier(flat, []), [groups, LANES, rows * columns]), 1, 2)
        return reshape(barrier(lanes, []), [groups, rows, columns, LANES])

    def ungrouped(x: Value, count: Size) -> Value:
        groups, rows, columns, _ = x.shape
        flat = transpose(reshape(barrier(x, []), [groups, rows * columns, LANES]), 1, 2)
        return narrow(reshape(barrier(flat, []), [groups * LANES, rows, columns]), 0, 0, count)

    def run(*matrices: Value) -> list[Value]:
        results = algorithm(Method.UNBLOCKED, *map(grouped, matrices))
        return [ungrouped(x, matrices[0].shape[0]) for x in results]

    each = dims.total(dims.product(x.shape[1:]) * x.dtype.size_in_bytes for x in stacks)
    groups = BYTES_AT_ONCE // (LANES * max(each if isinstance(each, int) else 2**11, 1))
    return _in_runs(run, stacks, LANES * max(groups, 1))


def _in_runs(run: Algorithm, stacks: Sequence[Value], length: int) -> list[Value]:
    """`run` of so many matrices at a time."""
    count = stacks[0].shape[0]
    if isinstance(count, int) and 0 < count <= length:
        return list(run(*stacks))
    some = 1 if length == 1 else dims.symbol("_some")
    with graph.changed(blocks=[]):
        body = graph.build([x.type.with_shape([some, *x.shape[1:]]) for x in stacks], run)

    def step(start: Size, stop: Size, *results: Value) -> list[Value]:
        parts = [narrow(x, 0, start, stop - start) for x in stacks]
        found = Cloner({"_some": stop - start}).inline(body, parts)
        starts = [size(start), size(0), size(0)]
        return [update_slice(x, y, starts, [1] * 3) for x, y in zip(results, found, strict=True)]

    blank = [empty(TensorType(x.dtype, [count, *x.shape[1:]], x.device)) for x in body.outputs]
    return in_blocks(count, length, blank, step, independent=True)


Grid: TypeAlias = list[list[Value]]


def elements(x: Value) -> Grid:
    """For an unrolled algorithm: each element of `[rows, columns, lanes]`, as `[1, 1, lanes]`."""
    rows, columns, _ = map(range, map(int, (*x.shape[:2], 1)))
    return [[narrow(narrow(x, 0, i, 1), 1, j, 1) for j in columns] for i in rows]


def assembled(grid: Grid) -> Value:
    """Undoes `elements`. It is built with the lanes first, as they will be stored."""
    lanes = grid[0][0].shape[-1]
    flat = concat([reshape(x, [lanes, 1]) for row in grid for x in row], 1)
    return move_axis(reshape(flat, [lanes, len(grid), len(grid[0])]), 0, -1)
