"""Gives each contraction on a CPU the form, and its operands the layout, that it runs best in."""

import string
from collections.abc import Sequence

from opweave import dims
from opweave.dialect import ops
from opweave.dialect.core.graph import Function, producer
from opweave.dialect.core.nodes import Op, Value
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.passes.analysis.dead_code import prune
from opweave.passes.analysis.traits import VIEWS, lane_letters, lane_side
from opweave.passes.registry import function_pass
from opweave.passes.simplify.rewriting import OutsideKernels

PARTS = 16
LONG_SUM, FEW_RESULTS = 2**14, 2**10
# The bytes of an operand and the columns that read it, from which turning it pays.
WORTH_TURNING = ((2**21, 512), (2**23, 128))


class _Product:
    def __init__(self, op: Op) -> None:
        *self.parts, self.out = ops.letters_of(op.subscripts)
        shapes = (size for x in op.operands for size in x.shape)
        self.sizes = dict(zip("".join(self.parts), shapes, strict=True))
        self.summed = [c for c in self.parts[0] if c not in self.out and self.sizes[c] != 1]

    def size(self, letters: Sequence[str]) -> Size:
        return dims.product(self.sizes[letter] for letter in letters)

    def reuse(self, side: int) -> Size:
        """How many products each element of an operand is in."""
        return self.size([letter for letter in self.sizes if letter not in self.parts[side]])


def _at_least(size: Size, least: int) -> bool:
    return not isinstance(size, int) or size >= least


def _views(x: Value) -> list[object]:
    """The kinds of view that `x` is made by."""
    found: list[object] = []
    while op := producer(x, *VIEWS):
        found.append(op.definition)
        x = op.operands[0]
    return found


def _reordered(x: Value, have: str, want: Sequence[str]) -> Value:
    return ops.permute(x, [have.index(letter) for letter in want])


def _narrow(x: Value) -> Value:
    cast = producer(x, ops.cast)
    return cast.operands[0] if cast and cast.operands[0].dtype.bits < x.dtype.bits else x


def multiply_without_summing(op: Op) -> Value | None:
    """With nothing to sum it is elementwise, and fuses into what reads it."""
    product = _Product(op)
    if product.summed:
        return None
    sides = []
    for x, letters in zip(op.operands, product.parts, strict=True):
        ordered = _reordered(x, letters, sorted(letters, key=product.out.find))
        shape = [product.sizes[c] if c in letters else 1 for c in product.out]
        sides.append(ops.convert(ops.reshape(ordered, shape), op.result.dtype))
    return sides[0] * sides[1]


def keep_narrow(op: Op) -> Value | None:
    """Bytes and bf16s are left as they are if both sides are such, for dot-product instructions."""
    sides, dtype = [*map(_narrow, op.operands)], op.result.dtype
    dtypes = {x.dtype for x in sides}
    is_pair = (
        dtypes == {DType.bfloat16} if dtype.is_float() else dtypes <= {DType.int8, DType.uint8}
    )
    if not (is_pair and dtype.bits == 32 and len(_Product(op).summed) == 1):
        return None
    is_done = all(x is y for x, y in zip(sides, op.operands, strict=True))
    return None if is_done else _arranged(op.again(*sides, accumulator=dtype))


def sum_windows_by_rows(op: Op) -> Value | None:
    """The gradient of a depthwise filter is summed over one row of the image at a time.

    Then all the offsets of the window find that row in the cache, and rows are shared out.
    """
    product = _Product(op)
    if not lane_letters(op) or ops.windows not in _views(op.operands[0]):
        return None
    summed = product.summed
    kept = summed[: -1 if _at_least(product.size(summed[-1:]), 16) else -2]
    if not (op.result.type.is_static and _at_least(product.size(kept), 2 * PARTS)):
        return None
    subscripts = f"{','.join(product.parts)}->{''.join(kept)}{product.out}"
    partial = op.again(*op.operands, subscripts=subscripts)
    return ops.reshape(ops.sum(partial, range(len(kept))), op.result.shape)


