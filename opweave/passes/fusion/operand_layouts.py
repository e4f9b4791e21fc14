"""Rules that copy a contraction's operand, or its result, to have its axes in a better order."""

import itertools
from collections.abc import Sequence

from opweave.dialect import ops
from opweave.dialect.core.nodes import Op, Value
from opweave.passes.analysis.products import Product, at_least, reordered, views_of
from opweave.passes.analysis.traits import lane_letters, lane_side
from opweave.passes.simplify.layouts import laid_out

# The bytes of an operand and the columns that read it, from which turning it pays.
WORTH_TURNING = ((2**21, 512), (2**23, 128))
LONG_RUN = 32  # The elements along an axis that make it a good last one.


def _laid_out(op: Op, side: int, last: Sequence[str]) -> Value | None:
    """`op`, reading a copy of an operand in which the axes `last` come last."""
    product, x = Product(op), op.operands[side]
    letters, views = product.parts[side], views_of(x)
    order = [*(c for c in letters if c not in last), *last]
    have, want = product.long(letters), product.long("".join(order))
    is_there = have[-len(last) :] == want[-len(last) :] and ops.permute not in views
    if is_there or ops.windows in views or ops.broadcast_op in views:
        return None
    operands, parts = list(op.operands), list(product.parts)
    operands[side], parts[side] = laid_out(x, [*map(letters.index, order)]), "".join(order)
    return op.again(*operands, subscripts=f"{','.join(parts)}->{product.out}")


def lay_out_along_lanes(op: Op) -> Value | None:
    """Without a register tile to pack it, a filter that is read many times gets its lanes last."""
    product, lanes = Product(op), lane_letters(op)
    for side, letters in enumerate(product.parts):
        if lanes and set(lanes) <= set(letters) and at_least(product.reuse(side), 16):
            if (found := _laid_out(op, side, lanes)) is not None:
                return found
    return None


def lay_out_along_the_sum(op: Op) -> Value | None:
    """In `a.T @ b`, each step of a register tile would read another line of `a`."""
    product, found = Product(op), lane_side(op)
    if found is None or lane_letters(op):
        return None
    side = 1 - found[0]
    rows = product.size([c for c in product.parts[side] if c not in product.parts[found[0]]])
    size = op.operands[side].type.size * op.operands[side].dtype.size_in_bytes
    if not isinstance(rows * product.reuse(side), int):
        return None
    pays = (at_least(size, a) and at_least(product.reuse(side), b) for a, b in WORTH_TURNING)
    if not (any(pays) and at_least(rows, 256)):
        return None
    is_across = product.long(product.parts[side])[-1] not in product.summed
    return _laid_out(op, side, product.summed) if is_across else None


def turn_narrow_result(op: Op) -> Value | None:
    """In `a.T @ b` with a narrow `b`, as for a low-rank adapter, the lanes go along `a`."""
    product, found = Product(op), lane_side(op)
    if found is None or lane_letters(op) or at_least(narrow := product.sizes[found[1]], LONG_RUN):
        return None
    other = product.long(product.parts[1 - found[0]])[-1:]
    if not other or other not in product.out or other in product.parts[found[0]]:
        return None
    is_wide = isinstance(product.sizes[other], int) and product.sizes[other] >= 2 * max(narrow, 16)
    if not (is_wide and at_least(product.size(product.summed), 2 * LONG_RUN)):
        return None
    return _giving(op, product.out.replace(other, "") + other)


def _giving(op: Op, out: str) -> Value:
    """`op`, by way of a result with its axes in the order `out`."""
    *parts, wanted = ops.letters_of(op.subscripts)
    return reordered(op.again(*op.operands, subscripts=f"{','.join(parts)}->{out}"), out, wanted)


def _merged(op: Op, lead: int, follower: int, run: str) -> Value:
    """`op`, with one axis for the `run` that ends tensor `lead`. The result is tensor 2."""
    product, operands = Product(op), list(op.operands)
    parts = [*product.parts, product.out]
    for place in (lead, follower):
        rest = [c for c in parts[place] if c not in run]
        if place < 2:
            order = [*map(parts[place].index, (*rest, *run))]
            x = (ops.permute if place == lead else laid_out)(operands[place], order)
            operands[place] = ops.reshape(x, [*(product.sizes[c] for c in rest), product.size(run)])
        parts[place] = "".join(rest) + run[0]
    result = op.again(*operands, subscripts=f"{parts[0]},{parts[1]}->{parts[2]}")
    out = parts[2].replace(run[0], run)
    return reordered(ops.reshape(result, [product.sizes[c] for c in out]), out, product.out)


def _following(op: Op, place: int, run: str) -> Value | None:
    """`op`, with the axes `run` of one tensor in that order. Its last axis is a near, long one."""
    product = Product(op)
    letters = product.long((*product.parts, product.out)[place])
    rest = "".join(c for c in letters if c not in run)
    lane = rest[-1:] if place == 2 else product.long(product.out)[-1:]
    is_short = not at_least(product.sizes[run[-1]], LONG_RUN) and place == 2
    is_lane_last = (
        lane and lane in rest and (is_short or letters.index(lane) > letters.index(run[-1]))
    )
    last = run + lane if is_lane_last else run
    if place < 2:
        return _laid_out(op, place, last)
    return _giving(op, "".join(c for c in product.out if c not in last) + last)


def agree_on_order(op: Op) -> Value | None:
    """Where two of the three tensors have the same axes in different orders, the smaller gives way.

    A filter may end in `[channels, height, width]`, and patches in `[height, width, channels]`.
    For few pixels the patches are copied, and for many the filter is.
    """
    product = Product(op)
    parts = [*map(product.long, (*product.parts, product.out))]
    sizes = [product.size(part) for part in parts]
    for a, b in itertools.combinations(range(3), 2) if not lane_letters(op) else ():
        runs = {
            i: "".join(c for c in parts[i] if c in parts[j] and c not in parts[3 - a - b])
            for i, j in ((a, b), (b, a))
        }
        if runs[a][-1:] == runs[b][-1:] or not any(parts[i].endswith(runs[i][-1]) for i in runs):
            continue
        small, large = sorted(runs, key=lambda i: n if isinstance(n := sizes[i], int) else 2**63)
        is_plain = large == 2 or ops.windows not in views_of(op.operands[large])
        if is_plain and isinstance(sizes[large], int) and parts[large].endswith(runs[large]):
            return _merged(op, large, small, runs[large])
        if (found := _following(op, small, runs[large])) is not None:
            return found
    return None
