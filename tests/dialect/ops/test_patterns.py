"""band_part, tile, repeat_interleave and as_interleaved_complex beyond the op table."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.errors import ArgumentError, DTypeError, ShapeError

SHAPES = [(0, 4), (3, 0), (1, 2), (5, 18)]


def numbered(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def patterns(x):
    return (
        ops.band_part(x, 1, 0),
        ops.tile(x, [2, 3]),
        ops.tile(x, [0, 1]),
        ops.tile(x, [1, x.shape[0]]),
        ops.repeat_interleave(x, 2),
        ops.repeat_interleave(x, 0, axis=0),
        ops.repeat_interleave(x, x.shape[0], axis=1),
        ops.as_interleaved_complex(x),
    )


def assert_patterns(graph, x):
    rows, columns = x.shape
    expected = [
        np.triu(np.tril(x), -1),
        np.tile(x, (2, 3)),
        np.tile(x, (0, 1)),
        np.tile(x, (1, rows)),
        x.repeat(2),
        x.repeat(0, 0),
        x.repeat(rows, 1),
        x.reshape(rows, columns // 2, 2),
    ]
    for got, want in zip(graph(x), expected, strict=True):
        assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("inputs", [None, ["f32[n, k]"]], ids=["static", "symbolic"])
def test_every_size(inputs):
    graph = dsl.graph(patterns, inputs=inputs)
    for shape in SHAPES:
        assert_patterns(graph, numbered(*shape))


@pytest.mark.parametrize("dtype", [DType.bool, DType.uint8, DType.bfloat16], ids=str)
def test_other_dtypes(dtype):
    assert_patterns(dsl.graph(patterns), (numbered(3, 4) % 3).astype(dtype.to_numpy()))


def test_band_part_zeroes_nan_and_infinity():
    x = np.array([[np.nan, np.inf], [-np.inf, np.nan]], np.float32)
    kept, excluded = dsl.graph(lambda x: [ops.band_part(x, 0, 0, e) for e in (False, True)])(x)
    assert_array_equal(kept, [[np.nan, 0], [0, np.nan]])
    assert_array_equal(excluded, [[0, np.inf], [-np.inf, 0]])


def test_a_band_may_be_wider_than_the_matrix():
    x = numbered(3, 4)
    assert_array_equal(dsl.graph(lambda x: ops.band_part(x, 99, 0))(x), np.tril(x))


def test_traced_repeats_name_the_new_size():
    graph = dsl.graph(
        lambda x, r: ops.repeat_interleave(x, r, 1, "total"), inputs=["f32[2, n]", "i32[n]"]
    )
    for counts in ([], [0], [3], [0, 0, 2, 0, 1, 0], [0, 0], [40, 1]):
        x, repeats = numbered(2, len(counts)), np.array(counts, np.int32)
        assert_array_equal(graph(x, repeats), x.repeat(repeats, 1), strict=True)
    with pytest.raises(ShapeError, match="repeats cannot be negative"):
        graph(numbered(2, 2), np.array([3, -1], np.int32))


@pytest.mark.parametrize("repeats", [2, np.array(2), np.array([2])], ids=repr)
def test_one_traced_count_serves_every_position(repeats):
    x, graph = numbered(3), dsl.graph(lambda x, r: ops.repeat_interleave(x, r, out_dim=6))
    assert_array_equal(graph(x, repeats), x.repeat(2))
    with pytest.raises(ShapeError, match="not the sum of the repeats"):
        graph(x, repeats + 1)


@pytest.mark.parametrize("repeats", [[2, 0, 1], np.array([1, 4, 0], np.uint8), [3]], ids=repr)
def test_known_repeats_need_no_out_dim(repeats):
    x = numbered(3, 2)
    got = dsl.graph(lambda x: ops.repeat_interleave(x, repeats, 0))(x)
    assert_array_equal(got, x.repeat(repeats, 0), strict=True)


def test_an_odd_symbolic_size_has_no_pairs():
    with pytest.raises(ShapeError, match="even size"):
        dsl.graph(ops.as_interleaved_complex, inputs=["f32[n]"])(numbered(3))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: ops.as_interleaved_complex(x), ShapeError, "even size"),
        (lambda x: ops.as_interleaved_complex(x[0, 0]), ShapeError, "no axis"),
        (lambda x: ops.band_part(x[0]), ShapeError, "needs a matrix"),
        (lambda x: ops.band_part(x, 0, -2), ArgumentError, "num_upper must be at least 0"),
        (lambda x: ops.tile(x, [2]), ShapeError, "one count for each"),
        (lambda x: ops.tile(x, [2, -1]), ShapeError, "cannot be negative"),
        (lambda x: ops.repeat_interleave(x, -1), ShapeError, "cannot be negative"),
        (lambda x: ops.repeat_interleave(x, [2, -1], 0), ShapeError, "cannot be negative"),
        (lambda x: ops.repeat_interleave(x, 1.5), DTypeError, "repeats must hold integers"),
        (lambda x: ops.repeat_interleave(x, [1, 2], 1), ShapeError, "one for each position"),
        (lambda x: ops.repeat_interleave(x, 2, 2), ShapeError, "axis 2 is out of range"),
        (lambda x: ops.repeat_interleave(x, 2, 0, 5), ShapeError, "out_dim is 5"),
        (lambda x: ops.repeat_interleave(x, [1, 2], 0, 5), ShapeError, "out_dim is 5"),
        (lambda x: ops.repeat_interleave(x, ops.range(0, 6)), ArgumentError, "need out_dim"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(build, error, message):
    with pytest.raises(error, match=message):
        dsl.graph(build).mlir(numbered(2, 3))
