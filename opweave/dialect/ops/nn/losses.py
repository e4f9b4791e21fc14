"""Losses."""

from typing import Literal

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import composite
from opweave.dialect.core.nodes import Op, Value
from opweave.dialect.ops.indexing.gathers import as_positions
from opweave.dialect.ops.math.arithmetic import cast, convert, maximum, widen
from opweave.dialect.ops.math.logic import where
from opweave.dialect.ops.nn.normalization import logsoftmax, softmax
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.reduce.conditions import all_true
from opweave.dialect.ops.reduce.reductions import mean
from opweave.dialect.ops.shape.checks import check_op
from opweave.dialect.ops.shape.literals import iota, size
from opweave.dialect.ops.shape.views import reshape
from opweave.dtypes import FLOATS, INTEGERS, DType
from opweave.errors import ArgumentError, ShapeError

__all__ = ["cross_entropy", "l1_loss", "mse_loss"]

Reduction = Literal["mean", "sum", "none"]


def _column(per_row: Value) -> Value:
    return reshape(per_row, [*per_row.shape, 1])


def _total(x: Value) -> Value:
    return reshape(reductions.sum(x, None), [])


def _rows(logits: Value, target: Value, ignore_index: int) -> tuple[Value, Value]:
    """Which logits are targets, and a column that says which rows count.

    Comparing with an iota, unlike a gather, leaves no scatter in any derivative.
    """
    classes = _column(as_positions(target))
    return classes == iota(logits.shape, -1), classes != ignore_index


def _count(counted: Value, dtype: DType) -> Value:
    return convert(_total(cast(counted, DType.int64)), dtype)


@composite(effect="check")
def cross_entropy(
    input: Value,
    target: Value,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    """The negative log-likelihood of the integer classes `target` under `softmax(input)`.

    Classes lie on the last axis, and `target` has the other axes. Targets that equal `ignore_index`
    add nothing and are not counted in the mean; any other outside the classes raises `IndexError`.
    `label_smoothing` moves that share of each target to all classes evenly. "mean" and "sum" give
    rank 0.
    """
    promotion.check_dtype(input, FLOATS, "the logits")
    promotion.check_dtype(target, INTEGERS, "the target")
    if not input.rank or target.shape != input.shape[:-1]:
        raise ShapeError(
            f"the target {target.type} does not fit the logits {input.type}",
            "Classes lie on the last axis of the logits, and the target has their other axes.",
        )
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    classes = as_positions(target)
    valid = ((classes >= 0) & (classes < input.shape[-1])) | (classes == ignore_index)
    message = f"cross_entropy: a target is out of range for {input.shape[-1]} classes"
    check_op(all_true(valid), message, "bounds")

    is_target, counted = _rows(input, target, ignore_index)
    surprise = -logsoftmax(widen(input))
    losses = reductions.sum(where(is_target, surprise, 0))
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * mean(surprise)
    losses = reshape(where(counted, losses, 0), target.shape)
    if reduction != "none":
        losses = _total(losses)
    if reduction == "mean":
        losses = losses / _count(counted, losses.dtype)
    return convert(losses, input.dtype)


@cross_entropy.vjp
def _(op: Op, g: Value) -> list[Value | None]:
    (logits, target), scale = op.operands, widen(g)
    is_target, counted = _rows(logits, target, op.ignore_index)
    if op.reduction == "mean":
        scale = scale / maximum(_count(counted, scale.dtype), 1)
    wanted = cast(is_target, scale.dtype)
    if smoothing := op.label_smoothing:
        classes = cast(size(logits.shape[-1]), scale.dtype)
        wanted = (1 - smoothing) * wanted + smoothing / classes
    slope = (softmax(widen(logits)) - wanted) * _column(scale)
    # Compared for each logit, since a column of booleans would be a kernel of its own.
    ignored = promotion.conform(_column(as_positions(target)), logits.shape) == op.ignore_index
    return [convert(where(ignored, 0, slope), logits.dtype), None]


def _difference(input: Value, target: Value) -> Value:
    promotion.check_dtype(input, FLOATS)
    return widen(input) - widen(target)


def _reduced(losses: Value, reduction: Reduction, dtype: DType) -> Value:
    if reduction != "none":
        losses = reshape((mean if reduction == "mean" else reductions.sum)(losses, None), [])
    return convert(losses, dtype)


@composite(prepare=promotion.promote)
def l1_loss(input: Value, target: Value, reduction: Reduction = "mean") -> Value:
    """The absolute differences. "mean" and "sum" give rank 0."""
    return _reduced(abs(_difference(input, target)), reduction, input.dtype)


@composite(prepare=promotion.promote)
def mse_loss(input: Value, target: Value, reduction: Reduction = "mean") -> Value:
    """The squared differences. "mean" and "sum" give rank 0."""
    return _reduced(_difference(input, target) ** 2, reduction, input.dtype)
