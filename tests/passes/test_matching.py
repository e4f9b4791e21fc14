"""The matcher that pass authors get."""

import numpy as np
import pytest

from opweave import dsl
from opweave.dsl import ops
from opweave.passes import match

X, Y = np.ones((2, 3), np.float32), np.ones(3, np.float32)


def log_of_successor(x):
    return ops.log(1 + x)


def found(build, pattern):
    """What the pattern's arguments stand for: an input's name, another value's type, or an axis."""
    seen = []

    def look(x, y):
        names, parts = {id(x): "x", id(y): "y"}, match(value := build(x, y), pattern)
        seen.append(parts and [names.get(id(p), str(getattr(p, "type", p))) for p in parts])
        return value

    dsl.graph(look).mlir(X, Y)
    return seen[0]


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (lambda x, y: ops.log(1 + x), ["x"]),
        (lambda x, y: ops.log(x + 1.0), ["x"]),
        (lambda x, y: ops.log(x + np.ones(3, np.float32)), ["x"]),
        (lambda x, y: ops.log(ops.ones([2, 3]) + y), ["f32[2, 3]"]),
        (lambda x, y: ops.log(ops.broadcast_to(1 + y, [2, 3])), ["f32[2, 3]"]),
        (lambda x, y: ops.log(x + 2), None),
        (lambda x, y: ops.log(x + y), None),
        (lambda x, y: ops.log(x + np.float32([1, 1, 2])), None),
        (lambda x, y: ops.log(1 - x), None),
        (lambda x, y: x, None),
    ],
)
def test_it_sees_through_broadcasts_constants_and_order(build, wanted):
    assert found(build, log_of_successor) == wanted


def test_operands_that_do_not_commute_keep_their_order():
    assert found(lambda x, y: x - 1, lambda a: a - 1) == ["x"]
    assert found(lambda x, y: 1 - x, lambda a: a - 1) is None


def test_an_argument_that_repeats_is_one_value():
    assert found(lambda x, y: x * ops.sigmoid(x), lambda a: ops.sigmoid(a) * a) == ["x"]
    assert found(lambda x, y: x * ops.sigmoid(y), lambda a: ops.sigmoid(a) * a) is None


def test_an_attribute_is_matched_or_captured():
    build = lambda x, y: ops.softmax(x, 1)  # noqa: E731
    assert found(build, lambda a: ops.softmax(a, -1)) == ["x"]
    assert found(build, lambda a: ops.softmax(a, 0)) is None
    assert found(build, lambda a, axis: ops.softmax(a, axis)) == ["x", "(1,)"]
