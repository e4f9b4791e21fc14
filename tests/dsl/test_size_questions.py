"""A question about a symbolic size gets a true answer or an error."""

import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.dsl import Graph, ops
from opweave.errors import BoundsError, ShapeError, TraceError

X = np.arange(1.0, 9.0)

QUESTIONS = {
    "==": lambda x, y: x.shape[0] == 3,
    "!=": lambda x, y: x.shape[0] != 3,
    "reflected": lambda x, y: np.int64(3) == x.shape[0],
    "float": lambda x, y: x.shape[0] == 3.0,
    "two names": lambda x, y: x.shape[0] == y.shape[0],
    "remainder": lambda x, y: x.shape[0] % 2 == 0,
    "empty": lambda x, y: x.shape[0] * y.shape[0] == 0,
    "shape": lambda x, y: x.shape == (3,),
    "shapes": lambda x, y: x.shape != y.shape,
    "slice": lambda x, y: x[:3].shape[0] == 3,
    "from data": lambda x, y: x[x > 2].shape[0] == 1,
    "both": lambda x, y: (x.shape[0] == 3) & (y.shape[0] >= 0),
}


@pytest.mark.parametrize("question", QUESTIONS.values(), ids=QUESTIONS)
def test_it_is_a_predicate_with_no_truth_value(question):
    @dsl.graph(inputs=["f64[n]", "f64[m]"])
    def asked(x, y):
        (branch,) = ops.cond(question(x, y), None, lambda: 1, lambda: 0)
        return question(x, y), ops.where(question(x, y), 1, 0), branch

    for n, m in [(3, 3), (3, 0), (2, 3), (4, 4)]:
        assert [a.item() for a in asked(X[:n], X[:m])] == [question(X[:n], X[:m])] * 3
    with pytest.raises(TraceError, match="no truth value"):
        dsl.graph(lambda x, y: x if question(x, y) else y, inputs=["f64[n]", "f64[m]"])(X, X)


@pytest.mark.parametrize(
    "question",
    [
        lambda x: x.shape[0] in (1, 3),
        lambda x: x.shape[0] in {1, 3},
        lambda x: {3: True}.get(x.shape[0]),
        lambda x: 3 in x.shape,
        lambda x: x.shape[:1] == (3,),
        lambda x: list(x.shape) == [3],
        lambda x: x.type == dsl.TensorType("f64", [3]),
        lambda x: not x.type != dsl.TensorType("f64", [3]),
        lambda x: np.array_equal(x.shape, [3]),
    ],
)
def test_a_container_cannot_answer_it(question):
    def f(x):
        try:
            return x * bool(question(x))
        except TraceError:
            return x

    assert_array_equal(dsl.graph(f, inputs=["f64[n]"])(X[:3]), X[:3])


def test_an_answer_that_holds_for_every_size_is_known_while_tracing():
    @dsl.graph(inputs=["f64[n, 4]", "f64[n, 4]"])
    def f(x, y):
        n = x.shape[0]
        assert n == y.shape[0] and n == "n" and x.shape == y.shape and x.shape == ("n", 4)
        assert n != -1 and n + 1 != 0 and 2 * n != 3 and n != n + 1 and n != None  # noqa: E711
        assert x.shape != (3, 5) and x.shape != [n] and n >= 0 and n < n + 1 and not n < 0
        return x * ~(n == y.shape[0])

    assert not np.any(f(X.reshape(2, 4), X.reshape(2, 4)))


def test_a_weak_table_that_drops_an_entry_during_a_trace_asks_nothing(monkeypatch):
    ignored, alive = [], [np.zeros(1)]
    monkeypatch.setattr(sys, "unraisablehook", ignored.append)
    table = weakref.WeakValueDictionary({(dsl.Dim("n"),): alive[0]})  # As the compiler's are.

    def f(x):
        alive.clear()
        return x

    dsl.graph(f)(X)
    assert (ignored, len(table)) == ([], 0)


