"""Products that sum over shared axes."""

import re
import string
from typing import Any

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite, primitive, wrapper
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.core.parameters import Number
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.math.arithmetic import convert, widen
from opweave.dialect.ops.shape.views import reshape, unbatched, unsqueeze
from opweave.dims import Size
from opweave.dtypes import COMPLEX, NUMBERS, DType
from opweave.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["addmm", "bmm", "contract", "letters_of", "linear", "matmul", "mm", "outer"]


def letters_of(subscripts: str) -> list[str]:
    """The axes of the two operands and of the result."""
    return re.split(",|->", subscripts)


@primitive()
def contract(
    lhs: Value, rhs: Value, subscripts: str, accumulator: DType | None = None
) -> TensorType:
    """A two-operand einsum such as `"mk,kn->mn"`.

    The operands are converted to the dtype `accumulator`, in which they are multiplied and summed,
    and which the result has. It is no 16-bit float, and by default that of both operands.
    Each letter is in at least two of the three places, so that every transpose is a contraction.
    """
    if not re.fullmatch("[a-zA-Z]*,[a-zA-Z]*->[a-zA-Z]*", subscripts):
        raise ArgumentError(f'subscripts look like "mk,kn->mn", not {subscripts!r}')
    left, right, out = parts = letters_of(subscripts)
    if any(subscripts.count(c) < 2 or part.count(c) > 1 for part in parts for c in part):
        raise ArgumentError(f"each letter of {subscripts!r} must be once in two or three places")
    if accumulator is None and lhs.dtype is not rhs.dtype:
        raise DTypeError(f"{lhs.type} and {rhs.type} differ in dtype")
    dtype = accumulator or lhs.dtype
    promotion.check_dtype(
        lhs.tensor_type.cast(dtype), [d for d in NUMBERS | COMPLEX if not d.is_half()]
    )
    for x in (x for x in (lhs, rhs) if x.dtype is not dtype):
        if (
            x.dtype.is_float() != dtype.is_float()
            or dtype.is_complex()
            or x.dtype.bits >= dtype.bits
        ):
            raise DTypeError(f"an accumulator of {dtype} is not a wider form of {x.type}")
    sizes: dict[str, Size] = {}
    pairs = [*zip(left, lhs.shape, strict=False), *zip(right, rhs.shape, strict=False)]
    ranks_fit = (len(left), len(right)) == (lhs.rank, rhs.rank)
    if not ranks_fit or any(sizes.setdefault(letter, size) != size for letter, size in pairs):
        raise ShapeError(f"{lhs.type} and {rhs.type} do not fit {subscripts!r}")
    return TensorType(dtype, [sizes[letter] for letter in out], lhs.device)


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
    return [
        convert(op.again(g, rhs, subscripts=f"{out},{right}->{left}"), lhs.dtype),
        convert(op.again(lhs, g, subscripts=f"{left},{out}->{right}"), rhs.dtype),
    ]


@contract.batch
def _(op: Op, *operands: Value) -> Value:
    new = next(letter for letter in string.ascii_letters if letter not in op.subscripts)
    *parts, out = letters_of(op.subscripts)
    values: list[Value | None] = list(operands)
    shared = next((i for i, x in enumerate(operands) if unbatched(x) is not None), None)
    if shared is not None:  # Keeps a weight a plain matrix, which can be packed.
        values[shared] = unbatched(operands[shared])
    left, right = (part if i == shared else new + part for i, part in enumerate(parts))
    return contract(*values, f"{left},{right}->{new}{out}", op.accumulator)


@composite(prepare=promotion.promote)
def matmul(lhs: Value, rhs: Value) -> Value:
    """The matrix product, as `np.matmul`: first axes broadcast, and vectors are allowed."""
    promotion.check_dtype(lhs, NUMBERS | COMPLEX)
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
        letters = "".join(names[skipped + i] for i in kept) + (matrix if x.rank > 1 else "k")
        return x if x.shape == shape else reshape(x, shape), letters

    (a, left), (b, right) = side(lhs, "mk"), side(rhs, "kn")
    out = names[: len(batch)] + "m" * (lhs.rank > 1) + "n" * (rhs.rank > 1)
    if lhs.dtype is not rhs.dtype:  # Only in IR, since calling it promotes them.
        a, b = widen(a), widen(b)
    accumulator = DType.float32 if a.dtype.is_half() else None
    return convert(contract(a, b, f"{left},{right}->{out}", accumulator), lhs.dtype)


@composite(prepare=promotion.promote)
def outer(lhs: Value, rhs: Value) -> Value:
    """The product of each element of one vector with each of another."""
    promotion.check_rank(lhs, 1, "lhs")
    promotion.check_rank(rhs, 1, "rhs")
    return unsqueeze(lhs, 1) * rhs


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
    product = mm(widen(mat1), widen(mat2)) * alpha
    added = promotion.conform(widen(input), product.shape)
    return convert(product + added * beta if beta else product, input.dtype)


@composite(prepare=promotion.promote)
def linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    """`input @ weight.T + bias`, with a weight of `[out, in]`."""
    if not input.rank or weight.rank not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise ShapeError(f"the weight {weight.type} must be [out, in] for the input {input.type}")
    y = matmul(widen(input), widen(weight).T)
    if bias is not None:
        y = y + promotion.conform(widen(bias), y.shape)
    return convert(y, input.dtype)