def sum_in_parts(op: Op) -> Value | None:
    """A long sum with too few results to occupy the threads is made in parts."""
    product, results = _Product(op), op.result.type.size
    if len(product.summed) != 1 or set(product.out) & set(product.parts[0]) & set(product.parts[1]):
        return None
    length = product.sizes[letter := product.summed[0]]
    is_long = length >= LONG_SUM if isinstance(length, int) else results == 1
    if not is_long or _at_least(results, FEW_RESULTS + 1):
        return None
    new = next(c for c in string.ascii_letters if c not in product.sizes)
    each, axes = length // PARTS, [part.index(letter) for part in product.parts]
    bodies = [
        ops.reshape(ops.narrow(x, axis, 0, each * PARTS), x.shape.replace(axis, PARTS, each))
        for x, axis in zip(op.operands, axes, strict=True)
    ]
    left, right = (part.replace(letter, new + letter) for part in product.parts)
    partial = op.again(*bodies, subscripts=f"{left},{right}->{new}{product.out}")
    total = ops.reshape(ops.sum(partial, 0), op.result.shape)
    if (rest := length % PARTS) == 0:
        return total
    ends = [
        ops.narrow(x, axis, each * PARTS, rest) for x, axis in zip(op.operands, axes, strict=True)
    ]
    return total + op.again(*ends)


def _laid_out(op: Op, side: int, last: Sequence[str]) -> Value | None:
    """`op`, reading a copy of an operand in which the axes `last` come last."""
    product, x = _Product(op), op.operands[side]
    letters, views = product.parts[side], _views(x)
    order = [*(c for c in letters if c not in last), *last]
    have, want = ([c for c in each if product.sizes[c] != 1] for each in (letters, order))
    is_there = have[-len(last) :] == want[-len(last) :] and ops.permute not in views
    if is_there or ops.windows in views or ops.broadcast_op in views:
        return None
    operands, parts = list(op.operands), list(product.parts)
    operands[side], parts[side] = ops.barrier(_reordered(x, letters, order), []), "".join(order)
    return _arranged(op.again(*operands, subscripts=f"{','.join(parts)}->{product.out}"))


def lay_out_along_lanes(op: Op) -> Value | None:
    """Without a register tile to pack it, a filter that is read many times gets its lanes last."""
    product, lanes = _Product(op), lane_letters(op)
    for side, letters in enumerate(product.parts):
        if lanes and set(lanes) <= set(letters) and _at_least(product.reuse(side), 16):
            if (found := _laid_out(op, side, lanes)) is not None:
                return found
    return None


def lay_out_along_the_sum(op: Op) -> Value | None:
    """In `a.T @ b`, each step of a register tile would read another line of `a`."""
    product, found = _Product(op), lane_side(op)
    if found is None or lane_letters(op):
        return None
    side = 1 - found[0]
    rows = product.size([c for c in product.parts[side] if c not in product.parts[found[0]]])
    size = op.operands[side].type.size * op.operands[side].dtype.size_in_bytes
    if not isinstance(rows * product.reuse(side), int):
        return None
    pays = (_at_least(size, a) and _at_least(product.reuse(side), b) for a, b in WORTH_TURNING)
    if not (any(pays) and _at_least(rows, 256)):
        return None
    is_across = [c for c in product.parts[side] if product.sizes[c] != 1][-1] not in product.summed
    return _laid_out(op, side, product.summed) if is_across else None


_RULES = (
    lay_out_along_lanes,
    multiply_without_summing,
    keep_narrow,
    sum_windows_by_rows,
    sum_in_parts,
    lay_out_along_the_sum,
)


def _arranged(product: Value) -> Value:
    """The result of a contraction that has just been emitted, after every rule that applies."""
    assert product.op is not None
    return next((x for rule in _RULES if (x := rule(product.op)) is not None), product)


class _Arranger(OutsideKernels):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        results = super().visit(op, operands)
        is_ours = op.definition is ops.contract and op.result.device.is_cpu()
        return [_arranged(results[0])] if is_ours else results


@function_pass("arrange-products")
def arrange_products(function: Function) -> Function:
    """Give each decomposed contraction on a CPU the form and the layouts that it runs best in."""
    if not any(op.definition is ops.contract for op in function.body.walk()):
        return function
    arranged = _Arranger().function(function)
    prune(arranged.body)
    return arranged