def test_kernels_and_max_graphs_ask_too():
    @dsl.register_kernel("is_three_long")
    def _(at, x):
        return ops.where(x.shape[0] == 3, x[at], 0)

    g = dsl.graph(lambda x: ops.custom("is_three_long", None, [x], [x.type])[0], inputs=["f64[n]"])
    assert [g(X[:n]).tolist() for n in (3, 2)] == [[1, 2, 3], [0, 0]]
    with Graph("asks", input_types=["f64[n]"]) as graph, pytest.raises(TraceError):
        bool(graph.inputs[0].shape[0] == 3)


@pytest.mark.parametrize(
    "part",
    [
        lambda x, k: x[-k:],
        lambda x, k: x[:-k],
        lambda x, k: x[: k - 2],
        lambda x, k: x[k - 2 :: -1],
        lambda x, k: x[: k - 2 : -1],
        lambda x, k: x[: x.shape[0] - 3],
    ],
)
def test_a_dim_as_a_bound_means_what_it_does_in_numpy_or_raises(part):
    g = dsl.graph(lambda x, y: part(x, y.shape[0]), inputs=["f64[n]", "f64[k]"])
    assert_array_equal(g(X, X[:3]), part(X, 3))
    for n, k in np.ndindex(5, 4):
        try:
            found = g(X[:n], X[:k])
        except BoundsError:
            continue
        assert_array_equal(found, part(X[:n], k))


WINDOWS = {
    "plain": lambda x, i: x[i : i + 2],
    "centred": lambda x, i: x[i - 1 : 2 + i],
    "block": lambda x, i: x[i * 2 : (i + 1) * 2],
    "strided": lambda x, i: x[i : i + 5 : 2],
    "backward": lambda x, i: x[i + 3 : i : -1],
    "from the end": lambda x, i: x[-i - 3 : -i],
    "written twice": lambda x, i: x[i // 2 : i // 2 + 3],
    "of a dim": lambda x, i: x[i : i + x.shape[0] // 2],
}


@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_a_window_has_a_static_length_in_loops_and_transforms(window):
    places = np.int32([1, 3, 2])
    expected = np.stack([window(X, i) for i in places])

    @dsl.graph(inputs=["f64[n]", None])
    def f(x, places):
        scanned = ops.scan(lambda c, i: (c, window(x, i)), None, places)[1]
        _, summed = ops.while_loop(
            [0, scanned[0] * 0], lambda k, _: k < 3, lambda k, s: [k + 1, s + window(x, places[k])]
        )
        mapped = dsl.vmap(window, in_axes=(None, 0))(x, places)
        slope = dsl.grad(lambda x: ops.reshape(ops.sum(dsl.checkpoint(window)(x, places[1])), []))
        return scanned, summed, mapped, slope(x)

    scanned, summed, mapped, slope = f(X, places)
    assert_array_equal([scanned, mapped], [expected, expected])
    assert_array_equal(summed, expected.sum(0))
    assert_array_equal(slope, np.isin(X, expected[1]))


@pytest.mark.parametrize("place", [7, 9, -1, -2, -9])
def test_a_window_that_numpy_would_cut_short_raises_there_and_is_cut_elsewhere(place):
    def window(x, i):
        return x[i : i + 2]

    assert_array_equal(dsl.graph(window)(X, place), window(X, place))
    scanned = dsl.graph(lambda x, at: ops.scan(lambda c, i: (c, window(x, i)), None, at)[1])
    for f in (scanned, dsl.vmap(window, in_axes=(None, 0))):
        with pytest.raises(BoundsError):
            f(X, np.array([0, place]))


def test_a_window_fits_where_its_whole_length_is_needed():
    @dsl.graph
    def f(buffer, x, i):
        (chosen,) = ops.cond(i > 0, None, lambda: x[i : i + 2], lambda: x[:2])
        buffer[i : i + 2] = chosen + x[i : i + 2] * x[:2]

    f(buffer := dsl.Buffer(np.zeros(8)), X, 2)
    assert buffer.tolist() == [0, 0, 6, 12, 0, 0, 0, 0]
    with pytest.raises(ShapeError):
        f(buffer, X, 7)


def test_slices_of_unequal_lengths_cannot_be_stacked():
    with pytest.raises(ShapeError):
        dsl.graph(lambda x: ops.scan(lambda c, i: (c, x[:i]), None, ops.arange(3))[1])(X)
