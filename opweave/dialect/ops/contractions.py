"""Products that sum over shared axes."""

import re
import string
from typing import Any

from opweave.dialect import ops, promotion
from opweave.dialect.definition import composite, primitive, wrapper
from opweave.dialect.graph import Op
from opweave.dialect.parameters import Number
from opweave.dialect.types import TensorType
from opweave.dialect.value import Value
from opweave.dims import Size
from opweave.dtypes import NUMBERS
from opweave.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["addmm", "bmm", "contract", "letters_of", "linear", "matmul", "mm", "outer"]


def letters_of(subscripts: str) -> list[str]:
    """The axes of the two operands and of the result."""
    return re.split(",|->", subscripts)


@primitive()
def contract(lhs: Value, rhs: Value, subscripts: str) -> TensorType:
    """A two-operand einsum such as `"mk,kn->mn"`, in f32, f64 or integers.

    Each letter is in at least two of the three places, so that every transpose is a contraction.
    """
    if not re.fullmatch("[a-zA-Z]*,[a-zA-Z]*->[a-zA-Z]*", subscripts):
        raise ArgumentError(f'subscripts look like "mk,kn->mn", not {subscripts!r}')
    left, right, out = parts = letters_of(subscripts)
    if any(subscripts.count(c) < 2 or part.count(c) > 1 for part in parts for c in part):
        raise ArgumentError(f"each letter of {subscripts!r} must be once in two or three places")
    promotion.check_dtype(lhs, [dtype for dtype in NUMBERS if not dtype.is_half()])
    if lhs.dtype is not rhs.dtype:
        raise DTypeError(f"{lhs.type} and {rhs.type} differ in dtype")
    sizes: dict[str, Size] = {}
    pairs = [*zip(left, lhs.shape, strict=False), *zip(right, rhs.shape, strict=False)]
    ranks_fit = (len(left), len(right)) == (lhs.rank, rhs.rank)
    if not ranks_fit or any(sizes.setdefault(letter, size) != size for letter, size in pairs):
        raise ShapeError(f"{lhs.type} and {rhs.type} do not fit {subscripts!r}")
    return lhs.tensor_type.with_shape(sizes[letter] for letter in out)


@contract.jvp
def product_rule(op: Op, left: Value | None, right: Value | None, *_: None) -> Value:
    """The JVP of an op that is linear in each of its first two operands."""
    lhs, rhs, *others = op.operands
    pairs = [(a, b) for a, b in ((left, rhs), (lhs, right)) if a is not None and b is not None]
    terms: list[Value] = [op.again(a, b, *others) for a, b in pairs]
    return sum(terms[1:], terms[0])


@contract.vjp
def _(op: Op, g: Value) -> list[Value]:
    (lhs, rhs), (left, right, out) = op.operands, letters_of(op.subscripts)
    return [contract(g, rhs, f"{out},{right}->{left}"), contract(lhs, g, f"{left},{out}->{right}")]


@contract.batch
def _(op: Op, *operands: Value) -> Value:
    new = next(letter for letter in string.ascii_letters if letter not in op.subscripts)
    *parts, out = letters_of(op.subscripts)
    values: list[Value | None] = list(operands)
    shared = next((i for i, x in enumerate(operands) if ops.unbatched(x) is not None), None)
    if shared is not None:  # Keeps a weight a plain matrix, which can be packed.
        values[shared] = ops.unbatched(operands[shared])
    left, right = (part if i == shared else new + part for i, part in enumerate(parts))
    return contract(*values, f"{left},{right}->{new}{out}")  # type: ignore[no-any-return]


@composite(prepare=promotion.promote)
def matmul(lhs: Value, rhs: Value) -> Value:
    """The matrix product, as `np.matmul`: first axes broadcast, and vectors are allowed."""
    promotion.check_dtype(lhs, NUMBERS)
    if not lhs.rank or not rhs.rank:
        raise ShapeError(f"cannot multiply {lhs.type} by {rhs.type}", "Use * for a scalar.")
    inner = rhs.shape[-2 if rhs.rank > 1 else 0]
    if lhs.shape[-1] != inner:
        hint = (
            f"The last axis of the left operand ({lhs.shape[-1]}) must equal the "
            f"{'second-to-last' if rhs.rank > 1 else 'only'} axis of the right ({inner})."
        )
        if rhs.rank == 2 and lhs.shape[-1] == rhs.shape[1]:
            hint += "\nIf the weight is stored as [out, in], write x @ ops.transpose(weight, 0, 1)."
        raise ShapeError(f"cannot multiply {lhs.type} by {rhs.type}", hint)
    batch = promotion.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
    names = string.ascii_uppercase + "abcdef"

    def side(x: Value, matrix: str) -> tuple[Value, str]:
        """An operand without the axes that it would be broadcast along."""
        skipped = len(batch) - len(x.shape[:-2])
        kept = [i for i, size in enumerate(x.shape[:-2]) if size != 1 or batch[skipped + i] == 1]
        shape = [*(x.shape[i] for i in kept), *x.shape[-2:]]
        wide = ops.widen(x)
        letters = "".join(names[skipped + i] for i in kept) + (matrix if x.rank > 1 else "k")
        return wide if x.shape == shape else ops.reshape(wide, shape), letters

    (a, left), (b, right) = side(lhs, "mk"), side(rhs, "kn")
    out = names[: len(batch)] + "m" * (lhs.rank > 1) + "n" * (rhs.rank > 1)
    return ops.convert(contract(a, b, f"{left},{right}->{out}"), lhs.dtype)


@composite(prepare=promotion.promote)
def outer(lhs: Value, rhs: Value) -> Value:
    """The product of each element of one vector with each of another."""
    promotion.check_rank(lhs, 1, "lhs")
    promotion.check_rank(rhs, 1, "rhs")
    return ops.unsqueeze(lhs, 1) * rhs


def _strict_product(lhs: Any, rhs: Any, rank: int) -> Value:
    a, b = promotion.promote(lhs, rhs)
    if a.rank != rank or b.rank != rank or a.shape[:-2] != b.shape[:-2]:
        kind = "two matrices" if rank == 2 else "two equally long batches of matrices"
        raise ShapeError(f"needs {kind}, not {a.type} and {b.type}", "ops.matmul broadcasts.")
    return matmul(a, b)


@wrapper
def mm(lhs: Any, rhs: Any) -> Value:
    """`matmul` of two matrices."""
    return _strict_product(lhs, rhs, 2)


@wrapper
def bmm(lhs: Any, rhs: Any) -> Value:
    """`matmul` of two equally long batches of matrices."""
    return _strict_product(lhs, rhs, 3)


@composite(prepare=promotion.promote)
def addmm(input: Value, mat1: Value, mat2: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    """`beta * input + alpha * mm(mat1, mat2)`. With a `beta` of 0, `input` is not read."""
    product = mm(ops.widen(mat1), ops.widen(mat2)) * alpha
    added = promotion.conform(ops.widen(input), product.shape)
    return ops.convert(product + added * beta if beta else product, input.dtype)


@composite(prepare=promotion.promote)
def linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    """`input @ weight.T + bias`, with a weight of `[out, in]`."""
    if not input.rank or weight.rank not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise ShapeError(f"the weight {weight.type} must be [out, in] for the input {input.type}")
    y = matmul(ops.widen(input), ops.widen(weight).T)
    if bias is not None:
        y = y + promotion.conform(ops.widen(bias), y.shape)
    return ops.convert(y, input.dtype)
